# @package _global_
# The least rate that reconstructs this well.
model:
  objective: rate
constraint:
  distortion:
    op: "<="
    bound: 22.0   # nats
    rule:
      _target_: instep.constraints.GECO
      alpha: 0.9
    lr: 1e-2
    max_multiplier: 20.0

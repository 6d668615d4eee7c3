group_loss:
  op: "<="
  bound: 0.6   # nats, for each group
  names: [common, uncommon, rare]
  rule: ascent
  lr: 2e-3

_target_: torch.optim.Adam
_partial_: true
lr: 5e-3
weight_decay: 0.0

_target_: torch.optim.AdamW
_partial_: true
lr: 5e-3
weight_decay: 1e-2

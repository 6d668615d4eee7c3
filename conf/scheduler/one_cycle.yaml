scheduler:
  _target_: torch.optim.lr_scheduler.OneCycleLR
  _partial_: true
  max_lr: ${optimizer.lr}
  pct_start: 0.3
interval: step

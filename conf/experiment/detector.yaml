# @package _global_
defaults:
  - override /model: detector
  - override /data: shapes
  - override /optimizer: adamw
  - override /scheduler: one_cycle

metric: val/f1
trainer:
  max_epochs: 8
  precision: bf16-mixed
  sync_batchnorm: true

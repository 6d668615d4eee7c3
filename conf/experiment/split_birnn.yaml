# @package _global_
defaults:
  - override /model: birnn
  - override /data: sequences
  - override /optimizer: adam
  - override /strategy: model_parallel_ddp

metric: val/accuracy
trainer:
  max_epochs: 8
  gradient_clip_val: 1.0

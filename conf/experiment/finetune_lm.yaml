# @package _global_
defaults:
  - override /model: language_model
  - override /data: texts
  - override /optimizer: adamw
  - override /scheduler: cosine

metric: val/loss
optimizer:
  lr: 1e-4
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
callbacks:
  checkpoint:
    trainable_only: true

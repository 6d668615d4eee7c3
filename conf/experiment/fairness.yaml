# @package _global_
defaults:
  - override /model: grouped_classifier
  - override /data: groups
  - override /optimizer: adam
  - override /constraint: group_loss

metric: val/loss
optimizer:
  lr: 5e-3
trainer:
  max_epochs: 8

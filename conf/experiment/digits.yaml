# @package _global_
defaults:
  - override /model: digit_classifier
  - override /data: digits
  - override /optimizer: adamw

metric: val/accuracy
trainer:
  max_epochs: 20

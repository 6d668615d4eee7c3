# @package _global_
defaults:
  - override /model: vae
  - override /data: digits
  - override /optimizer: adam
  - override /constraint: rate

metric: val/distortion
trainer:
  max_epochs: 60

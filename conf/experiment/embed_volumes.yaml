# @package _global_
defaults:
  - override /model: volume_embedder
  - override /data: volume
  - override /strategy: compiled_ddp

trainer:
  precision: bf16-mixed

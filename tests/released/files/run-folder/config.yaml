seed: 0
ckpt_path: null
metric: val/distortion
output_dir: null
verify_steps: 5
model:
  _target_: instep.Constrained
  objective: distortion
  model:
    _target_: instep.examples.vae.VAE
    hidden: 4
    latent: 8
data:
  _target_: instep.examples.digits.Digits
  path: null
  batch_size: 64
  num_workers: 0
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.005
  weight_decay: 0.0
constraint:
  rate:
    op: <=
    bound: 8
    rule: ascent
    lr: 0.02
    damping: 1.0
strategy: {}
trainer:
  default_root_dir: /tmp/tmp15yeiz7n/1
  accelerator: cpu
  devices: auto
  num_nodes: 1
  precision: 64-true
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  max_time: null
  limit_train_batches: 3
  limit_val_batches: 1.0
  limit_test_batches: 1.0
  limit_predict_batches: 1.0
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 2
  log_every_n_steps: 10
  reload_dataloaders_every_n_epochs: 0
  fast_dev_run: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  split_batches: true
  micro_batch_size: null
  use_distributed_sampler: true
  sync_batchnorm: false
  fuse_optimizers: true
  deterministic: null
  benchmark: null
  hang_timeout: auto
  phase_timeout: 1800
  on_nonfinite: error
  max_restarts: 0
  enable_checkpointing: true
  enable_progress_bar: true
  enable_model_summary: true
callbacks:
  checkpoint:
    _target_: instep.RunCheckpoint
    monitor: null
    mode: min
    keep: 2
    every_minutes: 15
logger:
  csv:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: /tmp/tmp15yeiz7n/1
    name: ''
    version: ''

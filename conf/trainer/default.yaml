default_root_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
accelerator: auto
devices: auto
num_nodes: 1
precision: 32-true

max_epochs: 10
min_epochs: null
max_steps: -1
min_steps: null
max_time: null
limit_train_batches: 1.0
limit_val_batches: 1.0
limit_test_batches: 1.0
limit_predict_batches: 1.0
val_check_interval: 1.0
check_val_every_n_epoch: 1
num_sanity_val_steps: 2
log_every_n_steps: 10
reload_dataloaders_every_n_epochs: 0

fast_dev_run: false
overfit_batches: 0.0
detect_anomaly: false
profiler: null
barebones: false

accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: null
split_batches: true
micro_batch_size: null
use_distributed_sampler: true
sync_batchnorm: false
fuse_optimizers: true
exact_noise: false
deterministic: null
benchmark: null
inference_mode: false

hang_timeout: auto
phase_timeout: 1800
on_nonfinite: error
max_restarts: 0

enable_checkpointing: true
enable_progress_bar: true
enable_model_summary: true
enable_autolog_hparams: true

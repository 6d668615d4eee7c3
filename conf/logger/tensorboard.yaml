defaults:
  - csv
  - _self_

tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${trainer.default_root_dir}
  name: tensorboard
  version: ""

csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${trainer.default_root_dir}
  name: ""
  version: ""

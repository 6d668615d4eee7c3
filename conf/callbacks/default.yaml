checkpoint:
  _target_: instep.RunCheckpoint
  monitor: null
  mode: min
  keep: 2
  every_minutes: 15
  format: auto
  asynchronous: auto
  trainable_only: false
  dirpath: null

defaults:
  - _self_
  - model: null
  - data: null
  - optimizer: null
  - scheduler: null
  - constraint: null
  - strategy: auto
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: digits

seed: 0            # of the initial weights, the data order, augmentation and in-step noise
ckpt_path: null    # a file, `last` or `best`
metric: null       # the logged name that a sweeper optimises
output_dir: null   # of `instep predict`; by default `predictions` in the run folder
overwrite: false   # whether `instep predict` replaces the predictions that are there
verify_steps: 5

hydra:
  job:
    name: instep
  run:
    dir: ${trainer.default_root_dir}
  sweep:
    dir: ${trainer.default_root_dir}

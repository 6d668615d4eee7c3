_target_: instep.strategies.CompiledDDP
compile:
  backend: inductor
  mode: null
  fullgraph: false
  dynamic: null
activation_checkpointing: null

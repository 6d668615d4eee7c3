_target_: instep.strategies.Strategy
compile: null
activation_checkpointing: null

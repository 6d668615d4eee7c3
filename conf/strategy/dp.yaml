_target_: instep.strategies.DataParallel
activation_checkpointing: null

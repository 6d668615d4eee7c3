_target_: instep.strategies.DDP
backend: null
bucket_cap_mb: null
compile: null
activation_checkpointing: null

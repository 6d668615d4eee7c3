_target_: instep.strategies.ModelParallelDDP
devices_per_replica: 2
device_map: auto
backend: null
compile: null
activation_checkpointing: null

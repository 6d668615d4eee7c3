_target_: instep.strategies.FSDP
blocks: auto
backend: null
compile: null

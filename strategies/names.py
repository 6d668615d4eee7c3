"""The strategies' names, in Python and in configs."""

CLASSES = {
    "single": "Strategy",
    "dp": "DataParallel",
    "ddp": "DDP",
    "model_parallel_ddp": "ModelParallelDDP",
    "compiled_ddp": "CompiledDDP",
    "fsdp": "FSDP",
}
ALIASES = {"single_device": "single"} | {
    f"{name}{suffix}": "ddp"
    for name in ("ddp", "ddp_spawn", "ddp_notebook", "ddp_fork")
    for suffix in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
}

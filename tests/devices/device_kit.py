"""Devices for the tests that `make test-gpu` runs on CUDA, and `make test-simulated` on a simulated one.

With fewer GPUs than a test asks for, devices repeat: one GPU can carry two gloo ranks or two replicas.
"""

import torch
from kit import trainer as cpu_trainer

from instep.strategies import ModelParallelDDP

KIND = getattr(torch.accelerator.current_accelerator(), "type", None)
COUNT = torch.accelerator.device_count()
REAL = KIND != "sim"


def indices(*wanted):
    return [index % COUNT for index in wanted]


def name(index):
    return f"{KIND}:{index % COUNT}"


def devices_for(strategy):
    if strategy in ("fsdp", "fsdp_blocks") and COUNT < 2:
        return [0]  # gloo cannot shard CUDA tensors
    spans = strategy == "model_parallel_ddp" or isinstance(strategy, ModelParallelDDP)
    return indices(0, 1, 2, 3) if spans else indices(1) if strategy == "single" else indices(1, 3)


def distinct(count=2):
    """Up to `count` devices, none twice. On CUDA the ranks then talk through NCCL, even if there is just one."""
    return list(range(min(count, COUNT)))


def trainer(strategy, **options):
    return cpu_trainer(strategy, **({"accelerator": KIND, "devices": devices_for(strategy)} | options))

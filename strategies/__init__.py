"""Strategies decide where a job runs and how its gradients are averaged. The results do not depend on them."""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

if TYPE_CHECKING:
    from .base import Strategy
    from .compiled import CompiledDDP
    from .ddp import DDP
    from .dp import DataParallel
    from .fsdp import FSDP
    from .model_parallel import ModelParallelDDP

__all__ = ["DDP", "FSDP", "CompiledDDP", "DataParallel", "ModelParallelDDP", "Strategy"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Strategy": ".base",
        "DataParallel": ".dp",
        "DDP": ".ddp",
        "ModelParallelDDP": ".model_parallel",
        "CompiledDDP": ".compiled",
        "FSDP": ".fsdp",
    },
)

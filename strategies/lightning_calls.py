"""What Lightning's callbacks and users' modules call on `trainer.strategy`, in terms of the world."""

from typing import Any, NoReturn, TypeVar

import fsspec
import torch
from torch import Tensor

from .distributed.world import World
from .errors import ConfigError

T = TypeVar("T")


class LightningCalls:
    world: World
    devices: list[torch.device]

    @property
    def root_device(self) -> torch.device:
        return self.devices[0]

    @property
    def global_rank(self) -> int:
        return self.world.rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def is_global_zero(self) -> bool:
        return self.world.rank == 0

    def barrier(self, name: str | None = None) -> None:
        self.world.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.world.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return not self.world.any(not decision) if all else self.world.any(decision)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: str = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if group is not None or reduce_op not in ("mean", "avg", "sum"):
            raise ConfigError("`strategy.reduce` takes reduce_op 'mean' or 'sum', over all ranks.")
        total = torch.stack(self.world.gather(tensor.detach().cpu())).sum(0).to(tensor.device)
        return total if reduce_op == "sum" else total / self.world.size

    def all_gather(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("`trainer.strategy.all_gather` is not supported. Use the module's `all_gather`.")

    def remove_checkpoint(self, filepath: str) -> None:
        files, path = fsspec.core.url_to_fs(str(filepath))
        if self.is_global_zero and files.exists(path):
            files.rm(path)

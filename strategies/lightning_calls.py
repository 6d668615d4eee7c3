"""What Lightning's callbacks and users' modules call on `trainer.strategy`, in terms of the world."""

from typing import Any, NoReturn, TypeVar

import fsspec
import torch
from torch import Tensor

from .distributed.world import World
from .errors import ConfigError

T = TypeVar("T")


class LightningCalls:
    """The methods of Lightning's Strategy that users' code calls. They are here, since `trainer.strategy` is ours."""

    world: World
    devices: list[torch.device]

    @property
    def root_device(self) -> torch.device:
        """This rank's first device."""
        return self.devices[0]

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return self.world.rank

    @property
    def world_size(self) -> int:
        """The processes of the job."""
        return self.world.size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.world.rank == 0

    def barrier(self, name: str | None = None) -> None:
        """A collective: wait for every rank. `name` is not used."""
        self.world.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        """A collective: the `obj` of the rank `src`."""
        return self.world.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """A collective: whether `decision` is true on every rank, or without `all` on any."""
        return not self.world.any(not decision) if all else self.world.any(decision)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: str = "mean") -> Any:
        """A collective: the "mean" or "sum", as `reduce_op` says, of every rank's `tensor`. It takes no `group`."""
        if not isinstance(tensor, Tensor):
            return tensor
        if group is not None or reduce_op not in ("mean", "avg", "sum"):
            raise ConfigError("`strategy.reduce` takes reduce_op 'mean' or 'sum', over all ranks.")
        total = torch.stack(self.world.gather(tensor.detach().cpu())).sum(0).to(tensor.device)
        return total if reduce_op == "sum" else total / self.world.size

    def all_gather(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused: the module's `all_gather` takes its place."""
        raise ConfigError("`trainer.strategy.all_gather` is not supported. Use the module's `all_gather`.")

    def remove_checkpoint(self, filepath: str) -> None:
        """On rank 0, delete `filepath`."""
        files, path = fsspec.core.url_to_fs(str(filepath))
        if self.is_global_zero and files.exists(path):
            files.rm(path)

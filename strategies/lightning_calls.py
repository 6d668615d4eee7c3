"""What Lightning's callbacks and users' modules call on `trainer.strategy`, in terms of the world and the Trainer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import tree
from .distributed.world import World
from .errors import ConfigError

T = TypeVar("T")

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda values: values.sum(0, dtype=values.dtype),
    "mean": lambda values: values.sum(0) / len(values),
    "max": lambda values: values.amax(0),
    "min": lambda values: values.amin(0),
}


def _of_trainer(name: str) -> Any:
    return property(lambda self: getattr(self.trainer, name), lambda self, value: setattr(self.trainer, name, value))


class LightningCalls:
    """The members of Lightning's Strategy that user code calls on `trainer.strategy`, which is instep's Strategy."""

    world: World
    devices: list[torch.device]
    trainer: Any = None
    """The Trainer that last used this strategy."""
    launcher = None

    lightning_module = _of_trainer("lightning_module")
    optimizers = _of_trainer("optimizers")
    lr_scheduler_configs = _of_trainer("lr_scheduler_configs")
    precision_plugin = _of_trainer("precision_plugin")
    cluster_environment = _of_trainer("cluster_environment")

    def __getattr__(self, name: str) -> Any:
        """Forward a few names to the Trainer. They are not properties, so that a subclass may assign them."""
        if name in ("model", "accelerator", "local_rank", "node_rank", "num_nodes") and self.trainer is not None:
            return getattr(self.trainer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def _between_runs(self) -> bool:
        """Whether this process is a torchrun or SLURM rank that is running the user's script, outside any run."""
        idle = self.trainer is not None and not self.world.has_process_group
        return idle and self.trainer.rank_layout.cluster is not None

    @property
    def root_device(self) -> torch.device:
        """This rank's first device. Between runs, the first device of the Trainer's `local_rank`."""
        if self.trainer is None or self.trainer.active_run is not None:
            return self.devices[0]
        return self.trainer.rank_layout.ranks[self.trainer.local_rank][0]  # type: ignore[no-any-return]

    @property
    def parallel_devices(self) -> list[torch.device]:
        """The devices of the job on this machine."""
        return [device for own in self.trainer.rank_layout.ranks for device in own]

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return int(self.trainer.global_rank) if self._between_runs else self.world.rank

    @property
    def world_size(self) -> int:
        """The number of processes in the job."""
        return int(self.trainer.world_size) if self._between_runs else self.world.size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The arguments of a DistributedSampler for this rank."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    # Collectives. Under torchrun they also work between runs, once the first has connected the ranks.

    def _gather(self, value: T) -> list[T]:
        if not (self._between_runs and dist.is_initialized()):
            return self.world.gather(value)
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def barrier(self, name: str | None = None) -> None:
        """A collective: wait for every rank. `name` is not used."""
        self._gather(None) if self._between_runs else self.world.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        """A collective: the `obj` of the rank `src`."""
        if self._between_runs and dist.is_initialized():
            return self._gather(obj if self.global_rank == src else None)[src]  # type: ignore[return-value]
        return self.world.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """A collective: whether `decision` is true on every rank, or without `all` on any."""
        return (min if all else max)(self._gather(bool(decision)))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """A collective: every rank's `tensor`, reduced by `reduce_op`: mean, sum, max or min. `group` must be all."""
        if not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower().replace("avg", "mean")
        if not is_everyone(group) or name not in _REDUCTIONS:
            raise ConfigError("`strategy.reduce` takes reduce_op 'mean', 'sum', 'max' or 'min', over all ranks.")
        result = _REDUCTIONS[name](torch.stack(self._gather(tensor.detach().cpu()))).to(tensor.device)
        if self.trainer is not None and self.trainer.conventions.reduces_in_place and self.world_size > 1:
            with torch.inference_mode():  # behind autograd's back, as torch.distributed does it
                tensor.data.copy_(result)
        return result

    def all_gather(self, *args: Any, **kwargs: Any) -> Tensor:  # a released signature
        """A collective: every rank's tensor, stacked. `args` and `kwargs` are those of the module's `all_gather`."""
        return self._stack(*args, **kwargs)

    def _stack(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not is_everyone(group):
            raise ConfigError("`all_gather` works over all ranks, and takes no other `group`.")
        if self._between_runs:
            return torch.stack(self._gather(tensor.detach().cpu())).to(tensor.device)
        return self.trainer.gather_stacked(tensor, sync_grads)  # type: ignore[no-any-return]

    # The model and its optimisers.

    def connect(self, model: Any) -> None:
        """Give the Trainer `model` without a run, as for a `save_checkpoint` before any."""
        self.trainer._connect(model)

    def backward(self, closure_loss: Tensor, optimizer: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """A collective: `manual_backward` of `closure_loss`, with `args` and `kwargs`. `optimizer` is not used."""
        self.lightning_module.manual_backward(closure_loss, *args, **kwargs)
        return closure_loss

    def block_backward_sync(self) -> AbstractContextManager[None]:
        """A context that does nothing. Each `manual_backward` still averages, which sums to the same gradient."""
        return nullcontext()

    def teardown(self) -> None:
        """Do nothing, since each run cleans up after itself."""

    def batch_to_device(self, batch: T, device: torch.device | None = None, dataloader_idx: int = 0) -> T:
        """`batch` on `device`, by default this rank's, through the transfer hooks for `dataloader_idx`."""
        model, device = self.lightning_module, device or self.root_device
        if model is None:
            return tree.to_device(batch, device)  # type: ignore[no-any-return]
        return model._apply_batch_transfer_handler(batch, device, dataloader_idx)  # type: ignore[no-any-return]

    def setup_optimizers(self, trainer: Any) -> None:
        """Call `configure_optimizers` again, and let `trainer` go on with what it returns."""
        trainer.configure_optimizers_again()

    @property
    def _lightning_optimizers(self) -> list[Any]:
        return [self.trainer.built_optimizers().wrapper_of(own) for own in self.optimizers]

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Step `optimizer` with `closure` and `kwargs`. LightningOptimizer calls it under automatic optimisation."""
        return optimizer.step(closure=closure, **kwargs)

    # Checkpoints.

    @property
    def checkpoint_io(self) -> Any:
        """The Trainer's CheckpointIO plugin, or Lightning's default."""
        return self.trainer.storage.any_plugin()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """On rank 0, write the dict `checkpoint` to `filepath`, with the plugin's `storage_options`."""
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """The checkpoint at `checkpoint_path`. `weights_only` is that of `torch.load`."""
        return dict(self.trainer.storage.read(checkpoint_path, weights_only))

    def remove_checkpoint(self, filepath: Any) -> None:
        """On rank 0, delete `filepath`."""
        if self.is_global_zero:
            self.trainer.storage.remove(filepath)


def is_everyone(group: Any) -> bool:
    """Whether the process `group` holds all ranks. None stands for that group."""
    return group is None or group is dist.group.WORLD

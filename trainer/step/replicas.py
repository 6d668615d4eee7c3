"""Checks that the ranks hold the same model: by structure at the start, and by weights at intervals."""

import warnings
import zlib
from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.constraints import multipliers
from instep.strategies.checksums import checksum
from instep.strategies.distributed.world import World
from instep.strategies.errors import DivergenceError, listed
from instep.strategies.launch.transport import bytes_at
from instep.strategies.torch_compat import BatchNorm

_TAG = "the comparison of the replicas"


def make_equal(model: nn.Module, world: World) -> None:
    """A collective: compare the names and shapes in `model`, then give every rank the weights of rank 0."""
    if world.size == 1:
        return
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    frozen = {False: ", frozen", True: ""}
    own = {
        name: f"{tuple(t.shape)} {t.dtype}{frozen[t.requires_grad or not isinstance(t, nn.Parameter)]}"
        for name, t in tensors.items()
    }
    everyone = world.gather(own, _TAG)
    for rank, theirs in enumerate(everyone):
        for name in chain(everyone[0], theirs):
            if theirs.get(name) != everyone[0].get(name):
                raise DivergenceError(
                    f"The ranks built different models: `{name}` is {everyone[0].get(name, 'missing')} on rank 0 and "
                    f"{theirs.get(name, 'missing')} on rank {rank}. Build the model from values that all ranks share."
                )
    contents = world.gather({name: _contents(tensor) for name, tensor in tensors.items()}, _TAG)
    same = {name for name, own in contents[0].items() if own and all(other[name] == own for other in contents)}
    world.broadcast_tensors(tensors[name] for name in everyone[0] if name not in same)


def _contents(tensor: Tensor) -> tuple[int] | None:
    """A checksum of a CPU tensor. Equal tensors are not broadcast, so that ranks can keep sharing their pages."""
    is_plain = type(tensor.data) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return (zlib.crc32(bytes_at(tensor.data_ptr(), tensor.nbytes)),) if is_plain and tensor.is_contiguous() else None


def compare(model: nn.Module, world: World, step: int) -> None:
    """A collective: raise DivergenceError if the weights of `model` differ between ranks, naming `step`."""
    if world.size == 1:
        return
    tensors: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if not isinstance(p, DTensor)}
    tensors |= {f"{name}.multiplier": constraint.multiplier for name, constraint in multipliers.find(model).items()}
    everyone = world.gather({name: int(checksum(tensor)) for name, tensor in tensors.items()}, _TAG)
    for rank, theirs in enumerate(everyone):
        for name in everyone[0]:
            if theirs.get(name) != everyone[0][name]:
                raise DivergenceError(
                    f"`{name}` differs between rank 0 and rank {rank} at step {step}. Something changes weights, "
                    "gradients or the learning rate on some ranks only: look for code under `if rank == 0`, or for "
                    "a change in place that depends on a rank's own batch or noise."
                )


class Buffers:
    """Compares the buffers of `model` over `world`. Each rank's step changes its own, from its own share."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model = model
        self.world = world
        self._named: set[str] = set()

    def compare(self) -> list[Tensor]:
        """A collective: warn once of each buffer that differs. Returns those of them whose shape all ranks share."""
        if self.world.size == 1:
            return []
        buffers = dict(self.model.named_buffers())
        everyone = self.world.gather({name: (own.shape, int(checksum(own))) for name, own in buffers.items()}, _TAG)
        differing = [name for name in everyone[0] if any(own.get(name) != everyone[0][name] for own in everyone)]
        owners = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in differing if name in buffers}
        new = [name for name, owner in owners.items() if name not in self._named and not isinstance(owner, BatchNorm)]
        if new and self.world.rank == 0:
            warnings.warn(
                f"The step changes the buffer {listed(new)} from each rank's own share, so the ranks differ from each "
                "other and from one process. Evaluation and checkpoints use rank 0's. For the same values everywhere, "
                "update it from `self.global_mean` or `self.all_gather`.",
                stacklevel=1,
            )
        self._named.update(new)
        return [buffers[name] for name in differing if len({own.get(name, [None])[0] for own in everyone}) == 1]

    def make_equal(self) -> None:
        """A collective: `compare`, and give every rank the buffers of rank 0."""
        self.world.broadcast_tensors(self.compare())

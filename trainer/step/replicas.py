"""Checks that the ranks hold the same model: by structure at the start, and by weights at intervals."""

from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.constraints import multipliers
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, DivergenceError

_TAG = "the comparison of the replicas"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_equal(model: nn.Module, world: World) -> None:
    """A collective: compare the names and shapes in `model`, then give every rank the weights of rank 0."""
    if world.size == 1:
        return
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(
                f"`{name}` belongs to a lazy module, and has no shape yet. Run one batch through it first."
            )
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
    world.broadcast_tensors(tensors[name] for name in everyone[0])


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of the bits as integers, which no order of addition can change."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().view(_INTEGERS[real.element_size()]).sum(dtype=torch.int64).cpu()


def compare(model: nn.Module, world: World, step: int) -> None:
    """A collective: raise DivergenceError if the weights of `model` differ between ranks, naming `step`."""
    if world.size == 1:
        return
    tensors: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if not isinstance(p, DTensor)}
    tensors |= {f"{name}.multiplier": constraint.multiplier for name, constraint in multipliers.find(model).items()}
    everyone = world.gather({name: int(_checksum(tensor)) for name, tensor in tensors.items()}, _TAG)
    for rank, theirs in enumerate(everyone):
        for name in everyone[0]:
            if theirs.get(name) != everyone[0][name]:
                raise DivergenceError(
                    f"`{name}` differs between rank 0 and rank {rank} at step {step}. Something changes weights, "
                    "gradients or the learning rate on some ranks only: look for code under `if rank == 0`, or for "
                    "a change in place that depends on a rank's own batch or noise."
                )

"""Averaging gradients after the backward, with one all-reduce for each device and dtype."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

from . import torch_compat
from .distributed.world import World

EXACT_DTYPES = (torch.float32, torch.float64)  # control values are too coarse in half precision


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """The trainable parameters of `module` that get sparse gradients."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    return {m.weight for m in module.modules() if isinstance(m, tables) and m.sparse and m.weight.requires_grad}


def with_usage(control: Tensor, used: Sequence[bool]) -> Tensor:
    """`control`, followed by a 1 for each parameter that has a gradient on this rank."""
    return torch.cat([control, _as_tensor(tuple(used), control.dtype, control.device)])


@lru_cache(maxsize=8)
def _as_tensor(used: tuple[bool, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(used, dtype=dtype, device="cpu").to(device, non_blocking=True)


def drop_unused(world: World, parameters: Sequence[Tensor], used: Sequence[bool], averaged: Tensor) -> Tensor:
    """A collective: set `grad` to None on the parameters that no rank used, as a plain loop would leave it.

    Returns the control values.

    Args:
        world: The ranks.
        parameters: The parameters whose gradients were averaged.
        used: Whether each had a gradient on this rank.
        averaged: The result of `with_usage`, averaged over the ranks.
    """
    border = averaged.numel() - len(parameters)
    anywhere: Sequence[float] | None = used if world.size == 1 else None
    if anywhere is None and not averaged.is_cpu:
        anywhere = world.usage.on_any_rank(used, world.gather)
    if not all(used):  # otherwise there is nothing to learn, and reading would wait for the device
        with world.heartbeat.waiting_for_device:
            anywhere = averaged[border:].tolist() if anywhere is None else anywhere
        for parameter, share in zip(parameters, anywhere, strict=True):
            if not share:
                parameter.grad = None
    return averaged[:border]


def average(world: World, module: nn.Module, control: Tensor, others: Sequence[Tensor] = ()) -> Tensor:
    """A collective: average the gradients of `module` and `others` over `world`. Returns `control`, averaged."""
    if world.size == 1:
        return control
    control = average_dense(world, [p for p in (*module.parameters(), *others) if p.requires_grad], control)
    for table in sparse_parameters(module):
        table.grad = None if table.grad is None else table.grad.to_sparse(1)
    return control


def average_dense(world: World, parameters: Sequence[Tensor], control: Tensor) -> Tensor:
    """A collective: average the gradients of `parameters`, made dense, over `world`. Returns `control`, averaged."""
    used: list[bool] = []
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for p in parameters:
        used.append((gradient := p.grad) is not None)
        if gradient is None or gradient.is_sparse:
            p.grad = gradient = torch.zeros_like(p) if gradient is None else gradient.to_dense()
        groups[p.device, p.dtype].append(gradient)
    device, dtype = next((key for key in groups if key[1] in EXACT_DTYPES), (control.device, control.dtype))
    control = with_usage(control, used).to(device, dtype, non_blocking=device.type != "cpu")
    groups[device, dtype].append(control)
    for tensors in groups.values():
        flat = torch_compat.flatten(tensors)
        world.all_reduce(flat.div_(world.size))
        torch_compat.copy_from_flat(tensors, flat)
    return drop_unused(world, parameters, used, control)

"""Averaging gradients after the backward, with one all-reduce for each device and dtype."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .distributed.world import World

EXACT_DTYPES = (torch.float32, torch.float64)  # control values are too coarse in half precision


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """The trainable parameters of `module` that get sparse gradients."""
    tables = (nn.Embedding, nn.EmbeddingBag)
    return {m.weight for m in module.modules() if isinstance(m, tables) and m.sparse and m.weight.requires_grad}


def with_usage(control: Tensor, used: Sequence[bool]) -> Tensor:
    """`control`, followed by a 1 for each parameter that has a gradient on this rank."""
    return torch.cat([control, torch.tensor(used, dtype=control.dtype).to(control.device, non_blocking=True)])


def drop_unused(parameters: Sequence[Tensor], used: Sequence[bool], averaged: Tensor) -> Tensor:
    """Give None back to the parameters that no rank used, as a plain loop would have it. Returns the control values.

    Args:
        parameters: Those that were averaged.
        used: Whether each had a gradient on this rank.
        averaged: The result of `with_usage`, averaged over the ranks.
    """
    border = len(averaged) - len(parameters)
    control, usage = averaged[:border], averaged[border:]
    if not all(used):  # otherwise there is nothing to learn, and reading would wait for the device
        for parameter, share in zip(parameters, usage.tolist(), strict=True):
            if not share:
                parameter.grad = None
    return control


def average(world: World, module: nn.Module, control: Tensor, others: Sequence[Tensor] = ()) -> Tensor:
    """A collective: average the gradients of `module` and `others` over `world`. Returns `control`, averaged."""
    if world.size == 1:
        return control
    parameters = [p for p in (*module.parameters(), *others) if p.requires_grad]
    used = [p.grad is not None for p in parameters]
    control = with_usage(control, used)
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for p in parameters:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        groups[p.device, p.dtype].append(p.grad)
    device, dtype = next((key for key in groups if key[1] in EXACT_DTYPES), (control.device, control.dtype))
    control = control.to(device, dtype)
    groups[device, dtype].append(control)
    for tensors in groups.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(world.size)
        world.all_reduce(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))
    for table in sparse_parameters(module):
        assert table.grad is not None
        table.grad = table.grad.to_sparse(1)
    return drop_unused(parameters, used, control)

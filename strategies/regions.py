"""Where a rank's shard lies in the whole tensor, and conversions between shard and whole, on any mesh."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Region = tuple[slice, ...]
"""A box in a tensor: a start and a stop on each axis."""


def everything(tensor: Tensor) -> Region:
    """The region that covers `tensor`."""
    return tuple(slice(0, size) for size in tensor.shape)


def sizes_of(region: Region) -> tuple[int, ...]:
    """The shape of `region`."""
    return tuple(axis.stop - axis.start for axis in region)


def local(tensor: Any) -> Tensor:
    """This rank's values of `tensor`, which may be a shard. Writing to them leaves version counters alone."""
    values: Tensor = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).data
    return values


def is_partial(value: object) -> bool:
    """Whether `value` is this rank's term of a sum or a norm over shards."""
    return isinstance(value, DTensor) and any(own.is_partial() for own in value.placements)


def _cuts(shard: DTensor) -> list[tuple[int, int]]:
    """The (mesh axis, tensor axis) pairs along which `shard` is split. Tensor parallelism comes before FSDP."""
    cuts = [(number, own.dim) for number, own in enumerate(shard.placements) if hasattr(own, "dim")]
    return sorted(cuts, key=lambda cut: hasattr(shard.placements[cut[0]], "split_factor"))


def region_of(tensor: Tensor) -> Region:
    """Where this rank's values of `tensor` lie in the whole."""
    if not isinstance(tensor, DTensor):
        return everything(tensor)
    mesh = tensor.device_mesh
    return _region_at(tensor.shape, _cuts(tensor), mesh.shape, mesh.get_coordinate() or ())


def _region_at(shape: Sequence[int], cuts: list[tuple[int, int]], mesh: Sequence[int], at: Sequence[int]) -> Region:
    region = [slice(0, size) for size in shape]
    for number, axis in cuts:
        start, stop, place = region[axis].start, region[axis].stop, at[number]
        each = -(-(stop - start) // mesh[number])
        region[axis] = slice(min(start + place * each, stop), min(start + (place + 1) * each, stop))
    return tuple(region)


def holders(tensor: Tensor, turn: int, only: int | None = None) -> dict[int, Region]:
    """Ranks that between them hold each value of `tensor` once, with their regions. All ranks come to the same answer.

    Where there are several copies, `turn` chooses one. Pass this rank's number as `only` to get just its own entry.
    """
    if not isinstance(tensor, DTensor):
        return {} if only else {0: everything(tensor)}
    mesh, cuts = tensor.device_mesh, _cuts(tensor)
    ranks, cutting = mesh.mesh.numpy(), dict(cuts)
    if ranks.min():  # another group of ranks has a copy of it all, and rank 0 is in that
        return {}
    axes = [range(size) if number in cutting else [turn % size] for number, size in enumerate(ranks.shape)]
    if only is not None:
        axes = [[place] * (place in own) for place, own in zip(mesh.get_coordinate() or (), axes, strict=True)]
    found = {int(ranks[at]): _region_at(tensor.shape, cuts, ranks.shape, at) for at in product(*axes)}
    return {rank: region for rank, region in found.items() if all(sizes_of(region))}


def copies_of(tensor: Tensor, ranks: int) -> int:
    """How many of the job's `ranks` hold the same values of `tensor` as this one."""
    cuts = _cuts(tensor) if isinstance(tensor, DTensor) else []
    return ranks // math.prod(tensor.device_mesh.size(number) for number, _ in cuts)  # type: ignore[attr-defined]


def as_shard(values: Tensor, like: Tensor) -> Tensor:
    """Wrap `values` as this rank's shard of a tensor with the layout of `like`. They stay on their device."""
    if not isinstance(like, DTensor):
        return values
    spec = like._spec
    spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=values.dtype))  # type: ignore[union-attr]
    return DTensor(values, spec, requires_grad=False)


def shard_of(whole: Tensor, like: Tensor) -> Tensor:
    """A copy of this rank's part of `whole`, with the layout and device of `like`. Only that part is read."""
    part = whole.detach()[region_of(like)]
    return as_shard(part.to(local(like).device, memory_format=torch.contiguous_format, copy=True), like)


def whole_of(tensor: Tensor) -> Tensor:
    """A collective, if `tensor` is a shard: all of it, on the device of its mesh."""
    if not isinstance(tensor, DTensor):
        return tensor
    if is_partial(tensor):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined,no-any-return]
    mesh, values = tensor.device_mesh, local(tensor).to(tensor.device_mesh.device_type)
    cuts, sizes, before = _cuts(tensor), list(tensor.shape), []
    for number, axis in cuts:
        each = -(-sizes[axis] // mesh.size(number))
        before.append((sizes[axis], each))
        sizes[axis] = max(0, min(each, sizes[axis] - each * mesh.get_local_rank(number)))
    for (number, axis), (size, each) in reversed(list(zip(cuts, before, strict=True))):
        rows = values.movedim(axis, 0)
        joined = rows.new_zeros(mesh.size(number), each, *rows.shape[1:])
        own = joined[mesh.get_local_rank(number)]
        own[: len(rows)] = rows
        torch.distributed.all_gather(list(joined), own.clone(), mesh.get_group(number))
        values = joined.flatten(0, 1)[:size].movedim(0, axis)
    return values.clone(memory_format=torch.contiguous_format)

"""Gathers shards into whole tensors on the host, one at a time, so that no process holds several in memory."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import mapped, regions, tree
from .distributed.world import World

T = TypeVar("T")

_TAG = "the gathering of shards"


def gather(shards: Sequence[Tensor], world: World, everywhere: bool, always_mapped: bool = False) -> list[Tensor]:
    """A collective: the whole of each of `shards`. Unless they are small, they are mapped from one file per machine.

    Args:
        shards: The same on every rank, in the same order.
        world: The ranks.
        everywhere: Whether every rank needs them. Otherwise all but rank 0 get tensors on `meta`.
        always_mapped: Use a file even for small ones.
    """
    keeps = everywhere or world.rank == 0
    if not shards or (mapped.is_small(shards) and not always_mapped):
        return _in_memory(shards, world, keeps)
    writes = keeps and world.local_rank == 0
    path = mapped.create(shards, world.folder) if writes else ""
    paths = world.gather((world.node_rank, path), _TAG)
    on_disk = all(own is not None for _, own in paths)
    own_path = next((own for node, own in paths if own and node == world.node_rank), "")
    target = mapped.MappedFile(own_path, private=False) if on_disk and writes else None
    source = mapped.MappedFile(own_path, private=True) if on_disk and everywhere else target
    world.gather(None, _TAG)
    if path:
        os.unlink(path)
    if not on_disk:
        return _in_memory(shards, world, keeps)
    copies = None if target is None else target.tensors(shards)
    for number, shard in enumerate(shards):
        whole = _whole(shard, world)
        if copies is not None:
            copies[number].copy_(whole)
    world.gather(None, _TAG)
    return list(map(_on_meta, shards)) if source is None else source.tensors(shards)


def _in_memory(shards: Sequence[Tensor], world: World, keeps: bool) -> list[Tensor]:
    return [whole.cpu() if keeps else _on_meta(whole) for whole in (_whole(own, world) for own in shards)]


def _whole(shard: Tensor, world: World) -> Tensor:
    world.heartbeat.count_collective()
    with world.heartbeat.waiting, torch.no_grad():
        return regions.whole_of(shard)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """A key for `tensor` that is equal for the state dict entries of one tied weight."""
    if type(tensor) not in (Tensor, nn.Parameter, DTensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return (id(tensor),)
    values = regions.local(tensor)
    where = values.untyped_storage(), values.storage_offset(), values.stride()
    return *where, tensor.shape, tensor.dtype, values.is_conj(), values.is_neg()


def with_wholes(state: T, world: World, everywhere: bool, always_mapped: bool = False) -> T:
    """A collective of `world`: `state`, with its shards made whole. `everywhere` and `always_mapped` go to `gather`."""
    found = {identity(own): own for _, own in tree.places(state) if isinstance(own, DTensor)}
    wholes = dict(zip(found, gather(list(found.values()), world, everywhere, always_mapped), strict=True))
    return tree.replaced(state, lambda _, own: wholes[identity(own)] if isinstance(own, DTensor) else own)

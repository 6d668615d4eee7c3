"""Copies of a user's loader with another sampler: one that is a rank's own, or one that does not shuffle."""

import copy
import warnings
from collections.abc import Iterator
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from instep.core.rng import Key, generators_kept, seed_generators, seed_host
from instep.strategies.distributed.mesh import Mesh

from .order import CHUNK, distributed_sampler, rebound, set_epoch

_HOST = [torch.device("cpu")]


class Dealt:
    """A sampler that gives this rank of `mesh` every n-th item of `drawn`, seeded by `key`. It never pads."""

    def __init__(self, drawn: Any, key: Key, mesh: Mesh) -> None:
        self._drawn, self._key = drawn, key
        self._rank, self._ranks = mesh.data_rank, mesh.data_size

    def __getattr__(self, name: str) -> Any:
        if name not in ("batch_size", "drop_last"):
            raise AttributeError(name)
        return getattr(self._drawn, name)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of `epoch`."""
        self._key = (*self._key[:-1], epoch)
        set_epoch(self._drawn, epoch)

    def __len__(self) -> int:
        return len(range(self._rank, len(self._drawn), self._ranks))

    def __iter__(self) -> Iterator[Any]:
        seed_generators(SimpleNamespace(sampler=self._drawn), self._key)
        items = (item for item in self._drawn)
        for chunk in count():
            with generators_kept(_HOST):
                seed_host((*self._key, chunk))
                drawn = list(islice(items, CHUNK * self._ranks))
            yield from drawn[self._rank :: self._ranks]
            if len(drawn) < CHUNK * self._ranks:
                return


def is_map_style(loader: Any) -> bool:
    """Whether `loader` is a DataLoader, of any subclass, over a data set with indices."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _with(loader: Any, **samplers: Any) -> Any:
    loader = copy.copy(loader)
    vars(loader).update(samplers)  # a DataLoader refuses to have them assigned
    return loader


def for_rank(loader: Any, mesh: Mesh) -> Any:
    """A copy of `loader` whose DistributedSampler belongs to this rank of `mesh`."""
    held = {name: getattr(loader, name, None) for name in ("sampler", "batch_sampler")}
    held = {name: own for name, own in held.items() if distributed_sampler(own) is not None}
    return _with(loader, **{name: rebound(own, mesh.data_rank, mesh.data_size) for name, own in held.items()})


def dealt(loader: Any, key: Key, mesh: Mesh) -> Any:
    """A copy of the map-style `loader` that gives each rank of `mesh` different batches, ordered by `key`."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return _with(loader, **{name: Dealt(getattr(loader, name), (*key, 0), mesh)})


def unshuffled(loader: Any) -> Any:
    """For `overfit_batches`: `loader`, or a copy of it that gives the same batches in each epoch."""
    if not is_map_style(loader):
        return loader
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    outer, in_order = copy.copy(getattr(loader, name)), SequentialSampler(loader.dataset)
    if hasattr(outer, "sampler"):
        outer.sampler = in_order
        return _with(loader, **{"sampler": in_order, name: outer})
    if name == "sampler" and type(outer).__module__.startswith("torch."):
        return _with(loader, sampler=in_order)
    warnings.warn(
        f"overfit_batches cannot turn off the shuffling of a {type(outer).__name__}. If it shuffles, each epoch takes "
        "other batches.",
        stacklevel=1,
    )
    return loader

"""Checks a loader, or a list or dict of them, and chooses the source that shares it out among the ranks."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from instep.core import lightning_compat
from instep.core.rng import Key
from instep.strategies import tree
from instep.strategies.errors import ConfigError

from . import samplers
from .combine import CYCLE, IN_TURN
from .indexed import IndexedSource
from .order import distributed_sampler, length_of
from .share import Sharing, Source
from .streams import StreamSource


@dataclass
class DistributedLoader:
    """A loader as the ranks read it: a source of shares, and how many of its batches a pass takes."""

    source: Source
    limit_setting: int | float
    """The stage's `limit_*_batches`: a count or a fraction."""

    @property
    def limit(self) -> int | None:
        """The number of batches after which a pass stops, or None if it takes them all."""
        if isinstance(self.limit_setting, int):
            return self.limit_setting
        whole = self.limit_setting == 1.0 or self.source.length is None
        return None if whole else int((self.source.length or 0) * self.limit_setting)

    @property
    def length(self) -> int | float:
        """The number of batches in a pass. Infinite where that is unknown."""
        return min(n for n in (self.source.length, self.limit, math.inf) if n is not None)

    def check_limit(self, stage: str) -> None:
        """Refuse a fraction that gives no count of batches. `stage` is for the message."""
        fraction, length = self.limit_setting, self.source.length
        if isinstance(fraction, int) or fraction == 1.0:
            return
        if length is None:
            raise ConfigError(
                f"limit_{stage}_batches={fraction} is a fraction, but the loader has no length. Give a count."
            )
        if length and not self.limit:
            raise ConfigError(
                f"limit_{stage}_batches={fraction} of {length} batches rounds to 0. Use at least {1 / length:.3g}."
            )


def _is_collection(value: Any) -> bool:
    """Whether a container holds loaders, and not batches."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return False
    return isinstance(value, Mapping) or all(map(_holds_loaders, value))


def _holds_loaders(item: Any) -> bool:
    """Whether an `item` of a list is a loader, or a container of them."""
    if isinstance(item, list | tuple):
        return _is_collection(item)
    if isinstance(item, Mapping):  # most are batches
        return any(isinstance(own, DataLoader) for own in tree.leaves(item))
    return isinstance(item, Iterable) and not isinstance(item, Tensor | str) and not hasattr(item, "shape")


def flatten(given: Any, stage: str, skips_empty: bool) -> tuple[list[Any], Callable[[list[Any]], Any], str]:
    """The loaders in `given`, checked; a function that puts their batches into the same structure; and their mode.

    With `skips_empty`, an empty loader gives a warning instead of an error, unless `stage` is "train".
    """
    given, mode = lightning_compat.uncombined(given)
    if stage == "train" and mode == IN_TURN:
        raise ConfigError(
            "`training_step` gets no `dataloader_idx`, so a CombinedLoader for training cannot be 'sequential', here "
            "as in Lightning. Use another mode, or a ConcatDataset."
        )
    loaders: list[Any] = []

    def visit(node: Any) -> Callable[[list[Any]], Any]:
        if not _is_collection(node):
            position = len(loaders)
            loaders.append(node)
            return lambda batches: batches[position]
        makers = {key: visit(part) for key, part in (tree.children(node) or {}).items()}
        return lambda batches: tree.rebuild(node, {key: make(batches) for key, make in makers.items()})

    has_none = stage != "train" and isinstance(given, Mapping | list | tuple) and not given
    join = list if has_none else visit(given)
    for number, loader in enumerate(loaders):
        _check(
            loader, f"The {stage} loader" + (f" {number}" if len(loaders) > 1 else ""), skips_empty and stage != "train"
        )
    return loaders, join, mode or (CYCLE if stage == "train" else IN_TURN)


def _check(loader: Any, name: str, may_be_empty: bool) -> None:
    if not hasattr(loader, "__iter__") or (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)):
        fix = "Wrap it in a DataLoader." if isinstance(loader, Dataset) else "Pass or return a DataLoader."
        raise ConfigError(f"{name} is a {type(loader).__name__}, not an iterable of batches. {fix}")
    if _is_indexed(loader) and length_of(loader) == 0:
        samples = length_of(loader.dataset)
        cause = f"drop_last=True drops all {samples} samples. Lower batch_size." if samples else "check its data set."
        if not may_be_empty:
            raise ConfigError(f"{name} is empty: {cause}")
        warnings.warn(f"{name} is empty, so it is left out: {cause}", stacklevel=1)


def _is_indexed(loader: Any) -> bool:
    stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return stock and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _is_per_rank(loader: Any) -> bool:
    """Whether `loader` has a DistributedSampler whose split cannot be reproduced, so each rank must run its own."""
    sampler = distributed_sampler(getattr(loader, "batch_sampler", None)) or distributed_sampler(loader)
    return sampler is not None and not (_is_indexed(loader) and type(sampler).__iter__ is DistributedSampler.__iter__)


def _as_ranks_own(loader: Any, key: Key, sharing: Sharing) -> Any:
    """`loader`, or a copy whose sampler gives this rank's part, for when each rank reads its own stream."""
    if _is_per_rank(loader):
        return samplers.for_rank(loader, sharing.world.mesh)
    deals = sharing.conventions.shards_samplers and not sharing.split and samplers.is_map_style(loader)
    return samplers.dealt(loader, key, sharing.world.mesh) if deals else loader


def distribute(given: Any, stage: str, sharing: Sharing, limit: int | float) -> list[DistributedLoader]:
    """Wrap the loaders in `given`, without communicating. Those that are read side by side become one.

    Args:
        given: A loader, or a list or dict of them.
        stage: "train", "val", "test" or "predict".
        sharing: How the batches are dealt out.
        limit: The stage's `limit_*_batches`.
    """
    loaders, join, mode = flatten(given, stage, sharing.conventions.skips_empty)
    loaders = list(map(samplers.unshuffled, loaders)) if sharing.unshuffled else loaders
    groups = [([loader], lambda own: own[0]) for loader in loaders] if mode == IN_TURN else [(loaders, join)]
    distributed = []
    for number, (group, join) in enumerate(groups):
        key = (sharing.seeder.seed, stage, number)
        source: Source
        several = sharing.world.mesh.data_size > 1
        per_rank = several and (sharing.own_loaders or any(map(_is_per_rank, group)))
        if all(map(_is_indexed, group)) and not per_rank:
            source = IndexedSource(group, join, key, sharing, mode)
        else:
            if several and not sharing.own_loaders:
                group = [_as_ranks_own(loader, (*key, place), sharing) for place, loader in enumerate(group)]
            source = StreamSource(group, join, key, sharing, per_rank or not sharing.split, mode)
        distributed.append(DistributedLoader(source, limit))
    return distributed if stage == "train" or any(own.source.length != 0 for own in distributed) else []

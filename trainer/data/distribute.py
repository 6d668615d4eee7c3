"""Checks a loader, or a list or dict of them, and chooses the source that shares it out among the ranks."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from instep.core import lightning_compat
from instep.strategies import tree
from instep.strategies.errors import ConfigError

from .indexed import IndexedSource
from .order import distributed_sampler, length_of, rebound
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
        """The batches after which a pass stops, if it does not take them all."""
        if isinstance(self.limit_setting, int):
            return self.limit_setting
        whole = self.limit_setting == 1.0 or self.source.length is None
        return None if whole else int((self.source.length or 0) * self.limit_setting)

    @property
    def length(self) -> int | float:
        """The batches of a pass. Infinite where that is unknown."""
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
        if not self.limit:
            raise ConfigError(
                f"limit_{stage}_batches={fraction} of {length} batches is none. Use at least {1 / length:.3g}."
            )


def _is_collection(value: Any) -> bool:
    """Whether a container holds loaders, and not batches."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return False
    parts = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping) or all(
        _is_collection(part) if isinstance(part, list | tuple) else _is_loader(part) for part in parts
    )


def _is_loader(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Mapping | Tensor | str) and not hasattr(value, "shape")


def flatten(given: Any, stage: str) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The loaders in `given`, checked, and a function that puts their batches into the same structure."""
    given = lightning_compat.uncombined(given, "max_size_cycle" if stage == "train" else "sequential")
    loaders: list[Any] = []

    def visit(node: Any) -> Callable[[list[Any]], Any]:
        if not _is_collection(node):
            position = len(loaders)
            loaders.append(node)
            return lambda batches: batches[position]
        makers = {key: visit(part) for key, part in (tree.children(node) or {}).items()}
        return lambda batches: tree.rebuild(node, {key: make(batches) for key, make in makers.items()})

    join = visit(given)
    for number, loader in enumerate(loaders):
        _check(loader, f"The {stage} loader" + (f" {number}" if len(loaders) > 1 else ""))
    return loaders, join


def _check(loader: Any, name: str) -> None:
    if not hasattr(loader, "__iter__") or (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)):
        fix = "Wrap it in a DataLoader." if isinstance(loader, Dataset) else "Pass or return a DataLoader."
        raise ConfigError(f"{name} is a {type(loader).__name__}, not an iterable of batches. {fix}")
    if _is_indexed(loader) and length_of(loader) == 0:
        samples = length_of(loader.dataset)
        cause = f"drop_last=True drops all {samples} samples. Lower batch_size." if samples else "check its data set."
        raise ConfigError(f"{name} is empty: {cause}")


def _is_indexed(loader: Any) -> bool:
    stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return stock and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _is_per_rank(loader: Any) -> bool:
    """Whether only the loader's own DistributedSampler knows how it deals out the samples."""
    sampler = distributed_sampler(getattr(loader, "batch_sampler", None)) or distributed_sampler(loader)
    return sampler is not None and not (_is_indexed(loader) and type(sampler).__iter__ is DistributedSampler.__iter__)


def _for_rank(loader: Any, sharing: Sharing) -> Any:
    loader, mesh = copy.copy(loader), sharing.world.mesh
    for name in ("sampler", "batch_sampler"):
        if distributed_sampler(getattr(loader, name, None)) is not None:
            vars(loader)[name] = rebound(getattr(loader, name), mesh.data_rank, mesh.data_size)
    return loader


def distribute(given: Any, stage: str, sharing: Sharing, limit: int | float) -> list[DistributedLoader]:
    """Wrap the loaders in `given`, without communicating. Those for training are read side by side, as one.

    Args:
        given: A loader, or a list or dict of them.
        stage: "train", "val", "test" or "predict".
        sharing: How the batches are dealt out.
        limit: The stage's `limit_*_batches`.
    """
    loaders, join = flatten(given, stage)
    groups = [(loaders, join)] if stage == "train" else [([loader], lambda own: own[0]) for loader in loaders]
    distributed = []
    for number, (group, join) in enumerate(groups):
        key = (sharing.seeder.seed, stage, number)
        source: Source
        several = sharing.world.mesh.data_size > 1
        per_rank = several and (sharing.own_loaders or any(map(_is_per_rank, group)))
        if all(map(_is_indexed, group)) and not per_rank:
            source = IndexedSource(group, join, key, sharing)
        else:
            if per_rank and not sharing.own_loaders:
                group = [_for_rank(loader, sharing) if _is_per_rank(loader) else loader for loader in group]
            source = StreamSource(group, join, key, sharing, own=per_rank or not sharing.split)
        distributed.append(DistributedLoader(source, limit))
    return distributed

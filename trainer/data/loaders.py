"""From what the user passed, or a `*_dataloader` hook returned, to sources."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from .batches import rebuild
from .indexed import IndexedSource
from .order import distributed_sampler, length_of, rebound
from .share import Sharing, Source
from .streams import StreamSource


@dataclass
class DistributedLoader:
    """A source, and how many of its batches a pass takes."""

    source: Source
    limit: int | None

    @property
    def length(self) -> int | float:
        return min(n for n in (self.source.length, self.limit, float("inf")) if n is not None)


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
        makers = {key: visit(part) for key, part in (node.items() if isinstance(node, Mapping) else enumerate(node))}
        return lambda batches: rebuild(node, {key: make(batches) for key, make in makers.items()})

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
    loader = copy.copy(loader)
    for name in ("sampler", "batch_sampler"):
        if distributed_sampler(getattr(loader, name, None)) is not None:
            vars(loader)[name] = rebound(getattr(loader, name), sharing.world.rank, sharing.world.size)
    return loader


def open_feeds(given: Any, stage: str, sharing: Sharing, limit: int | float) -> list[DistributedLoader]:
    """Training loaders are read side by side, as one feed. Others are read in turn, a feed each."""
    loaders, join = flatten(given, stage)
    groups = [(loaders, join)] if stage == "train" else [([loader], lambda own: own[0]) for loader in loaders]
    feeds = []
    for number, (group, join) in enumerate(groups):
        key = (sharing.seed, stage, number)
        source: Source
        several = sharing.world.size > 1
        per_rank = several and (sharing.own_loaders or any(map(_is_per_rank, group)))
        if all(map(_is_indexed, group)) and not per_rank:
            source = IndexedSource(group, join, key, sharing)
        else:
            if per_rank and not sharing.own_loaders:
                group = [_for_rank(loader, sharing) if _is_per_rank(loader) else loader for loader in group]
            source = StreamSource(group, join, key, sharing, own=per_rank or not sharing.split)
        feeds.append(DistributedLoader(source, _count(limit, source.length, stage)))
    return feeds


def _count(limit: int | float, length: int | None, stage: str) -> int | None:
    if isinstance(limit, int):
        return limit
    if limit == 1.0:
        return None
    if length is None:
        raise ConfigError(f"limit_{stage}_batches={limit} is a fraction, but the loader has no length. Give a count.")
    if int(length * limit) == 0:
        raise ConfigError(f"limit_{stage}_batches={limit} of {length} batches is none. Use at least {1 / length:.3g}.")
    return int(length * limit)

"""A rank's share of a global batch, and the arithmetic that cuts it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from instep.strategies.distributed.world import World

Rows = tuple[int, ...]
"""A batch's samples from each of its loaders. There are several only for a dict or list of training loaders."""


def bounds(count: int, parts: int) -> list[int]:
    """The borders of `parts` contiguous runs that differ by at most one, the longer ones first."""
    size, longer = divmod(count, parts)
    return [part * size + min(part, longer) for part in range(parts + 1)]


def cut(rows: Rows, parts: int) -> list[list[int]]:
    """The borders of `parts` runs within each loader's samples.

    Every run takes the same fraction of each loader, so that one weight is right for all the terms of a
    loss. Sizes with no common divisor therefore stay whole.
    """
    units = math.gcd(*rows)
    borders = bounds(units, parts)
    return [[border * (count // units if units else 0) for border in borders] for count in rows]


@dataclass(slots=True)
class Share:
    batch: Any
    """With no samples of its own, this is another rank's share, to stand in where something must run."""
    rows: Rows
    sizes: Sequence[int]
    """The samples of every rank."""
    size: int
    index: int
    last: bool
    samples: Sequence[Any] | None = None
    """Their indices in the data set, if it has indices."""
    stream_state: Any = None
    on_device: bool = False


@dataclass(frozen=True)
class Sharing:
    world: World
    seed: int
    replicas: int = 1
    """In each rank."""
    split: bool = True
    own_loaders: bool = False
    """`use_distributed_sampler=False`: each rank's loader is its own share already."""
    whole: bool = False
    """For prediction: batches are dealt out whole."""
    pin: bool = False


class Source(Protocol):
    length: int | None
    """Global batches in a pass, if known."""
    batch_size: int | None
    """Of a full global batch, if known."""
    splits: bool
    """Whether a batch of the loader is cut up among the ranks, and is not one replica's already."""

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        state: Any = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        """The shares from batch `start` up to `limit`. `state` is the `stream_state` of the share before it."""

    def confirm(self) -> None:
        """A collective, after a pass of whole batches: check that all ranks read the same ones."""

    def fingerprint(self) -> str:
        """A digest of part of the data, which tells it from other data."""

    def close(self) -> None: ...

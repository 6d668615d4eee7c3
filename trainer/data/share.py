"""A rank's share of a global batch, and the arithmetic that cuts it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from instep.core.conventions import INSTEPS, Conventions
from instep.core.seeder import Seeder
from instep.strategies.distributed.world import World

from .bookmark import Bookmark, Place

Rows = tuple[int, ...]
"""How many samples a batch has from each of its loaders. Only a dict or list of training loaders gives several."""


def bounds(count: int, parts: int) -> list[int]:
    """The borders that cut `count` items into `parts` slices. Lengths differ by at most one, longer ones first."""
    size, longer = divmod(count, parts)
    return [part * size + min(part, longer) for part in range(parts + 1)]


def cut(rows: Rows, parts: int) -> list[list[int]]:
    """For each loader, the borders that cut its `rows` into `parts` slices.

    Every slice takes the same fraction of each loader, so that one weight is right for all the terms of a
    loss. Sizes with no common divisor therefore stay whole.
    """
    units = math.gcd(*rows)
    borders = bounds(units, parts)
    return [[border * (count // units if units else 0) for border in borders] for count in rows]


@dataclass(slots=True)
class Share:
    """A rank's part of one global batch."""

    batch: Any
    """The collated samples. If `size` is 0 they are another share's, for use as a dummy batch."""
    rows: Rows
    """How many samples `batch` holds."""
    sizes: Sequence[int]
    """How many samples each share of the global batch has, by data rank."""
    size: int
    """This share's entry in `sizes`."""
    index: int
    """The global batch's number in its epoch."""
    last: bool
    samples: Sequence[Any] | None = None
    """The samples' indices in the data set, if it has indices."""
    stream_state: Any = None
    on_device: bool = False
    bookmark: Callable[[], Bookmark] | None = None
    """Builds the bookmark for the position after this share."""
    loaded: Any = None
    """Once it is `on_device`: the batch as it was loaded."""
    copies: Callable[[Sequence[int]], Any] | None = None
    """`Reader.copies` for its samples, if it comes from one map-style loader."""


@dataclass(frozen=True)
class Sharing:
    """How a loader's batches are dealt out."""

    world: World
    seeder: Seeder
    find_generators: Callable[[Any, Any], list[tuple[Any, int]]]
    """`HeldGenerators.find`."""
    replicas: int = 1
    """The number of model replicas in each rank."""
    split: bool = True
    """`split_batches`: a loader's batch is the global batch, and not one replica's."""
    own_loaders: bool = False
    """`use_distributed_sampler=False`: each rank's loader is its own share already."""
    conventions: Conventions = INSTEPS
    unshuffled: bool = False
    """Whether shuffling is turned off, for `overfit_batches`."""
    whole: bool = False
    """For prediction: batches are dealt out whole."""
    pin: bool = False
    """Whether pinned memory is of use, because the batches go to an accelerator."""


class Source(Protocol):
    """Turns the user's loader into this rank's shares."""

    splits: bool
    """Whether a batch of the loader is cut up among the ranks, and is not one replica's already."""

    @property
    def length(self) -> int | None:
        """Global batches in a pass over the data as it is now, if known."""

    @property
    def batch_size(self) -> int | None:
        """The size of a full global batch, if known."""

    def can_start_again(self) -> bool:
        """Whether a pass that is begun and abandoned leaves the next one as it would have been."""

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        place: Place | None = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        """A collective: one pass over the data, which all ranks read together.

        Args:
            epoch: Seeds the order and the augmentation.
            start: The first batch to give.
            limit: The batch at which to stop.
            place: Where an earlier run left off. A warning says if the pass cannot go on from exactly there.
            wanted: Given a batch's index, whether to load it.
        """

    def agree_on_length(self) -> None:
        """A collective, before the first pass: set `length`, if it depends on the other ranks' loaders."""

    def confirm(self) -> None:
        """A collective, after a pass of whole batches: check that all ranks read the same ones."""

    def fingerprint(self) -> str:
        """A collective: a digest of part of the data, which identifies it in prediction folders of version 1."""

    def close(self) -> None:
        """End the loader's workers."""

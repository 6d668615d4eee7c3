"""Counts the rows of a collated batch. A collate function may drop samples, or make several rows of each."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from instep.core.rng import generators_kept
from instep.strategies import tree

from .batches import count_rows, digest

Place = tuple[Any, ...]
_OPENED_ITEMS = 16


class CountingCollate:
    """Calls `collate`, and returns the batch with its count of rows.

    A first dimension need not hold rows: it may be time, or a constant's length. So the first time that it differs from
    the count of samples, `collate` is tried on other counts, to see which part of a batch grows with them.

    With `checks_mixing`, set when ranks collate their own shares, it also tests once whether rows depend on each other.
    """

    def __init__(self, collate: Callable[[Any], Any], checks_mixing: bool = False) -> None:
        self.collate = collate
        self.tried = collate is default_collate
        self.checks_mixing = checks_mixing and not self.tried
        self.place: Place | None = None
        """The path, within a batch, of the array or list that has an item for each row."""

    def __call__(self, samples: Any) -> tuple[Any, int | None]:
        """The batch and its row count. The count is None if `samples` is not a list, as `__getitems__` allows."""
        batch = self.collate(samples)
        if not isinstance(samples, list):
            return batch, None
        if batch is None or (isinstance(batch, list | tuple | dict) and not batch):
            return batch, 0
        if self.checks_mixing and len(samples) > 1:
            self.checks_mixing = False
            self._warn_of_mixing(samples)
        if not self.tried and (rows := count_rows(batch)) not in (None, len(samples)):
            if rows == 0:
                return batch, 0
            self.tried, self.place = True, self._find_rows(batch, samples)
        shape = None if self.place is None else dict(_shapes(batch)).get(self.place)
        return batch, len(samples) if shape is None else shape[0]

    def _find_rows(self, batch: Any, samples: list[Any]) -> Place | None:
        shapes, doubled = dict(_shapes(batch)), self._try(samples + samples)
        growing = [
            place
            for place, shape in shapes.items()
            if place in doubled and doubled[place][0] > shape[0] and doubled[place][1:] == shape[1:]
        ]
        singles = [self._try([sample]) for sample in samples[:4]]
        by_sample = [place for place in growing if all(own.get(place, (0,))[0] <= 1 for own in singles)]
        return by_sample[0] if by_sample else min(growing, key=lambda place: shapes[place][0], default=None)

    def _warn_of_mixing(self, samples: list[Any]) -> None:
        """Warn if replacing one sample changes several rows. Row order is ignored, since some functions sort."""
        batches = map(self._collated, (samples, samples, [*samples[:-1], samples[0]]))
        for usual, again, other in zip(*map(tree.leaves, batches), strict=False):
            arrays = all(type(own) is Tensor and own.layout == torch.strided for own in (usual, again, other))
            if arrays and usual.shape == other.shape and usual.shape[:1] == (len(samples),) and usual.equal(again):
                lost = Counter(map(digest, usual)) - Counter(map(digest, other))
                if usual.is_floating_point() and lost.total() > 1:
                    name = getattr(self.collate, "__name__", type(self.collate).__name__)
                    warnings.warn(
                        f"The collate function `{name}` mixes samples, and each rank collates only its own share, so "
                        "the number of ranks changes the result. To get the result of one device, mix in the step, "
                        "after `self.all_gather`.",
                        stacklevel=1,
                    )
                    return

    def _try(self, samples: list[Any]) -> dict[Place, tuple[int, ...]]:
        return dict(_shapes(self._collated(samples)))

    def _collated(self, samples: list[Any]) -> Any:
        """The batch of copies of `samples`, or None if that fails."""
        with suppress(Exception), generators_kept([torch.device("cpu")]):
            return self.collate([tree.map_where(_is_array, _copy, own) for own in samples])
        return None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _copy(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()


def _shapes(node: Any, place: Place = ()) -> Iterator[tuple[Place, tuple[int, ...]]]:
    """The shape of each array in a batch, and the length of each list."""
    if isinstance(node, Tensor | np.ndarray):
        if node.ndim:
            yield place, tuple(node.shape)
        return
    if type(node) in (list, tuple):
        yield place, (len(node),)
        if len(node) > _OPENED_ITEMS:
            return
    for key, part in (tree.children(node) or {}).items():
        yield from _shapes(part, (*place, key))

"""Which axes of a draw hold the samples. Sizes alone cannot say, so two probes of different sizes are compared."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PROBES = ((0, 1, 0, 0), (0, 1, 1, 0, 0, 0))
"""Each probe's batch, as copies of samples 0 and 1. Neither sample's count is equal or in proportion in the two."""
GATHERED_COPIES = (2, 1)
"""In each probe, `all_gather` returns its rows so many times. So an axis of gathered rows is the one that shrinks."""

DATA_DEPENDENT = "its size is no fixed multiple of the number of samples, as after masking, packing or joining batches"
UNKNOWN_ORDER = "one axis holds several rows for each sample, in an order that cannot be seen"
REORDERED = "its rows are not in the order of the batch"
LOOP = "the number of such draws depends on the samples, as in a loop over them"

Where = tuple[Hashable, ...]
"""The lines of a draw's site, with its kind and its number of axes."""


class Axis(NamedTuple):
    """The axis `index` has `each` rows for every sample. Unfolded, it is (`outer`, samples, `each` / `outer`)."""

    index: int  # type: ignore[assignment]
    each: int = 1
    outer: int = 1
    gathered: bool = False
    """Whether the rows come from `all_gather`. All passes then have the same rows, so their order does not matter."""


class Layout(NamedTuple):
    """A draw's `axes` of samples. With none, and no `problem`, it is the same for all samples."""

    axes: tuple[Axis, ...] = ()
    problem: str | None = None
    """Why it cannot be tied to samples."""
    for_one: bool = False
    """Whether it holds only for a single sample, since the probes had no second one to show an order."""


def compare(first: Sequence[int], second: Sequence[int], values: Tensor | None, distinct: bool) -> Layout:
    """The layout of a draw whose shapes in the two probes were `first` and `second`.

    Args:
        first: The shape in the first probe.
        second: The shape in the second probe.
        values: What the noise is applied to in the second probe, if anything. It shows the order of the rows.
        distinct: Whether the probes had two samples, and not just one.
    """
    axes, (few, many) = [], map(len, PROBES)
    for index, (small, large) in enumerate(zip(first, second, strict=True)):
        if small == large:
            continue
        if small * many * GATHERED_COPIES[1] == large * few * GATHERED_COPIES[0]:
            axes.append(Axis(index, gathered=True))
        elif small % few or small * many != large * few:
            return Layout(problem=DATA_DEPENDENT)
        else:
            axes.append(Axis(index, small // few))
    if not distinct:
        return Layout(tuple(axes), for_one=any(axis.each > 1 for axis in axes))
    for number, axis in enumerate(axes):
        if axis.gathered:
            continue
        rows = values.movedim(axis.index, 0) if values is not None and values.ndim > axis.index else None
        rows = rows if rows is not None and len(rows) == second[axis.index] else None
        if axis.each == 1 and rows is not None and _reordered(_distances(rows, 1)):
            return Layout(tuple(axes), REORDERED)
        if axis.each > 1:
            orders = (outer for outer in range(1, axis.each + 1) if axis.each % outer == 0)
            outer = None if rows is None else next((own for own in orders if _in_order(_distances(rows, own))), None)
            if outer is None:
                return Layout(problem=UNKNOWN_ORDER)
            axes[number] = axis._replace(outer=outer)
    return Layout(tuple(axes))


def _distances(rows: Tensor, outer: int) -> Tensor:
    """The distances between the second probe's samples, if `rows` unfold with this `outer` count. The largest is 1."""
    rows = (rows.abs() if rows.is_complex() else rows).detach().float().nan_to_num(0, 0, 0)
    samples = rows.reshape(outer, len(PROBES[1]), -1).transpose(0, 1).flatten(1)
    distances = torch.stack([(samples - own).abs().sum(1) for own in samples]).cpu()
    return distances / distances.max()


def _in_order(distances: Tensor) -> bool:
    """Whether the copies of a sample are alike, and where the probe has put them."""
    order = torch.tensor(PROBES[1], device="cpu")
    return bool(((distances < 0.1) == (order[:, None] == order)).all())


def _reordered(distances: Tensor) -> bool:
    """Whether the rows are copies of two samples, but not in the order that the probe gave them."""
    copies = sorted(map(PROBES[1].count, PROBES[1]))
    return sorted((distances < 0.01).sum(1).tolist()) == copies and not _in_order(distances)


def guess(shape: Sequence[int], samples: int, batch: int) -> Layout:
    """Guess the layout of an unprobed draw from its `shape`: the first axis of size `samples`, or else `batch`."""
    own = [Axis(index) for index, size in enumerate(shape) if size == samples]
    return Layout(tuple(own or [Axis(index, gathered=True) for index, size in enumerate(shape) if size == batch])[:1])


class Layouts:
    """The layouts that a run's probes have found, by call site."""

    def __init__(self) -> None:
        self._known: dict[Where, dict[int, Layout]] = {}

    def learn(self, where: Where, number: int, layout: Layout) -> None:
        """Record the `layout` of the draw with this `number` among a pass's draws at `where`."""
        self._known.setdefault(where, {})[number] = layout

    def find(self, where: Where, number: int, samples: int) -> Layout | None:
        """The layout of the draw `number` at `where`, if one is known that holds for so many `samples`.

        A loop may draw more often than it did in the probe. Its later draws get the layout that the others share.
        """
        known = self._known.get(where, {})
        layout = known.get(number) or (known[min(known)] if len(set(known.values())) == 1 else None)
        return None if layout is None or (layout.for_one and samples > 1) else layout

"""Two small passes, on copies of two samples, that show how each draw of a step follows the number of samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from . import layouts
from .draws import Draw, Draws, Noise, Place, Probed
from .layouts import GATHERED_COPIES, PROBES, Layout, Layouts, Where
from .sites import Line
from .watcher import Watcher

_UNKEYED = "it is made in a way that instep does not know, such as in TorchScript, in C++ or under `vmap`"
_NOT_TORCH = "it follows the number of samples, and every share gets the same numbers. Draw it with torch"


class Probe(Draws):
    """The draws of one probe. The second, which follows `first`, works out their layouts as it goes.

    Args:
        place: The place of the real pass that is being probed.
        first: The first probe, if this is the second.
        watcher: Notices draws that bypass `KeyedNoise`.
    """

    def __init__(self, place: Place, first: "Probe | None", watcher: Watcher) -> None:
        self.distinct = place.rows[0] > 1
        self.order = [own * self.distinct for own in PROBES[first is not None]]
        super().__init__(place._replace(rows=(len(self.order),), counts=False), Layouts(), {}, lambda *_: None)
        self.first = first
        self.seen: dict[tuple[Where, int], tuple[Draw, Layout]] = {}
        self.finished = False
        self.watcher = watcher

    def noise(self, draw: Draw, token: int, values: Tensor | None) -> Noise:
        self.watcher.look(ours=True)
        return super().noise(draw, token, values)

    def layout(self, draw: Draw, values: Tensor | None) -> Layout:
        where, number = draw.call.where, draw.call.number
        earlier = None if self.first is None else self.first.seen.get((where, number))
        layout = Layout() if earlier is None else layouts.compare(earlier[0].shape, draw.shape, values, self.distinct)
        self.seen[where, number] = draw, layout
        return layout

    def samples_along(self, size: int, each: int) -> Sequence[int]:
        """The copies of a sample get the same noise, and so stay alike."""
        return self.order

    def teach(self, known: Layouts) -> Probed:
        """On the second probe: add the layouts that it has found to `known`, and return them."""
        assert self.first is not None
        counts = [Counter(where for where, _ in own.seen) for own in (self.first, self)]
        probed = {}
        for (where, number), (draw, layout) in (self.first.seen | self.seen).items():
            if 0 not in draw.shape:
                layout = layout if counts[0][where] == counts[1][where] else Layout(problem=layouts.LOOP)
                known.learn(where, number, layout)
                probed[draw.call.identity] = draw.call, layout
        return probed

    def unkeyed(self) -> Iterator[tuple[str, Line | None, str]]:
        """On the second probe: the kind, line and problem of each draw that bypassed `KeyedNoise`."""
        assert self.first is not None
        yield from (("a random draw", line, _UNKEYED) for line in self.watcher.unkeyed)
        for name, changes in self.watcher.changes.items():
            pairs = zip_longest(self.first.watcher.changes[name], changes)
            if differing := next((two or one for one, two in pairs if one != two), None):
                yield f"a draw from {name}", differing[0], _NOT_TORCH

    # The methods of `Statistics`. A probe communicates with no other rank.

    def samples(self) -> Tensor:
        return torch.tensor(float(len(self.order)))

    def total(self, vector: Tensor, label: str) -> Tensor:
        return vector

    def batch_total(self, vector: Tensor) -> Tensor:
        return vector

    def gather(self, rows: Tensor) -> Tensor:
        return torch.cat([rows] * GATHERED_COPIES[self.first is not None])

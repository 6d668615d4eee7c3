"""The random draws of one pass. A draw's key comes from the update and its call site, and a sample's from that."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from instep.data.share import Rows
from instep.strategies import tracing_compat
from instep.strategies.sharding.split import split

from . import bits, layouts, sites
from .bits import Words
from .layouts import Layout, Layouts, Where
from .sites import Line, Site

Identity = tuple[int, int]
"""Identifies a draw in a pass: its site's number, in order of first use, and how often that site has drawn before.

So a loop over a sequence, whose length follows a share's padding, does not shift the draws after it.
"""

ATTENTION = "attention dropout"
OWN_GENERATOR = "a draw from a `torch.Generator`"
ACROSS_LAST_AXIS = ("`randperm`", "`multinomial`")
_BETWEEN_SPLIT_LAYERS = "it lies between a colwise and a rowwise layer, and its shape does not show which axis is split"


class Place(NamedTuple):
    """The noise keys of one replica's pass, and the positions of its samples."""

    key: int
    """The key for noise that differs between samples."""
    shared_key: int
    """The key for noise that has no axis of samples."""
    first: int
    """The place of the first sample, among all that have this `key`."""
    rows: Rows
    """How many samples there are. Loaders that are read side by side each have a count."""
    batch: range
    """The places of the whole batch, which `all_gather` returns."""
    counts: bool = True
    """False for a pass whose result is thrown away."""


class Call(NamedTuple):
    """Identifies one call of a random function in a pass."""

    kind: str
    """What it draws, for a message."""
    site: Site
    identity: Identity
    where: Where
    number: int
    """Its index among the pass's calls at `where`."""


class Draw(NamedTuple):
    """A `call`, with the shape and the device of what it draws."""

    call: Call
    shape: tuple[int, ...]
    device: torch.device


class Noise(NamedTuple):
    """All that the bits of a draw depend on."""

    key: int
    given: dict[int, Words]
    """The words of the axes that hold samples."""


Probed = dict[Identity, tuple[Call, Layout]]
"""What the probes of one pass have found."""


class _Current(threading.local):
    """The pass that this thread is in."""

    draws: "Draws | None" = None


current = _Current()
replays: dict[int, Noise] = {}
"""The update's draws by their token: a number that each takes from torch's generator.

Code that puts the generator back, as activation checkpointing does, gets the same token, and so the same noise.
"""
in_backwards: list[Line | None] = []
"""Where a backward has drawn noise that repeats no draw of its forward."""


def noise_of(draw: Callable[["Draws"], Draw], values: Tensor | None = None) -> Noise:
    """The noise for `values`. `draw` describes the call, unless it repeats an earlier one."""
    token, draws = int(torch.randint(1 << 62, (), device="cpu")), current.draws
    earlier = replays.get(token)
    if earlier is not None and (draws is None or tracing_compat.in_backward()):
        return earlier
    if draws is None:
        in_backwards.append(sites.running().shown)
        return Noise(token, {})
    noise = replays[token] = draws.noise(draw(draws), token, values)
    return noise


@dataclass(eq=False)
class Draws:
    """Gives a key to each draw of one replica's pass at `place`, by the `known` layouts. Problems go to `warn`."""

    place: Place
    known: Layouts
    probed: Probed
    """What probes of this very pass found, if it had any. Compiled code needs it: its sites differ from a probe's."""
    warn: Callable[[Draw, str | None], None]

    def __post_init__(self) -> None:
        self.seed = 0
        """The seed of torch's generator at the start of the step. The caller sets it."""
        self.guesses: list[tuple[Draw, Layout]] = []
        """The draws that no probe had seen, each with the layout that was guessed for it."""
        self.ahead: dict[int, Call] = {}
        """The draws that a running graph has still to make. A compiler may change their order."""
        self.identities: dict[int, Identity] = {}
        """Each draw's identity, by its token."""
        self._sites: dict[Hashable, list[int]] = {}
        self._first_calls: list[Site] = []
        self._at = Counter[Where]()

    def next_call(self, kind: str, site: Site, axes: int) -> Call:
        """Count a draw of this `kind`, with so many `axes`, at `site`."""
        counts, where = self._sites.setdefault(site[:2], [len(self._sites), -1]), (site.lines, kind, axes)
        counts[1] += 1
        if not counts[1]:
            self._first_calls.append(site)
        self._at[where] += 1
        return Call(kind, site, (counts[0], counts[1]), where, self._at[where] - 1)

    def noise(self, draw: Draw, token: int, values: Tensor | None) -> Noise:
        """The noise of `draw`, which has taken `token` and is applied to `values`."""
        layout = self.layout(draw, values)
        identity = self.identities.setdefault(token, draw.call.identity)
        if torch.initial_seed() != self.seed:  # the step has set a seed of its own
            key = bits.fold(token, 0)
        else:
            key = bits.fold(self.place.key if layout.axes else self.place.shared_key, *identity)
        given, problem = self.tie(draw, layout, key)
        if split.output is not None and draw.shape:  # tensor parallelism has given this rank only some features
            if (axis := split.axis_of(draw.shape, draw.call.kind == ATTENTION)) is None or axis in given:
                problem = problem or _BETWEEN_SPLIT_LAYERS
            else:
                first, size = split.place * draw.shape[axis], draw.shape[axis]
                given[axis] = bits.fold_each(bits.fold(key, axis), np.arange(first, first + size, dtype=np.uint64))
        if self.place.counts and (problem or (draw.call.kind == ATTENTION and draw.device.type != "cpu")):
            self.warn(draw, problem)
        return Noise(bits.fold(key, self.place.first) if problem and not given else key, given)

    def layout(self, draw: Draw, values: Tensor | None) -> Layout:
        """The layout of `draw`, which is applied to `values`. It is guessed if no probe has shown it."""
        layout = Layout() if 0 in draw.shape else self.look_up(draw.call, self.probed)
        axes = [axis for axis in layout.axes if axis.each == 1 and not axis.gathered] if layout else []
        if layout is None or any(draw.shape[axis.index] not in self.place.rows for axis in axes):
            layout = layouts.guess(draw.shape, self.place.rows[0], len(self.place.batch))
            self.guesses.append((draw, layout))
        return layout

    def look_up(self, call: Call, probed: Probed) -> Layout | None:
        """The layout of `call`, if it is known, or if this pass has been `probed`."""
        seen = probed.get(call.identity)
        if seen and seen[0].where[1:] == call.where[1:] and (call.site.compiled or seen[0].where == call.where):
            self.known.learn(call.where, call.number, seen[1])
        return self.known.find(call.where, call.number, self.place.rows[0])

    def missed(self) -> Call | None:
        """After a probed pass that made fewer draws than its probes: one of the draws that it left out."""
        theirs = [call for call, layout in self.probed.values() if not (call.identity[1] or layout.problem)]
        lacking = Counter(call.site.shown for call in theirs) - Counter(site.shown for site in self._first_calls)
        fewer = len(theirs) > len(self._first_calls)
        return next(call for call in theirs if call.site.shown in lacking) if fewer else None

    def tie(self, draw: Draw, layout: Layout, key: int) -> tuple[dict[int, Words], str | None]:
        """The words under `key` for the axes of samples that `layout` gives `draw`, and any problem with them."""
        given, problem = {}, layout.problem
        for axis in layout.axes:
            size = draw.shape[axis.index]
            if axis.gathered:
                places = np.arange(self.place.batch.start, self.place.batch.start + size, dtype=np.uint64)
                given[axis.index] = bits.fold_each(bits.fold(key, axis.index), places)
                continue
            if (samples := self.samples_along(size, axis.each)) is None:
                return {}, layouts.DATA_DEPENDENT
            each = size // len(samples)
            outer = each if axis.outer == axis.each > 1 else axis.outer  # as (time, samples), at another length
            if each % outer:
                return {}, layouts.UNKNOWN_ORDER
            keys = bits.fold_each(bits.fold(key, axis.index), np.asarray(samples, np.uint64))
            within = np.arange(each, dtype=np.uint64).reshape(outer, 1, -1)
            given[axis.index] = keys if each == 1 else self._unfolded(keys, within)
            if draw.call.kind == OWN_GENERATOR:
                problem = "that generator is yours, and gives every share the same numbers. Leave `generator=` out"
            elif draw.call.kind in ACROSS_LAST_AXIS and axis.index == len(draw.shape) - 1:
                problem = "it chooses among the samples of one share. Call `self.all_gather` first"
        return given, problem

    @staticmethod
    def _unfolded(keys: Words, within: Words) -> Words:
        """A key for each row of each sample. The first row keeps the sample's key, so padding does not change it."""
        return np.where(within == 0, keys[:, None], bits.fold_each(keys[:, None], within)).reshape(-1)

    def samples_along(self, size: int, each: int) -> Sequence[int] | None:
        """The places of the samples on an axis of `size`, which had `each` rows for a sample when it was probed."""
        first, rows = self.place.first, self.place.rows
        for count in rows:
            if size == each * count:
                return range(start := first * count // rows[0], start + count)
        padded_otherwise = each > 1 and size % rows[0] == 0 and len(set(rows)) == 1
        return range(first, first + rows[0]) if padded_otherwise and size else None

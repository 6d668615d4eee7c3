"""Two small passes, on copies of two samples, that show how each draw of a step follows the number of samples."""

import hashlib
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.strategies import tracing_compat
from instep.strategies.own_code import is_own_module

from . import layouts
from .draws import Draw, Draws, Noise, Place, Probed
from .layouts import PROBES, Layout, Layouts, Where

Line = tuple[str, int, str]

_UNKEYED = "it is made in a way that instep does not know, such as in TorchScript, in C++ or under `vmap`"
_NOT_TORCH = "it follows the number of samples, and every share gets the same numbers. Draw it with torch"


class Probe(Draws):
    """The draws of one probe. The second, which follows `first`, works out their layouts as it goes.

    Args:
        place: That of the pass that it stands for.
        first: The first probe, if this is the second.
        devices: Those whose generators are watched.
    """

    def __init__(self, place: Place, first: "Probe | None", devices: Sequence[torch.device]) -> None:
        self.distinct = place.rows[0] > 1
        self.order = [own * self.distinct for own in PROBES[first is not None]]
        super().__init__(place._replace(rows=(len(self.order),), counts=False), Layouts(), {}, lambda *_: None)
        self.first = first
        self.seen: dict[tuple[Where, int], tuple[Draw, Layout]] = {}
        self.gathered = self.finished = False
        self.watcher = Watcher(devices)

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
        """After the second: add what it has shown to `known`. Returns that too."""
        assert self.first is not None
        known.gathers |= self.gathered
        counts = [Counter(where for where, _ in own.seen) for own in (self.first, self)]
        probed = {}
        for (where, number), (draw, layout) in (self.first.seen | self.seen).items():
            if 0 not in draw.shape:
                layout = layout if counts[0][where] == counts[1][where] else Layout(problem=layouts.LOOP)
                known.learn(where, number, layout)
                probed[draw.call.identity] = draw.call, layout
        return probed

    def unkeyed(self) -> Iterator[tuple[str, Line | None, str]]:
        """After the second: the kind, line and problem of draws that did not come to us."""
        assert self.first is not None
        yield from (("a random draw", line, _UNKEYED) for line in self.watcher.unkeyed)
        for name, changes in self.watcher.changes.items():
            pairs = zip_longest(self.first.watcher.changes[name], changes)
            if differing := next((two or one for one, two in pairs if one != two), None):
                yield f"a draw from {name}", differing[0], _NOT_TORCH

    # It is alone with its samples. These are the methods of `Statistics`.

    def samples(self) -> Tensor:
        return torch.tensor(float(len(self.order)))

    def total(self, vector: Tensor, label: str) -> Tensor:
        return vector

    def batch_total(self, vector: Tensor) -> Tensor:
        return vector

    def gather(self, rows: Tensor) -> Tensor:
        self.gathered = True
        return rows


class Watcher:
    """Notes after which of the user's lines the generators of the host and of `devices` have moved."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = [own for own in devices if own.type != "cpu"]
        self.unkeyed: list[Line | None] = []
        """Where torch's have, other than by our draws."""
        self.changes: dict[str, list[tuple[Line | None, int]]] = {"numpy": [], "`random`": []}
        """Where the others have, each with its new state."""
        self._line: Line | None = None
        self._states: set[bytes] = set()
        self._seed: int | None = None
        self._token = torch.Generator()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context of the probe."""
        tracer = sys.gettrace()
        self.look()
        sys.settrace(lambda frame, *_: self._trace if is_own_module(frame.f_globals.get("__name__")) else None)
        try:
            yield
        finally:
            sys.settrace(tracer)
        self.look()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        self.look()
        own: FrameType | None = frame.f_back if event == "return" else frame
        while own is not None and not is_own_module(own.f_globals.get("__name__")):
            own = own.f_back
        self._line = self._line if own is None else (own.f_code.co_filename, own.f_lineno, own.f_code.co_name)
        return self._trace

    def look(self, ours: bool = False) -> None:
        """Compare the generators with the last look. If it is `ours`, a token has just been taken."""
        with tracing_compat.without_torch_function():
            host = torch.get_rng_state()
            others = [torch.get_device_module(own).get_rng_state(own.index) for own in self._devices]
            if ours:  # what the generator would be, if nothing else had drawn
                torch.randint(1 << 62, (), generator=self._token, device="cpu")
                self._states.add(_digest([self._token.get_state(), *others]))
            state = _digest([host, *others])
            self._token.set_state(host)
        if state not in self._states and torch.initial_seed() == self._seed:
            self.unkeyed.append(self._line)
        self._states.add(state)
        self._seed = torch.initial_seed()
        _, words, *rest = np.random.get_state()
        for changes, now in zip(self.changes.values(), ((words.tobytes(), *rest), random.getstate()), strict=True):  # type: ignore[attr-defined]
            if not changes or changes[-1][1] != hash(now):
                changes.append((self._line, hash(now)))


def _digest(states: Sequence[Tensor]) -> bytes:
    return hashlib.blake2s(b"".join(own.numpy().tobytes() for own in states)).digest()

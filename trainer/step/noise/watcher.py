"""Finds the draws of a probe that bypass `KeyedNoise`, by watching the generators from line to line."""

import hashlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.core.generators import state_of
from instep.strategies import tracing_compat
from instep.strategies.own_code import is_own_module

from .sites import Line


class Watcher:
    """Notes after which of the user's lines the generators of the host, of `devices` and those `held` have moved."""

    def __init__(self, devices: Sequence[torch.device], held: Mapping[str, Any]) -> None:
        self._others = {"numpy": np.random.random.__self__, "`random`": random.random.__self__, **held}  # type: ignore[attr-defined]
        self._devices = [own for own in devices if own.type != "cpu"]
        self.unkeyed: list[Line | None] = []
        """The lines at which torch's generators moved, other than by a keyed draw."""
        self.changes: dict[str, list[tuple[Line | None, int]]] = {name: [] for name in self._others}
        """For each other generator: the lines at which it moved, each with a hash of its new state."""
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
        """Record which generators have moved since the last call. With `ours`, a keyed draw has just taken a token."""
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
        for name, changes in self.changes.items():
            now = hash(state_of(self._others[name]))
            if not changes or changes[-1][1] != now:
                changes.append((self._line, now))


def _digest(states: Sequence[Tensor]) -> bytes:
    return hashlib.blake2s(b"".join(own.numpy().tobytes() for own in states)).digest()

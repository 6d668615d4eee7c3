"""Finds the ranks that are missing at the start of a Trainer call, under torchrun or SLURM.

Between two calls the ranks run the user's own code, and no watcher sees them. So each later call begins with a roll
call in the group's store.
"""

import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from instep.strategies.errors import HangError, listed
from instep.strategies.watchdog.clock import EARLIEST_NOTICE, LONGEST_TICK, Limits
from instep.strategies.watchdog.heartbeat import Heartbeat

_LONGEST_PAUSE = 0.5
_UNWATCHED = "instep/unwatched"


class RollCall:
    """The roll call of the default process group, whose ranks share `store`."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._calls = store, 0

    def wait_for_all(self, heartbeat: Heartbeat, limits: Limits) -> None:
        """A collective: wait for every rank, or raise HangError after the phase limit in `limits`.

        `heartbeat` keeps beating meanwhile, and stops only if the store does not answer.
        """
        self._calls += 1
        store, names, count = self._store, f"instep/present/{self._calls}", f"instep/count/{self._calls}"
        store.append(names, f"{dist.get_rank()} ")  # type: ignore[attr-defined]
        is_first = store.add(count, 1) == 1
        pause, waited, longest, since = 0.001, 0.0, 0.0, time.monotonic()
        while store.add(count, 0) < dist.get_world_size():
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            heartbeat.enter(heartbeat.phase)
            passed, since = min(time.monotonic() - since, LONGEST_TICK), time.monotonic()
            longest += passed
            waited = 0.0 if store.add(_UNWATCHED, 0) else waited + passed
            if is_first and waited - passed < EARLIEST_NOTICE <= waited:
                print(f"instep: waiting for {self._missing(names)} to begin the next call.", file=sys.stderr)
            if limits.phase is not None and waited >= limits.phase:
                raise self._error(names, f"{waited:.0f} s (phase_timeout={limits.phase})")
            if longest >= limits.collective_timeout(on_a_cluster=True).total_seconds():
                raise self._error(names, f"{longest:.0f} s (the timeout of a collective)")

    def _error(self, names: str, duration: str) -> HangError:
        return HangError(
            f"No progress for {duration}.\nAt fault: {self._missing(names)} did not begin this call, or cannot be "
            "reached.\nIf it has failed, or its network is down, its own output says so. Every rank must make the same "
            "calls of the Trainer. If it has long work of its own between two, wrap that in "
            "`with trainer.unwatched():`."
        )

    def _missing(self, names: str) -> str:
        present = set(self._store.get(names).decode().split())
        missing = [own for own in map(str, range(dist.get_world_size())) if own not in present]
        return f"rank{'s' * (len(missing) > 1)} {listed(missing, quoted=False)}"

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """A context in which the other ranks wait for this one without a limit."""
        self._store.add(_UNWATCHED, 1)
        try:
            yield
        finally:
            self._store.add(_UNWATCHED, -1)


_of_groups = weakref.WeakKeyDictionary[Any, RollCall]()


def begin(store: dist.Store) -> None:
    """Set up the default group's roll call in `store`, once its ranks have first met."""
    _of_groups[dist.group.WORLD] = RollCall(store)


def current() -> RollCall | None:
    """The default group's roll call, or None if its ranks have not met yet."""
    return _of_groups.get(dist.group.WORLD) if dist.is_initialized() else None

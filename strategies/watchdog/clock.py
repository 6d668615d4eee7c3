"""When does silence become a stall, and a stall a hang?"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .heartbeat import Phase
from .probe import RankStatus

_LONGEST_TICK = 1.0  # a longer gap means that the watcher was suspended along with the job
_EARLIEST_NOTICE = 30.0


@dataclass(frozen=True)
class Limits:
    """How many seconds a job may stand still: in a part of a `step`, or in another `phase`. None for no limit."""

    step: float | None
    phase: float | None
    fatal: bool = True
    """False to report a hang and let the process go on."""


class StallClock:
    """Measures the time since any rank last moved."""

    def __init__(self, limits: Limits, ranks: int) -> None:
        self.limits, self.ranks = limits, ranks
        self.quiet = 0.0
        self.limit, self.limit_name = math.inf, "hang_timeout"
        self._usual: float | None = None
        self._beats: list[int] = []
        self._time = time.monotonic()
        self._noticed = False

    def tick(self, seen: Sequence[RankStatus]) -> None:
        """Take in the ranks as they were just `seen`, and choose the limit that applies."""
        now = time.monotonic()
        passed, self._time = min(now - self._time, _LONGEST_TICK), now
        beats = [rank.beat for rank in seen]
        if beats != self._beats or any(rank.unwatched for rank in seen):
            if self.limit_name == "hang_timeout":
                self._usual = self.quiet if self._usual is None else max(self.quiet, 0.9 * self._usual)
            self.restart()
        else:
            self.quiet += passed
        self._beats = beats
        # A rank that waits for the others is judged by what they do. One that can't be seen may do anything.
        busy = [rank for rank in seen if not rank.waiting]
        phases = [rank.phase for rank in busy] or [min(rank.phase for rank in seen)]
        in_step = max(phases) < Phase.HOOKS and (bool(busy) or len(seen) == self.ranks)
        limit = self.limits.step if in_step else self.limits.phase
        self.limit = math.inf if limit is None else limit
        self.limit_name = "hang_timeout" if in_step else "phase_timeout"

    def restart(self) -> None:
        """Count from now."""
        self.quiet, self._noticed = 0.0, False

    def notice_due(self) -> bool:
        """True once for each stall that is well beyond the usual."""
        usual = 10 * (self._usual or 0.0) if self.limit_name == "hang_timeout" else math.inf
        due = not self._noticed and self.limit < math.inf
        due = due and self.quiet >= min(max(_EARLIEST_NOTICE, usual), self.limit / 2)
        self._noticed |= due
        return due

    @property
    def expired(self) -> bool:
        """Whether the stall has become a hang."""
        return self.quiet >= self.limit

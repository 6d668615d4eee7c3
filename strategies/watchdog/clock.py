"""The time limits, and the clock that decides when a lack of progress is a stall, and when a hang."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from .heartbeat import Phase
from .probe import Contact, RankStatus

LONGEST_TICK = 1.0  # a longer gap means that the watcher was suspended along with the job
EARLIEST_NOTICE = 30.0
_LONGEST_COLLECTIVE = timedelta(days=20)


@dataclass(frozen=True)
class Limits:
    """How many seconds a job may stand still: in a part of a `step`, or in another `phase`. None for no limit."""

    step: float | None
    phase: float | None
    fatal: bool = True
    """False to report a hang and let the process go on."""

    def collective_timeout(self, on_a_cluster: bool) -> timedelta:
        """When torch gives up on a collective, in case the watchdog has failed.

        It is long, since it must not beat the watchdog, and also runs in unwatched work, a debugger or a suspended job.
        """
        if self.step is None or self.phase is None:
            return _LONGEST_COLLECTIVE
        least = timedelta(hours=2 if on_a_cluster else 24)
        return max(least, timedelta(seconds=min(4 * max(self.step, self.phase), _LONGEST_COLLECTIVE.total_seconds())))


class StallClock:
    """Measures the time since any rank last moved."""

    def __init__(self, limits: Limits, ranks: int) -> None:
        self.limits, self.ranks = limits, ranks
        self.quiet = 0.0
        self.limit, self.limit_name = math.inf, "hang_timeout"
        self._usual: float | None = None
        self.phase: int = Phase.STARTUP
        """The phase that decided the current limit."""
        self._beats: dict[int, int] = {}
        self._time = time.monotonic()
        self._noticed = False
        self._lost_for = 0.0

    def tick(self, seen: Sequence[RankStatus]) -> None:
        """Take in the ranks as they were just `seen`, and choose the limit that applies."""
        now = time.monotonic()
        passed, self._time = min(now - self._time, LONGEST_TICK), now
        beats = {rank.rank: rank.beat for rank in seen}
        moved = any(beat > self._beats.get(rank, -1) for rank, beat in beats.items())  # losing sight is no move
        if moved or any(rank.unwatched and rank.contact == Contact.HEARD for rank in seen):
            if self.limit_name == "hang_timeout":
                self._usual = self.quiet if self._usual is None else max(self.quiet, 0.9 * self._usual)
            self.restart()
        else:
            self.quiet += passed
        self._beats |= beats
        # A rank that waits for the others is judged by what they do. One that can't be seen may do anything.
        busy = [rank for rank in seen if not rank.waiting]
        phases = [rank.phase for rank in busy] or [min(rank.phase for rank in seen)]
        is_known = (bool(busy) or len(seen) == self.ranks) and not any(rank.unwatched for rank in seen)
        self.phase = max(phases) if is_known else Phase.STARTUP
        # One that has been out of reach for a step's whole limit is lost, whatever it was last seen to do.
        self._lost_for = self._lost_for + passed if any(rank.contact != Contact.HEARD for rank in seen) else 0.0
        is_lost = self._lost_for >= (self.limits.step or math.inf) and all(
            rank.contact != Contact.HEARD for rank in busy
        )
        in_step = self.phase < Phase.HOOKS or (is_lost and not any(rank.unwatched for rank in seen))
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
        due = due and self.quiet >= min(max(EARLIEST_NOTICE, usual), self.limit / 2)
        self._noticed |= due
        return due

    @property
    def expired(self) -> bool:
        """Whether the stall has become a hang."""
        return self.quiet >= self.limit

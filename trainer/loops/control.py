"""When a fit stops or saves. Any rank may want either, and all must act at the same step."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from instep.core.progress import Progress, Status
from instep.core.settings import Settings
from instep.metrics.logs import Logs
from instep.strategies.distributed.world import World
from instep.strategies.launch.signals import StopRequest

from .reporter import Reporter


class Stopped(Exception):
    """All ranks leave the loop at a step boundary, because one of them got the signal `number`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


class Flags(NamedTuple):
    """What one rank wants of all. They are sent with the gradients, so agreeing on them costs no collective."""

    stop: bool
    save: bool
    interrupt: bool
    terminate: bool
    metrics_read: bool


@dataclass(kw_only=True, eq=False)
class Control:
    """Collects this rank's wishes as `Flags`, and holds what the ranks have agreed on."""

    settings: Settings
    status: Status
    progress: Progress
    world: World
    stop_request: StopRequest
    logs: Logs
    reporter: Reporter
    save: Callable[[], str] | None
    """Writes a checkpoint and returns its path. None if checkpointing is off."""
    save_every_minutes: float | None

    def __post_init__(self) -> None:
        self.stopping = False
        """Agreed: end the fit, by `should_stop` or `max_time`."""
        self.save_due = False
        """Agreed: it is too long since the last checkpoint."""
        self.signal = 0
        """Agreed: save and exit, for this signal."""
        self.metrics_read = False
        """Agreed: some hook reads `callback_metrics` during batches, so every step's values must be reduced."""
        self._time_limit = self.settings.time_limit()
        self._save_after = math.inf if self.save_every_minutes is None else 60 * self.save_every_minutes
        self._clock = self._saved_at = time.monotonic()

    @property
    def finished(self) -> bool:
        """Whether the fit has reached a limit, or has agreed to stop."""
        settings, progress = self.settings, self.progress
        epochs = -1 if settings.max_epochs is None else settings.max_epochs
        out_of_steps = 0 <= settings.max_steps <= progress.step
        return out_of_steps or 0 <= epochs <= progress.epoch or self.stopping

    def own_flags(self) -> Flags:
        """Add the time since the last call to the fit's clock, and return this rank's wishes."""
        now = time.monotonic()
        self.progress.seconds += now - self._clock
        self._clock = now
        out_of_time = self._time_limit is not None and self.progress.seconds >= self._time_limit
        return Flags(
            stop=self.status.should_stop or out_of_time,
            save=now - self._saved_at >= self._save_after,
            interrupt=self.stop_request.signal == signal.SIGINT,
            terminate=self.stop_request.signal == signal.SIGTERM,
            metrics_read=self.logs.read_in_batch,
        )

    def accept(self, averaged: Sequence[float]) -> None:
        """Take in all ranks' flags, `averaged` or otherwise combined, so that each is above 0 if any rank raised it."""
        if any(averaged):
            flags = Flags(*map(bool, averaged))
            self.status.should_stop |= flags.stop
            self.stopping |= flags.stop and self._wants_stop()
            self.save_due |= flags.save
            self.signal = self.signal or (signal.SIGTERM if flags.terminate else signal.SIGINT * flags.interrupt)
            self.metrics_read |= flags.metrics_read and self.world.size > 1

    def exchange_flags(self) -> None:
        """A collective: agree on the flags now, where no gradients are sent that could carry them."""
        everyone = self.world.gather(self.own_flags(), "the decision to stop or save")
        self.accept([any(column) for column in zip(*everyone, strict=True)])

    def vote_on_stop(self) -> None:
        """Stop at once if a hook has set `should_stop` on every rank. If only on some, the next flags carry it."""
        if not self.stopping and self._wants_stop():
            self.stopping = not self.world.rendezvous("`should_stop`")
        self.world.advance()

    def note_save(self) -> None:
        """Restart the time until a save is due. Call it for every checkpoint that a fit can go on from."""
        self._saved_at = time.monotonic()

    def save_and_obey_signal(self) -> None:
        """A collective: write a checkpoint, and raise `Stopped` if a signal has been agreed on."""
        path = None if self.save is None else self.save()
        if self.signal:
            saved = "Checkpointing is off." if path is None else f"Saved {path}; go on with ckpt_path='last'."
            self.reporter.say(f"Stopped by {signal.Signals(self.signal).name} at step {self.progress.step}. {saved}")
            raise Stopped(self.signal)

    def _wants_stop(self) -> bool:
        return self.status.should_stop and self.progress.epoch >= (self.settings.min_epochs or 0)

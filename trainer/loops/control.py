"""When a fit stops or saves. Any rank may want either, and all must act at the same step."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from instep.core.progress import Progress, Status
from instep.core.settings import Settings
from instep.metrics.logs import Logs
from instep.strategies.distributed.world import World
from instep.strategies.launch.signals import STOP_SIGNALS, StopRequest

from .reporter import Reporter

_POLL_SECONDS, _POLL_BATCHES = 0.25, 16  # the most that passes between two polls, if one batch takes no longer


class Stopped(Exception):
    """All ranks leave the loop at a step boundary, because one of them got the signal `number`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


class Flags(NamedTuple):
    """One rank's requests to all ranks. They are sent with the gradients, so agreeing on them costs no collective."""

    stop: bool
    save: bool
    validate: bool
    metrics_read: bool
    interrupt: bool
    """This field and the next three stand for `STOP_SIGNALS`, in order."""
    terminate: bool
    hang_up: bool
    user_signal: bool


_SIGNAL_FLAGS = {got: tuple(got == own for own in STOP_SIGNALS) for got in (0, *STOP_SIGNALS)}


@dataclass(kw_only=True, eq=False)
class Control:
    """Collects this rank's requests to stop, save or validate as `Flags`, and holds what the ranks have agreed on."""

    settings: Settings
    status: Status
    progress: Progress
    world: World
    stop_request: StopRequest
    logs: Logs
    reporter: Reporter
    save: Callable[[int], str] | None
    """Takes the stop signal's number or 0, writes a checkpoint and returns its path. None if checkpointing is off."""
    wait_for_save: Callable[[], None]
    """A collective: wait for a checkpoint that is being written in the background."""
    save_every_minutes: float | None
    resume_hint: Callable[[str], str]
    """Gives the command or argument that resumes this run from a path, for a message."""

    def __post_init__(self) -> None:
        self.stopping = False
        """Agreed: end the fit, by `should_stop` or `max_time`."""
        self.save_due = False
        """Agreed: it is too long since the last checkpoint."""
        self.validation_due = False
        """Agreed: it is longer since the last validation than a `val_check_interval` that is a duration."""
        self.signal = 0
        """Agreed: save and exit, for this signal."""
        self.metrics_read = False
        """Agreed: some hook reads `callback_metrics` during batches, so every step's values must be reduced."""
        self._time_limit = self.settings.time_limit()
        self._save_after = math.inf if self.save_every_minutes is None else 60 * self.save_every_minutes
        seconds = self.settings.validation_seconds()
        self._validate_after = math.inf if seconds is None else seconds
        self._clock = self._saved_at = self._validated_at = time.monotonic()

    @property
    def finished(self) -> bool:
        """Whether the fit has reached a limit, or has agreed to stop."""
        return self.stopping or self.progress.has_reached(self.settings.max_epochs, self.settings.max_steps)

    def own_flags(self) -> Flags:
        """Add the time since the last call to the fit's clock, and return this rank's flags."""
        now = time.monotonic()
        self.progress.seconds += now - self._clock
        self._clock = now
        out_of_time = self._time_limit is not None and self.progress.seconds >= self._time_limit
        stop, save = self.status.should_stop or out_of_time, now - self._saved_at >= self._save_after
        validate = now - self._validated_at >= self._validate_after
        return Flags(stop, save, validate, self.logs.read_in_batch, *_SIGNAL_FLAGS[self.stop_request.signal])

    def accept(self, averaged: Sequence[float]) -> None:
        """Take in all ranks' flags, `averaged` or otherwise combined, so that each is above 0 if any rank raised it."""
        if any(averaged):
            flags = Flags(*map(bool, averaged))
            self.status.should_stop |= flags.stop
            self.stopping |= flags.stop and self._wants_stop()
            self.save_due |= flags.save
            self.validation_due |= flags.validate
            self.signal = self.signal or max(compress(STOP_SIGNALS, flags[-len(STOP_SIGNALS) :]), default=0)
            self.metrics_read |= flags.metrics_read and self.world.size > 1

    def exchange_flags(self) -> None:
        """A collective: agree on the flags now, where no gradients are sent that could carry them."""
        everyone = self.world.gather(self.own_flags(), "the decision to stop or save")
        self.accept([any(column) for column in zip(*everyone, strict=True)])

    def agree_on_stop(self) -> None:
        """A collective, before the first step: stop if `should_stop` is set on any rank."""
        self.stopping = self.world.any(self._wants_stop(), "the start of the fit")

    def vote_on_stop(self) -> None:
        """Stop at once if a hook has set `should_stop` on every rank. If only on some, the next flags carry it."""
        if not self.stopping and self._wants_stop():
            self.stopping = not self.world.rendezvous("`should_stop`")
        self.world.advance()

    def note_save(self) -> None:
        """Restart the time until a save is due. Call it for every checkpoint that a fit can go on from."""
        self._saved_at = time.monotonic()

    def note_validation(self) -> None:
        """Restart the time until a validation is due."""
        self.validation_due, self._validated_at = False, time.monotonic()

    def save_and_obey_signal(self) -> None:
        """A collective: write a checkpoint, and raise `Stopped` if a signal has been agreed on."""
        path = None if self.save is None else self.save(self.signal)
        if self.signal:
            self.wait_for_save()
            saved = "Checkpointing is off." if path is None else f"Saved {path}; go on with {self.resume_hint(path)}."
            self.reporter.say(f"Stopped by {signal.Signals(self.signal).name} at step {self.progress.step}. {saved}")
            raise Stopped(self.signal)

    def _wants_stop(self) -> bool:
        if not self.status.should_stop:
            return False
        epochs, steps = self.settings.min_epochs, self.settings.min_steps
        epochs = (steps is not None) if epochs is None else epochs  # as in Lightning
        return self.progress.epoch >= epochs and self.progress.global_step >= (steps or 0)


class StopPoll:
    """Lets the ranks of a `world` agree on a signal in `request` between batches, where no gradients can carry it.

    Asking is a collective, so they ask less often the quicker their batches are.
    """

    def __init__(self, world: World, request: StopRequest) -> None:
        self._world = world
        self._request = request
        self._batches = self._left = 1
        self._asked_at = time.monotonic()

    def signal(self) -> int:
        """A collective, after each batch: the signal that any rank is known to have got, or 0."""
        self._left -= 1
        if self._world.size == 1 or self._left:
            return self._request.signal if self._world.size == 1 else 0
        own = self._request.signal, time.monotonic() - self._asked_at
        numbers, seconds = zip(*self._world.gather(own, "the next batch of a validation"), strict=True)
        fitting = int(self._batches * _POLL_SECONDS / (max(seconds) + 1e-9))
        self._batches = self._left = max(1, min(fitting, 2 * self._batches, _POLL_BATCHES))
        self._asked_at = time.monotonic()
        return int(max(numbers))

"""What rank 0 tells the user, as events. The display, in the caller's process, shows them."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from instep.core.progress import Progress

_REFRESH_SECONDS = 0.2


@dataclass
class Bar:
    """One state of the progress bar."""

    title: str
    fraction: float | None
    """How much of the whole job is done, if that is known."""
    rate: float
    seconds_left: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    milestone: bool = False
    """Whether this is the end of an epoch or a pass."""


class Answer(str):
    """A text that the user has asked for, such as an evaluation's metrics. Others only say what the run is doing."""


class Reporter:
    """Turns a loop's progress into events for `emit`, which is None on a silent rank. `bar` says if one is wanted."""

    def __init__(self, emit: Callable[[str | Bar | None], object] | None, bar: Callable[[], bool]) -> None:
        self.emit = emit
        self._bar = bar
        self.shows_bar = False
        self._restart()

    def _restart(self) -> None:
        self.began, self.shown, self.samples, self.batch = time.monotonic(), 0.0, 0, 0
        self.first_fraction: float | None = None
        self.progress: Progress | None = None

    def say(self, text: str) -> None:
        """Show `text` as it is."""
        if self.emit is not None:
            self.emit(text)

    def begin_epoch(self, progress: Progress, batches: float, max_epochs: int | None, max_steps: int) -> None:
        """Start an epoch of `batches` at `progress`. `max_epochs` and `max_steps` give the length of the whole fit."""
        if self.progress is None:
            self._restart()
        self.shows_bar = self.emit is not None and self._bar()
        self.progress, self.batches, self.batch = progress, batches, progress.batch
        self.epochs, self.steps = max(max_epochs or 0, 0), max(max_steps, 0)
        self.name = f"epoch {progress.epoch + 1}" + f"/{self.epochs}" * bool(self.epochs)
        if self.first_fraction is None:
            self.first_fraction = self._fraction()

    def begin_pass(self, stage: str, batches: float) -> None:
        """Start a pass of `batches` outside a fit, with `stage` as its title."""
        self._restart()
        self.shows_bar = self.emit is not None and self._bar()
        self.name, self.batches, self.first_fraction = stage, batches, 0.0

    def advance(self, samples: int, batch: int, metrics: Mapping[str, float]) -> None:
        """Count `samples` more, up to the batch with the number `batch`, and show `metrics` if it is time."""
        self.samples += samples
        self.batch = batch
        if self.shows_bar and time.monotonic() - self.shown >= _REFRESH_SECONDS:
            self._show(metrics, milestone=False)

    def validating(self, batch: int, metrics: Mapping[str, float]) -> None:
        """Show that a fit's validation has reached `batch`, beside `metrics`."""
        if self.shows_bar and self.progress is not None and time.monotonic() - self.shown >= _REFRESH_SECONDS:
            self._show(metrics, milestone=False, aside=f", validation batch {batch}")

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        """Show the epoch's end, with `metrics`."""
        if self.shows_bar and self.progress is not None:
            self._show(metrics, milestone=True)

    def end_pass(self) -> None:
        """Show the end of a pass outside a fit."""
        if self.shows_bar:
            self.batch = self.batch if self.batches == math.inf else int(self.batches)
            self._show({}, milestone=True)
            self.close_bar()

    def close_bar(self) -> None:
        """Leave the bar as it is, so that later output goes below it."""
        if self.emit is not None:
            self.emit(None)

    def _fraction(self) -> float | None:
        within = None if self.batches == math.inf else self.batch / (self.batches or 1)
        if self.progress is None:
            return within
        by_epochs = [(self.progress.epoch + (within or 0)) / self.epochs] if self.epochs else []
        by_steps = [self.progress.step / self.steps] if self.steps else []
        return max(by_epochs + by_steps, default=None)

    def _show(self, metrics: Mapping[str, float], milestone: bool, aside: str = "") -> None:
        assert self.emit is not None
        self.shown = time.monotonic()
        seconds, fraction = max(self.shown - self.began, 1e-9), self._fraction()
        gained = (fraction or 0) - (self.first_fraction or 0)
        left = seconds * (1 - fraction) / gained if fraction and gained > 0 else None
        title = f"{self.name}, batch {self.batch}" + (f"/{self.batches}" if self.batches < math.inf else "")
        self.emit(Bar(title + aside, fraction, self.samples / seconds, left, dict(metrics), milestone))

"""The inner objects of Lightning's Trainer that its callbacks and users' code reach into.

They are views: a read gives the Trainer's current value, and a write either changes the Trainer or raises.
"""

from typing import Any, NamedTuple

from instep.core.progress import Progress
from instep.core.settings import Settings


def _setting(name: str) -> Any:
    """A property that reads and writes the Trainer's setting `name`."""
    return property(
        lambda view: getattr(view._settings, name), lambda view, value: setattr(view._settings, name, value)
    )


class BatchProgressView(NamedTuple):
    """`trainer.fit_loop.epoch_loop.batch_progress`."""

    is_last_batch: bool


class LoggerConnectorView(NamedTuple):
    """`trainer._logger_connector`. LearningRateMonitor asks it whether the coming step will be logged."""

    should_update_logs: bool


class _View:
    """Looks at a Trainer's `settings` and `progress`. It has slots, so a write to any other name raises."""

    __slots__ = ("_progress", "_settings")

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress


class ValidationLoopView(_View):
    """`trainer.fit_loop.epoch_loop.val_loop`."""

    __slots__ = ()

    @property
    def _has_run(self) -> bool:
        return self._progress.validated


class EpochLoopView(_View):
    """`trainer.fit_loop.epoch_loop`."""

    __slots__ = ()
    max_steps = _setting("max_steps")

    @property
    def _batches_that_stepped(self) -> int:
        return self._progress.log_step

    @property
    def batch_progress(self) -> BatchProgressView:
        """ModelCheckpoint reads it."""
        return BatchProgressView(self._progress.last_batch)

    @property
    def val_loop(self) -> ValidationLoopView:
        """ModelCheckpoint reads it."""
        return ValidationLoopView(self._settings, self._progress)


class FitLoopView(_View):
    """`trainer.fit_loop`. Lightning's users raise a limit through it, as in `trainer.fit_loop.max_epochs = 7`."""

    __slots__ = ()
    max_epochs = _setting("max_epochs")
    min_epochs = _setting("min_epochs")
    max_steps = _setting("max_steps")

    @property
    def epoch_loop(self) -> EpochLoopView:
        """The view of the loop over one epoch."""
        return EpochLoopView(self._settings, self._progress)

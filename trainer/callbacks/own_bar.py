"""instep's progress bar, for code that looks for one among the callbacks."""

from typing import Any

from lightning.pytorch.callbacks import ProgressBar


class OwnProgressBar(ProgressBar):
    """Turns instep's bar on and off. The loops draw it, so that it costs a step no hooks."""

    is_enabled = True

    @property
    def is_disabled(self) -> bool:
        """The opposite of `is_enabled`."""
        return not self.is_enabled

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True


def shows_own_bar(trainer: Any) -> bool:
    """Whether `trainer` wants a bar, and has no callback that draws another."""
    bar = trainer.progress_bar_callback
    return bool(trainer.enable_progress_bar) and (bar is None or (isinstance(bar, OwnProgressBar) and bar.is_enabled))

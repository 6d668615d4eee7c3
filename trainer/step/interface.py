"""The interface between the fit loop and a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from instep.constraints.multipliers import Multipliers
from instep.core.hooks import Hooks
from instep.core.progress import LateCount, Progress
from instep.core.rng import Key
from instep.core.settings import Settings
from instep.data.share import Share
from instep.optim.optimizers import Optimizers

from .outputs import as_dict
from .statistics.two_pass import without_gradients
from .window import Window


class BatchHooks(Protocol):
    """The loop's work around each batch of a window."""

    wants_outputs: bool
    """Whether any hook looks at what `training_step` returned."""

    def begin_batch(self, share: Share) -> bool:
        """Called before the passes of `share`. False ends the window, without that batch."""

    def end_batch(self, share: Share, outputs: Any) -> None:
        """Called after the passes of `share`, with their `outputs`.

        It is not called for the window's last batch, whose hooks follow the update.
        """


class Update(NamedTuple):
    """The result of training on one window."""

    applied: bool | None
    """False if the optimisers did not step: no loss had weight, or the gradients were not finite. None if only the
    device knows yet, under 16-mixed: see `Step.was_applied`."""
    batches: int
    """How many of the window's batches ran."""
    outputs: dict[str, Any] | None = None
    """What `training_step` returned for the last batch that ran."""
    flags: Sequence[float] | None = ()
    """The loop's flags, above 0 where any rank raised one. None if nothing was sent that could carry them."""


@dataclass(kw_only=True, eq=False)
class Step(ABC):
    """Turns a window of batches into one update: `TrainStep`, or `ManualStep` under manual optimisation."""

    window: Window
    optimizers: Optimizers
    multipliers: Multipliers
    hooks: Hooks
    settings: Settings
    progress: Progress
    late_count: LateCount
    own_flags: Callable[[], Sequence[bool]]
    """Gives this rank's flags for the loop, which are sent with the gradients."""

    @abstractmethod
    def run(self, shares: Sequence[Share], key: Key, batch_hooks: BatchHooks) -> Update:
        """A collective: train on this rank's `shares`, with noise from `key` and `batch_hooks` around each batch."""

    def run_forward_only(self, shares: Sequence[Share], key: Key, batch_hooks: BatchHooks) -> Update:
        """As `run`, for one batch in `shares`, with no backward and no update. Only buffers change."""
        self.window.begin(shares, key)
        if not batch_hooks.begin_batch(shares[0]):
            return Update(applied=False, batches=0)
        with without_gradients():
            for micro_batch in self.window.micro_batches(0):
                self.window.forward(micro_batch)
        return Update(False, 1, as_dict(self.window.take_output()), flags=None)

    def was_applied(self) -> bool:
        """Whether the optimisers stepped, for an `Update` whose `applied` was None. It waits for the device."""
        return True

    def catch_up(self) -> None:  # noqa: B027
        """Raise if an earlier update, whose check is read late, was not finite. Call it before a save or evaluation."""

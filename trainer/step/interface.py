"""What the fit loop and a step know of each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from instep.core.rng import Key
from instep.data.share import Share


class BatchHooks(Protocol):
    """The loop's work around each batch of a window."""

    wants_outputs: bool
    """Whether any hook looks at what `training_step` returned."""

    def begin_batch(self, share: Share) -> bool:
        """Called before the passes of `share`. False ends the window, without that batch."""

    def end_batch(self, share: Share, outputs: Any) -> None:
        """Called after them, with their `outputs`. Not for the window's last batch, whose hooks follow the update."""


class Update(NamedTuple):
    """What came of a window."""

    applied: bool
    """False if the optimisers did not step: no loss had weight, or the gradients were not finite."""
    batches: int
    """How many of the window's batches ran."""
    outputs: dict[str, Any] | None = None
    """Those of the last one."""
    flags: Sequence[float] | None = ()
    """The loop's flags, above 0 where any rank raised one. None if nothing was sent that could carry them."""


class Step(Protocol):
    """Turns a window of batches into one update: `TrainStep`, or `ManualStep` under manual optimisation."""

    def run(self, shares: Sequence[Share], key: Key, batch_hooks: BatchHooks) -> Update:
        """Train on this rank's `shares`, with noise from `key`, and with `batch_hooks` around each batch."""

    def catch_up(self) -> None:
        """Raise if an earlier update was not finite. Call it before anything is saved or evaluated."""

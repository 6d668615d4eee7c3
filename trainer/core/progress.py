"""Where a run stands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from lightning.pytorch.trainer.states import RunningStage, TrainerState


class SavePoint(Enum):
    """The places inside the fit loop at which a callback may save. A resume does the work that follows the place."""

    AFTER_BATCH = auto()
    """An update is done. Logging and validation are still to come."""
    AFTER_VALIDATION = auto()
    """The update's validation is done too. Schedulers that watch a metric are still to step."""
    AFTER_EPOCH = auto()
    """The epoch's hooks have run. Its values are still to be logged."""


@dataclass
class Progress:
    """Where a fit stands. With the seed, this is all that a resume needs to find the next sample."""

    epoch: int = 0
    step: int = 0
    """Updates so far."""
    extra_steps: int = 0
    """`global_step` minus `step`. Under manual optimisation, Lightning counts each optimiser's steps."""
    batch: int = 0
    """Batches of this epoch whose update is done."""
    total_batches: int = 0
    window_size: int = 1
    """Batches in the latest update."""
    last_batch: bool = False
    """Whether the latest update was the epoch's last."""
    save_point: SavePoint | None = None
    """Where in the loop a checkpoint would be saved now. None between two updates, when no work is pending."""
    log_step: int = 0
    """The step under which metrics are logged: `step` as it was before the latest update."""
    validated: bool = False
    logged_val_steps: int = 0
    """Validation batches so far. Their values with on_step=True are logged under this count."""
    seconds: float = 0.0
    loaders_built: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The epoch and the step at which each stage's hook built the loaders that are in use."""

    @property
    def global_step(self) -> int:
        """The step as the user's code sees it, and as `max_steps` limits it."""
        return self.step + self.extra_steps

    def has_reached(self, max_epochs: int | None, max_steps: int) -> bool:
        """Whether the fit is at `max_epochs` or `max_steps`. None and -1 are no limit."""
        return 0 <= max_steps <= self.global_step or (max_epochs is not None and 0 <= max_epochs <= self.epoch)

    def next_epoch(self) -> None:
        """Go on to the start of the next epoch."""
        self.epoch += 1
        self.batch = 0
        self.last_batch = False
        self.save_point = None


@dataclass
class LateCount:
    """Puts off counting an update under 16-mixed, where it counts only if it did not overflow.

    The host would have to wait for the device to learn that. So the update is counted during the next one, unless
    something needs the count or the learning rate before then.
    """

    pending: Callable[[], None] | None = None
    was_read: bool = False
    """Whether user code has read the step or the optimisers since the last update. If so, the next is not put off."""

    def count_pending(self) -> None:
        """Count the update that is `pending`."""
        if self.pending is not None:
            count, self.pending = self.pending, None
            count()

    def before_read(self) -> None:
        """Count any pending update now, because the user's code is about to read the step or the optimisers."""
        self.was_read = True
        self.count_pending()


@dataclass
class Status:
    """What a running loop and the user's hooks tell each other. No checkpoint holds it."""

    state: TrainerState = field(default_factory=TrainerState)
    should_stop: bool = False
    in_last_batch: bool = False
    """True from the start of an epoch's last batch, while `Progress.last_batch` waits for its update."""
    epoch_left_open: bool = False
    """Whether the latest fit has stopped in mid-epoch."""
    verbose: bool = True
    """Whether an evaluation prints its metrics."""
    restarting: bool = False
    """True from the start of a resumed fit until its first batch."""
    batch_index: int = -1
    """The index of the training batch that began last."""
    earlier_batches: int = 0
    """How many training batches came before the current epoch."""
    evaluation_batch: int = 0
    """How many batches of the running evaluation have begun."""
    evaluation_batches: int = 0
    """How many evaluation batches have begun since the latest fit began, not counting its sanity check."""
    forward_only: bool = False
    """Skip the backward and the update. StochasticWeightAveraging sets it to recompute BatchNorm's statistics."""
    spare_batches: int = 0
    """What a callback has added to `fit_loop.max_batches`. An epoch ends with its loader all the same."""

    def enter(self, stage: str) -> None:
        """Switch to one of Lightning's running stages, such as "train" or "sanity_check"."""
        self.state.stage = RunningStage(stage)

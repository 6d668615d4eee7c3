"""`trainer.fit_loop` and its kin, as far as Lightning's callbacks, its Tuner and users' code reach into them.

They are views: a read gives the Trainer's current value, and a write either changes the Trainer or raises.
"""

import copy
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from instep.checkpoints import lightning_counters
from instep.core import lightning_compat
from instep.data.combine import CYCLE, IN_TURN
from instep.strategies.errors import ConfigError

from .counts import count_batches

_OURS = "instep_progress"


def _attribute(path: str) -> Any:
    """A property that reads and writes the Trainer's attribute at the dotted `path`."""
    holder, _, name = path.rpartition(".")

    def owner(view: "View") -> Any:
        return getattr(view.trainer, holder) if holder else view.trainer

    return property(lambda view: getattr(owner(view), name), lambda view, value: setattr(owner(view), name, value))


class Counts(NamedTuple):
    """Lightning's four counts of batches or epochs."""

    ready: int
    started: int
    processed: int
    completed: int


class BatchProgress(NamedTuple):
    """A loop's `batch_progress`: in the `current` pass, and in `total`."""

    current: Counts
    total: Counts
    is_last_batch: bool = False


def _counts(begun: int, done: int) -> Counts:
    return Counts(begun, begun, done, done)


class View:
    """The base of the views of a `trainer`. It has slots, so a write to an unknown attribute raises."""

    __slots__ = ("trainer",)

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer


class Counter(View):
    """The count `name` of `Progress`, under all of Lightning's names for it. Users assign it to go on from a point."""

    __slots__ = ("name",)

    def __init__(self, trainer: Any, name: str) -> None:
        super().__init__(trainer)
        self.name = name

    def _read(self) -> int:
        return int(self.trainer.current_epoch if self.name == "epoch" else self.trainer.global_step)

    def _write(self, count: int) -> None:
        self.trainer.assign_progress(self.name, count)

    ready = started = processed = completed = property(_read, _write)
    current = total = optimizer = step = optim_progress = optim_step_progress = property(lambda self: self)

    def reset(self) -> None:
        """Count from 0 again."""
        self._write(0)


class DataSource(NamedTuple):
    """A loop's `_data_source`. `instance` is the loader that was passed, or the owner of the hook `name`."""

    instance: Any
    name: str

    def is_module(self) -> bool:
        """Whether a hook gives the loaders."""
        return lightning_compat.is_module(self.instance) or lightning_compat.is_datamodule(self.instance)

    def is_defined(self) -> bool:
        """Whether this source gives any loaders."""
        return not self.is_module() or lightning_compat.override(self.instance, self.name) is not None

    def dataloader(self) -> Any:
        """The loaders."""
        return getattr(self.instance, self.name)() if self.is_module() else self.instance


class _LoopView(View):
    """A loop over the loaders of one stage. `run` is for a hook, and starts a trial within the running call."""

    __slots__ = ()
    stage: ClassVar[str]
    stands_for: ClassVar[str]
    restarting = _attribute("run_status.restarting")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Lightning's matching loop class, since the Tuner tells the loops apart by `isinstance`."""
        return lightning_compat.stock(self.trainer.lightning_module, f"loops.{self.stands_for}")

    def setup_data(self) -> None:
        """Fetch the loaders, unless that has been done."""
        count_batches(self.trainer, self.stage)

    @property
    def _data_source(self) -> DataSource:
        trainer, hook = self.trainer, f"{self.stage}_dataloader"
        owner = trainer.datamodule if lightning_compat.override(trainer.datamodule, hook) else trainer.lightning_module
        passed = {} if trainer.active_run is None else trainer.active_run.loaders.passed
        return DataSource(passed.get(self.stage, owner), hook)

    @property
    def _combined_loader(self) -> Any:
        """The stage's loaders as a CombinedLoader. Assign None to have them fetched again."""
        loaders, mode = lightning_compat.uncombined(self.trainer.attached_loaders.get(self.stage))
        combined = lightning_compat.stock(self.trainer.lightning_module, "utilities.CombinedLoader")
        return None if loaders is None else combined(loaders, mode or (CYCLE if self.stage == "train" else IN_TURN))

    @_combined_loader.setter
    def _combined_loader(self, value: None) -> None:
        if value is not None:
            raise AttributeError(
                "Assign None to have the loaders fetched again, and return the new ones from the hook."
            )
        if self.trainer.active_run is not None:
            self.trainer.active_run.loaders.reload(self.stage)

    def state_dict(self) -> dict[str, Any]:
        """Empty, since only the fit loop has a position to restore."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ignore `state`, since only the fit loop has a position to restore."""

    def reset(self) -> None:
        """Every `run` starts its pass anew, so there is nothing to do."""

    def run(self) -> Any:
        """A collective: run this loop now, with the Trainer's present limits, callbacks and loggers."""
        if self.trainer.active_run is None:
            raise ConfigError("A loop's `run` works only in a hook, while the Trainer runs. Call `fit` or its kin.")
        return self.trainer.active_run.trial(self.stage)


class EvaluationLoopView(_LoopView):
    """`trainer.validate_loop`, and `trainer.fit_loop.epoch_loop.val_loop`."""

    __slots__ = ()
    stage, stands_for = "val", "_EvaluationLoop"
    inference_mode = _attribute("inference_mode")
    verbose = _attribute("run_status.verbose")

    @property
    def max_batches(self) -> list[int | float]:
        """The batches in each loader."""
        return list(getattr(self.trainer, f"num_{self.stage}_batches"))

    @property
    def num_dataloaders(self) -> int:
        """The number of loaders."""
        return len(self.max_batches)

    @property
    def batch_progress(self) -> BatchProgress:
        """The batches that have begun."""
        current, total = self.trainer.run_status.evaluation_batch, self.trainer.run_status.evaluation_batches
        return BatchProgress(_counts(current, current), _counts(total, total), current == sum(self.max_batches))

    @property
    def _has_run(self) -> bool:
        return bool(self.trainer.run_progress.validated)


class TestLoopView(EvaluationLoopView):
    """`trainer.test_loop`."""

    __slots__ = ()
    stage = "test"


class PredictionLoopView(EvaluationLoopView):
    """`trainer.predict_loop`. Prediction writers read from it what this rank has predicted."""

    __slots__ = ()
    stage, stands_for = "predict", "_PredictionLoop"

    def _loop(self) -> Any:
        loop = self.trainer.active_run and self.trainer.active_run.prediction
        return loop or SimpleNamespace(latest_indices=[], indices=[], outputs=[])

    @property
    def current_batch_indices(self) -> list[Any]:
        """The latest batch's samples, by their indices in the data set."""
        return list(self._loop().latest_indices)

    @property
    def epoch_batch_indices(self) -> list[list[list[Any]]]:
        """The data set indices of every batch's samples, for each loader."""
        return list(self._loop().indices)

    @property
    def predictions(self) -> list[Any]:
        """Every batch's output; for several loaders, a list of those."""
        loaders = [list(outputs.values()) for outputs in self._loop().outputs]
        return loaders[0] if len(loaders) == 1 else loaders


class EpochLoopView(View):
    """`trainer.fit_loop.epoch_loop`."""

    __slots__ = ()
    max_steps = _attribute("max_steps")
    min_steps = _attribute("min_steps")
    restarting = _attribute("run_status.restarting")
    val_loop = property(lambda self: EvaluationLoopView(self.trainer))
    automatic_optimization = manual_optimization = property(lambda self: Counter(self.trainer, "step"))
    global_step = property(lambda self: self.trainer.global_step)
    batch_idx = property(lambda self: self.trainer.run_status.batch_index)
    total_batch_idx = property(lambda self: self.trainer.run_status.earlier_batches + self.batch_idx)

    @property
    def _batches_that_stepped(self) -> int:
        """The step under which values are logged."""
        progress, idle = self.trainer.run_progress, self.trainer.active_run is None or self.restarting
        return int(progress.step if idle else progress.log_step)

    @property
    def batch_progress(self) -> BatchProgress:
        """The training batches that have begun, and those whose update is done."""
        progress = self.trainer.run_progress
        current = _counts(self.batch_idx + 1, min(progress.batch or self.batch_idx + 1, self.batch_idx + 1))
        total = _counts(self.total_batch_idx + 1, progress.total_batches)
        return BatchProgress(current, total, self.trainer.is_last_batch)

    def _should_accumulate(self) -> bool:
        return bool((self.batch_idx + 1) % self.trainer.accumulate_grad_batches) and not self.trainer.is_last_batch

    def _should_check_val_epoch(self) -> bool:
        every = self.trainer.check_val_every_n_epoch
        return bool(self.trainer.enable_validation) and (every is None or (self.trainer.current_epoch + 1) % every == 0)


class FitLoopView(_LoopView):
    """`trainer.fit_loop`. Lightning's users raise a limit through it, as in `trainer.fit_loop.max_epochs = 7`."""

    __slots__ = ()
    stage, stands_for = "train", "_FitLoop"
    max_epochs = _attribute("max_epochs")
    min_epochs = _attribute("min_epochs")
    max_steps = _attribute("max_steps")
    min_steps = _attribute("min_steps")
    _skip_backward = _attribute("run_status.forward_only")
    epoch_loop = property(lambda self: EpochLoopView(self.trainer))
    epoch_progress = property(lambda self: Counter(self.trainer, "epoch"))
    batch_idx = property(lambda self: self.epoch_loop.batch_idx)
    total_batch_idx = property(lambda self: self.epoch_loop.total_batch_idx)

    @property
    def done(self) -> bool:
        """Whether the fit has reached `max_epochs` or `max_steps`."""
        return bool(self.trainer.run_progress.has_reached(self.max_epochs, self.max_steps))

    def _should_accumulate(self) -> bool:
        return bool(self.epoch_loop._should_accumulate())

    @property
    def max_batches(self) -> int | float:
        """The most batches that an epoch may have. StochasticWeightAveraging raises it for one epoch."""
        return self.trainer.num_training_batches + self.trainer.run_status.spare_batches  # type: ignore[no-any-return]

    @max_batches.setter
    def max_batches(self, count: int | float) -> None:
        length = self.trainer.num_training_batches
        if count < length:
            raise AttributeError("`fit_loop.max_batches` cannot shorten an epoch. Use `limit_train_batches`.")
        self.trainer.run_status.spare_batches = 0 if length == math.inf else count - length

    def state_dict(self) -> dict[str, Any]:
        """Where the fit stands: under Lightning's keys, and as instep's exact `Progress`."""
        progress = self.trainer.run_progress
        return dict(lightning_counters.header(progress)["loops"]["fit_loop"], **{_OURS: copy.copy(progress)})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the place in `state`, which may also be a checkpoint's `["loops"]["fit_loop"]`."""
        for name, value in vars(state.get(_OURS) or lightning_counters.progress_in_loop(state)).items():
            self.trainer.assign_progress(name, value)

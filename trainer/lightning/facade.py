"""The Trainer as modules, callbacks and loggers see it, under Lightning's names.

A read sends nothing to other ranks, so it is safe on one rank alone. A write takes effect or raises. The one
exception is marked: the length of training, if it is read before the train loader has been opened.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState
from torch import Tensor

from instep.callbacks.run_checkpoint import RunCheckpoint
from instep.core.lightning_compat import is_callback
from instep.core.precision import LossScale, Precision
from instep.core.progress import LateCount, Progress, Status
from instep.core.settings import Settings
from instep.data.loaders import Loaders
from instep.folders.atomic import FilePath
from instep.metrics.history import History
from instep.metrics.logs import Logs
from instep.metrics.writer import Results
from instep.optim.optimizers import Optimizers
from instep.step.manual import ManualStep
from instep.step.noise.exact import ExactNoise
from instep.step.placed_model import PlacedModel
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import Layout

from .internals import FitLoopView, LoggerConnectorView


@dataclass
class ActiveRun:
    """The few parts of a running job that the user's code can reach. `build` fills in the last ones as it goes."""

    loaders: Loaders
    logs: Logs
    precision: Precision
    save_checkpoint: Callable[[FilePath, bool], None]
    model: PlacedModel | None = None
    optimizers: Optimizers | None = None
    manual: ManualStep | None = None
    noise: ExactNoise | None = None
    late_count: LateCount | None = None
    """Only under 16-mixed."""


def _in_stage(stage: RunningStage) -> Any:
    def enter(self: "Facade", value: bool) -> None:
        self.state.stage = stage if value else None if self.state.stage == stage else self.state.stage

    return property(lambda self: self.state.stage == stage, enter, doc=f"Whether the stage is {stage.value!r}.")


def _loaders(stage: str) -> Any:
    return property(lambda self: self.attached_loaders.get(stage), doc=f"The {stage} loaders, as they were given.")


def _batch_counts(stage: str) -> Any:
    def read(self: "Facade") -> Any:
        run = self.active_run
        return self.final_counts.get(f"num_{stage}_batches", []) if run is None else run.loaders.lengths(stage)

    return property(read, doc=f"The batches in each {stage} loader.")


def _absent(name: str, instead: str) -> Any:
    def refuse(self: "Facade") -> None:
        raise AttributeError(f"instep's Trainer has no `{name}`. Use {instead}.")

    return property(refuse)


class Facade(Settings):
    """The Trainer's state, and its properties. `Trainer` adds the methods that start a run."""

    strategy: Strategy
    layout: Layout
    callbacks: list[Any]
    loggers: list[Any]
    default_root_dir: str
    barebones = False
    progress_bar_callback = None
    silent = False
    """Print nothing. `verify` and `check_strategy` set it for their own Trainers."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.lightning_module: Any = None
        self.datamodule: Any = None
        self.data_stages: list[TrainerFn] = []
        """Those for which ranks have set the data module up, if it could not come back. Later ranks repeat them."""
        self.attached_loaders: dict[str, Any] = {}
        self.status = Status()
        self.progress = Progress()
        self.results = Results()
        self.run_seed = 0
        self.noise_was_chosen = settings.get("exact_noise") is not None
        """Otherwise a resumed fit takes `exact_noise` from its checkpoint."""
        self.run_id: str | None = None
        """Tells the latest fit's run from every other. A resume in the run's own folder keeps it."""
        self.active_run: ActiveRun | None = None
        self.final_counts: dict[str, Any] = {}
        """What only a run can work out, such as `num_val_batches`, kept for reading after it."""
        self._uses_default_logger = False
        self._ckpt_path: FilePath | None = None
        self._assigned_ckpt_path: FilePath | None = None

    # What the run is doing.

    training = _in_stage(RunningStage.TRAINING)
    sanity_checking = _in_stage(RunningStage.SANITY_CHECKING)
    validating = _in_stage(RunningStage.VALIDATING)
    testing = _in_stage(RunningStage.TESTING)
    predicting = _in_stage(RunningStage.PREDICTING)

    @property
    def state(self) -> TrainerState:
        """The command, the stage, and whether it is running."""
        return self.status.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self.status.state = state

    @property
    def should_stop(self) -> bool:
        """Set it in a hook to end the fit."""
        return self.status.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.status.should_stop = value

    @property
    def ckpt_path(self) -> FilePath | None:
        """The checkpoint that the latest call loaded. If it is assigned, the next call loads that one by default."""
        return self._ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: FilePath | None) -> None:
        self._ckpt_path = self._assigned_ckpt_path = path

    @property
    def evaluating(self) -> bool:
        """Whether a validation or a test is running."""
        return bool(self.validating or self.testing)

    @property
    def interrupted(self) -> bool:
        """Whether the latest call ended early, by an error or a signal."""
        return self.state.status == "interrupted"

    @property
    def global_step(self) -> int:
        """Updates so far, however many optimisers each one steps."""
        self._settle()
        return self.progress.step

    def _settle(self) -> None:
        if self.active_run is not None and self.active_run.late_count is not None:
            self.active_run.late_count.before_read()

    @property
    def current_epoch(self) -> int:
        """Counted from 0."""
        return self.progress.epoch

    @property
    def is_last_batch(self) -> bool:
        """Whether the epoch's last training batch has begun."""
        return self.progress.last_batch or (self.active_run is not None and self.status.in_last_batch)

    @property
    def fit_loop(self) -> FitLoopView:
        """Lightning's name for the limits of a fit."""
        return FitLoopView(self, self.progress)

    # Where it runs.

    accelerator = _absent("accelerator", "`trainer.strategy.root_device`")
    precision_plugin = _absent("precision_plugin", "`trainer.precision` and `trainer.scaler`")
    profiler = _absent("profiler", "torch.profiler")

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return self.layout.cluster.rank if self.layout.cluster else self.strategy.world.rank

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return self.layout.cluster.local_rank if self.layout.cluster else self.strategy.world.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number in the job."""
        return self.layout.cluster.node_rank if self.layout.cluster else 0

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        """The processes of the job."""
        self._note_world_size_read()
        return self.layout.world_size

    @property
    def num_devices(self) -> int:
        """The devices of the job on this machine."""
        return len(self.device_ids)

    @property
    def device_ids(self) -> list[int]:
        """Their indices."""
        self._note_world_size_read()
        devices = [device for own in self.layout.ranks for device in own]
        return [position if device.index is None else device.index for position, device in enumerate(devices)]

    def _note_world_size_read(self) -> None:
        """Only for a warning: data hooks written for Lightning often divide their batch size by it."""
        if self.active_run is not None:
            self.active_run.loaders.world_size_was_read = True

    # The data.

    train_dataloader = _loaders("train")
    val_dataloaders = _loaders("val")
    test_dataloaders = _loaders("test")
    predict_dataloaders = _loaders("predict")
    num_val_batches = _batch_counts("val")
    num_test_batches = _batch_counts("test")
    num_predict_batches = _batch_counts("predict")

    @property
    def enable_validation(self) -> bool:
        """Whether there is a validation loader."""
        return bool(self.num_val_batches)

    @property
    def num_training_batches(self) -> int | float:
        """The batches of an epoch.

        Up to `configure_optimizers`, a read opens the train loader. If each rank has a stream of its own, that is a
        collective, since a schedule needs the length of the longest.
        """
        if self.active_run is None:
            return self.final_counts.get("num_training_batches", math.inf)  # type: ignore[no-any-return]
        loaders = self.active_run.loaders
        if self.state.fn == "fit":
            return next((loader.length for loader in loaders.open("train")), 0)
        return next(iter(loaders.lengths("train")), 0)

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The updates of the whole fit, from `num_training_batches`. It is the same under every strategy."""
        if self.active_run is None:
            if "estimated_stepping_batches" not in self.final_counts:
                raise ConfigError("`estimated_stepping_batches` needs the data: read it in `configure_optimizers`.")
            return self.final_counts["estimated_stepping_batches"]  # type: ignore[no-any-return]
        batches, epochs = self.num_training_batches, -1 if self.max_epochs is None else self.max_epochs
        limits: list[int | float] = [math.inf, *[self.max_steps] * (self.max_steps >= 0)]
        if batches < math.inf and epochs >= 0:
            limits.append(math.ceil(batches / self.accumulate_grad_batches) * epochs)
        return min(limits)

    # The model and its optimisers.

    @property
    def model(self) -> Any:
        """The user's module, never a wrapper."""
        return self.lightning_module

    @property
    def optimizers(self) -> list[Any]:
        """Those of the running fit, or else of the last one."""
        return [] if (built := self._optimizers()) is None else built.all

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        """Their schedulers."""
        return [] if (built := self._optimizers()) is None else built.schedulers

    def _optimizers(self) -> Optimizers | None:
        self._settle()
        return None if self.active_run is None else self.active_run.optimizers

    @property
    def scaler(self) -> LossScale | None:
        """The loss scale of a running 16-mixed fit."""
        return None if self.active_run is None else self.active_run.precision.scaler

    # Logged values, and loggers.

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything that was logged. See `Logs.callback_metrics` for reads during a batch."""
        return self.results.callback if self.active_run is None else self.active_run.logs.callback_metrics()

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest values that the loggers got."""
        return self.results.logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values that were logged with prog_bar=True."""
        return self.results.bar

    @property
    def history(self) -> History:
        """All values that the loggers got, by name."""
        return self.results.history

    @property
    def logger(self) -> Any:
        """The first logger, if there is one."""
        return next(iter(self.loggers), None)

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else the run folder."""
        return getattr(self.logger, "log_dir", None) or getattr(self.logger, "save_dir", None) or self.default_root_dir

    @property
    def _logger_connector(self) -> LoggerConnectorView:
        every = self.log_every_n_steps
        return LoggerConnectorView(should_update_logs=bool(every) and (self.progress.log_step + 1) % every == 0)

    def open_default_logger(self) -> None:
        """Unless the user chose the loggers, log to `metrics.csv`, straight in the run folder."""
        if self._uses_default_logger:
            self.loggers = [CSVLogger(self.default_root_dir, name="", version="")]

    # Callbacks.

    @property
    def run_checkpoint(self) -> RunCheckpoint | None:
        """The callback that saves by time and on signals. None if checkpointing is off."""
        return next((callback for callback in self.callbacks if isinstance(callback, RunCheckpoint)), None)

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        """All callbacks that save checkpoints."""
        return [callback for callback in self.callbacks if is_callback(callback, "Checkpoint")]

    @property
    def checkpoint_callback(self) -> Any:
        """The first of them, if any."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        """All EarlyStopping callbacks."""
        return [callback for callback in self.callbacks if is_callback(callback, "EarlyStopping")]

    @property
    def early_stopping_callback(self) -> Any:
        """The first of them, if any."""
        return next(iter(self.early_stopping_callbacks), None)

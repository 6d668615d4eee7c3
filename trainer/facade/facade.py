"""The Trainer as modules, callbacks and loggers see it, under Lightning's names.

A read sends nothing to other ranks, so it is safe on one rank alone. A write takes effect or raises. The one
exception is marked: the length of training, if it is read before the train loader has been opened.
"""

import math
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState
from torch import Tensor

from instep.callbacks.run_checkpoint import RunCheckpoint
from instep.checkpoints.storage import Storage
from instep.core import gather
from instep.core.lightning_compat import is_callback
from instep.core.precision import LossScale, Precision
from instep.core.progress import Progress, SavePoint, Status
from instep.core.settings import Settings
from instep.empty.recording import empty_weights
from instep.folders.atomic import FilePath
from instep.metrics.history import History
from instep.metrics.writer import Results
from instep.optim.forms import parse
from instep.optim.optimizers import Optimizers
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import Layout

from . import connectors, hardware, loops
from .active_run import ActiveRun
from .counts import count_batches


def _in_stage(stage: RunningStage) -> Any:
    def enter(self: "Facade", value: bool) -> None:
        self.state.stage = stage if value else None if self.state.stage == stage else self.state.stage

    return property(lambda self: self.state.stage == stage, enter, doc=f"Whether the stage is {stage.value!r}.")


def _loaders(stage: str) -> Any:
    def read(self: "Facade") -> Any:
        return self.attached_loaders.get(stage) if self.active_run is None else self.active_run.loaders.shown(stage)

    return property(read, doc=f"The {stage} loaders, as they were given, or as Lightning shows them to a rank.")


def _batch_counts(stage: str) -> Any:
    def read(self: "Facade") -> Any:
        run = self.active_run
        return self.final_counts.get(f"num_{stage}_batches", []) if run is None else run.loaders.lengths(stage)

    return property(read, doc=f"The batches in each {stage} loader.")


def _view(kind: type[loops.View]) -> Any:
    return property(kind, doc=kind.__doc__)


class _History:
    """All values that the loggers got, by name. It is no property, so that a subclass may take the name for its own."""

    def __get__(self, trainer: "Facade", kind: object = None) -> History:
        return self if trainer is None else trainer.run_results.history


class Facade(Settings):
    """The Trainer's state, and its properties. `Trainer` adds the methods that start a run."""

    strategy: Strategy
    rank_layout: Layout
    callbacks: list[Any]
    default_root_dir: str
    storage: Storage
    profiler: Any = None
    """One of Lightning's profilers. By default the one that does nothing."""
    cluster_environment: Any = None
    """The ClusterEnvironment plugin, if one was given."""
    _results = None
    _model_registry = None
    silent = False
    """Print nothing. `verify` and `check_strategy` set it for their own Trainers."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.lightning_module: Any = None
        self.datamodule: Any = None
        self.data_stages: list[TrainerFn] = []
        """The stages whose `setup` ran only on the ranks' copies of the data module. Later ranks repeat them."""
        self.attached_loaders: dict[str, Any] = {}
        self.run_status = Status()
        self.run_progress = Progress()
        self.run_results = self._new_results()
        self.run_seed = 0
        self.setup_generators: dict[str, Any] | None = None
        """The caller's RNG state, which `setup` starts from under Lightning's conventions. If None, `run_seed` does."""
        self.noise_was_chosen = settings.get("exact_noise") is not None
        """Whether `exact_noise` was passed. If not, a resumed fit takes it from its checkpoint."""
        self.run_id: str | None = None
        """The unique id of the latest fit's run. A resume in the run's own folder keeps it."""
        self.active_run: ActiveRun | None = None
        self.final_counts: dict[str, Any] = {}
        """What only a run can work out, such as `num_val_batches`, kept for reading after it."""
        self.added_attributes = SimpleNamespace()
        """The attributes that a subclass or a hook has given the Trainer. They are synced back from the ranks."""
        self._own_names: set[str] = set()
        self._loggers: list[Any] = []
        self._assigned_progress: dict[str, Any] = {}
        self._ckpt_path: FilePath | None = None
        self._assigned_ckpt_path: FilePath | None = None

    def note_added_attributes(self) -> None:
        """Bring `added_attributes` up to date."""
        vars(self.added_attributes).clear()
        vars(self.added_attributes).update({key: own for key, own in vars(self).items() if key not in self._own_names})

    def _new_results(self) -> Results:
        as_lightning = self.conventions.logs_as_lightning
        return Results(as_lightning, None if as_lightning and self.precision != "64-true" else torch.float64)

    # What the run is doing.

    training = _in_stage(RunningStage.TRAINING)
    sanity_checking = _in_stage(RunningStage.SANITY_CHECKING)
    validating = _in_stage(RunningStage.VALIDATING)
    testing = _in_stage(RunningStage.TESTING)
    predicting = _in_stage(RunningStage.PREDICTING)

    @property
    def state(self) -> TrainerState:
        """The command, the stage, and whether it is running."""
        return self.run_status.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self.run_status.state = state

    @property
    def should_stop(self) -> bool:
        """Set it in a hook to end the fit."""
        return self.run_status.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.run_status.should_stop = value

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
        """Updates so far, or under Lightning's conventions the optimisers' steps."""
        self._count_pending()
        return self.run_progress.global_step

    def _count_pending(self) -> None:
        if self.active_run is not None and self.active_run.late_count is not None:
            self.active_run.late_count.before_read()

    @property
    def current_epoch(self) -> int:
        """The index of the current epoch, from 0."""
        status, progress = self.run_status, self.run_progress
        is_over = status.epoch_left_open or (status.restarting and progress.save_point is SavePoint.AFTER_EPOCH)
        return progress.epoch + (is_over and self.conventions.counts_cut_epoch)

    def assign_progress(self, name: str, value: Any) -> None:
        """Set the count `name` of the fit's `Progress` to `value`. Between runs, the next fit starts from it."""
        values = {name: value} | ({"extra_steps": 0} if name == "step" else {})
        vars(self.run_progress).update(values)
        self._assigned_progress |= values if self.active_run is None else {}

    @property
    def received_sigterm(self) -> bool:
        """Whether the running call has been asked to stop by SIGTERM."""
        return self.active_run is not None and self.active_run.stop.signal == signal.SIGTERM

    @property
    def is_last_batch(self) -> bool:
        """Whether the epoch's last training batch has begun."""
        return self.run_progress.last_batch or self.run_status.in_last_batch

    # Lightning's inner objects.

    fit_loop = _view(loops.FitLoopView)
    validate_loop = _view(loops.EvaluationLoopView)
    test_loop = _view(loops.TestLoopView)
    predict_loop = _view(loops.PredictionLoopView)
    _logger_connector = _view(connectors.LoggerConnector)
    _data_connector = _view(connectors.DataConnector)
    _accelerator_connector = _view(connectors.AcceleratorConnector)
    _checkpoint_connector = _view(connectors.CheckpointConnector)
    _evaluation_loop = property(lambda self: self.test_loop if self.state.fn == "test" else self.validate_loop)
    _val_check_time_interval = property(Settings.validation_seconds)

    @property
    def _active_loop(self) -> Any:
        loop = self.fit_loop if self.training else self.predict_loop if self.predicting else self._evaluation_loop
        return None if self.state.stage is None else loop

    # Where it runs.

    @property
    def accelerator(self) -> Any:
        """Lightning's object for the type of device."""
        return hardware.accelerator_for(self.strategy.root_device, self.lightning_module or self)

    @property
    def precision_plugin(self) -> Any:
        """Lightning's object for the precision."""
        device, model = self.strategy.root_device, self.lightning_module or self
        return hardware.precision_plugin_for(str(self.precision), device, self.scaler, model)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """A context in which modules are built in the Trainer's precision. `empty_init` adds `empty_weights`."""
        precision = Precision(str(self.precision), self.strategy.root_device)
        with precision.default_dtype(), empty_weights() if empty_init else nullcontext():
            yield

    def whole_model(self) -> AbstractContextManager[Any]:
        """A collective, for hooks: a context in which the model has its whole weights, under any strategy."""
        if self.active_run is None or self.active_run.model is None:
            return nullcontext()
        return self.strategy.whole_model()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        """The arguments of a DistributedSampler for this rank, if the strategy has ranks."""
        return self.strategy.distributed_sampler_kwargs if self.strategy.multiprocess else None

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return self.rank_layout.cluster.rank if self.rank_layout.cluster else self.strategy.world.rank

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return self.rank_layout.cluster.local_rank if self.rank_layout.cluster else self.strategy.world.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number in the job."""
        return self.rank_layout.cluster.node_rank if self.rank_layout.cluster else 0

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0."""
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        """The number of processes in the job."""
        self._note_world_size_read()
        return self.rank_layout.world_size

    @property
    def num_devices(self) -> int:
        """The number of devices that the job uses on this machine."""
        return len(self.device_ids)

    @property
    def device_ids(self) -> list[int]:
        """The indices of the job's devices on this machine."""
        self._note_world_size_read()
        devices = [device for own in self.rank_layout.ranks for device in own]
        return [position if device.index is None else device.index for position, device in enumerate(devices)]

    def gather_stacked(self, data: Any, sync_grads: bool) -> Any:
        """A collective: `data` from every replica, stacked. With `sync_grads`, gradients flow back."""
        context = None if self.active_run is None else self.active_run.logs.context
        return gather.all_gather(context, self.strategy.world, data, self.strategy.root_device, sync_grads, stacks=True)

    def _note_world_size_read(self) -> None:
        """Note the read for a warning, since data hooks written for Lightning often divide their batch size by it."""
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
    def num_sanity_val_batches(self) -> list[int | float]:
        """The batches that the sanity check takes of each validation loader."""
        steps = math.inf if self.num_sanity_val_steps < 0 else self.num_sanity_val_steps
        return [min(steps, count) for count in self.num_val_batches] if self.state.fn == "fit" else []

    @property
    def val_check_batch(self) -> int | float | None:
        """The training batches between two validations. None if those go by time."""
        interval = self.val_check_interval
        if not isinstance(interval, float):
            return interval if isinstance(interval, int) else None
        batches = self.num_training_batches
        return batches if batches == math.inf else max(1, int(batches * interval))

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
        if self.active_run is None and "num_training_batches" not in self.final_counts:
            count_batches(self, "train")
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
        """The optimisers of the running fit, or else of the last one."""
        return [] if (built := self._optimizers()) is None else built.all

    @optimizers.setter
    def optimizers(self, optimizers: Sequence[Any]) -> None:
        self.built_optimizers().replace([getattr(own, "_optimizer", own) for own in optimizers])

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        """The scheduler configs of the running fit, or else of the last one."""
        return [] if (built := self._optimizers()) is None else built.schedulers

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[Any]) -> None:
        self.built_optimizers().schedulers = configs

    def built_optimizers(self) -> Optimizers:
        """The optimisers and schedulers. Raises if they have not been built yet."""
        if (built := self._optimizers()) is None:
            raise ConfigError("There are no optimisers yet. Return them from `configure_optimizers`.")
        return built

    def configure_optimizers_again(self) -> None:
        """Replace the optimisers and schedulers with what the module's `configure_optimizers` returns now."""
        model = self.lightning_module
        self.optimizers, self.lr_scheduler_configs = parse(model.configure_optimizers(), model.automatic_optimization)

    def _optimizers(self) -> Optimizers | None:
        self._count_pending()
        return None if self.active_run is None else self.active_run.optimizers

    @property
    def scaler(self) -> LossScale | None:
        """The loss scale of a running 16-mixed fit."""
        return None if self.active_run is None else self.active_run.precision.scaler

    # Logged values, and loggers.

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything that was logged. See `Logs.callback_metrics` for reads during a batch."""
        return self.run_results.callback if self.active_run is None else self.active_run.logs.callback_metrics()

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest values that are meant for the loggers."""
        return self._caught_up().logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values that were logged with prog_bar=True."""
        return self._caught_up().bar

    def _caught_up(self) -> Results:
        """The results, brought up to date. With several ranks, they are as old as the last step that logged."""
        if self.active_run is not None:
            self.active_run.logs.catch_up()
        return self.run_results

    history = _History()

    @property
    def loggers(self) -> list[Any]:
        """The loggers. Only rank 0 writes to them."""
        return self._loggers

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        self._loggers = loggers or []

    @property
    def logger(self) -> Any:
        """The first logger, if there is one."""
        return next(iter(self.loggers), None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str:
        """The first logger's folder, or else the run folder."""
        folders = (getattr(self.logger, name, None) for name in ("log_dir", "save_dir"))
        return next(
            (os.fspath(own) for own in folders if own and isinstance(own, str | os.PathLike)), self.default_root_dir
        )

    # Callbacks.

    def stop_saver(self) -> Callable[[int], str] | None:
        """The function that saves on a stop signal or by time, if any. It takes the signal, and returns the path."""
        checkpoint = self.run_checkpoint
        return None if checkpoint is None else lambda _: checkpoint.save(self)

    def resume_hint(self, path: str) -> str:
        """The argument of `fit` that goes on from the checkpoint `path`, which `stop_saver` has written."""
        return "ckpt_path='last'"

    @property
    def run_checkpoint(self) -> RunCheckpoint | None:
        """The callback that saves by time and on signals. None if checkpointing is off."""
        return next((callback for callback in self.callbacks if isinstance(callback, RunCheckpoint)), None)

    @property
    def progress_bar_callback(self) -> Any:
        """The first progress bar among the callbacks, if any."""
        return next((callback for callback in self.callbacks if is_callback(callback, "ProgressBar")), None)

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

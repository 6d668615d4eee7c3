"""What modules and callbacks can read from the Trainer, under Lightning's names."""

import math
from typing import TYPE_CHECKING, Any

from lightning.pytorch.trainer.states import RunningStage, TrainerState
from torch import Tensor

from instep.callbacks.run_checkpoint import RunCheckpoint
from instep.core import lightning_compat
from instep.core.settings import Settings
from instep.metrics.history import History
from instep.metrics.writer import Results
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import Layout

if TYPE_CHECKING:
    from instep.runtime.session import Session


def _in_stage(stage: RunningStage) -> Any:
    def enter(self: "Properties", value: bool) -> None:
        self.state.stage = stage if value else None if self.state.stage == stage else self.state.stage

    return property(lambda self: self.state.stage == stage, enter)


def _loaders(stage: str) -> Any:
    return property(lambda self: self.attached_loaders.get(stage))


def _batch_counts(name: str, stage: str) -> Any:
    def read(self: "Properties") -> Any:
        return self.facts.get(name, []) if self.session is None else [feed.length for feed in self.session.feeds(stage)]

    return property(read)


def _absent(name: str, instead: str) -> Any:
    def refuse(self: "Properties") -> None:
        raise AttributeError(f"instep's Trainer has no `{name}`. Use {instead}.")

    return property(refuse)


class Properties(Settings, lightning_compat.LightningView):
    strategy: Strategy
    layout: Layout
    session: "Session | None"
    state: TrainerState
    results: Results
    callbacks: list[Any]
    loggers: list[Any]
    default_root_dir: str
    lightning_module: Any
    attached_loaders: dict[str, Any]
    facts: dict[str, Any]
    """What only a run can work out, kept for reading after it."""

    silent = False
    stop_after: int | None = None
    """For the runs of `verify`: ends a fit early, while schedules keep the length of the whole run."""

    training = _in_stage(RunningStage.TRAINING)
    sanity_checking = _in_stage(RunningStage.SANITY_CHECKING)
    validating = _in_stage(RunningStage.VALIDATING)
    testing = _in_stage(RunningStage.TESTING)
    predicting = _in_stage(RunningStage.PREDICTING)
    train_dataloader, val_dataloaders = _loaders("train"), _loaders("val")
    test_dataloaders, predict_dataloaders = _loaders("test"), _loaders("predict")
    num_val_batches = _batch_counts("num_val_batches", "val")
    num_test_batches = _batch_counts("num_test_batches", "test")
    num_predict_batches = _batch_counts("num_predict_batches", "predict")

    accelerator = _absent("accelerator", "`trainer.strategy.root_device`")
    precision_plugin = _absent("precision_plugin", "`trainer.precision` and `trainer.scaler`")
    profiler = _absent("profiler", "torch.profiler")

    @property
    def interrupted(self) -> bool:
        return self.state.status == "interrupted"

    def enter_stage(self, stage: str) -> None:
        self.state.stage = RunningStage(stage)

    @property
    def evaluating(self) -> bool:
        return bool(self.validating or self.testing)

    @property
    def enable_validation(self) -> bool:
        return bool(self.num_val_batches)

    @property
    def model(self) -> Any:
        return self.lightning_module

    @property
    def global_step(self) -> int:
        """Updates so far, however many optimisers each one steps."""
        return self.progress.step

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch

    @property
    def is_last_batch(self) -> bool:
        return self.progress.last_batch or (self.session is not None and self.session.on_last_batch)

    @property
    def global_rank(self) -> int:
        return self.layout.cluster.rank if self.layout.cluster else self.strategy.world.rank

    @property
    def local_rank(self) -> int:
        return self.layout.cluster.local_rank if self.layout.cluster else self.strategy.world.local_rank

    @property
    def node_rank(self) -> int:
        return self.layout.cluster.node_rank if self.layout.cluster else 0

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        self._note_asking()
        return self.layout.world_size

    @property
    def num_devices(self) -> int:
        return len(self.device_ids)

    @property
    def device_ids(self) -> list[int]:
        self._note_asking()
        devices = [device for own in self.layout.ranks for device in own]
        return [position if device.index is None else device.index for position, device in enumerate(devices)]

    def _note_asking(self) -> None:
        if self.session is not None:
            self.session.asked_for_ranks = True

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.results.callback if self.session is None else self.session.latest_metrics()

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self.results.logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return self.results.bar

    @property
    def history(self) -> History:
        return self.results.history

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @property
    def log_dir(self) -> str:
        return getattr(self.logger, "log_dir", None) or getattr(self.logger, "save_dir", None) or self.default_root_dir

    @property
    def run_checkpoint(self) -> RunCheckpoint | None:
        return next((callback for callback in self.callbacks if isinstance(callback, RunCheckpoint)), None)

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [callback for callback in self.callbacks if lightning_compat.is_callback(callback, "Checkpoint")]

    @property
    def checkpoint_callback(self) -> Any:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return [callback for callback in self.callbacks if lightning_compat.is_callback(callback, "EarlyStopping")]

    @property
    def early_stopping_callback(self) -> Any:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def scaler(self) -> Any:
        """The loss scale of a running 16-mixed fit."""
        return None if self.session is None else self.session.precision.scaler

    @property
    def num_training_batches(self) -> int | float:
        if self.session is None:
            return self.facts.get("num_training_batches", math.inf)  # type: ignore[no-any-return]
        return next((feed.length for feed in self.session.feeds("train")), 0)

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The updates of the whole fit. It is the same under every strategy."""
        if self.session is None:
            if "estimated_stepping_batches" not in self.facts:
                raise ConfigError("`estimated_stepping_batches` needs the data: read it in `configure_optimizers`.")
            return self.facts["estimated_stepping_batches"]  # type: ignore[no-any-return]
        batches, epochs = self.num_training_batches, -1 if self.max_epochs is None else self.max_epochs
        limits: list[int | float] = [math.inf, *[self.max_steps] * (self.max_steps >= 0)]
        if batches < math.inf and epochs >= 0:
            limits.append(math.ceil(batches / self.accumulate_grad_batches) * epochs)
        return min(limits)

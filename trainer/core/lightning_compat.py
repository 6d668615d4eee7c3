"""What instep uses of Lightning beyond its public interface, for both of its package names."""

import csv
import importlib
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from instep.strategies.errors import ConfigError

from .progress import AFTER_BATCH, AFTER_EPOCH, AFTER_VALIDATION, Progress

MADE_ON_DEMAND = ("_hparams_initial",)
"""Attributes of Lightning's own that a fresh module does not have yet."""

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_BASES = tuple(
    f"{p}.{m}" for p in _PACKAGES for m in ("core.hooks", "core.module", "core.datamodule", "callbacks.callback")
)


def classes(module: str, name: str) -> tuple[Any, ...]:
    """A class, from each of Lightning's packages that is in use and has it."""
    homes = [importlib.import_module(f"{package}.{module}") for package in _PACKAGES if package in sys.modules]
    return tuple(getattr(home, name) for home in homes if hasattr(home, name))


def is_module(value: object) -> bool:
    return hasattr(type(value), "training_step") and isinstance(value, classes("core", "LightningModule"))


def is_datamodule(value: object) -> bool:
    return isinstance(value, classes("core", "LightningDataModule"))


def is_callback(value: object, kind: str = "Callback") -> bool:
    return isinstance(value, classes("callbacks", kind))


def is_logger(value: object, kind: str = "Logger") -> bool:
    return isinstance(value, classes("loggers", kind))


def override(owner: object, name: str) -> Callable[..., Any] | None:
    """The hook, if it is anything but Lightning's default."""
    hook = getattr(owner, name, None)
    return hook if callable(hook) and getattr(hook, "__module__", None) not in _BASES else None


def trainer_of(module: Any) -> Any:
    """None where the `trainer` property would raise."""
    return module._trainer


def set_rank(rank: int) -> int:
    """Lightning reads the rank once, when it is imported. Returns the one before."""
    previous: int = getattr(rank_zero_only, "rank", 0)
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    return previous


def uncombined(given: Any, mode: str) -> Any:
    if not isinstance(given, classes("utilities", "CombinedLoader")):
        return given
    if given._mode != mode:
        raise ConfigError(f"CombinedLoader(mode={given._mode!r}) is not supported here. Use {mode!r}, or a plain list.")
    return given.iterables


def logs_hyperparameters(owner: Any) -> bool:
    return bool(getattr(owner, "_log_hyperparams", False))


def hyperparameters_argument(owner: Any) -> str | None:
    """The constructor argument that the hyperparameters came in, if they came in one."""
    return getattr(owner, "_hparams_name", None)


def checks_between_log_steps(callback: Any) -> bool:
    """Whether a ModelCheckpoint reads its monitored metric after training batches."""
    by_batch = is_callback(callback, "ModelCheckpoint") and (
        callback._every_n_train_steps or callback._train_time_interval
    )
    return bool(by_batch and callback.monitor)


def hooked_optimizer(optimizer: Any, stepper: Any) -> Any:
    """Lightning's wrapper, whose `step` calls `stepper.optimizer_step(optimizer, closure)`."""
    return LightningOptimizer._to_lightning_optimizer(optimizer, stepper)


class _AppendingWriter(ExperimentWriter):
    """Lightning's writer deletes the `metrics.csv` that it finds. This one goes on with it."""

    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    def _rewrite_with_new_header(self, fieldnames: list[str]) -> None:
        self.keep(None, fieldnames)

    def rows(self) -> list[dict[str, str]]:
        """Those that are whole: a kill may have cut the last one short."""
        if not self._fs.isfile(self.metrics_file_path):
            return []
        with self._fs.open(self.metrics_file_path, "r", newline="") as file:
            return list(csv.DictReader(line for line in file if line.endswith("\n")))

    def count(self) -> int:
        exists = self._fs.isfile(self.metrics_file_path)
        return max(self._fs.cat_file(self.metrics_file_path).count(b"\n") - 1, 0) if exists else 0

    def keep(self, count: int | None, fieldnames: list[str] | None = None) -> None:
        """Rewrite the file with its first `count` rows."""
        rows, path = self.rows()[:count], self.metrics_file_path
        if rows:
            with self._fs.open(f"{path}.new", "w", newline="") as file:
                writer = csv.DictWriter(file, fieldnames or self.metrics_keys)
                writer.writeheader()
                writer.writerows(rows)
            self._fs.mv(f"{path}.new", path)
        elif self._fs.isfile(path):
            self._fs.rm_file(path)
            if fieldnames is not None:  # `save` has seen the file, and will not write a header
                self._fs.pipe_file(path, (",".join(fieldnames) + os.linesep).encode())


def open_csv(logger: Any) -> _AppendingWriter:
    logger._experiment = writer = _AppendingWriter(logger.log_dir)
    return writer


class LightningView:
    """The parts of Lightning's Trainer that its stock callbacks and mixins reach into."""

    progress: Progress
    log_every_n_steps: int
    should_stop: bool
    barebones = False
    progress_bar_callback = None

    @property
    def fit_loop(self) -> Any:
        progress = self.progress
        epoch_loop = SimpleNamespace(
            _batches_that_stepped=progress.log_step,
            batch_progress=SimpleNamespace(is_last_batch=progress.last_batch),
            val_loop=SimpleNamespace(_has_run=progress.validated),
        )
        return SimpleNamespace(epoch_loop=epoch_loop)

    @property
    def _logger_connector(self) -> Any:
        every = self.log_every_n_steps
        return SimpleNamespace(should_update_logs=bool(every) and (self.progress.log_step + 1) % every == 0)


def checkpoint_header(progress: Progress) -> dict[str, Any]:
    """Without `loops`, Lightning would silently restart its counters on our checkpoint."""

    def tracker(count: int, stages: str = "ready started processed completed") -> dict[str, int]:
        return dict.fromkeys(stages.split(), count)

    def both(total: int, current: int, *stages: str) -> dict[str, Any]:
        return {"total": tracker(total, *stages), "current": tracker(current, *stages)}

    ended, begun = progress.pending == AFTER_EPOCH, bool(progress.batch or progress.pending)
    epochs = tracker(progress.epoch) | {"ready": progress.epoch + begun, "started": progress.epoch + begun}
    epochs["processed"] += ended
    idle = {"state_dict": {}, "batch_progress": both(0, 0) | {"is_last_batch": False}}
    steps = both(progress.step, 0, "ready completed")
    fit_loop = {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.step},
        "epoch_loop.batch_progress": both(progress.batches_in_all, progress.batch)
        | {"is_last_batch": progress.last_batch},
        "epoch_loop.scheduler_progress": both(0, 0, "ready completed"),
        "epoch_loop.automatic_optimization.state_dict": {},
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": both(progress.step, 0, "ready started completed")}
        },
        "epoch_loop.manual_optimization.state_dict": {},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
        "epoch_loop.val_loop.state_dict": {},
        "epoch_loop.val_loop.batch_progress": idle["batch_progress"],
        "epoch_progress": {"total": epochs, "current": epochs},
    }
    return {
        "epoch": progress.epoch,
        "global_step": progress.step,
        "pytorch-lightning_version": pl.__version__,
        "loops": {
            "fit_loop": fit_loop,
            "validate_loop": idle,
            "test_loop": idle,
            "predict_loop": {"state_dict": {}, "batch_progress": both(0, 0)},
        },
    }


def progress_of(checkpoint: dict[str, Any]) -> Progress:
    """Where a checkpoint that Lightning wrote stands."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    progress = Progress(epoch=checkpoint.get("epoch", 0), step=checkpoint.get("global_step", 0))
    if loop is not None:
        epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
        progress.batches_in_all = batches["total"]["processed"]
        progress.epoch = epochs["processed"]
        if epochs["started"] > epochs["processed"]:
            progress.batch, progress.last_batch = batches["current"]["processed"], batches["is_last_batch"]
            progress.pending = AFTER_VALIDATION if batches["current"]["completed"] == progress.batch else AFTER_BATCH
    return progress

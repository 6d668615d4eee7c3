"""The default checkpoint callback."""

import math
import os
import warnings
from functools import partial
from itertools import chain, count
from typing import Any

from lightning.pytorch.callbacks import Checkpoint
from torch import nn

from instep.checkpoints import files, schema
from instep.constraints import multipliers, standing
from instep.empty import sources
from instep.folders import locations
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError, suggest
from instep.strategies.watchdog.heartbeat import Phase

_FORMATS = ("auto", "file", "sharded")


def saves_sharded(trainer: Any) -> bool:
    """Whether a checkpoint that `trainer` saves now is a folder of parts."""
    default = "file" if trainer.conventions.saves_objects else "auto"  # Lightning's own readers know only files
    asked = default if trainer.run_checkpoint is None else trainer.run_checkpoint.format
    if asked == "sharded" and trainer.storage.plugin is not None:
        raise ConfigError(
            "A CheckpointIO plugin writes one file, so format='sharded' cannot work. Remove one of the two."
        )
    in_shards = trainer.active_run is not None and trainer.strategy.shards_weights and trainer.storage.plugin is None
    return in_shards and sources.was_built_empty(trainer.lightning_module) if asked == "auto" else asked == "sharded"


class RunCheckpoint(Checkpoint):
    """Keeps `last.ckpt`, the `keep` newest checkpoints and the best in `<default_root_dir>/checkpoints`.

    It saves at each epoch's end, after a time without a save, and on a stop signal. If the model has constraints,
    the best is the best of those that meet them, or else the one that breaks them least.

    Args:
        monitor: The metric that "best" goes by. By default an EarlyStopping's, or else `val/loss` or `val_loss`.
        mode: "min" or "max".
        keep: How many of the newest checkpoints stay.
        every_minutes: The longest time without a save. None for no limit.
        every_epoch: With False it saves by time and on signals only, and writes no `last.ckpt`.
        format: "file", or "sharded" for a folder in which each rank writes its part. "auto" shards a model that was
            built empty and runs under `fsdp`. It holds for the Trainer's other saves too.
        asynchronous: Whether to write while training goes on, from a copy on the host. "auto" does so for sharded
            checkpoints on accelerators.
        trainable_only: Leave out the frozen weights. A model that has other values for them cannot load the result.
        dirpath: Another folder, or a URL for fsspec.
    """

    format = "auto"
    asynchronous: bool | str = "auto"
    trainable_only = False
    folder: str | None = None
    """The `dirpath` that was asked for, if any."""

    branches = False
    """Set for a fit that goes on from a named checkpoint. The files before that one still belong to the earlier run."""
    fallback_folder: str | None = None
    """Where it saves if the run folder cannot be written to: beside the files of the user's own callback."""
    current_score: float | None = None
    save_top_k = 1
    """Loggers that upload checkpoints read this and `current_score`, as they would on a ModelCheckpoint."""

    def __init__(
        self,
        monitor: str | None = None,
        mode: str = "min",
        keep: int = 2,
        every_minutes: float | None = 15.0,
        every_epoch: bool = True,
        format: str = "auto",
        asynchronous: bool | str = "auto",
        trainable_only: bool = False,
        dirpath: FilePath | None = None,
    ) -> None:
        if format not in _FORMATS:
            raise ConfigError(f"RunCheckpoint(format={format!r}) is unknown.{suggest(format, _FORMATS)}")
        if not isinstance(asynchronous, bool) and asynchronous != "auto":
            raise ConfigError(f"RunCheckpoint(asynchronous={asynchronous!r}) must be True, False or 'auto'.")
        if not isinstance(trainable_only, bool):
            raise ConfigError(f"RunCheckpoint(trainable_only={trainable_only!r}) must be True or False.")
        if mode not in ("min", "max"):
            raise ConfigError(f"RunCheckpoint(mode={mode!r}) must be 'min' or 'max'.")
        if not isinstance(keep, int) or keep < 1:
            raise ConfigError(f"RunCheckpoint(keep={keep!r}) must be a count of at least 1.")
        self.monitor, self.mode, self.keep = monitor, mode, keep
        self.every_minutes, self.every_epoch = every_minutes, every_epoch
        self.format, self.asynchronous, self.trainable_only = format, asynchronous, trainable_only
        self.folder = None if dirpath is None else locations.full(dirpath)
        self.dirpath = ""
        self._has_constraints = False
        self.forget()

    def forget(self) -> None:
        """Start a new run, which owns no files yet."""
        self.best_model_score: float | None = None
        self._best, self._saved_step = "", -1
        self._own: list[str] = []
        self._best_values: dict[str, float] | None = {}
        """The constraints' logged values at the best checkpoint. None if only its file has them."""
        self._validated_step = -1
        self._before: dict[str, Any] = {}
        """The metrics before the latest validation, to spot the constraints that it did not measure."""

    @property
    def best_model_path(self) -> str:
        """The best checkpoint. Until a monitored value has been logged, that is the newest."""
        name = self._best or "".join(self._own[-1:])
        return os.path.join(self.dirpath, name) if name else ""

    @property
    def last_model_path(self) -> str:
        """The newest checkpoint, or an empty string before the first."""
        name = "last.ckpt" if self.every_epoch else "".join(self._own[-1:])
        return os.path.join(self.dirpath, name) if self._own else ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.dirpath = self.fallback_folder or self.folder or os.path.join(trainer.default_root_dir, "checkpoints")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.branches:
            self._own = []
        self._has_constraints = bool(multipliers.find(pl_module))
        rivals = [own for own in trainer.checkpoint_callbacks if own is not self and getattr(own, "monitor", None)]
        if rivals and not self.every_epoch and self._has_constraints and trainer.is_global_zero:
            warnings.warn(
                f"{type(rivals[0]).__name__} goes by `{rivals[0].monitor}` alone, so its best checkpoint may break a "
                "constraint. instep.RunCheckpoint(monitor=...) keeps the best of those that meet them.",
                stacklevel=1,
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.run_results.callback) if self._has_constraints else {}

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            if not trainer.is_last_batch:
                self._save_if_new(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_if_new(trainer)

    def _save_if_new(self, trainer: Any) -> None:
        if self.every_epoch and not trainer.fast_dev_run:
            self._save(trainer, self._score(trainer), self._constraint_values(trainer))

    def _score(self, trainer: Any) -> float | None:
        metrics, stopper = trainer.callback_metrics, trainer.early_stopping_callback
        if self.monitor is None and stopper is not None:
            self.monitor, self.mode = stopper.monitor, stopper.mode
        name = self.monitor or next((name for name in ("val/loss", "val_loss") if name in metrics), None)
        if name is not None and name not in metrics and trainer.run_progress.validated:
            raise ConfigError(f"RunCheckpoint monitors {name!r}, which was not logged.{suggest(name, metrics)}")
        return float(metrics[name]) if name in metrics and math.isfinite(metrics[name]) else None

    def _constraint_values(self, trainer: Any) -> dict[str, float] | None:
        """The constraint values that the current weights are judged by. None if their validation is out of date."""
        names = [label for own in multipliers.find(trainer.lightning_module).values() for label in own.labels("value")]
        if not names:
            return {}
        metrics, trained = trainer.run_results.callback, [f"train/{name}_epoch" for name in names]
        values = {name: float(metrics[name]) for name in trained if name in metrics}  # for groups that this epoch lacks
        values |= trainer.active_run.logs.training.own_epoch_means(trained)
        known = {f"val/{name}" for name in names}
        held_out = {name: own for name, own in metrics.items() if name.partition("/dataloader_")[0] in known}
        if held_out and self._validated_step != trainer.global_step:
            return None
        return values | {name: float(own) for name, own in held_out.items() if own is not self._before.get(name)}

    def _beats_best(self, model: nn.Module, score: float | None, values: dict[str, float]) -> bool:
        def rank(score: float | None, values: dict[str, float]) -> tuple[bool, float, float]:
            entries, sign = standing.standings(model, values), 1 if self.mode == "min" else -1
            validated = any(own.stage == "val" for own in entries)
            return not validated, standing.violation(entries), math.inf if score is None else sign * score

        if not self._best:
            return score is not None or bool(values)
        if values and self._best_values is None:
            self._best_values = schema.unpack(files.read(self.best_model_path), None).get("callback_metrics", {})
        if self._best_values:  # a training entry that the best lacks takes its first measured value
            self._best_values = {k: v for k, v in values.items() if k.startswith("train/")} | self._best_values
        ours, best = rank(score, values), rank(self.best_model_score, self._best_values or {})
        return ours < best or (ours == best and score is None)

    def note_on_best(self, model: nn.Module) -> str | None:
        """A message for the user if the best checkpoint breaks a constraint of `model`, or else None."""
        entries = standing.standings(model, self._best_values or {})
        if not standing.violation(entries):
            return None
        return (
            f"No checkpoint meets the constraints, so the best is the one that breaks them least: in {self._best}, "
            f"{standing.worst(entries)}."
        )

    def save(self, trainer: Any, score: float | None = None) -> str:
        """A collective: save the state of `trainer`, with `score` as its monitored value. Returns the path."""
        return self._save(trainer, score, None if score is None else self._constraint_values(trainer))

    def _save(self, trainer: Any, score: float | None, values: dict[str, float] | None) -> str:
        """Save a checkpoint and return its path. If the constraint `values` are None, it cannot become the best."""
        world, step = trainer.strategy.world, trainer.global_step
        storage = trainer.storage
        with world.heartbeat.during(Phase.CHECKPOINT):
            storage.wait(world)
        stem = f"epoch{trainer.current_epoch:03d}-step{step:06d}"
        names = chain([f"{stem}.ckpt"], (f"{stem}-v{number}.ckpt" for number in count(1)))
        again = self._saved_step == step and self._own and self._own[-1].startswith(stem)
        name = self._own[-1] if again else world.broadcast(world.rank or next(filter(self._is_free, names)))
        if values is not None and self._beats_best(trainer.lightning_module, score, values):
            self.best_model_score, self._best, self._best_values = score, name, values
        ordered = [*(own for own in self._own if own != name), name]
        self._own = [own for own in ordered if own in ordered[-self.keep :] or own == self._best]
        self._saved_step, path = step, os.path.join(self.dirpath, name)
        automatic = saves_sharded(trainer) and trainer.strategy.root_device.type != "cpu"
        in_background = trainer.active_run is not None and (
            automatic if self.asynchronous == "auto" else self.asynchronous
        )
        with storage.saving(in_background, self.trainable_only):
            trainer.save_checkpoint(path)
            if self.every_epoch and storage.plugin is not None:
                trainer.save_checkpoint(self.last_model_path)
        with world.heartbeat.during(Phase.CHECKPOINT):
            if world.rank == 0:
                storage.after_save(partial(self._tidy, trainer, path, set(ordered) - set(self._own), score))
            world.barrier()
        return path

    def _is_free(self, name: str) -> bool:
        return not locations.exists(os.path.join(self.dirpath, name))

    def _tidy(self, trainer: Any, path: str, outdated: set[str], score: float | None) -> None:
        """On rank 0, once `path` is written: link `last.ckpt`, remove `outdated` files, and tell the loggers."""
        if self.every_epoch and trainer.storage.plugin is None:
            trainer.storage.link(path, self.last_model_path)
        for name in outdated:
            trainer.storage.remove(os.path.join(self.dirpath, name))
        self.current_score = score
        for logger in trainer.loggers:
            logger.after_save_checkpoint(self)

    def state_dict(self) -> dict[str, Any]:
        state = {"dirpath": self.dirpath, "own": self._own, "best": self._best, "score": self.best_model_score}
        judged = {"constraint_values": self._best_values, "validated_step": self._validated_step}
        return state | judged if self._has_constraints else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the files that `state_dict` names. It names them without their folder, which may have moved."""
        here = [name for name in state_dict["own"] if not self._is_free(name)]
        self.forget()
        self._validated_step = state_dict.get("validated_step", -1)
        if state_dict["own"][-1:] == here[-1:]:
            self._own = here
            if state_dict["best"] in here:
                self._best, self.best_model_score = state_dict["best"], state_dict["score"]
                self._best_values = state_dict.get("constraint_values")

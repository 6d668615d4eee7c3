"""The default checkpoint callback."""

import math
import os
import shutil
from itertools import chain, count
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Checkpoint

from instep.folders import atomic
from instep.strategies.errors import ConfigError, suggest
from instep.strategies.watchdog.heartbeat import Phase


class RunCheckpoint(Checkpoint):
    """Keeps `last.ckpt`, the `keep` newest checkpoints and the best in `<default_root_dir>/checkpoints`.

    It saves at each epoch's end, after a time without a save, and on a stop signal.

    Args:
        monitor: The metric that "best" goes by. By default an EarlyStopping's, or else `val/loss` or `val_loss`.
        mode: "min" or "max".
        keep: How many of the newest checkpoints stay.
        every_minutes: The longest time without a save. None for no limit.
        every_epoch: With False it saves by time and on signals only, and writes no `last.ckpt`.
    """

    branches = False
    """Set for a fit that goes on from a named checkpoint. The files before that one still belong to the earlier run."""
    refuge: str | None = None
    """Where it saves if the run folder cannot be written to: beside the files of the user's own callback."""

    def __init__(
        self,
        monitor: str | None = None,
        mode: str = "min",
        keep: int = 2,
        every_minutes: float | None = 15.0,
        every_epoch: bool = True,
    ) -> None:
        if mode not in ("min", "max"):
            raise ConfigError(f"RunCheckpoint(mode={mode!r}) must be 'min' or 'max'.")
        if not isinstance(keep, int) or keep < 1:
            raise ConfigError(f"RunCheckpoint(keep={keep!r}) must be a count from 1.")
        self.monitor, self.mode, self.keep = monitor, mode, keep
        self.every_minutes, self.every_epoch = every_minutes, every_epoch
        self.dirpath = ""
        self.forget()

    def forget(self) -> None:
        """Start a new run, which owns no files yet."""
        self.best_model_score: float | None = None
        self._best, self._saved_step = "", -1
        self._own: list[str] = []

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
        self.dirpath = self.refuge or os.path.join(trainer.default_root_dir, "checkpoints")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.branches:
            self._own = []

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.is_last_batch:
            self._save_if_new(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_if_new(trainer)

    def _save_if_new(self, trainer: Any) -> None:
        if self.every_epoch and not trainer.fast_dev_run:
            self.save(trainer, self._score(trainer))

    def _score(self, trainer: Any) -> float | None:
        metrics, stopper = trainer.callback_metrics, trainer.early_stopping_callback
        if self.monitor is None and stopper is not None:
            self.monitor, self.mode = stopper.monitor, stopper.mode
        name = self.monitor or next((name for name in ("val/loss", "val_loss") if name in metrics), None)
        if name is not None and name not in metrics and trainer.progress.validated:
            raise ConfigError(f"RunCheckpoint monitors {name!r}, which was not logged.{suggest(name, metrics)}")
        return float(metrics[name]) if name in metrics and math.isfinite(metrics[name]) else None

    def save(self, trainer: Any, score: float | None = None) -> str:
        """A collective: save the state of `trainer`, with `score` as its monitored value. Returns the path."""
        world, step = trainer.strategy.world, trainer.global_step
        stem = f"epoch{trainer.current_epoch:03d}-step{step:06d}"
        names = chain([f"{stem}.ckpt"], (f"{stem}-v{number}.ckpt" for number in count(1)))
        again = self._saved_step == step and self._own and self._own[-1].startswith(stem)
        name = self._own[-1] if again else world.broadcast(next(n for n in names if not Path(self.dirpath, n).exists()))
        best, sign = self.best_model_score, 1 if self.mode == "min" else -1
        if score is not None and (best is None or sign * score < sign * best):
            self.best_model_score, self._best = score, name
        ordered = [*(own for own in self._own if own != name), name]
        self._own = [own for own in ordered if own in ordered[-self.keep :] or own == self._best]
        self._saved_step, path = step, os.path.join(self.dirpath, name)
        trainer.save_checkpoint(path)
        with world.heartbeat.during(Phase.CHECKPOINT):
            if world.rank == 0:
                if self.every_epoch:  # a copy, not a link, so that damage to one leaves the other
                    with open(path, "rb") as source, atomic.writing(self.last_model_path) as copy:
                        shutil.copyfileobj(source, copy)
                for old in set(ordered) - set(self._own):
                    Path(self.dirpath, old).unlink(missing_ok=True)
            world.barrier()
        return path

    def state_dict(self) -> dict[str, Any]:
        return {"dirpath": self.dirpath, "own": self._own, "best": self._best, "score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the files that `state_dict` names. It names them without their folder, which may have moved."""
        here = [name for name in state_dict["own"] if Path(self.dirpath, name).exists()]
        self.forget()
        if state_dict["own"][-1:] == here[-1:]:
            self._own = here
            if state_dict["best"] in here:
                self._best, self.best_model_score = state_dict["best"], state_dict["score"]

"""Lightning's meanings of `ckpt_path`, the checkpoint of a stop signal, and a requeue under SLURM."""

import os
import re
import signal
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem

from instep.checkpoints import selection
from instep.core.lightning_compat import is_callback
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError

STOPPED = "stopped.ckpt"


def find(trainer: Any, command: str, given: FilePath | None, model_given: bool) -> str | None:
    """The checked file that the `command` of `trainer` loads for the `given` `ckpt_path`, with or without a model."""
    on_errors = [own.ckpt_path for own in trainer.callbacks if is_callback(own, "OnExceptionCheckpoint")]
    found: str | None
    if given is None and SLURMEnvironment.detect() and (requeued := _requeue_files(trainer)):
        found = requeued[max(requeued)]
    elif given == "hpc":
        requeued = _requeue_files(trainer)
        if not requeued:
            raise ConfigError(f"ckpt_path='hpc', but {trainer.default_root_dir} holds no hpc_ckpt_N.ckpt. Give a path.")
        found = requeued[max(requeued)]
    elif trainer.run_checkpoint is None and (given == "last" or (given is None and command == "fit" and on_errors)):
        if (found := _newest([*on_errors, *_last_files(trainer)])) is None:
            if given is not None:
                warnings.warn(
                    f"ckpt_path='last' finds no checkpoint, so `{command}` loads none. A ModelCheckpoint with "
                    "save_last=True and a `dirpath` leaves one.",
                    stacklevel=1,
                )
            return None
        if given is None:
            warnings.warn(f"`fit` goes on from {found}, since it has an OnExceptionCheckpoint.", stacklevel=1)
    elif given == "best" and not getattr(trainer.checkpoint_callback, "best_model_path", None):
        raise ConfigError("ckpt_path='best', but no ModelCheckpoint of this Trainer has saved one. Give a path.")
    else:
        return selection.resolve(trainer, command, given, model_given, run=None)
    return str(trainer.storage.checked(found))


def _last_files(trainer: Any) -> list[str]:
    savers = [own for own in trainer.checkpoint_callbacks if is_callback(own, "ModelCheckpoint")]
    stopped = [os.path.join(folder, STOPPED) for folder in selection.folders(trainer)[1:]]
    return [*(path for own in savers for path in own._find_last_checkpoints(trainer)), *stopped]


def _newest(paths: list[str]) -> str | None:
    times = {path: get_filesystem(path).modified(path) for path in paths if get_filesystem(path).exists(path)}
    return max(times, key=times.__getitem__, default=None)


def _requeue_files(trainer: Any) -> dict[int, str]:
    """By their numbers."""
    root, files = trainer.default_root_dir, get_filesystem(trainer.default_root_dir)
    names = map(os.path.basename, files.ls(root, detail=False) if files.isdir(root) else ())
    numbered = [own for name in names if (own := re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", name))]
    return {int(own[1]): os.path.join(root, own[0]) for own in numbered}


def _requeue_signal(trainer: Any) -> int | None:
    """The signal at which this SLURM job saves, and puts itself back in the queue."""
    plugin = trainer.cluster_environment
    if not SLURMEnvironment.detect() or (plugin is not None and not getattr(plugin, "auto_requeue", False)):
        return None
    return int(getattr(plugin, "requeue_signal", None) or signal.SIGUSR1)


def stop_saver(trainer: Any) -> Callable[[int], str] | None:
    """`Facade.stop_saver` for `trainer`, which has Lightning's checkpoint callbacks."""
    return partial(_save, trainer) if trainer.checkpoint_callbacks or _requeue_signal(trainer) else None


def _save(trainer: Any, number: int) -> str:
    if number == _requeue_signal(trainer):
        path = os.path.join(trainer.default_root_dir, f"hpc_ckpt_{max(_requeue_files(trainer), default=0) + 1}.ckpt")
    else:
        path = os.path.join(selection.folders(trainer)[:2][-1], STOPPED)
    path = str(trainer.strategy.broadcast(path))
    trainer.save_checkpoint(path)
    return path


@contextmanager
def requeued_by_slurm(trainer: Any) -> Iterator[None]:
    """The context of a fit of `trainer`. If it has saved and ended for the requeue signal, SLURM is asked to."""
    before = _requeue_files(trainer) if _requeue_signal(trainer) else None
    try:
        yield
    except SystemExit:
        if before is not None and trainer.is_global_zero and _requeue_files(trainer) != before:
            array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
            job = f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]
            subprocess.run(["scontrol", "requeue", job], check=False)
        raise

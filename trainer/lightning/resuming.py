"""Lightning's meanings of `ckpt_path`, the checkpoint of a stop signal, and a requeue under SLURM."""

import os
import signal
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.trainer.states import TrainerFn

from instep.checkpoints import selection
from instep.folders.atomic import FilePath

STOPPED = "stopped.ckpt"


def find(trainer: Any, command: str, given: FilePath | None, model_given: bool) -> str | None:
    """The checked file that the `command` of `trainer` loads for the `given` `ckpt_path`, with or without a model.

    Lightning's own code says what that is. "last" also finds what a stop signal has saved, if that is newer.
    """
    if trainer.run_checkpoint is not None:
        return selection.resolve(trainer, command, given, model_given, run=None)
    stopped = [os.path.join(folder, STOPPED) for folder in selection.folders(trainer)[1:] if given == "last"]
    stopped = [path for path in stopped if get_filesystem(path).exists(path)]
    trainer.state.fn = TrainerFn(command)
    with warnings.catch_warnings(action="ignore") if stopped else nullcontext():  # it may warn of finding none
        found = trainer._checkpoint_connector._parse_ckpt_path(trainer.state.fn, given, model_given, True)
    if stopped:
        found = max([*stopped, *filter(None, [found])], key=lambda path: get_filesystem(path).modified(path))
    return None if found is None else str(trainer.storage.checked(found))


def _requeue_signal(trainer: Any) -> int | None:
    """The signal at which this SLURM job saves, and puts itself back in the queue."""
    plugin = trainer.cluster_environment
    in_job = "SLURM_NTASKS" in os.environ and SLURMEnvironment.detect()  # outside one, it would advertise `srun`
    if not in_job or (plugin is not None and not getattr(plugin, "auto_requeue", False)):
        return None
    return int(getattr(plugin, "requeue_signal", None) or signal.SIGUSR1)


def stop_saver(trainer: Any) -> Callable[[int], str] | None:
    """`Facade.stop_saver` for `trainer`, which has Lightning's checkpoint callbacks."""
    return partial(_save, trainer) if trainer.checkpoint_callbacks or _requeue_signal(trainer) else None


def _save(trainer: Any, number: int) -> str:
    if number == _requeue_signal(trainer):
        path = trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)
    else:
        path = os.path.join(selection.folders(trainer)[:2][-1], STOPPED)
    path = str(trainer.strategy.broadcast(path))
    trainer.save_checkpoint(path)
    return path


@contextmanager
def requeued_by_slurm(trainer: Any) -> Iterator[None]:
    """The context of a fit of `trainer`. If it ends for the requeue signal, SLURM is asked to queue it again."""
    number = _requeue_signal(trainer)
    try:
        yield
    except SystemExit as ended:
        if number is not None and ended.code == 128 + number and trainer.is_global_zero:
            array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
            job = f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]
            subprocess.run(["scontrol", "requeue", job], check=False)
        raise

"""Before a call starts: which run it belongs to, and whether the run folder is free and can be written to."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from instep.checkpoints import files, selection
from instep.core import lightning_compat
from instep.facade.facade import Facade
from instep.folders import claims, locations, locks, starts
from instep.metrics.csv_compat import AppendingWriter, open_csv, writer_of
from instep.strategies.distributed.world import World
from instep.strategies.own_code import is_own

from .request import Request


def logs_into(logger: Any, root: str) -> bool:
    """Whether `logger` writes the `metrics.csv` of the run folder `root`."""
    return lightning_compat.is_logger(logger, "CSVLogger") and os.path.abspath(logger.log_dir) == root


@contextmanager
def for_fit(trainer: Facade, request: Request) -> Iterator[None]:
    """Give the fit `request` of `trainer` its run's id, and the run folder to itself if it writes there."""
    origin, first_root = request.origin, trainer.default_root_dir
    with ExitStack() as held:
        if trainer.is_global_zero and not trainer.fast_dev_run and _writes_in_run_folder(trainer, request):
            if not origin.holds_lock:
                move(trainer, claims.claim(first_root, _resumes_folders_run(trainer, request), held))
            here = origin.working_folder or _working_folder()
            request.start = starts.begin(_home_of_code(trainer) or here, here)
            request.displaced = trainer.default_root_dir != first_root
            request.start.links = origin.links
        _identify(trainer, request)
        yield


def _writes_in_run_folder(trainer: Facade, request: Request) -> bool:
    """Whether the fit writes in the run folder. It also checks that callbacks and CSV loggers can write in theirs."""
    root, callback = trainer.default_root_dir, trainer.run_checkpoint
    default, *named = selection.folders(trainer)
    tables = [own for own in trainer.loggers if lightning_compat.is_logger(own, "CSVLogger")]
    for folder in (*named, *(own.save_dir for own in tables)):
        claims.require_writable(str(folder))
    needed = request.origin.config is not None or any(logs_into(own, root) for own in tables)
    if callback is None:
        return needed and not locations.is_remote(root)
    only_guards = not callback.every_epoch and len(named) == len(trainer.checkpoint_callbacks) - 1 > 0
    callback.fallback_folder = named[0] if only_guards and locks.why_unwritable(default) else None
    if callback.fallback_folder is None:
        claims.require_writable(default)
    return (needed or callback.fallback_folder is None) and not locations.is_remote(root)


def _resumes_folders_run(trainer: Facade, request: Request) -> bool:
    """Whether `request` resumes the run that the run folder belongs to.

    Unrelated runs may share the default run folder, if their callbacks save elsewhere.
    """
    default, *named = selection.folders(trainer)
    if request.ckpt_path is None:
        return request.asked_for == "last" and set(named) <= {default}
    writer = files.run_of(request.ckpt_path)
    in_folder = os.path.realpath(os.path.dirname(request.ckpt_path)) == os.path.realpath(default)
    return in_folder or (writer is not None and writer == starts.latest_run(trainer.default_root_dir))


def move(trainer: Facade, root: str) -> None:
    """Make `root` the run folder of `trainer`, for all that writes in the default places."""
    old = trainer.default_root_dir
    if root != old:
        trainer.default_root_dir = root
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "dirpath", None) == os.path.join(old, "checkpoints"):
                callback.dirpath = os.path.join(root, "checkpoints")
        trainer.loggers = [
            type(own)(root, name="", version="") if logs_into(own, old) else own for own in trainer.loggers
        ]


def fix_versions(trainer: Facade, world: World) -> None:
    """A collective of `world`: give the loggers of `trainer` rank 0's versions, before any has made its folder."""
    loggers = [own for own in trainer.loggers if lightning_compat.is_versioned(own)]
    versions = world.broadcast([own.version for own in loggers] if world.rank == 0 else [], tag="start-up")
    for logger, version in zip(loggers, versions, strict=False):
        lightning_compat.fix_version(logger, version)


def goes_on_in_tables(trainer: Facade) -> bool:
    """Whether a new fit of `trainer` adds to the CSV files: the script has begun them, or they belong to a version."""
    writers = [own for own in map(writer_of, trainer.loggers) if own is not None]
    return any(trainer.conventions.versioned_folders or not isinstance(own, AppendingWriter) for own in writers)


def leaves_table(request: Request, logger: Any, root: str) -> bool:
    """Whether `request` must not write with `logger`, whose file in the run folder `root` is another run's."""
    return request.foreign_table and request.command != "fit" and logs_into(logger, root)


def open_tables(trainer: Facade, request: Request) -> None:
    """Before `request`: let the caller's CSV loggers append. Lightning's writer would delete what ranks wrote."""
    for logger in trainer.loggers:
        if lightning_compat.is_logger(logger, "CSVLogger") and not leaves_table(
            request, logger, trainer.default_root_dir
        ):
            open_csv(logger).save()


def _working_folder() -> str:
    with suppress(FileNotFoundError):  # it may have been deleted
        return os.getcwd()
    return ""


def _home_of_code(trainer: Facade) -> str | None:
    kind = type(trainer.lightning_module)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) if is_own(kind) else None
    return os.path.dirname(file) if file else None


def _identify(trainer: Facade, request: Request) -> None:
    """Set `trainer.run_id`. A fit that resumes in its run's own folder keeps the id, and any other gets a new one."""
    latest, own = starts.latest_run(trainer.default_root_dir), None if request.fresh else trainer.run_id
    if request.ckpt_path is not None:
        writer, at_home = files.run_of(request.ckpt_path), selection.holds(trainer, request.ckpt_path)
        own = (writer or latest) if at_home else writer if writer == latest else None
    request.foreign_table = latest not in (None, own)
    trainer.run_id = own or os.urandom(6).hex()


def check_for_evaluation(trainer: Facade, request: Request) -> None:
    """Keep `request` from logging into a `metrics.csv` that a live run is writing, or that cannot be written."""
    root = trainer.default_root_dir
    if trainer.is_global_zero and any(logs_into(own, root) for own in trainer.loggers):
        reason = "a live run is writing it" if locks.is_locked(starts.lock_file(root)) else locks.why_unwritable(root)
        from_folder = (
            request.origin.overrides is not None
        )  # its results go to the summary, and the curves stay the fit's
        request.foreign_table = reason is not None or from_folder
        if reason is not None and not from_folder and request.command != "predict":
            warnings.warn(f"`{request.command}` adds nothing to {root}/metrics.csv: {reason}.", stacklevel=1)

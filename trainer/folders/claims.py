"""Locks a run folder, so that only one run writes in it."""

import os
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from instep.strategies.errors import ConfigError

from . import atomic, locations, locks, starts

_SECONDS_TO_END = 2.0  # a process that was killed just now may still hold its lock


def claim(root: str, resumes: bool, held: ExitStack) -> str:
    """Lock the run folder `root` until `held` closes. Returns the folder to use.

    If a live run has it, a fit that `resumes` that run is refused, and any other gets a new folder beside it.
    """
    require_writable(root)
    try:
        held.enter_context(locks.locked(starts.lock_file(root), _SECONDS_TO_END if resumes else 0.1))
    except locks.Busy as holder:
        if resumes:
            raise ConfigError(
                f"The run in {root} is still live, in {holder}, so it cannot be resumed. Stop it first, or go on from "
                "one of its checkpoints by its path, with another default_root_dir."
            ) from None
        beside = _new_folder_beside(Path(root))
        print(f"instep: {root} is in use by a live run, in {holder}. This run goes to {beside} instead.", flush=True)
        return claim(beside, False, held)
    for folder in (root, os.path.join(root, "checkpoints")):
        atomic.remove_partial_files(folder)
    return root


def _new_folder_beside(root: Path) -> str:
    """Make a numbered folder beside `root`, or inside it if beside would be unwritable or outside the project."""
    inside = Path.cwd().is_relative_to(root.resolve()) or locks.why_unwritable(root.parent)
    for number in count(2):
        folder = root / f"run-{number}" if inside else root.with_name(f"{root.name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return str(folder)


def require_writable(folder: str) -> None:
    """Refuse a local `folder` in which nothing can be saved."""
    if not locations.is_remote(folder) and (reason := locks.why_unwritable(folder)):
        raise ConfigError(
            f"Nothing can be written in {folder} ({reason}), so the run could not be saved. "
            "Choose another default_root_dir or dirpath, or change that folder's permissions."
        )


def require_local(folder: str) -> None:
    """For the command line: refuse a run `folder` that is a URL."""
    if locations.is_remote(folder):
        raise ConfigError(
            f"The command keeps a run's config and lock in a local folder, and {folder} is a URL. To save checkpoints "
            f"there, write callbacks.checkpoint.dirpath={folder}."
        )

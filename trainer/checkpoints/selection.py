"""From a `ckpt_path` argument, which may be "last" or "best", to a checked file."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from instep.core import lightning_compat
from instep.folders import atomic, locations, starts
from instep.strategies.errors import ConfigError

from . import files, schema


def folders(trainer: Any) -> list[str]:
    """Where this Trainer's callbacks save."""
    found = [os.path.join(trainer.default_root_dir, "checkpoints")]
    for callback in trainer.checkpoint_callbacks:
        if callback is trainer.run_checkpoint and callback.folder is not None:
            found[0] = callback.folder
        elif getattr(callback, "dirpath", None) and callback is not trainer.run_checkpoint:
            found.append(str(callback.dirpath))
        elif trainer.conventions.versioned_folders and lightning_compat.is_callback(callback, "ModelCheckpoint"):
            found.append(os.path.join(trainer.log_dir, "checkpoints"))
    return found


def give_default_folder(trainer: Any) -> None:
    """Point each ModelCheckpoint that has no `dirpath` at instep's folder, so that "last" finds its files."""
    for callback in () if trainer.conventions.versioned_folders else trainer.checkpoint_callbacks:
        if lightning_compat.is_callback(callback, "ModelCheckpoint") and callback.dirpath is None:
            callback.dirpath = folders(trainer)[0]


def holds(trainer: Any, path: atomic.FilePath) -> bool:
    """Whether the file `path` lies in one of the `folders` of `trainer`."""
    return os.path.realpath(os.path.dirname(path)) in map(os.path.realpath, folders(trainer))


def follow_move(trainer: Any, states: Mapping[str, Any]) -> None:
    """Point the absolute paths in ModelCheckpoint `states` at the folders of `trainer`, in case the run has moved."""
    for callback in trainer.checkpoint_callbacks:
        state = states.get(callback.state_key)
        if lightning_compat.is_callback(callback, "ModelCheckpoint") and state and state.get("dirpath"):
            move = partial(starts.moved, old=str(state["dirpath"]), new=str(callback.dirpath))
            if all(locations.exists(move(path)) for path in state.get("best_k_models", ())):
                state.update({key: move(value) for key, value in state.items()})
                state["best_k_models"] = {move(path): own for path, own in state.get("best_k_models", {}).items()}


def find(
    places: Sequence[str], which: str, for_training: bool, run: str | None, check: files.Check = files.verify
) -> str | None:
    """Find `which` checkpoint in the folders `places`: "last", or "best" as the newest checkpoint records it.

    With `for_training`, "last" skips weights-only files. Unless `run` is None, it must be from that run. `check`
    raises for one that is damaged.
    """
    newest = files.newest_whole(places, for_training and which == "last", run, check=check)
    if newest is None or which == "last":
        return newest
    saved = (
        schema.unpack(files.read(newest, needs_hyperparameters=False, check=check), None).get("callbacks", {}).values()
    )
    states = [own for own in saved if isinstance(own, dict)]
    states.sort(
        key=lambda own: not own.get("monitor")
    )  # a ModelCheckpoint that the user has given a metric comes first
    names = [state.get("best_model_path") or state.get("best") for state in states]
    if (name := next(filter(None, names), None)) is None:
        return newest
    candidates = [os.path.join(folder, os.path.basename(str(name))) for folder in (os.path.dirname(newest), *places)]
    return next(filter(locations.exists, candidates), candidates[0])


def resolve(
    trainer: Any, command: str, given: atomic.FilePath | None, model_given: bool, run: str | None
) -> str | None:
    """The checked file that a call is to load, if any.

    Args:
        trainer: Whose callbacks and run folder "last" and "best" refer to.
        command: Such as "fit".
        given: The call's `ckpt_path`.
        model_given: Whether the call named a model. If it names neither, it loads the best checkpoint.
        run: The id of the only run that "last" and "best" may refer to, if there is one.
    """
    if given is None:
        best = None if model_given else getattr(trainer.checkpoint_callback, "best_model_path", None)
        if best:
            warnings.warn(
                f"`{command}` got no model, so it loads the best checkpoint of the last fit: {best}", stacklevel=4
            )
        return best or None
    if str(given) not in ("last", "best"):
        return str(trainer.storage.checked(given))
    known = given == "best" and getattr(trainer.checkpoint_callback, "best_model_path", None)
    found = str(known) if known else find(folders(trainer), str(given), command == "fit", run, trainer.storage.verify)
    if found is None and (command, given) != ("fit", "last"):
        raise ConfigError(
            f"ckpt_path={given!r}, but there is no checkpoint in {described(trainer)}. Train first, or give a path."
        )
    if found is not None and given == "best":
        trainer.storage.checked(found)
    writer, latest = found and files.run_of(found), starts.latest_run(trainer.default_root_dir)
    others = {"The run that began last in that folder": latest, "This Trainer's run": trainer.run_id}
    for who in [who for who, own in others.items() if writer and own not in (None, writer) and run is None][:1]:
        warnings.warn(
            f"ckpt_path={given!r} leads to {found}, which run {writer} wrote. {who} is {others[who]}. Give each run "
            "its own default_root_dir, or name the file.",
            stacklevel=4,
        )
    return found


def described(trainer: Any) -> str:
    """The `folders` of `trainer`, for a message."""
    return " or ".join(dict.fromkeys(folders(trainer)))

"""From a `ckpt_path` argument, which may be "last" or "best", to a checked file."""

import os
import warnings
from pathlib import Path
from typing import Any

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from . import files, schema


def folders(trainer: Any) -> list[str]:
    """Where this Trainer's callbacks save."""
    found = [os.path.join(trainer.default_root_dir, "checkpoints")]
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None):
            found.append(str(callback.dirpath))
    return found


def give_default_folder(trainer: Any) -> None:
    """A ModelCheckpoint that was given no folder saves where instep does, so that "last" finds its files again."""
    for callback in trainer.checkpoint_callbacks:
        if lightning_compat.is_callback(callback, "ModelCheckpoint") and callback.dirpath is None:
            callback.dirpath = folders(trainer)[0]


def _best(trainer: Any) -> str | None:
    """From this Trainer's callback, or else from its state in the run folder's newest checkpoint."""
    callback = trainer.checkpoint_callback
    if getattr(callback, "best_model_path", None):
        return str(callback.best_model_path)
    newest = files.newest_whole(folders(trainer), for_training=False)
    states = [] if newest is None else list(schema.unpack(files.read(newest), None).get("callbacks", {}).values())
    names = [state.get("best_model_path") or state.get("best") for state in states if isinstance(state, dict)]
    name = next(filter(None, names), None)
    return newest if newest is None or name is None else str(Path(newest).with_name(Path(name).name))


def resolve(trainer: Any, command: str, given: files.FilePath | None, model_given: bool) -> str | None:
    """The checked file that a call is to load, if any.

    Args:
        trainer: Whose callbacks and run folder "last" and "best" refer to.
        command: Such as "fit".
        given: The call's `ckpt_path`.
        model_given: Whether the call named a model. If it names neither, it loads the best checkpoint.
    """
    if given is None:
        best = None if model_given else getattr(trainer.checkpoint_callback, "best_model_path", None)
        if best:
            warnings.warn(
                f"`{command}` got no model, so it loads the best checkpoint of the last fit: {best}", stacklevel=4
            )
        return best or None
    if str(given) not in ("last", "best"):
        path = os.path.abspath(os.path.expanduser(given))
        files.verify(path)
        return path
    found = _best(trainer) if given == "best" else files.newest_whole(folders(trainer), for_training=command == "fit")
    where = " or ".join(dict.fromkeys(folders(trainer)))
    if found is None and (command, given) != ("fit", "last"):
        raise ConfigError(f"ckpt_path={given!r}, but there is no checkpoint in {where}. Train first, or give a path.")
    if found is None:
        trainer.print(f"instep: there is no checkpoint in {where} yet, so this fit starts afresh.")
    else:
        files.verify(found)
    return found

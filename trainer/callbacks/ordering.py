"""Which callbacks a Trainer has, and in which order."""

from typing import Any

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from .run_checkpoint import RunCheckpoint


def arrange_callbacks(current: list[Any], added: list[Any], default: Any, checkpointing: bool) -> list[Any]:
    """The new list. The Tuner's come first. Those that save come last, so that they see the others' state.

    Args:
        current: The list so far.
        added: Each replaces the current ones of its class.
        default: Joins the list if nothing else saves. A RunCheckpoint does unless the list holds another, and beside
            the user's own callbacks only guards against losing work.
        checkpointing: The Trainer's `enable_checkpointing`.
    """
    replaced = {type(own) for own in current if type(own).__name__ != "Callback"}
    replaced = {kind for kind in replaced if any(isinstance(new, kind) for new in added)}
    callbacks = [*(own for own in current if own is not default and type(own) not in replaced), *added]
    savers = [own for own in callbacks if lightning_compat.is_callback(own, "Checkpoint")]
    if savers and not checkpointing:
        raise ConfigError(f"enable_checkpointing=False, but `callbacks` holds a {type(savers[0]).__name__}. Drop one.")
    if isinstance(default, RunCheckpoint):
        default.every_epoch = not savers
        savers = [own for own in savers if isinstance(own, RunCheckpoint)]
    return sorted([*callbacks, *[default] * (checkpointing and not savers)], key=_place)


def _place(callback: Any) -> int:
    searches = any(lightning_compat.is_callback(callback, own) for own in ("BatchSizeFinder", "LearningRateFinder"))
    return -1 if searches else lightning_compat.is_callback(callback, "Checkpoint")

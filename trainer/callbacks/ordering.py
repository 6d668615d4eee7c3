"""Which callbacks a Trainer has, and in which order."""

from typing import Any

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from .run_checkpoint import RunCheckpoint


def arrange_callbacks(current: list[Any], added: list[Any], default: Any, checkpointing: bool) -> list[Any]:
    """The new list of callbacks: the Tuner's first, and checkpointers last, so that they see the others' state.

    Args:
        current: The list so far.
        added: The new callbacks. Each replaces the current ones of its class.
        default: The default checkpointer, added if nothing else saves. A RunCheckpoint is also added beside other
            kinds of checkpointer, and then saves only by time and on signals.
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

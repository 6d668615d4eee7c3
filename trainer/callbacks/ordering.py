"""Which callbacks a Trainer has, and in which order."""

from typing import Any

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from .run_checkpoint import RunCheckpoint


def arrange_callbacks(current: list[Any], added: list[Any], default: RunCheckpoint, checkpointing: bool) -> list[Any]:
    """The new list. Those that save come last, so that they see the others' state.

    Args:
        current: The list so far.
        added: Each replaces the current ones of its class.
        default: Joins the list unless that holds another RunCheckpoint.
        checkpointing: The Trainer's `enable_checkpointing`.
    """
    kept = [own for own in current if own is not default and not any(isinstance(new, type(own)) for new in added)]
    savers = [own for own in (*kept, *added) if lightning_compat.is_callback(own, "Checkpoint")]
    if savers and not checkpointing:
        raise ConfigError(f"enable_checkpointing=False, but `callbacks` holds a {type(savers[0]).__name__}. Drop one.")
    if checkpointing and not any(isinstance(saver, RunCheckpoint) for saver in savers):
        default.every_epoch = not savers  # beside the user's own, it only guards against losing work
        savers.append(default)
    return [own for own in (*kept, *added) if own not in savers] + savers

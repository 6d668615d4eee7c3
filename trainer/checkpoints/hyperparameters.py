"""Hyperparameters into a checkpoint, and back into a constructor's arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from . import schema, serialization

_KEY = "hyper_parameters"


def entries(owner: Any, as_objects: bool) -> dict[str, Any]:
    """The hyperparameters of `owner`, a model or a data module, under Lightning's keys.

    With `as_objects`, the class of a DictConfig is saved too, so that Lightning can rebuild it.
    """
    if owner is None or not owner.hparams:
        return {}
    saved: dict[str, Any] = {
        owner.CHECKPOINT_HYPER_PARAMS_KEY: owner.hparams
        if isinstance(owner.hparams, DictConfig)
        else dict(owner.hparams)
    }
    if as_objects and isinstance(owner.hparams, DictConfig):
        saved[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
    return saved | {owner.CHECKPOINT_HYPER_PARAMS_NAME: lightning_compat.hyperparameters_argument(owner)}


def constructor_arguments(checkpoint: Mapping[str, Any], kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments for the class `kind`: those that were `given`, and the others from `checkpoint`."""
    saved, whole = checkpoint.get(_KEY, {}), checkpoint.get("hparams_name")
    in_one = whole in inspect.signature(kind).parameters and whole != "kwargs"
    notes = checkpoint.get(schema.KEY, {}).get("types", [])
    dropped = {
        whole if in_one else at[1]: what for at, how, what in notes if how == serialization.DROPPED and at[0] == _KEY
    }
    if missing := {name: what for name, what in dropped.items() if name not in given}:
        named = ", ".join(f"`{name}` ({what})" for name, what in missing.items())
        raise ConfigError(
            f"The checkpoint does not hold {named}, since callables and other objects are not saved. "
            f"Pass them again: `{kind.__name__}.load_from_checkpoint(path, {next(iter(missing))}=...)`."
        )
    if in_one:
        overrides = {name: value for name, value in given.items() if name in saved}
        saved.update(overrides)
        return {str(whole): saved} | given
    return dict(saved) | given

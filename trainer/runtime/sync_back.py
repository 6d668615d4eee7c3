"""After a run in other processes, or on a copy of the model: load what it changed into the caller's own objects."""

import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from instep.checkpoints.registry import Kind, State, StateRegistry
from instep.core import lightning_compat
from instep.lightning.facade import Facade
from instep.strategies import tree
from instep.strategies.distributed.world import World
from instep.strategies.torch_compat import version_of

from .state import add_objects

_ATOMS = (type(None), int, float, complex, str, bytes, PurePath, Enum, np.generic, date, timedelta, torch.dtype)
_BUILT_IN = {*vars(LightningModule()), *lightning_compat.MADE_ON_DEMAND}


def add_in_memory(registry: StateRegistry, trainer: Facade, with_weights: bool) -> None:
    """Register in `registry` what only the caller gets from `trainer`. Call it before the run changes anything.

    `with_weights` says that the weights go back too, and so which of them are trainable.
    """
    model, attributes = trainer.lightning_module, _Attributes(trainer)
    for name in ("results", "should_stop", "final_counts"):
        registry.add(name, Kind.RESULTS, partial(getattr, trainer, name), partial(setattr, trainer, name))
    if with_weights:
        registry.add("trainable", Kind.ATTRIBUTES, partial(_trainable, model), partial(_load_trainable, model))
    registry.add("attributes", Kind.ATTRIBUTES, attributes.save, attributes.load)
    registry.add("callback_list", Kind.ATTRIBUTES, partial(_callback_list, trainer), partial(_load_callbacks, trainer))
    registry.add("loggers", Kind.ATTRIBUTES, partial(_logger_states, trainer), partial(_load_loggers, trainer))


def apply(trainer: Facade, state: State) -> None:
    """In the caller: load the `state` that rank 0 sent into the objects of `trainer`, in place."""
    registry = StateRegistry(World())
    add_objects(registry, trainer, trainer.lightning_module.state_dict, "What the ranks trained", strict=True)
    add_in_memory(registry, trainer, with_weights=True)
    registry.load(state, Kind.POSITION, Kind.RESULTS)
    if "weights" in state:
        _give_same_structure(trainer, state["weights"])
    registry.load(state, Kind.WEIGHTS, Kind.ATTRIBUTES, Kind.DATAMODULE)


def _give_same_structure(trainer: Facade, weights: Mapping[str, Any]) -> None:
    """Repeat on the caller's model what the set-up in the ranks did to theirs, so that `weights` fit it."""
    model, stage = trainer.lightning_module, trainer.state.fn
    if weights.keys() != model.state_dict().keys():  # hooks built layers
        if trainer.datamodule is not None:
            trainer.datamodule.setup(stage=stage)
        model.setup(stage=stage)
        model.configure_model()
    if trainer.precision == "64-true":
        model.double()
    for name, buffer in model.named_buffers():
        saved = weights.get(name)
        if saved is not None and not nn.parameter.is_lazy(buffer) and buffer.shape != saved.shape:
            buffer.data = buffer.new_empty(saved.shape)


def _trainable(model: nn.Module) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def _load_trainable(model: nn.Module, trainable: Mapping[str, bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable[name])


def _callback_list(trainer: Facade) -> list[dict[str, Any]]:
    """By position, and not by `state_key` as in a checkpoint: a class defined in a function has another in a rank."""
    return [callback.state_dict() for callback in trainer.callbacks]


def _load_callbacks(trainer: Facade, states: list[dict[str, Any]]) -> None:
    for callback, state in zip(trainer.callbacks, states, strict=True):
        if state:
            callback.load_state_dict(state)


def _logger_states(trainer: Facade) -> list[dict[str, Any]]:
    """Such as the version or run id that each chose, so that the next call logs to the same place."""

    def state_of(logger: Any) -> dict[str, Any]:
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            return {name: own for name, own in logger.__getstate__().items() if own is not None and _is_plain(own)}
        return {}

    return [state_of(logger) for logger in trainer.loggers]


def _load_loggers(trainer: Facade, states: list[dict[str, Any]]) -> None:
    for logger, state in zip(trainer.loggers, states, strict=True):
        vars(logger).update(state)


class _Attributes:
    """The plain-data attributes of the LightningModules and callbacks of `trainer`.

    It remembers the tensors that they hold at first, so that those which have not changed need not be sent.
    """

    def __init__(self, trainer: Facade) -> None:
        self.trainer = trainer
        values = [value for owner in self._owners().values() for value in vars(owner).values()]
        self.tensors = {id(value): (value, version_of(value)) for value in values if isinstance(value, Tensor)}

    def save(self) -> dict[str, dict[str, Any]]:
        """The attributes to send, by owner."""
        return {
            key: {
                name: value
                for name, value in vars(owner).items()
                if name not in _BUILT_IN and self._changed(value) and _is_plain(value)
            }
            for key, owner in self._owners().items()
        }

    def load(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Assign the `saved` attributes."""
        for key, owner in self._owners().items():
            for name, value in saved.get(key, {}).items():
                _assign(vars(owner), name, value)

    def _owners(self) -> dict[str, Any]:
        modules = self.trainer.lightning_module.named_modules()
        owners = {f"model {name}": module for name, module in modules if lightning_compat.is_module(module)}
        return owners | {f"callback {index}": callback for index, callback in enumerate(self.trainer.callbacks)}

    def _changed(self, value: Any) -> bool:
        return id(value) not in self.tensors or self.tensors[id(value)][1] != version_of(value)


def _is_plain(value: Any, depth: int = 12) -> bool:
    """Whether `value` is data that holds no reference to code or to a part of the run. `depth` stops at cycles."""
    if isinstance(value, (*_ATOMS, Tensor, np.ndarray)):
        return not isinstance(value, nn.Parameter) and type(value).__name__ != "DTensor"
    if (
        not depth
        or isinstance(value, type)
        or not (isinstance(value, dict | list | tuple | set | deque) or is_dataclass(value))
    ):
        return False
    parts = tree.children(list(value) if isinstance(value, set) else value) or {}
    return all(_is_plain(part, depth - 1) for part in (*parts, *parts.values()))


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Containers are refilled, since the user may hold another reference to them."""
    old: Any = attributes.get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict | set) and old.__class__ is value.__class__ and old is not value:
        old.clear()
        old.update(value)
    else:
        attributes[name] = value

"""What a run in other processes gives back to the caller's own objects: state, loaded in place."""

import dataclasses
import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from instep.checkpoints import contents
from instep.core import lightning_compat
from instep.strategies.torch_compat import version_of

if TYPE_CHECKING:
    from instep.trainer import Trainer

_ATOMS = (type(None), int, float, complex, str, bytes, PurePath, Enum, np.generic, date, timedelta, torch.dtype)
_BUILT_IN = {*vars(LightningModule()), *lightning_compat.MADE_ON_DEMAND}


def _is_plain(value: Any, depth: int = 12) -> bool:
    if isinstance(value, (*_ATOMS, Tensor, np.ndarray)):
        return not isinstance(value, nn.Parameter) and type(value).__name__ != "DTensor"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    return isinstance(value, list | tuple | set | deque) and depth > 0 and all(_is_plain(v, depth - 1) for v in value)


def _owners(trainer: "Trainer") -> dict[str, Any]:
    model: Any = trainer.lightning_module
    modules = {f"model {name}": module for name, module in model.named_modules() if lightning_compat.is_module(module)}
    callbacks = {f"callback {index}": callback for index, callback in enumerate(trainer.callbacks)}
    return modules | callbacks


class Baseline:
    """Remembers the tensors that came with the job, so that those which have not changed need not go back."""

    def __init__(self, trainer: "Trainer") -> None:
        values = [value for owner in _owners(trainer).values() for value in vars(owner).values()]
        self.tensors = {id(value): (value, version_of(value)) for value in values if isinstance(value, Tensor)}

    def _changed(self, value: Any) -> bool:
        return id(value) not in self.tensors or self.tensors[id(value)][1] != version_of(value)

    def collect(self, trainer: "Trainer", weights: dict[str, Any] | None) -> dict[str, Any]:
        attributes = {
            key: {
                name: value
                for name, value in vars(owner).items()
                if name not in _BUILT_IN and self._changed(value) and _is_plain(value)
            }
            for key, owner in _owners(trainer).items()
        }
        return {
            "weights": weights,
            "trainable": {name: p.requires_grad for name, p in trainer.lightning_module.named_parameters()},
            "attributes": attributes,
            "callbacks": [callback.state_dict() for callback in trainer.callbacks],
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else None,
            "loggers": [_logger_state(logger) for logger in trainer.loggers],
            "trainer": {
                name: getattr(trainer, name) for name in ("progress", "results", "run_seed", "should_stop", "facts")
            },
        }


def _logger_state(logger: Any) -> dict[str, Any]:
    """Such as the version or run id that it chose, so that the next call logs to the same place."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        return {name: value for name, value in logger.__getstate__().items() if value is not None and _is_plain(value)}
    return {}


def apply(trainer: "Trainer", state: Mapping[str, Any], stage: str) -> None:
    model: Any = trainer.lightning_module
    vars(trainer).update(state["trainer"])
    if state["weights"] is not None:
        if state["weights"].keys() != model.state_dict().keys():  # hooks built layers
            if trainer.datamodule is not None:
                trainer.datamodule.setup(stage=stage)
            model.setup(stage=stage)
            model.configure_model()
        if trainer.precision == "64-true":
            model.double()
        _resize_buffers(model, state["weights"])
        contents.load_weights(model, state["weights"], strict=True, source="What the ranks trained")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(state["trainable"][name])
    for key, owner in _owners(trainer).items():
        for name, value in state["attributes"].get(key, {}).items():
            _assign(vars(owner), name, value)
    for callback, own in zip(trainer.callbacks, state["callbacks"], strict=True):
        if own:
            callback.load_state_dict(own)
    if state["datamodule"] and trainer.datamodule is not None:
        trainer.datamodule.load_state_dict(state["datamodule"])
    for logger, own in zip(trainer.loggers, state["loggers"], strict=True):
        vars(logger).update(own)


def _resize_buffers(model: nn.Module, weights: Mapping[str, Any]) -> None:
    for name, buffer in model.named_buffers():
        if name in weights and not nn.parameter.is_lazy(buffer) and buffer.shape != weights[name].shape:
            buffer.data = buffer.new_empty(weights[name].shape)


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

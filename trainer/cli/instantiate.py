"""From a resolved config to its Trainer, model and data."""

import inspect
import random
import re
import warnings
from functools import partial
from typing import Any

import hydra
from hydra.errors import InstantiationException

from instep.strategies.errors import ConfigError

from . import arguments
from .hydra_compat import current_reading

_FOR_THE_MODEL = {"optimizer": "optimizer", "scheduler": "scheduler", "constraint": "constraints"}


def _instantiate(node: Any, where: str, **extra: Any) -> Any:
    arguments.fit_all(node, where)
    try:
        if extra:
            return hydra.utils.instantiate(node, _convert_="all", _partial_=True)(**extra)
        return _checked(hydra.utils.instantiate(node, _convert_="all"), where)
    except (InstantiationException, TypeError) as error:
        cause = error.__cause__ or error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if "Error locating target" in str(error) and isinstance(cause.__cause__, ModuleNotFoundError | None):
            raise ConfigError(
                f"`{where}`: {str(cause).splitlines()[0]} {cause.__cause__ or ''} Check its `_target_`."
            ) from None
        if isinstance(cause, TypeError) and "__init__()" in str(cause):
            unknown = re.search(r"unexpected keyword argument '(.+)'", str(cause))
            place = current_reading().place_of(f"{where}.{unknown[1]}" if unknown else where)
            later = re.search("missing .* '(params|optimizer)'", str(cause))
            fix = " Add `_partial_: true` beside its `_target_`." * bool(later)
            raise ConfigError(f"{place} does not fit its class: {cause}.{fix}") from None
        raise cause from cause.__cause__


def _checked(built: Any, where: str) -> Any:
    """`built`, with the argument names of its partials checked. An optimiser would otherwise fail only on the ranks."""
    if isinstance(built, partial):
        arguments.check_names(built.keywords, built.func, where)
    if type(built) is dict and isinstance(inner := built.get("scheduler"), partial):
        for key in built.keys() & inspect.signature(inner.func).parameters.keys():
            place = current_reading().place_of(f"{where}.{key}")
            warnings.warn(f"{place} does not reach the scheduler. Write `{where}.scheduler.{key}`.", stacklevel=1)
    for key, part in built.items() if type(built) is dict else ():
        _checked(part, f"{where}.{key}")
    return built


def build(settings: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The Trainer, the model and the data of `settings`. In `settings`, numbers that were in quotes become numbers."""
    return trainer_of(settings), model_of(settings), data_of(settings)


def strategy_of(settings: dict[str, Any]) -> Any:
    """The strategy that `settings` describe, or its name."""
    strategy = settings.get("strategy") or "auto"
    return strategy if isinstance(strategy, str) else _instantiate(strategy, "strategy")


def model_of(settings: dict[str, Any]) -> Any:
    """The model that `settings` describe."""
    return _instantiate(settings["model"], "model", **_model_arguments(settings))


def data_of(settings: dict[str, Any]) -> Any:
    """The data that `settings` describe, if any."""
    return _instantiate(settings["data"], "data") if settings.get("data") else None


def trainer_of(settings: dict[str, Any]) -> Any:
    """The Trainer that `settings` describe. It also seeds the global generators, for building the model."""
    import numpy as np
    import torch

    from instep.core.settings import check_names
    from instep.trainer import Trainer

    given, place_of = settings["trainer"], current_reading().place_of
    for taken in given.keys() & {"strategy", "callbacks", "logger"}:
        raise ConfigError(f"{place_of(f'trainer.{taken}')} is a group of its own: choose it with {taken}=NAME.")
    try:
        check_names({name: None for name in given if name != "_target_"}, list(inspect.signature(Trainer).parameters))
    except ConfigError as error:
        unknown = next(name for name in given if f"`{name}`" in str(error).partition(". ")[0])
        raise ConfigError(f"{place_of(f'trainer.{unknown}')}: {error}") from None
    arguments.fit(given, Trainer, "trainer", words_too=False)
    settings |= arguments.fitted_keys(settings)
    options = {"seed": settings.get("seed")} | given
    options.pop("_target_", None)
    callbacks = _named(settings, "callbacks")
    if not options.get("enable_checkpointing", True):
        callbacks.pop("checkpoint", None)
    trainer = Trainer(
        strategy=strategy_of(settings),
        callbacks=_instantiate(callbacks, "callbacks"),
        logger=_instantiate(settings.get("logger") or {}, "logger") or False,
        **options,
    )
    if trainer.seed is not None:
        for seed in (random.seed, torch.manual_seed):
            seed(trainer.seed)
        np.random.seed(trainer.seed % 2**32)
    return trainer


def _named(settings: dict[str, Any], group: str) -> dict[str, Any]:
    """The entries of a `group` that holds objects by name."""
    node = settings.get(group) or {}
    for name, own in node.items() if isinstance(node, dict) else [("NAME", node)]:
        if own is not None and not (isinstance(own, dict) and ("_target_" in own or group == "constraint")):
            example = "{op: '<=', bound: 5.0}" if group == "constraint" else "{_target_: a.Class, argument: 1}"
            place = current_reading().place_of(f"{group}.{name}" if isinstance(node, dict) else group)
            raise ConfigError(f"{place} must be like {example}: `{group}` holds such entries, each under a name.")
    return {name: own for name, own in node.items() if own is not None}


def _model_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """The `optimizer`, `scheduler` and `constraint` groups go to the model's arguments of those names."""
    model, passed = settings["model"], {}
    if not isinstance(model, dict) or "_target_" not in model:
        raise ConfigError("`model` needs a `_target_` that names its class, such as `my_module.MyModel`.")
    target = _instantiate({"_target_": model["_target_"], "_partial_": True}, "model").func
    accepted = inspect.signature(target).parameters
    for group, argument in _FOR_THE_MODEL.items():
        node = settings.get(group)
        if node and model.get(argument, node) != node:
            place = current_reading().place_of(f"model.{argument}")
            warnings.warn(
                f"{place} takes the place of the `{group}` group, which has no effect. Keep one.", stacklevel=1
            )
        if not node or argument in model:
            continue
        if argument not in accepted and not any(own.kind == own.VAR_KEYWORD for own in accepted.values()):
            raise ConfigError(
                f"The config has a `{group}`, but {model['_target_']} takes no argument `{argument}`, so it would be "
                f"ignored. Add the argument{' or use instep.Constrained' * (group == 'constraint')}, or drop the group."
            )
        if group == "constraint":
            passed[argument] = {name: _constraint(name, own) for name, own in _named(settings, group).items()}
        else:
            passed[argument] = _instantiate(node, group)
    return passed


def _constraint(name: str, node: dict[str, Any]) -> Any:
    from instep.constraints.constraint import Constraint

    if "_target_" not in node:
        arguments.fit(node, Constraint, f"constraint.{name}")
    try:
        return _instantiate({"_target_": "instep.Constraint"} | node, f"constraint.{name}")
    except ConfigError as error:
        raise ConfigError(f"The constraint `{name}`: {error}") from None

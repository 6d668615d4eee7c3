"""Composing a config, and running one."""

import inspect
import json
import os
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from instep.strategies import tree
from instep.strategies.errors import ConfigError, suggest

from . import overrides as typed

COMMANDS = ("fit", "validate", "test", "predict", "verify")
_FOR_THE_MODEL = {"optimizer": "optimizer", "scheduler": "scheduler", "constraint": "constraints"}
_PATH_KEYS = ("path", "dir", "root", "file", "folder")


@dataclass
class Run:
    """What `run` built, and how it ended."""

    trainer: Any
    model: Any
    folder: Path
    metrics: dict[str, float]
    result: Any = None
    """What the Trainer's method returned."""


def compose(overrides: Iterable[str] = (), config_dir: str | os.PathLike[str] | None = None) -> DictConfig:
    """The config that the command line would make.

    Args:
        overrides: As on the command line, such as "strategy=ddp".
        config_dir: A folder with groups of your own.
    """
    overrides = [typed.normalise(override) for override in overrides]
    try:
        return _compose(overrides, config_dir)
    except typed.COMPOSE_ERRORS as error:
        raise explain(error, overrides, config_dir) from None


def explain(error: Exception, overrides: list[str], config_dir: str | os.PathLike[str] | None) -> ConfigError:
    """Hydra's `error` for these `overrides` and this `config_dir`, as a message that says what to change."""
    return typed.explain(error, overrides, lambda some: OmegaConf.to_container(_compose(some, config_dir)))


def _compose(overrides: list[str], config_dir: str | os.PathLike[str] | None) -> DictConfig:
    if config_dir is not None:
        overrides = [*overrides, f"hydra.searchpath=['file://{os.path.abspath(config_dir)}']"]
    running = GlobalHydra.instance().hydra  # as inside the user's own @hydra.main
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("instep.conf", version_base="1.3"):
            return hydra.compose("config", overrides)
    finally:
        GlobalHydra.instance().hydra = running


def run(config: DictConfig, command: str = "fit") -> Run:
    """Build a config's model, data and Trainer, and run them.

    Args:
        config: From `compose`, or a run's saved `config.yaml`.
        command: "fit", "validate", "test", "predict" or "verify".
    """
    if command not in COMMANDS:
        raise ConfigError(f"Unknown command {command!r}.{suggest(command, COMMANDS)}")
    settings = _resolve(config)
    trainer, model, data = _build(settings)
    arguments = {"ckpt_path": settings.get("ckpt_path")}
    if command == "verify":
        arguments = {"steps": settings.get("verify_steps", 5)}
    elif command == "predict":
        arguments["output_dir"] = settings.get("output_dir") or os.path.join(trainer.default_root_dir, "predictions")
    if trainer.is_global_zero:
        _write(
            Path(trainer.default_root_dir, "config.yaml" if command == "fit" else f"config-{command}.yaml"),
            OmegaConf.to_yaml(settings),
        )
    result = getattr(trainer, command)(model, data, **arguments)
    folder, metrics = Path(trainer.default_root_dir), {k: float(v) for k, v in trainer.callback_metrics.items()}
    if trainer.is_global_zero and command != "verify":
        summary = folder / "summary.json"
        earlier = json.loads(summary.read_text()) if command != "fit" and summary.exists() else {}
        _write(summary, json.dumps(earlier | metrics, indent=2, sort_keys=True) + "\n")
        if command == "fit" and trainer.history and find_spec("matplotlib"):
            trainer.history.plot(path=folder / "history.png")
    return Run(trainer, model, folder, metrics, result)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _resolve(config: DictConfig) -> dict[str, Any]:
    """Plain values, with the run folder settled and paths that hold in any working folder."""
    config = config.copy()
    if "experiment" in config and isinstance(config.experiment, DictConfig):
        raise ConfigError(typed.MISSING_HEADER)
    for group in ("model", "trainer"):
        if not config.get(group):
            raise ConfigError(f"The config has no `{group}`. Choose one, with {group}=NAME or in the experiment.")
    start, folder = os.getcwd(), str(OmegaConf.to_container(config.trainer).get("default_root_dir"))  # type: ignore[union-attr]
    if HydraConfig.initialized():
        job = HydraConfig.get()
        own_folder = OmegaConf.to_container(job.run)["dir"]  # type: ignore[index,call-overload]
        start, folder = job.runtime.cwd, folder if "default_root_dir" in own_folder else own_folder
        config.trainer.default_root_dir = job.runtime.output_dir
    if config.get("ckpt_path") in ("last", "best") and "${now:" in folder:
        raise ConfigError(
            f"ckpt_path={config.ckpt_path} looks in the run folder, and a time-stamped one is always empty. "
            "Name the folder, as in trainer.default_root_dir=outputs/mine."
        )
    try:
        settings: Any = _tidy(OmegaConf.to_container(config, resolve=True, throw_on_missing=True), start)
    except OmegaConfBaseException as error:
        raise ConfigError(f"`{error.full_key}`: {str(error).splitlines()[0]}") from None
    for key in ("ckpt_path", "output_dir"):
        if settings.get(key) not in (None, "last", "best"):
            settings[key] = os.path.join(start, os.path.expanduser(str(settings[key])))
    if start not in sys.path:
        sys.path.append(start)  # for the user's own `_target_`s; last, so that their files shadow no library
    return settings  # type: ignore[no-any-return]


def _tidy(node: Any, start: str, key: str = "") -> Any:
    """`None` means null. Where Hydra has changed the working folder, paths keep meaning what they did."""
    if isinstance(node, dict | list) and (parts := tree.children(node)):
        named = isinstance(node, dict)  # a list's items go by the list's key
        return tree.rebuild(node, {at: _tidy(part, start, str(at) if named else key) for at, part in parts.items()})
    if isinstance(node, str) and node != "None" and key.rpartition("_")[2].removesuffix("s") in _PATH_KEYS:
        moved = os.getcwd() != start and key != "ckpt_path" and os.path.exists(os.path.join(start, node))
        return os.path.join(start, node) if moved else node
    return None if node == "None" else node


def _instantiate(node: Any, where: str, **extra: Any) -> Any:
    try:
        if extra:
            return hydra.utils.instantiate(node, _convert_="all", _partial_=True)(**extra)
        return hydra.utils.instantiate(node, _convert_="all")
    except (InstantiationException, TypeError) as error:
        cause = error.__cause__ or error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if "Error locating target" in str(error) and isinstance(cause.__cause__, ModuleNotFoundError | None):
            raise ConfigError(
                f"`{where}`: {str(cause).splitlines()[0]} {cause.__cause__ or ''} Check its `_target_`."
            ) from None
        if isinstance(cause, TypeError) and "__init__()" in str(cause):
            raise ConfigError(f"`{where}` does not fit its class: {cause}.") from None
        raise cause from cause.__cause__


def _build(settings: dict[str, Any]) -> tuple[Any, Any, Any]:
    import numpy as np
    import torch

    from instep.trainer import Trainer

    options = {"seed": settings.get("seed")} | settings["trainer"]
    options.pop("_target_", None)
    callbacks = dict(settings.get("callbacks") or {})
    if not options.get("enable_checkpointing", True):
        callbacks.pop("checkpoint", None)
    for taken in options.keys() & {"strategy", "callbacks", "logger"}:
        raise ConfigError(f"`trainer.{taken}` is a group of its own: write {taken}=NAME.")
    strategy = settings.get("strategy") or "auto"
    trainer = Trainer(
        strategy=strategy if isinstance(strategy, str) else _instantiate(strategy, "strategy"),
        callbacks=_instantiate(callbacks, "callbacks"),
        logger=_instantiate(settings.get("logger") or {}, "logger") or False,
        **options,
    )
    if trainer.seed is not None:
        for seed in (random.seed, torch.manual_seed):
            seed(trainer.seed)
        np.random.seed(trainer.seed % 2**32)
    model = _instantiate(settings["model"], "model", **_model_arguments(settings))
    return trainer, model, _instantiate(settings["data"], "data") if settings.get("data") else None


def _model_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """The `optimizer`, `scheduler` and `constraint` groups go to the model's arguments of those names."""
    model, arguments = settings["model"], {}
    if not isinstance(model, dict) or "_target_" not in model:
        raise ConfigError("`model` needs a `_target_` that names its class, such as `my_module.MyModel`.")
    target = _instantiate({"_target_": model["_target_"], "_partial_": True}, "model").func
    accepted = inspect.signature(target).parameters
    for group, argument in _FOR_THE_MODEL.items():
        node = settings.get(group)
        if not node or argument in model:
            continue
        if argument not in accepted and not any(own.kind == own.VAR_KEYWORD for own in accepted.values()):
            raise ConfigError(
                f"The config has a `{group}`, but {model['_target_']} takes no argument `{argument}`, so it would be "
                f"ignored. Add the argument{' or use instep.Constrained' * (group == 'constraint')}, or drop the group."
            )
        if group == "constraint":
            arguments[argument] = {name: _constraint(name, own) for name, own in node.items() if own is not None}
        else:
            arguments[argument] = _instantiate(node, group)
    return arguments


def _constraint(name: str, node: Any) -> Any:
    if not isinstance(node, dict):
        raise ConfigError(f"`constraint.{name}` must be like {{op: '<=', bound: 5.0}}.")
    try:
        return _instantiate({"_target_": "instep.Constraint"} | node, f"constraint.{name}")
    except ConfigError as error:
        raise ConfigError(f"The constraint `{name}`: {error}") from None

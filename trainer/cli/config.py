"""Composing a config, and running one."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from instep.folders import atomic, claims, locks, starts
from instep.folders.starts import Origin
from instep.strategies.errors import ConfigError, suggest

from . import hydra_compat, instantiate, resolve, stray_keys
from . import overrides as typed

COMMANDS = ("fit", "validate", "test", "predict", "verify")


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
    with hydra_compat.reading_users_files() as reading:
        try:
            config = _compose(overrides, config_dir)
        except typed.COMPOSE_ERRORS as error:
            raise explain(error, overrides, config_dir) from None
    stray_keys.check(config, reading, overrides, refuse=False)
    hydra_compat.remember(config, reading)
    return config


def explain(error: Exception, overrides: list[str], config_dir: str | os.PathLike[str] | None) -> ConfigError:
    """Hydra's `error` for these `overrides` and this `config_dir`, as a message that says what to change."""
    choices = hydra_compat.current_reading().choices
    return typed.explain(error, overrides, lambda some: OmegaConf.to_container(_compose(some, config_dir)), choices)


def _compose(overrides: list[str], config_dir: str | os.PathLike[str] | None) -> DictConfig:
    if config_dir is not None:
        overrides = [*overrides, f"hydra.searchpath=['file://{atomic.absolute(config_dir)}']"]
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
    with hydra_compat.recalling(config):
        return execute(config, command, Origin())


def leads() -> bool:
    """Whether this process writes the run folder. Under torchrun or SLURM, only rank 0 does."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def resumes(config: DictConfig, root: str) -> bool:
    """Whether a fit of `config` goes on with the run in the folder `root`."""
    given = str(config.get("ckpt_path"))
    path = Path(resolve.working_folder(), os.path.expanduser(given))
    return given in ("last", "best") or path.resolve().parent == Path(root, "checkpoints").resolve()


def execute(config: DictConfig, command: str, origin: Origin) -> Run:
    """`run`, with the `origin` that the command line knows of."""
    config, root = config.copy(), resolve.run_folder(config)
    with ExitStack() as held:
        if command == "fit" and not origin.holds_lock and leads():
            root = claims.claim(root, resumes(config, root), held)
        OmegaConf.update(config, "trainer.default_root_dir", root, force_add=True)
        settings = resolve.resolve(config)
        trainer, model, data = instantiate.build(settings)
        keeps_record = trainer.is_global_zero and not locks.why_unwritable(root)
        keeps_record &= not (trainer.fast_dev_run and starts.has_run(root))
        if keeps_record and (command != "fit" or not starts.has_run(root)):  # a fit that begins records its own
            starts.write_config(Path(root, starts.CONFIG if command == "fit" else f"config-{command}.yaml"), settings)
        where = {"links": resolve.links_of(config), "working_folder": resolve.working_folder()}
        trainer._origin = replace(origin, config=settings, holds_lock=True, **where)  # type: ignore[arg-type]
        try:
            result = getattr(trainer, command)(model, data, **_arguments(settings, command, root))
        finally:
            trainer._origin = Origin()
        done = Run(trainer, model, Path(trainer.default_root_dir), _metrics_of(trainer), result)
        if keeps_record and command != "verify":
            _write_results(done, command)
    return done


def _metrics_of(trainer: Any) -> dict[str, float]:
    from instep.metrics.writer import only_numbers  # it imports torch, which `compose` does without

    return only_numbers(trainer.callback_metrics)


def _arguments(settings: dict[str, Any], command: str, root: str) -> dict[str, Any]:
    if command == "verify":
        return {"steps": settings.get("verify_steps", 5)}
    arguments = {"ckpt_path": settings.get("ckpt_path")}
    if command == "predict":
        arguments["output_dir"] = settings.get("output_dir") or os.path.join(root, "predictions")
        arguments["overwrite"] = bool(settings.get("overwrite"))
    return arguments


def _write_results(done: Run, command: str) -> None:
    summary = done.folder / starts.SUMMARY
    earlier = json.loads(summary.read_text()) if command != "fit" and summary.exists() else {}
    if command in ("fit", "validate"):
        from instep.constraints import standing  # it imports torch, which `compose` does without

        earlier |= standing.summary(done.model, earlier | done.metrics)
    atomic.write_json(summary, dict(sorted((earlier | done.metrics).items())), indent=2)
    if command == "fit" and done.trainer.history and find_spec("matplotlib"):
        done.trainer.history.plot(path=done.folder / "history.png")

"""Loads a run folder's config, ready for overrides, for commands such as `instep resume RUN`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from instep.checkpoints import files, selection
from instep.folders import atomic, locations, starts
from instep.strategies.errors import ConfigError, did_you_mean, listed

from . import resolve, yaml_files
from .user_files import GROUPS

_ROOT = "trainer.default_root_dir"
_NEW_FOLDER = (_ROOT, "hydra.run.dir")


@dataclass
class SavedRun:
    """What a command needs to go on with a run."""

    config: dict[str, Any]
    """A primary config for Hydra."""
    arguments: list[str]
    """The user's arguments, with paths that are valid in `working_folder`."""
    origin: starts.Origin
    working_folder: str


def is_run_argument(word: str) -> bool:
    """Whether `word` names a run or a checkpoint, and is no override or flag."""
    is_override = word.startswith(("-", "+", "~")) or "=" in word
    return not is_override or os.path.exists(os.path.expanduser(word))


def open_run(command: str, arguments: list[str]) -> SavedRun:
    """The run that `arguments` start with, for `command`. `best`, `last` or a checkpoint's path may follow it."""
    named, *arguments = arguments
    root, which = _folder_and_checkpoint(named, arguments)
    start, saved = _latest_start(root, named)
    given = dict(own.partition("=")[::2] for own in arguments if not own.startswith("-"))
    keys = [key.lstrip("+~") for key in given]
    if "experiment" in keys or {"-m", "--multirun"} & set(arguments):
        raise ConfigError(f"`instep {command} RUN` takes that one run's config. Use overrides of its keys and groups.")
    which = given.get("ckpt_path") or which or ("last" if command == "resume" else "best")
    branches = any(key in keys for key in _NEW_FOLDER)
    places = [str(root / "checkpoints"), *_dirpaths(_relocated(saved, start.folder, str(root), follows=False))]

    hydra = _saved_by_hydra(root, "hydra").get("hydra", {})
    links = start.links if start.run else resolve.links_of(OmegaConf.create(_saved_by_hydra(root, "config")))
    config = _relocated(_linked(saved, links), start.folder, str(root))
    config = {"output_dir": None} | {key: own for key, own in config.items() if not (key in GROUPS and key in given)}
    job = {key: own for key, own in hydra.get("job", {}).items() if key in ("chdir", "env_set")}
    config |= {
        "defaults": ["_self_", *({group: None} for group in GROUPS)],
        "ckpt_path": _checkpoint(which, command, start, root, places, branches),
        "overwrite": False,
        "hydra": {"job": job | {"name": "instep"}, "run": {"dir": f"${{{_ROOT}}}" if branches else str(root)}},
    }
    folder = _working_folder(start, root, hydra.get("runtime", {}).get("cwd"))
    arguments = [own for own in arguments if not own.startswith("ckpt_path=")]
    arguments = arguments if folder == os.getcwd() else _with_absolute_paths(arguments)
    return SavedRun(config, arguments, starts.Origin(run=start.run, overrides=keys), folder)


def _folder_and_checkpoint(named: str, arguments: list[str]) -> tuple[Path, str | None]:
    """The run folder, and the checkpoint if one is named, which is removed from `arguments`.

    A file's name may look like an override: `epoch=1-step=8.ckpt`.
    """
    root = Path(atomic.absolute(named))
    if root.exists() and root.suffix == ".ckpt":
        return root.parent.parent, str(root)
    if root.name == starts.CONFIG or (root.name == "checkpoints" and not starts.read(root)):
        root = root.parent
    first = arguments[0] if arguments else ""
    is_file = first.endswith(".ckpt") and (is_run_argument(first) or (root / "checkpoints" / first).exists())
    return root, arguments.pop(0) if is_file or first in ("best", "last") else None


def _latest_start(root: Path, named: str) -> tuple[starts.Start, dict[str, Any]]:
    """The folder's latest start, and its config: the top-level `config.yaml`, which the user may have edited."""
    if not root.is_dir():
        beside = [os.path.join(os.path.dirname(named), own.name) for own in root.parent.glob("*/")]
        hint = did_you_mean(named, beside)
        raise ConfigError(f"There is no run folder {named}.{hint} An override is written as key=value.")
    saved = yaml_files.read(root / starts.CONFIG)[0] if (root / starts.CONFIG).is_file() else None
    found = starts.read(root)
    if found and found[-1].config() is not None:
        return found[-1], saved or found[-1].config() or {}
    if found or starts.has_run(root):
        raise ConfigError(
            f"The run in {named} was started by a script, so it has no config. Run that script with ckpt_path='last'."
        )
    inside = [os.path.join(named, own.relative_to(root)) for own in starts.run_folders(root)]
    hint = f"It holds runs: name one, such as {listed(inside, most=3)}." if inside else "A fit prints its run folder."
    raise ConfigError(f"{named} is not a run folder: it has no {starts.CONFIG}. {hint}")


def _saved_by_hydra(root: Path, name: str) -> dict[str, Any]:
    path = root / ".hydra" / f"{name}.yaml"
    return yaml_files.read(path)[0] if path.is_file() else {}


def _linked(saved: dict[str, Any], links: dict[str, Any]) -> Any:
    """`saved`, with each interpolation put back that still gives the saved value, so that overrides propagate."""
    config = OmegaConf.create(saved)
    for key, link in links.items():
        value = _plain(config, key)
        if value is not ... and key != _ROOT and "${now:" not in str(link):
            OmegaConf.update(config, key, link, merge=False)
            if _plain(config, key) != value:
                OmegaConf.update(config, key, value, merge=False)
    return OmegaConf.to_container(config)


def _plain(config: DictConfig, key: str) -> Any:
    with suppress(OmegaConfBaseException):
        value = OmegaConf.select(config, key, default=...)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    return ...


def _relocated(config: dict[str, Any], old: str, new: str, follows: bool = True) -> Any:
    """`config` with its paths moved from the run folder `old` to `new`.

    With `follows`, the paths of loggers and callbacks become interpolations, which follow an override of the folder.
    """

    def move(node: Any, writes: bool) -> Any:
        if isinstance(node, dict):
            return {key: move(part, writes or key in ("logger", "callbacks")) for key, part in node.items()}
        if isinstance(node, list):
            return [move(part, writes) for part in node]
        moved = starts.moved(node, old, new)
        if writes:
            return starts.moved(node, old, f"${{{_ROOT}}}") if follows else moved
        return moved if moved is not node and (os.path.exists(moved) or not os.path.exists(node)) else node

    config = move(config, writes=False)
    return config | {"trainer": config["trainer"] | {"default_root_dir": new}}


def _dirpaths(config: dict[str, Any]) -> list[str]:
    values = starts.flattened(config.get("callbacks") or {})
    return [str(own) for key, own in values.items() if key.endswith(".dirpath") and own]


def _checkpoint(which: str, command: str, start: starts.Start, root: Path, places: list[str], branches: bool) -> str:
    """The `ckpt_path` for `which`. A resume in place keeps "last" or "best", for the Trainer to look up under lock."""
    if locations.is_remote(which):
        return which
    if which not in ("best", "last"):
        return atomic.absolute(which if os.path.exists(os.path.expanduser(which)) else root / "checkpoints" / which)
    if start.checkpoint and all(files.run_of(path) != start.run for _, path in files.newest_first(places)):
        return str(starts.moved(start.checkpoint, start.folder, str(root)))  # it ended before its first save
    if command == "resume" and not branches:
        return which
    if (found := selection.find(places, which, command == "resume", start.run)) is None:
        raise ConfigError(f"The run in {root} has no checkpoint yet. `instep resume` on it starts it again.")
    print(f"instep: the {which} checkpoint is {found}")
    return found


def _working_folder(start: starts.Start, root: Path, by_hydra: str | None) -> str:
    """Where the run's modules and relative paths are: here, if the project has moved along with the run."""
    then, here = start.working_folder or by_hydra, os.getcwd()
    if not then or not os.path.isdir(then) or os.path.samefile(then, here):
        return here
    return here if Path(here, os.path.relpath(start.folder, then)).resolve() == root.resolve() else then


def _with_absolute_paths(arguments: list[str]) -> list[str]:
    result = []
    for before, own in zip(["", *arguments], arguments, strict=False):
        key, equals, value = own.partition("=")
        is_path = key in ("output_dir", "--config-dir", *_NEW_FOLDER)
        is_path |= resolve.names_a_path(key) and os.path.exists(value)
        if before in ("--config-dir", "-cd"):
            own = atomic.absolute(own)
        elif equals and is_path:
            own = f"{key}={atomic.absolute(value)}"
        result.append(own)
    return result

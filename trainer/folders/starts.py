"""What a run folder remembers of each fit that began in it: `starts/NNN/start.json`, and the config beside it."""

import json
import os
import platform
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from instep.strategies.errors import ConfigError

from . import atomic
from .atomic import FilePath

VERSION = 1
CONFIG, SUMMARY = "config.yaml", "summary.json"
OF_THE_CALL = ("ckpt_path", "output_dir", "overwrite", "trainer.default_root_dir")
"""The keys of a config that say where one call reads and writes, and nothing of the experiment."""
_PACKAGES = ("instep", "torch", "lightning", "pytorch_lightning", "torchmetrics", "numpy", "hydra", "omegaconf")


@dataclass
class Origin:
    """What the command line tells the Trainer about a call. A script leaves the defaults."""

    config: dict[str, Any] | None = None
    """The resolved config, as plain values."""
    links: dict[str, Any] = field(default_factory=dict)
    """The config's interpolations, by dotted key."""
    working_folder: str | None = None
    """The folder that the config's relative paths start from."""
    run: str | None = None
    """The id of the run that "last" and "best" must belong to."""
    overrides: list[str] | None = None
    """The keys overridden in a command such as `instep resume RUN`. None if the config is not from a run folder."""
    holds_lock: bool = False
    """Whether the caller has claimed the run folder already."""


@dataclass
class Start:
    """One `start.json`. The names of the fields are its keys."""

    run: str | None = None
    """The run's id. None for a folder that was written before runs had one."""
    time: str = ""
    time_ns: int = 0
    checkpoint: str | None = None
    """The checkpoint that it resumed from."""
    step: int = 0
    folder: str = ""
    """Where the run folder was then."""
    working_folder: str = ""
    command_line: list[str] = field(default_factory=list)
    host: str = ""
    git: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings of the Trainer, the model, the data module, the constraints and the optimisers, by dotted name."""
    bounds: dict[str, float] = field(default_factory=dict)
    links: dict[str, Any] = field(default_factory=dict)
    """The config's interpolations, by the dotted key of the value that each gave."""
    home: Path = Path()
    """Not saved: the folder that holds this start's files."""

    def config(self, name: str = CONFIG) -> dict[str, Any] | None:
        """The resolved config that was in effect, from the file `name`, if the run came from one."""
        try:
            return OmegaConf.to_container(OmegaConf.load(self.home / name))  # type: ignore[return-value]
        except FileNotFoundError:
            return None
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            raise ConfigError(f"{self.home / name} cannot be read: {' '.join(str(error).split())}") from None


def lock_file(root: FilePath) -> Path:
    """The file that a live run in the folder `root` holds."""
    return Path(root, "starts", ".lock")


def read(root: FilePath) -> list[Start]:
    """The starts in the run folder `root`, oldest first. A folder with only a `config.yaml` counts as one start."""
    known = {own.name for own in fields(Start)}
    found = []
    for path in sorted(Path(root).glob("starts/[0-9]*/start.json"), key=lambda own: (len(str(own)), own)):
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
        except ValueError:
            raise ConfigError(f"{path} is damaged. Restore it, or delete its folder.") from None
        if saved.get("version", VERSION) > VERSION:
            raise ConfigError(f"{path} has version {saved['version']}, and this instep reads up to {VERSION}. Upgrade.")
        found.append(Start(**{key: value for key, value in saved.items() if key in known}, home=path.parent))
    return found or _unrecorded(Path(root))


def _unrecorded(root: Path) -> list[Start]:
    """The one start of a folder that has only a `config.yaml`. Empty if that file is a user's own, and not a run's."""
    start = Start(home=root)
    with suppress(ConfigError, OSError, KeyError, TypeError):
        start.folder = str((start.config() or {})["trainer"]["default_root_dir"])
        return [start]
    return []


def has_run(root: FilePath) -> bool:
    """Whether a fit has begun in the folder `root`, in this release or an earlier one."""
    return any(any(Path(root).glob(own)) for own in ("starts/[0-9]*", "checkpoints/*.ckpt", "metrics.csv", SUMMARY))


def run_folders(folder: Path) -> list[Path]:
    """`folder` itself if it holds a run, or else the run folders under it, as in a sweep, in natural order."""
    if has_run(folder) or _unrecorded(folder):
        return [folder]
    inner = [own for own in folder.glob("[!.]*/") if own.is_dir() and not own.is_symlink()]
    inner.sort(key=lambda own: [part.zfill(20) for part in re.split(r"(\d+)", own.name)])
    return [found for own in inner for found in run_folders(own)]


def latest_run(root: FilePath) -> str | None:
    """The id of the run that last began a fit in the folder `root`."""
    return next((start.run for start in reversed(read(root))), None)


def begin(code: FilePath, working_folder: str) -> Start:
    """A new `Start` in `working_folder`, with this process's details and the git commit of the folder `code`."""
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _PACKAGES if name in sys.modules}
    return Start(
        working_folder=working_folder,
        command_line=list(sys.orig_argv),
        host=socket.gethostname(),
        git=_git(code),
        versions={"python": platform.python_version()} | versions,
    )


def _git(folder: FilePath) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):  # if SIGCHLD is ignored, a failure has status 0
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True)
        lines = done.stdout.splitlines()
        return {"commit": lines[0].split()[-1].decode(), "dirty": any(line[:1] != b"#" for line in lines)}
    return None


def record(start: Start, config: Mapping[str, Any] | None) -> None:
    """Write `start` to its run folder, and make `config` the folder's config. The caller must hold the lock."""
    root, earlier = Path(start.folder), read(start.folder)
    if earlier and earlier[-1].home == root and config is not None:
        kept = earlier[-1].config()
        if kept != config or start.checkpoint is not None:  # otherwise this very start has put it there
            _write(earlier[-1], kept, root)
    if earlier and earlier[-1].home != root and (root / SUMMARY).exists():  # it is not this start's result
        os.replace(root / SUMMARY, earlier[-1].home / SUMMARY)
    start.time_ns = time.time_ns()
    start.time = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    _write(start, config, root)
    if config is not None:
        write_config(root / CONFIG, config)


def _write(start: Start, config: Mapping[str, Any] | None, root: Path) -> None:
    taken = [int(own.name) for own in root.glob("starts/*") if own.name.isdecimal()]
    start.home = root / "starts" / f"{max(taken, default=0) + 1:03d}"
    if config is not None:
        write_config(start.home / CONFIG, config)
    saved = {key: value for key, value in asdict(start).items() if key != "home"}
    atomic.write_json(start.home / "start.json", {"version": VERSION} | saved, indent=2)


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Write the plain `config` to `path`."""
    atomic.write_text(path, OmegaConf.to_yaml(dict(config)))


def flattened(node: Any, prefix: str = "") -> dict[str, Any]:
    """The values in the nested mapping `node` by their dotted keys, which follow `prefix`. A list is one value."""
    if not isinstance(node, Mapping):
        return {prefix: node}
    parts = [flattened(value, f"{prefix}.{key}" if prefix else str(key)) for key, value in node.items()]
    return {key: value for part in parts for key, value in part.items()}


def moved(value: Any, old: str, new: str) -> Any:
    """If `value` is a path under the folder `old`, the same path under `new`. Otherwise `value` itself."""
    inside = old and isinstance(value, str) and f"{value}/".startswith(f"{old}/")
    return new + value[len(old) :] if inside else value


def shown(value: Any) -> str:
    """A setting's `value` on one line, as an override would give it."""
    plain = isinstance(value, str) and value.isprintable() and value.strip() == value != ""
    return value if plain else json.dumps(value, ensure_ascii=False, default=str)

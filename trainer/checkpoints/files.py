"""Finding, checking and reading checkpoints: sealed files (`seals.py`), and folders of parts (`sharded.py`)."""

import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from instep.core import lightning_compat
from instep.folders import atomic, locations
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError, suggest

from . import objects, schema, seals, serialization, sharded
from .schema import KEY, VERSION
from .seals import Damaged

Check = Callable[[str], None]

_COPIED_BYTES = 1 << 18


class Missing(ConfigError, FileNotFoundError):
    """The checkpoint does not exist. It is also a FileNotFoundError, which scripts catch to start afresh."""


def _sealed_file(path: FilePath) -> str:
    return f"{path}/{sharded.INDEX}" if sharded.is_sharded(str(path)) else str(path)


def is_checkpoint(path: FilePath) -> bool:
    """Whether `path` is a file, or the folder of a sharded checkpoint."""
    return locations.is_file(_sealed_file(path))


def verify(path: FilePath, parts: slice = slice(None)) -> None:
    """Raise if `path` is missing or damaged. For a sharded checkpoint, only the index and these `parts` are checked."""
    if not is_checkpoint(path):
        if any(name.endswith(".part") for name in locations.names_in(path)):
            raise Damaged.at(path, f"it has no `{sharded.INDEX}`")
        beside = _named_in(os.path.dirname(path))
        hint = (
            suggest(path, beside)
            if beside
            else " Check the path, or pass ckpt_path='last' for the run folder's newest."
        )
        raise Missing(f"There is no checkpoint at {path}.{hint}")
    with open(local := locations.local_copy(_sealed_file(path)), "rb") as file:
        if not seals.is_whole(file):
            raise Damaged.at(path)
    if sharded.is_sharded(str(path)):
        sharded.verify_parts(str(path), _shards_in(objects.load_with_placeholders(local), path), parts)


def _shards_in(index: Any, path: FilePath) -> dict[str, Any]:
    ours = index.get(KEY, {}) if isinstance(index, dict) else {}
    _check_version(ours, sharded.VERSION, path)
    if sharded.SHARDS not in ours:
        raise Damaged.at(path, f"its `{sharded.INDEX}` is another file")
    return ours[sharded.SHARDS]  # type: ignore[no-any-return]


def _check_version(ours: dict[str, Any], newest: int, path: FilePath) -> None:
    if ours.get("version", VERSION) > newest:
        raise ConfigError(
            f"{path} has format version {ours['version']}, and this instep reads up to {newest}. Upgrade instep."
        )


def read_as_saved(
    path: FilePath, weights_only: bool | None = True, needs_hyperparameters: bool = True, check: Check = verify
) -> Any:
    """What `read` gives for `path`, `weights_only`, `needs_hyperparameters` and `check`, but still as plain values."""
    check(path := locations.full(path) if locations.is_remote(path) else os.path.expanduser(path).rstrip("/"))
    local = locations.local_copy(_sealed_file(path))
    try:
        checkpoint = torch.load(local, map_location="cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError as error:
        checkpoint = None if needs_hyperparameters else objects.load_without_hyperparameters(local)
        if checkpoint is None:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise ConfigError(
                f"{path} holds a Python object{f' ({found[1]})' if found else ''}, and loading it could run code. "
                "If you trust the file, pass weights_only=False."
            ) from None
    if not sharded.is_sharded(path):
        return checkpoint
    checkpoint[KEY]["version"] = VERSION  # with its tensors in place, it is laid out as a file is
    return sharded.with_tensors(checkpoint, path)


def read(
    path: FilePath, weights_only: bool | None = True, needs_hyperparameters: bool = True, check: Check = verify
) -> dict[str, Any]:
    """The checkpoint at `path`, after a `check` and with its types restored. `weights_only` goes to `torch.load`.

    Without `needs_hyperparameters`, hyperparameters that are Python objects are dropped instead of causing an error.
    """
    return decoded(read_as_saved(path, weights_only, needs_hyperparameters, check), path)


def decoded(checkpoint: Any, path: FilePath) -> dict[str, Any]:
    """Check the format of `checkpoint`, which was loaded from `path`, and restore its values' types."""
    if not isinstance(checkpoint, dict) or not schema.holds(checkpoint, "weights"):
        raise ConfigError(
            f"{path} is not a checkpoint: it has no `state_dict`. Load bare weights with `load_state_dict`."
        )
    if (ours := checkpoint.get(KEY)) is None:
        return lightning_compat.migrated(checkpoint)
    if sharded.SHARDS in ours:
        raise ConfigError(f"{path} is only the index of a sharded checkpoint. Name its folder.")
    _check_version(ours, VERSION, path)
    return dict(serialization.decode(checkpoint, ours.get("types", [])))


def link(source: str, target: str) -> None:
    """Make `target` a hard link to `source`, which is in the same folder.

    A small file is copied, so that damage to one leaves the other. So is a file where there are no hard links.
    """
    with suppress(OSError):
        if not locations.is_remote(source) and os.path.getsize(source) > _COPIED_BYTES:
            return atomic.link(source, target)
    return locations.copy(source, target)


def saved_at(path: FilePath) -> int:
    """When `path` was saved, in ns: from the seal if there is one, since copying changes a file's time."""
    with locations.reading(_sealed_file(path)) as file:
        stamp = seals.stamp_of(file)
    return stamp or (0 if locations.is_remote(path) else os.stat(path).st_mtime_ns)


def run_of(path: FilePath) -> str | None:
    """The id of the run that wrote `path`, if it has one. The file is neither checked nor read whole."""
    with suppress(Exception):
        local = locations.local_copy(_sealed_file(path))
        return str(objects.load_with_placeholders(local)[KEY]["run"])
    return None


def _named_in(folder: FilePath) -> list[str]:
    return [os.path.join(folder, name) for name in locations.names_in(folder or ".") if name.endswith(".ckpt")]


def newest_first(folders: Iterable[FilePath]) -> list[tuple[int, str]]:
    """The checkpoints in `folders`, each with `saved_at`."""
    found = []
    for path in filter(is_checkpoint, {path for folder in folders for path in _named_in(folder)}):
        with suppress(FileNotFoundError):  # a live run has pruned it
            found.append((saved_at(path), path))
    return sorted(found, key=lambda own: (own[0], os.path.basename(own[1]) == "last.ckpt", own[1]), reverse=True)


def newest_whole(
    folders: Iterable[FilePath], for_training: bool, run: str | None = None, since: int = 0, check: Check = verify
) -> str | None:
    """The newest checkpoint that is not damaged. None only if none was saved at all.

    Args:
        folders: Where to look.
        for_training: Skip checkpoints that hold only weights.
        run: Skip checkpoints that the run with this id did not write.
        since: Skip checkpoints saved before this time, in ns.
        check: Raises for a damaged checkpoint.
    """
    problems = []
    for saved, path in newest_first(folders):
        if saved < since:
            break
        try:
            checkpoint = read(path, needs_hyperparameters=False, check=check)
            resumable = schema.holds(checkpoint, "optimizers") or not for_training
            writer = checkpoint.get(KEY, {}).get("run")
        except Damaged:
            problems.append(f"{path} is damaged")
            continue
        except ConfigError:
            resumable, writer = True, run_of(path)  # whole, and loading it will say what is wrong
        if run not in (None, writer):
            continue
        if resumable:
            if damaged := [problem for problem in problems if problem.endswith("damaged")]:
                warnings.warn(f"{', '.join(damaged)}. Falling back on {path}.", stacklevel=1)
            return str(path)
        problems.append(f"{path} holds weights only")
    if problems and not since:
        raise ConfigError(
            f"ckpt_path='last' found no checkpoint to go on from: {', '.join(problems)}. "
            "Restore one from a backup, or move them away to start afresh."
        )
    return None

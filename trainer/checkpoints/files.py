"""Checkpoint files: written whole or not at all, and checked before they are trusted.

A file is what `torch.save` writes, a zip archive. Its comment field holds a seal: the time of saving
and a CRC-32 of every byte before that number. Readers that know nothing of the seal ignore it.
"""

import os
import pickle
import re
import time
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from instep.core import lightning_compat
from instep.folders import atomic
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError, suggest

from . import objects, schema, serialization
from .schema import KEY, VERSION

_SEAL = re.compile(rb"instep ([0-9a-f]{16}) ([0-9a-f]{8})")
_SEAL_BYTES = 32
_ZIP_END = b"PK\x05\x06"


class Missing(ConfigError, FileNotFoundError):
    """There is no such file. Scripts catch the second base to start afresh."""


class Damaged(ConfigError):
    """A file is cut short, or its checksum is wrong."""


def _checksum(file: IO[bytes], length: int) -> int:
    file.seek(0)
    checksum = 0
    while length > 0 and (block := file.read(min(length, 1 << 22))):
        checksum, length = zlib.crc32(block, checksum), length - len(block)
    return checksum


def save_sealed(content: Any, path: FilePath) -> None:
    """`torch.save` `content` to `path`, atomically and with a seal."""
    with atomic.writing(path) as file:
        torch.save(content, file, pickle_module=objects.PICKLE)
        file.seek(-2, os.SEEK_END)  # the length of the archive's comment
        file.write(_SEAL_BYTES.to_bytes(2, "little") + b"instep %016x " % time.time_ns())
        file.write(b"%08x" % _checksum(file, file.tell()))


def _seal_of(file: IO[bytes]) -> tuple[re.Match[bytes] | None, int]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _SEAL_BYTES, 0))
    return _SEAL.fullmatch(file.read()), size


def verify(path: FilePath) -> None:
    """Raise unless `path` is a whole file."""
    if not os.path.isfile(path):
        beside = [str(other) for other in Path(path).parent.glob("*.ckpt")]
        hint = (
            suggest(path, beside)
            if beside
            else " Check the path, or pass ckpt_path='last' for the run folder's newest."
        )
        raise Missing(f"There is no checkpoint at {path}.{hint}")
    with open(path, "rb") as file:
        seal, size = _seal_of(file)
        if seal is not None:
            whole = _checksum(file, size - 8) == int(seal[2], 16)
        else:  # Lightning's, which ends without a comment, and has only the archive's own checksums
            file.seek(max(size - 22, 0))
            try:
                whole = file.read(4) == _ZIP_END and file.read()[-2:] == b"\0\0" and not zipfile.ZipFile(file).testzip()
            except Exception:
                whole = False
    if not whole:
        raise Damaged(f"{path} is damaged: it is cut short, or its checksum is wrong. Use an earlier file.")


def read(path: FilePath, weights_only: bool | None = True, needs_hyperparameters: bool = True) -> dict[str, Any]:
    """The checkpoint at `path`, checked and with its types back. `weights_only` is that of `torch.load`.

    Unless the caller `needs_hyperparameters`, those that are Python objects are left out, and no reason to refuse it.
    """
    verify(path := os.path.expanduser(path))
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError as error:
        checkpoint = None if needs_hyperparameters else objects.load_without_hyperparameters(path)
        if checkpoint is None:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise ConfigError(
                f"{path} holds a Python object{f' ({found[1]})' if found else ''}, and loading it could run code. "
                "If you trust the file, pass weights_only=False."
            ) from None
    return decoded(checkpoint, path)


def decoded(checkpoint: Any, path: FilePath) -> dict[str, Any]:
    """A `checkpoint` as it was loaded from `path`, checked and with its types back."""
    if not isinstance(checkpoint, dict) or not schema.holds(checkpoint, "weights"):
        raise ConfigError(
            f"{path} is not a checkpoint: it has no `state_dict`. Load bare weights with `load_state_dict`."
        )
    if (ours := checkpoint.get(KEY)) is None:
        return lightning_compat.migrated(checkpoint)
    if ours.get("version", VERSION) > VERSION:
        raise ConfigError(
            f"{path} has format version {ours['version']}, and this instep reads up to {VERSION}. Upgrade instep."
        )
    return dict(serialization.decode(checkpoint, ours.get("types", [])))


def saved_at(path: Path) -> int:
    """When `path` was saved, in ns: from the seal if there is one, since copying changes a file's time."""
    with open(path, "rb") as file:
        seal, _ = _seal_of(file)
    return path.stat().st_mtime_ns if seal is None else int(seal[1], 16)


def run_of(path: FilePath) -> str | None:
    """The id of the run that wrote `path`, if it has one. The file is neither checked nor read whole."""
    with suppress(Exception):
        return str(torch.load(path, map_location="cpu", weights_only=True, mmap=True)[KEY]["run"])
    return None


def newest_first(folders: Iterable[FilePath]) -> list[tuple[int, Path]]:
    """The checkpoints in `folders`, each with `saved_at`."""
    found = []
    for path in {path for folder in folders for path in Path(folder).glob("*.ckpt") if path.is_file()}:
        with suppress(FileNotFoundError):  # a live run has pruned it
            found.append((saved_at(path), path))
    return sorted(found, key=lambda own: (own[0], own[1].name == "last.ckpt", own[1]), reverse=True)


def newest_whole(folders: Iterable[FilePath], for_training: bool, run: str | None = None, since: int = 0) -> str | None:
    """The newest checkpoint that is not damaged. None only if none was saved at all.

    Args:
        folders: Where to look.
        for_training: Pass over those that hold only weights.
        run: Pass over those that this run did not write.
        since: Pass over those saved before this time, in ns.
    """
    problems = []
    for saved, path in newest_first(folders):
        if saved < since:
            break
        try:
            checkpoint = read(path, needs_hyperparameters=False)
            resumable = schema.holds(checkpoint, "optimizers") or not for_training
            writer = checkpoint.get(KEY, {}).get("run")
        except Damaged:
            problems.append(f"{path} is damaged")
            continue
        except ConfigError:
            resumable, writer = True, None  # whole, and loading it will say what is wrong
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

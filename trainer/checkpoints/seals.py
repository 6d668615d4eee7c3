"""Files that are written whole or not at all, and checked before they are trusted.

A file ends in a seal: the time of saving, and a CRC-32 of every byte before that number. In what `torch.save` writes,
a zip archive, the seal is the comment field. Readers that know nothing of it ignore it.
"""

import io
import os
import re
import time
import zipfile
import zlib
from typing import IO, Any

import torch

from instep.folders import locations
from instep.folders.atomic import FilePath
from instep.strategies.errors import ConfigError

from . import objects

SEAL_BYTES = 32
_SEAL = re.compile(rb"instep ([0-9a-f]{16}) ([0-9a-f]{8})")
_ZIP_END = b"PK\x05\x06"


class Damaged(ConfigError):
    """A file is cut short, or its checksum is wrong."""

    @classmethod
    def at(cls, path: FilePath, problem: str = "it is cut short, or its checksum is wrong") -> "Damaged":
        """The error for the checkpoint `path`, which has this `problem`."""
        return cls(f"{path} is damaged: {problem}. Use an earlier file.")


def _checksum(file: IO[bytes], length: int) -> int:
    file.seek(0)
    checksum = 0
    while length > 0 and (block := file.read(min(length, 1 << 24))):
        checksum, length = zlib.crc32(block, checksum), length - len(block)
    return checksum


def seal(checksum: int, stamp: int) -> bytes:
    """The seal for bytes that have this `checksum`, with the time `stamp`."""
    start = b"instep %016x " % stamp
    return start + b"%08x" % zlib.crc32(start, checksum)


def dump(content: Any, file: IO[bytes]) -> None:
    """`torch.save` `content` to `file`, with a seal."""
    torch.save(content, file, pickle_module=objects.PICKLE)
    file.seek(-2, os.SEEK_END)  # the length of the archive's comment
    file.write(SEAL_BYTES.to_bytes(2, "little"))
    file.write(seal(_checksum(file, file.tell()), time.time_ns()))


def dumps(content: Any) -> bytes:
    """What `dump` writes for `content`."""
    dump(content, file := io.BytesIO())
    return file.getvalue()


def save_sealed(content: Any, path: FilePath) -> None:
    """`dump` `content` to `path`, atomically."""
    with locations.writing(path) as file:
        dump(content, file)


def stamp_of(file: IO[bytes]) -> int | None:
    """The time in the seal of `file`, in ns, if it has one."""
    seal, _ = _seal_of(file)
    return None if seal is None else int(seal[1], 16)


def _seal_of(file: IO[bytes]) -> tuple[re.Match[bytes] | None, int]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - SEAL_BYTES, 0))
    return _SEAL.fullmatch(file.read()), size


def is_whole(file: IO[bytes]) -> bool:
    """Whether `file` is as it was written. It is read to its end."""
    seal, size = _seal_of(file)
    if seal is not None:
        return _checksum(file, size - 8) == int(seal[2], 16)
    file.seek(max(size - 22, 0))  # Lightning's ends without a comment, and has only the archive's own checksums
    try:
        return file.read(4) == _ZIP_END and file.read()[-2:] == b"\0\0" and not zipfile.ZipFile(file).testzip()
    except Exception:
        return False

"""Tensors in a memory-mapped file. The kernel reads their pages on demand, and may drop them again.

The file is unlinked, so a killed process leaves nothing behind. Other processes reach it through /proc.
"""

import ctypes
import mmap
import os
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from . import system, tree

T = TypeVar("T")

SMALL_BYTES = 1 << 25
"""Tensors up to this total size stay in memory."""

_shared: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile(mmap.mmap):
    """A memory map of the file `path`. Unless it is `private`, writes reach the file, and so every later reader."""

    address: int
    path: str
    """A path by which other processes on this machine can open the file, for as long as this object lives."""

    def __new__(cls, path: str, private: bool) -> Self:
        descriptor = os.open(path, os.O_RDWR)
        self = super().__new__(cls, descriptor, 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
        weakref.finalize(self, os.close, descriptor)
        self.address, self.path = ctypes.addressof(ctypes.c_char.from_buffer(self)), system.path_of(descriptor)
        if not private:
            _shared.add(self)
        return self

    def bytes_at(self, start: int, length: int) -> Tensor:
        """`length` bytes from `start`, as a tensor with a storage of its own."""
        if not length:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(self, dtype=torch.uint8, count=length, offset=start)

    def tensors(self, like: Sequence[Tensor]) -> list[Tensor]:
        """Tensors of the shapes and dtypes of `like`, one after another in the file."""
        pairs = zip(like, _starts(like), strict=False)
        return [
            self.bytes_at(start, own.nbytes).view(own.dtype).view(own.shape) if own.numel() else _empty(own)
            for own, start in pairs
        ]


def file_at(address: int) -> MappedFile | None:
    """The file whose contents are the memory at `address`, if there is one."""
    return next((own for own in _shared if own.address <= address < own.address + len(own)), None)


def _empty(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(-(-own.nbytes // 64) * 64 for own in tensors)]


def is_small(tensors: Sequence[Tensor]) -> bool:
    """Whether `tensors`, at their unsharded size, are too small to be worth a file."""
    return sum(own.nbytes for own in tensors) <= SMALL_BYTES


def create(like: Sequence[Tensor], folder: str) -> str | None:
    """Make a file with room for `like`, on the disk of `folder` or else of the temporary folder.

    Returns its path, which the caller removes once it is open. None, with a warning, if neither has the room.
    """
    size, home = _starts(like)[-1] + 1, Path(folder).absolute()
    for place in (next(own for own in (home, *home.parents) if own.exists()), tempfile.gettempdir()):
        with suppress(OSError):
            descriptor, path = tempfile.mkstemp(".partial", ".weights.", place)
            try:
                system.reserve(descriptor, size)
            except OSError:
                os.unlink(path)
                raise
            finally:
                os.close(descriptor)
            return path
    warnings.warn(
        f"Neither {folder} nor {tempfile.gettempdir()} has room for a file of {size / 1e9:.1f} GB, so whole weights "
        "are held in memory instead. Set TMPDIR to a folder on a larger disk.",
        stacklevel=1,
    )
    return None


def can_move(value: object) -> bool:
    """Whether `value` is an ordinary tensor that has values, and is not in such a file already."""
    if type(value) not in (Tensor, nn.Parameter) or not isinstance(value, Tensor):
        return False
    is_dense = value.layout == torch.strided and value.is_contiguous() and not (value.is_meta or value.is_quantized)
    return is_dense and value.ndim > 0 and not (value.is_cpu and file_at(value.data_ptr()))


def state_on_disk(state: T, folder: str) -> T:
    """`state`, with its tensors in a new file near `folder`, unless they are small."""
    found = {id(own): own for _, own in tree.places(state) if can_move(own)}
    if is_small(list(found.values())):
        return state
    copies = dict(zip(found, on_disk(list(found.values()), folder), strict=True))
    return tree.replaced(state, lambda _, own: copies.get(id(own), own))


def on_disk(tensors: Sequence[Tensor], folder: str) -> list[Tensor]:
    """Copies of the plain `tensors` in a new file near `folder`, or they themselves if there is no room for one."""
    if not tensors or (path := create(tensors, folder)) is None:
        return list(tensors)
    file = MappedFile(path, private=False)
    os.unlink(path)
    return [copy.copy_(own.detach()) for copy, own in zip(file.tensors(tensors), tensors, strict=True)]

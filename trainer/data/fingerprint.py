"""A checksum of everything in a batch, which is the same in another process and on another day."""

import zlib
from collections.abc import Mapping, Set
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.object_graph import attributes_of
from instep.strategies.torch_compat import bytes_of, plain

from .batches import SCALARS

_OBJECT_DEPTH = 3


def fingerprint(batch: Any, checksum: int = 0, depth: int = _OBJECT_DEPTH) -> int:
    """The checksum of `batch`, continued from `checksum`. Objects such as graphs and images are opened to `depth`."""
    if isinstance(batch, Tensor):
        return _of_tensor(plain(batch), checksum)
    if isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        return zlib.crc32(batch.tobytes(), _of_text((batch.shape, batch.dtype.str), checksum))
    if isinstance(batch, (*SCALARS, PurePath, Enum, range, bytearray)):
        return _of_text(batch, checksum)
    if isinstance(batch, Set):
        return _of_text(sorted(fingerprint(item, 0, depth) for item in batch), checksum)
    parts = dict(enumerate(batch.flat)) if isinstance(batch, np.ndarray) else tree.children(batch)
    if parts is None:
        parts, depth = (
            _contents(batch) if (depth and not callable(batch)) or _is_graph(batch) else {},
            max(depth - 1, 0),
        )
        checksum = _of_text(type(batch).__name__, checksum)
    by_name = isinstance(batch, Mapping) and all(type(key) is str for key in parts)  # their order may be that of a set
    for key in sorted(parts) if by_name else parts:
        checksum = fingerprint(parts[key], _of_text(key if isinstance(key, SCALARS) else "", checksum), depth)
    return checksum


def _is_graph(value: Any) -> bool:
    """Whether `value` looks like a PyG data object. Those are callable, but must be checksummed as data."""
    return hasattr(type(value), "to_dict") and not isinstance(value, torch.nn.Module)


def _contents(value: Any) -> dict[Any, Any]:
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return {0: np.asarray(value)}
    return attributes_of(value) or {"": repr(value) if " at 0x" not in repr(value) else None}


def _of_text(value: object, checksum: int) -> int:
    return zlib.crc32(str(value).encode(errors="backslashreplace") + b"\0", checksum)


def _of_tensor(tensor: Tensor, checksum: int) -> int:
    if tensor.is_nested:
        return fingerprint(list(tensor.unbind()), checksum)
    checksum = _of_text((tuple(tensor.shape), tensor.dtype), checksum)
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return fingerprint([sparse.indices(), sparse.values()], checksum)
    if tensor.is_meta or not tensor.numel():
        return checksum
    return zlib.crc32(bytes_of(tensor.cpu().reshape(-1).contiguous()).numpy().data, checksum)

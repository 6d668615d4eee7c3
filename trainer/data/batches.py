"""The one way to split a batch. It serves `dp`, micro-batches, streams and prediction. `merge.py` is the reverse."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from instep.strategies import tree
from instep.strategies.errors import ConfigError
from instep.strategies.torch_compat import bytes_of, plain

from .share import Rows, cut

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, torch.Size)
_ARRAYS = (Tensor, np.ndarray)


def _is_atom(node: Any) -> bool:
    """Whether `node` is a leaf of a batch. Lists, tuples and dataclasses are the only sequences that are opened."""
    other_sequence = isinstance(node, Sequence) and not (isinstance(node, list | tuple) or is_dataclass(node))
    return other_sequence or isinstance(node, (*SCALARS, *_ARRAYS, PackedSequence))


def parts_of(node: Any) -> dict[Any, Any] | None:
    """The parts of a container in a batch, or None for a value that is held whole."""
    return None if _is_atom(node) else tree.children(node)


def count_rows(batch: Any) -> int | None:
    """How many samples a collated batch holds, going by its first array or list of scalars."""
    if isinstance(batch, _ARRAYS):
        return len(batch) if batch.ndim else None
    parts = parts_of(batch) or {}
    if isinstance(batch, list | tuple) and parts:
        arrays = [part for part in batch if isinstance(part, _ARRAYS) and part.ndim]
        ragged = len(arrays) == len(batch) and len({len(part) for part in arrays}) > 1
        if (ragged and isinstance(batch, list)) or all(isinstance(part, SCALARS) for part in batch):
            return len(batch)
    return next((rows for part in parts.values() if (rows := count_rows(part)) is not None), None)


def digest(batch: Any, most: int | None = 4096, start: int = 0) -> int:
    """A checksum, continued from `start`, of each leaf's shape and of up to `most` values spread over it."""
    checksum = start
    for leaf in tree.leaves(batch, _is_atom):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = repr(leaf.shape).encode() + leaf.flat[:: 1 + leaf.size // most if most else 1].tobytes()
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            values = plain(leaf).reshape(-1)[:: 1 + leaf.numel() // most if most else 1]
            data = repr(leaf.shape).encode() + bytes_of(values.cpu().contiguous()).numpy().tobytes()
        else:
            data = repr(leaf if isinstance(leaf, SCALARS) else type(leaf).__name__).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum


def has_rows(node: Any, rows: Rows) -> bool:
    """Whether `node` is itself laid out by sample, as a column of a batch is."""
    if isinstance(node, _ARRAYS):
        return node.ndim > 0 and len(node) in rows
    parts = parts_of(node)
    if parts is None:
        return False
    listed = isinstance(node, list | tuple) and len(node) in rows
    columns = [part for part in parts.values() if not isinstance(part, SCALARS)]
    return listed or (bool(columns) and all(has_rows(part, rows) for part in columns))


class Splitter:
    """Cuts collated batches along their samples.

    A list as long as the batch may hold an item for each sample, or that many columns. Where the
    contents cannot tell, what the same list turned out to be in an earlier batch decides.
    """

    def __init__(self) -> None:
        self._by_sample: dict[str, bool] = {}

    def split(self, batch: Any, rows: Rows, parts: int) -> list[tuple[Any, Rows]]:
        """Cut `batch`, which holds `rows` samples, into up to `parts` non-empty parts, each with its size."""
        if parts == 1:
            return [(batch, rows)]
        borders = cut(rows, parts)
        return [
            self.take(batch, rows, borders, part) for part in range(parts) if borders[0][part] < borders[0][part + 1]
        ]

    def take(self, batch: Any, rows: Rows, borders: list[list[int]], part: int) -> tuple[Any, Rows]:
        """Slice number `part` of `batch`, which has `rows` samples and is cut at `borders`, and the slice's size."""
        spans = [slice(own[part], own[part + 1]) for own in borders]
        taken = tuple(span.stop - span.start for span in spans)
        return batch if taken == rows else self._slice(batch, dict(zip(rows, spans, strict=True)), "batch"), taken

    def emptied(self, batch: Any, rows: Rows) -> Any:
        """`batch`, which holds `rows` samples, sliced down to no samples. None if it cannot be sliced."""
        try:
            return self._slice(batch, dict.fromkeys(rows, slice(0)), "batch")
        except ConfigError:
            return None

    def copies(self, batch: Any, rows: Rows, order: Sequence[int]) -> Any:
        """A batch that copies the first of the `rows` samples of `batch` for each 0 in `order`, the last for a 1."""
        return self._slice(batch, {count: [(count - 1) * own for own in order] for count in rows}, "batch")

    def repeated(self, batch: Any, rows: Rows, count: int) -> tuple[Any, Rows]:
        """`batch`, which holds `rows` samples, cut or repeated so that it has `count` from its first loader."""
        wanted = tuple(max(1, own * count // rows[0]) for own in rows)
        spans = {own: [row % own for row in range(new)] for own, new in zip(rows, wanted, strict=True)}
        return batch if wanted == rows else self._slice(batch, spans, "batch"), wanted

    def _slice(self, node: Any, spans: Mapping[int, slice | list[int]], path: str) -> Any:
        if isinstance(node, SCALARS) or (isinstance(node, _ARRAYS) and node.ndim == 0):
            return node
        if isinstance(node, _ARRAYS) and len(node) in spans:
            return node[spans[len(node)]]
        parts = parts_of(node)
        if parts is None:
            what = f"has shape {tuple(node.shape)}" if isinstance(node, _ARRAYS) else f"is a {type(node).__name__}"
            raise ConfigError(
                f"`{path}` {what}, and cannot be split by the batch's {next(iter(spans))} samples. Give it the samples "
                "as its first dimension, or make it a list with an item for each sample. Build the rest in the step."
            )
        if type(node) in (list, tuple) and self._lists_samples(node, tuple(spans), path):
            span = spans[len(node)]
            return node[span] if isinstance(span, slice) else type(node)(node[row] for row in span)
        return tree.rebuild(node, {key: self._slice(part, spans, f"{path}[{key!r}]") for key, part in parts.items()})

    def _lists_samples(self, node: Sequence[Any], rows: Rows, path: str) -> bool:
        columns = [part for part in node if not isinstance(part, SCALARS)]
        if len(node) not in rows or not columns or not all(has_rows(part, rows) for part in columns):
            self._by_sample[path] = len(node) in rows
        return self._by_sample.get(path, False)

"""The outputs of a prediction as a table: a column for each field, and a row for each sample."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from instep.checkpoints.predictions import Predictions
from instep.strategies import tree
from instep.strategies.errors import ConfigError, listed, suggest

Values = np.ndarray | list[np.ndarray]
"""One batch's part of a column: an array with the samples first, or an array for each sample."""
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


@dataclass
class Column:
    """What all batches hold in one field."""

    dtypes: set[np.dtype[Any]] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    """The shapes of single samples. After the first few, only those with a new number of axes are added."""

    def note(self, values: Values) -> None:
        """Take in one batch's `values`."""
        for own in [row[None] for row in values] if isinstance(values, list) else [values]:
            if own.size:  # an empty list has no type or axes of its own
                self.dtypes.add(own.dtype)
            if len(self.shapes) < 4 or own.ndim - 1 not in map(len, self.shapes):
                self.shapes.add(own.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """A dtype that holds all values."""
        return np.result_type(*self.dtypes or [np.float32])

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of a sample, with None for an axis whose length varies."""
        axes = max(map(len, self.shapes), default=0)
        lengths = zip(*(own for own in self.shapes if len(own) == axes), strict=True)
        return tuple(own[0] if len(set(own)) == 1 and len({*map(len, self.shapes)}) == 1 else None for own in lengths)


class Table:
    """The `wanted` fields of `batches`, or all, as a table. It reads them once for the columns, then per iteration."""

    def __init__(self, batches: Predictions, wanted: Sequence[str]) -> None:
        self._batches, self._wanted = batches, wanted
        self._lists: dict[str, bool] = {}
        """Whether the list in each field has an item for each sample. The first batch decides."""
        self.columns: dict[str, Column] = {}
        self.rows = 0
        for batch in self:
            if self.columns and batch.keys() != self.columns.keys():
                odd = listed(sorted(batch.keys() ^ self.columns.keys()))
                raise ConfigError(f"Only some batches have {odd}. Choose the fields that all have, with --field.")
            for name, values in batch.items():
                self.columns.setdefault(name, Column()).note(values)
            rows = len(next(iter(batch.values())))
            if not self.rows and batches.first_size not in (None, rows):
                problem = f"The first batch had {batches.first_size} samples and gives {rows} row(s)"
                warnings.warn(f"{problem}, so a row is not a sample. Rows are along the first axis.", stacklevel=1)
            self.rows += rows
        if not self.columns:
            raise ConfigError("There is nothing to export: `predict_step` returned no values.")
        for name, column in self.columns.items():
            kinds = {own.kind if own.kind in "OSU" else "number" for own in column.dtypes}
            if "O" in kinds or len(kinds) > 1:
                raise ConfigError(f"`{name}` mixes numbers, texts or None. Choose other fields, with --field.")

    def __iter__(self) -> Iterator[dict[str, Values]]:
        for number, output in enumerate(self._batches):
            if fields := self._chosen(dict(self._fields(output, ""))):
                yield _aligned(fields, number)

    def _chosen(self, fields: dict[str, Values]) -> dict[str, Values]:
        def under(parent: str) -> list[str]:
            return [name for name in fields if f"{name}.".startswith(f"{parent}.")]

        for name in self._wanted if fields else ():
            if not under(name):
                raise ConfigError(f"The outputs have no field `{name}`.{suggest(name, fields)}")
        return {name: fields[name] for own in self._wanted for name in under(own)} or fields

    def _fields(self, node: Any, name: str) -> Iterator[tuple[str, Values]]:
        parts = tree.children(node)
        if type(node) in (list, tuple) and self._holds_samples(node, name):
            samples = [dict(_of_sample(item, name)) for item in node]
            for own in dict.fromkeys(key for sample in samples for key in sample):
                yield own or "output", _stacked([sample.get(own, np.asarray(None)) for sample in samples])
        elif parts is not None:
            for key, part in parts.items():
                yield from self._fields(part, f"{name}.{key}" if name else str(key))
        elif node is not None:
            is_nested = isinstance(node, torch.Tensor) and node.is_nested
            yield name or "output", [_array(own) for own in node.unbind()] if is_nested else _array(node)

    def _holds_samples(self, items: Sequence[Any], name: str) -> bool:
        """Whether the list `items` holds samples, as `[boxes, boxes]` does, and not fields, as `[images, labels]`."""
        if name not in self._lists:
            size = self._batches.first_size
            forms = {(type(own), getattr(own, "dtype", None), getattr(own, "ndim", None)) for own in items}
            lengths = {len(own) if getattr(own, "ndim", 0) else None for own in items}
            single = all(tree.children(own) is None and not getattr(own, "ndim", 0) for own in items)
            batched = lengths != {None} and len(lengths) == 1  # each item might be a whole batch
            alike = len(forms) <= 1 and isinstance(items, list)
            fits = alike and (not batched if size is None else len(items) == size)
            is_square = fits and not single and lengths == {size} and len(items) > 1
            self._lists[name] = self._settle(name, len(items)) if is_square else single or fits
        return self._lists[name]

    def _settle(self, name: str, size: int) -> bool:
        """Whether `size` arrays of `size` rows are samples. A shorter last batch decides, or else `--field` does."""
        node = self._batches[-1]
        for key in name.split(".") if name else ():
            node = {str(at): part for at, part in (tree.children(node) or {}).items()}.get(key)
        if isinstance(node, list) and node and (len(node), len(node[0])) != (size, size):
            return len(node) != size or len({*map(len, node)}) > 1
        whole, first = name or "output", f"{name}.0" if name else "0"
        if self._wanted:
            return whole in self._wanted
        raise ConfigError(
            f"`{whole}` is a list of {size} arrays of {size} rows, in batches of {size}. If each array is one sample, "
            f"pass --field {whole}. If each is a field, name those, as in --field {first}."
        )


def _of_sample(node: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    parts = None if isinstance(node, list) else tree.children(node)
    if parts is None:
        yield name, _array(node)
    for key, part in (parts or {}).items():
        yield from _of_sample(part, f"{name}.{key}" if name else str(key))


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        widened = value.is_floating_point() and value.dtype not in _NUMPY_FLOATS
        return (value.float() if widened else value).to_dense().numpy()
    try:
        return np.asarray(value)
    except (ValueError, TypeError):
        return np.asarray(None)


def _stacked(rows: list[np.ndarray]) -> Values:
    return np.stack(rows) if len({(own.shape, own.dtype.kind) for own in rows}) == 1 else rows


def _aligned(fields: dict[str, Values], number: int) -> dict[str, Values]:
    """`fields`, checked to have equal row counts. If each is a single value, the batch becomes one row."""
    lengths = {name: len(own) if isinstance(own, list) or own.ndim else None for name, own in fields.items()}
    if set(lengths.values()) == {None}:
        return {name: np.asarray(own)[None] for name, own in fields.items()}
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"`{name}` {own if own is not None else 'a single value'}" for name, own in lengths.items())
        raise ConfigError(
            f"In batch {number}, the fields' rows differ: {counts}. Choose those that match, with --field."
        )
    return fields

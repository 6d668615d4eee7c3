"""Walks and rebuilds nested values, such as batches, outputs and saved state.

Mappings, sequences and dataclasses are containers. Everything else is a leaf.
"""

import copy
import dataclasses
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_NEVER_OPENED = (Tensor, str, UserString, bytes, bytearray, memoryview, range)


def _is_dataclass(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def children(node: Any) -> dict[Any, Any] | None:
    """A container's parts by key, index or field name. None for a leaf."""
    if isinstance(node, _NEVER_OPENED):
        return None
    if isinstance(node, MutableMapping):  # first, since transformers' outputs are also dataclasses, with unset fields
        return dict(node)
    if _is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, Mapping):
        return dict(node)
    return dict(enumerate(node)) if isinstance(node, Sequence) else None


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A copy of the container `like`, with its other attributes, that holds `parts` in place of `children(like)`."""
    if type(like) is dict:
        return parts
    if not (_is_dataclass(like) or isinstance(like, MutableMapping)):
        if not isinstance(like, Sequence):
            return parts
        kind: Any = type(like)
        return kind(*parts.values()) if hasattr(like, "_fields") else kind(list(parts.values()))
    result = copy.copy(like)
    for name, value in list(getattr(result, "__dict__", {}).items()):
        if isinstance(getattr(type(like), name, None), cached_property):
            del vars(result)[name]  # it was computed from the old parts
        elif isinstance(like, Mapping) and isinstance(value, dict) and value is vars(like).get(name):
            vars(result)[name] = copy.copy(value)  # the mapping may keep its items there
    for key, part in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def leaves(node: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The leaves in order. `is_leaf` names containers that are not to be opened."""
    parts = None if is_leaf is not None and is_leaf(node) else children(node)
    if parts is None:
        yield node
    else:
        for part in parts.values():
            yield from leaves(part, is_leaf)


def map_where(matches: Callable[[Any], bool], function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of `node` in which each value that `matches` is replaced by `function(value)`, and is not opened."""
    if matches(node):
        return function(node)
    parts = children(node)
    if parts is None:
        return node
    mapped = {key: map_where(matches, function, part) for key, part in parts.items()}
    if type(node) is not dict and isinstance(node, Mapping) and not _is_dataclass(node):
        with suppress(TypeError):  # as in Lightning: the constructor may also set attributes from the items
            kind: Any = type(node)
            if list(built := kind(mapped)) == list(mapped):
                return built
    return rebuild(node, mapped)


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """A copy of `node` in which each tensor is replaced by `function(tensor)`."""
    return map_where(lambda value: isinstance(value, Tensor), function, node)


def can_move(value: Any) -> bool:
    """Whether `value` has a `to` method."""
    return callable(getattr(type(value), "to", None))


def to_device(node: Any, device: torch.device) -> Any:
    """Move all that has a `to` method, as Lightning moves a batch."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, non_blocking=device.type not in ("cpu", "mps"))  # there it would be read too early
        moved = value.to(device)
        return value if moved is None else moved

    return map_where(can_move, move, node)


Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""


def _is_plain(node: Any) -> bool:
    return isinstance(node, dict) or type(node) in (list, tuple)


def places(state: Any, at: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each (place, value) in the saved `state`, with `at` as the prefix. Only dicts, lists and tuples are opened."""
    if not _is_plain(state):
        yield at, state
        return
    for key, part in (children(state) or {}).items():
        yield from places(part, (*at, key))


def replaced(state: T, function: Callable[[Place, Any], Any], at: Place = ()) -> T:
    """`state` with each value replaced by `function(place, value)`, and `at` as the prefix of each place.

    Containers in which nothing changes are not copied.
    """
    if not _is_plain(state):
        return function(at, state)  # type: ignore[no-any-return]
    old = children(state) or {}
    new = {key: replaced(part, function, (*at, key)) for key, part in old.items()}
    return state if all(new[key] is old[key] for key in old) else rebuild(state, new)

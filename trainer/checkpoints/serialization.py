"""Turns values into what `torch.load(weights_only=True)` accepts, with notes that turn them back.

Turning back runs no code from the file: a class is only looked up among the modules already imported,
and is filled without calling its constructor.
"""

import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from instep.strategies import tree

from .stored import loaded

Location = tuple[Any, ...]
Note = tuple[Location, str, str]
"""Where a value is, which kind it was, and its dtype or class."""

DROPPED = "dropped"
PLAINED = "plained"
"""The value is saved as a plain type, and cannot be turned back. Such a note leads to a warning, and is not saved."""
NARROW = "narrow scalar"
"""A numpy number that computes with fewer digits than Python's own."""
_NARROW = ("float16", "float32", "complex64")
_ENUM_KEY = "enum key"
_AS_IS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict, Counter)}
"""The `default_factory` types with which a `defaultdict` can be restored."""


def encode(value: Any, notes: list[Note], at: Location = ()) -> Any:
    """`value`, found at the path `at`, as plain values. Conversions are added to `notes`. Other objects become None."""
    kind = type(value)
    if kind in _AS_IS or kind in torch.serialization.get_safe_globals():
        return value
    if isinstance(value, Tensor):
        value = loaded(value).detach()
        return value if value.is_meta else value.cpu()

    def parts(container: Any) -> dict[Any, Any]:
        items = [(key, _key(key), item) for key, item in (tree.children(container) or {}).items()]
        plain = {saved: encode(item, notes, (*at, saved)) for _, saved, item in items}
        for key, saved, _ in items:
            if isinstance(key, Enum):
                notes.append(((*at, saved), _ENUM_KEY, f"{type(key).__module__}:{type(key).__qualname__}:{key.name}"))
            elif saved != key and type(key) is not float:  # NaN equals nothing
                notes.append(((*at, saved), PLAINED, type(key).__name__))
        return plain

    def noted(name: str, plain: Any, detail: str = "") -> Any:
        notes.append((at, name, detail))  # after its parts' notes, so that parts are turned back first
        return plain

    named = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, DictConfig | ListConfig):
        return noted("config", encode(OmegaConf.to_container(value, resolve=True), notes, at))
    if isinstance(value, Enum):
        return noted("enum", value.name, named)
    if isinstance(value, np.ndarray | np.generic):
        array = np.array(value, order="C")
        if array.dtype.kind in "biufc" and array.dtype.isnative and array.itemsize <= 16:
            if isinstance(value, np.ndarray):
                return noted("array", torch.from_numpy(array))
            return noted(NARROW, value.item(), array.dtype.name) if array.dtype.name in _NARROW else value.item()
        if array.dtype.kind in "US":
            return noted("array", array.tolist()) if isinstance(value, np.ndarray) else value.item()
    elif isinstance(value, PurePath):
        return noted("path", str(value))
    elif isinstance(value, Namespace):
        return noted("namespace", parts(vars(value)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return noted("dataclass", parts({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}), named)
    elif isinstance(value, Mapping):
        plain = parts(value)
        if kind is OrderedDict:
            plain = OrderedDict(plain)
            vars(plain).update(vars(value))  # a state dict's module versions
        if kind is Counter:
            return Counter(plain)
        if isinstance(value, defaultdict) and kind is defaultdict and value.default_factory in _FACTORIES.values():
            return noted("defaultdict", plain, value.default_factory.__name__)  # type: ignore[union-attr]
        return plain if kind in (dict, OrderedDict) else noted(PLAINED, plain, named)
    elif isinstance(value, list | tuple | set | deque):
        items = list(parts(list(value)).values())
        if hasattr(value, "_fields"):
            return noted("namedtuple", tuple(items), named)
        if isinstance(value, set | deque):
            return noted("set" if isinstance(value, set) else "deque", items, str(getattr(value, "maxlen", "") or ""))
        sequence = tuple(items) if isinstance(value, tuple) else items
        return sequence if kind in (list, tuple) else noted(PLAINED, sequence, named)
    for base in (int, float, str):
        if isinstance(value, base):
            return noted(PLAINED, base(value), named)
    return noted(DROPPED, None, kind.__name__)


def for_file(notes: list[Note]) -> list[Note]:
    """The `notes` that `decode` needs, which are the ones to save."""
    return [note for note in notes if note[1] != PLAINED]


def _key(key: Any) -> Any:
    if isinstance(key, tuple) and type(key) not in _AS_IS:
        return tuple(map(_key, key))
    key = key.item() if isinstance(key, np.generic) else key
    return key if type(key) in _AS_IS else str(key)


def decode(value: Any, notes: list[Note]) -> Any:
    """Undo `encode`: give the plain `value` the types in `notes`, in place where it can."""
    for at, kind, detail in for_file(notes):
        value = _replace(value, tuple(at), kind, detail)
    return value


def _replace(node: Any, at: Location, kind: str, detail: str) -> Any:
    if not at:
        return node if kind == DROPPED else _revive(node, kind, detail)
    if kind == DROPPED and len(at) == 1 and isinstance(node, dict):  # so that loading it overwrites nothing
        node.pop(at[0], None)
        return node
    if kind == _ENUM_KEY and len(at) == 1:
        owner, _, name = detail.rpartition(":")
        member = _revive(name, "enum", owner)
        for key in list(node) if isinstance(member, Enum) else ():  # all of them, to keep their order
            node[member if key == at[0] else key] = node.pop(key)
        return node
    part = _replace(node[at[0]], at[1:], kind, detail)
    if isinstance(node, tuple):
        return (*node[: at[0]], part, *node[at[0] + 1 :])
    node[at[0]] = part
    return node


def _revive(plain: Any, kind: str, detail: str) -> Any:
    if kind == "config":
        return OmegaConf.create(plain, flags={"allow_objects": True})
    if kind == "array":
        return plain.numpy() if isinstance(plain, Tensor) else np.array(plain)
    if kind == NARROW:
        return np.dtype(detail).type(plain) if detail in _NARROW else plain
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail], plain)
    if kind == "deque":
        return deque(plain, int(detail) if detail else None)
    if kind in ("path", "set", "namespace"):
        return Path(plain) if kind == "path" else set(plain) if kind == "set" else Namespace(**plain)
    module, _, path = detail.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, type):
        return plain
    if kind == "enum" and issubclass(found, Enum):
        return found.__members__.get(plain, plain)
    if kind == "namedtuple" and issubclass(found, tuple):
        return tuple.__new__(found, plain)
    if kind == "dataclass" and dataclasses.is_dataclass(found):
        instance: Any = object.__new__(found)
        for field in dataclasses.fields(found):
            object.__setattr__(instance, field.name, plain.get(field.name))
        return instance
    return plain


def describe(at: Location) -> str:
    """The place `at`, as a dotted path."""
    return ".".join(map(str, at))

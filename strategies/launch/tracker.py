"""In a rank: finds what the run has changed in the objects that the caller sent, so that it can be repeated there."""

import marshal
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import SynchronizedBase
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from instep.strategies.changes import ITEMS, STATE, VALUES, Change, Contents, reduced
from instep.strategies.object_graph import container_type, items_of
from instep.strategies.own_code import home_of, is_own
from instep.strategies.system import same_memory

from .reducers import mapped_file
from .transport import MAPPED_BYTES, Packer, Unpacker, bytes_at, checksum_of


def can_change(value: object) -> bool:
    """Whether `value` may change, and so must be tracked. An object that is hashed by value counts as immutable."""
    kind = type(value)
    if kind is FunctionType:
        return is_own(value) and home_of(value) is None  # otherwise its variables are its module's
    if issubclass(kind, type):
        return is_own(value)
    by_identity = kind.__hash__ in (None, object.__hash__) or bool(kind.__dictoffset__)
    return by_identity and kind is not MethodType and not issubclass(kind, ModuleType)


def _is_open(value: object) -> bool:
    """Whether all that `value` holds is in attributes and items, which can be compared one by one."""
    kind = type(value)
    if issubclass(kind, nn.Module | Tensor | np.ndarray | type | FunctionType | ModuleType) or container_type(value):
        return True
    has_attributes = bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
    return has_attributes and not hasattr(kind, "__setstate__") and not issubclass(kind, SynchronizedBase)


class _StatePacker(Packer):
    """A Packer for checksums that are compared within one process. It skips large buffers, which are tracked apart."""

    def store(self, data: memoryview) -> tuple[int, int]:
        return (0, len(data)) if len(data) >= MAPPED_BYTES else super().store(data)


class _Values:
    """Remembers the values of a tensor or an array, `target`, which `source` has unpacked.

    Version counters miss writes through `.data`, numpy and other processes, so the bytes are compared. Large data is
    a private mapping of the caller's file, which still has the original.
    """

    def __init__(self, target: Any, source: Unpacker) -> None:
        self.target = target
        self.original = None
        self.alias = None
        if self._readable():
            self.span = self._span()
            self.original = source.original_of(*self.span)
        if self.original is not None:
            self.alias = target.detach() if isinstance(target, Tensor) else target
        self.checksum = self._checksum() if self.original is None else None

    def _readable(self) -> bool:
        own = self.target
        if isinstance(own, np.ndarray):
            return own.flags.forc
        plain = type(own.data) is Tensor if not nn.parameter.is_lazy(own) else False
        return plain and own.layout == torch.strided and own.device.type == "cpu" and not own.is_nested

    def _span(self) -> tuple[int, int]:
        if isinstance(self.target, np.ndarray):
            return self.target.ctypes.data, self.target.nbytes
        storage = self.target.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def _checksum(self) -> object:
        own = self.target
        if isinstance(own, np.ndarray):
            return own.shape, zlib.crc32(own.tobytes())
        if nn.parameter.is_lazy(own) or own.is_meta:
            return None
        data = own.detach().cpu()
        if type(data) is not Tensor or data.layout != torch.strided or data.is_nested or data.is_quantized:
            return checksum_of(data)
        data = data.contiguous()
        return data.shape, data.dtype, zlib.crc32(bytes_at(data.data_ptr(), data.nbytes))

    def changed(self, compared: dict[tuple[int, int], bool]) -> bool:
        """Whether the values have changed. `compared` caches the result per mapped buffer, which views may share."""
        if self.original is None:
            return self._checksum() != self.checksum
        if self.span not in compared:
            compared[self.span] = not same_memory(self.span[0], self.original, self.span[1])
        own, alias = self.target, self.alias
        if compared[self.span] or own is alias:
            return compared[self.span]
        assert isinstance(alias, Tensor)
        if (own.shape, own.dtype) != (alias.shape, alias.dtype):
            return True
        return not ((own.device == alias.device and own.is_set_to(alias)) or torch.equal(own.detach().cpu(), alias))


@dataclass
class Tracker:
    """Remembers the `objects` that `source` has just unpacked. The caller holds its own in the same order."""

    objects: Sequence[Any]
    unopened: Sequence[int]
    """The indices in `objects` of the containers whose items are not themselves in `objects`."""
    source: Unpacker
    places: dict[int, int] = field(init=False)
    """By `id`, the index of each object that can be updated in place."""

    def __post_init__(self) -> None:
        followed = [(index, own) for index, own in enumerate(self.objects) if own is not None]
        self.places = {id(own): index for index, own in followed if _is_open(own) or _has_state(own)}
        self._contents = [Contents(own) for _, own in followed]
        self._states = {id(own): self._state_checksum(own) for _, own in followed if not _is_open(own)}
        containers = [self.objects[place] for place in self.unopened if self.objects[place] is not None]
        self._items = {id(own): self._items_checksum(items_of(own)) for own in containers}
        self._values = {id(own): _Values(own, self.source) for _, own in followed if _has_values(own)}
        self._trainable = {id(own): own.requires_grad for _, own in followed if isinstance(own, Tensor)}

    def changes(self, originals: Mapping[int, object]) -> Iterator[tuple[Change, bool]]:
        """Each changed object's change, and whether that is complete: its `__getstate__` may leave parts out.

        Args:
            originals: The caller's objects that a strategy has replaced, by the `id` of each replacement.
        """
        stale = {
            id(own.target)
            for own in self._contents
            if id(own.target) in self._states and self._state_checksum(own.target) != self._states[id(own.target)]
        }
        replaced = stale - self.places.keys()  # these cannot be updated in place, so their holders get new ones

        def same(old: Any, new: Any) -> bool:
            return old is originals.get(id(new), new) and id(new) not in replaced

        compared: dict[tuple[int, int], bool] = {}
        for before in self._contents:
            target, key = before.target, id(before.target)
            if key not in self.places:
                continue
            change = before.change_to(Contents(target), same)
            complete = not change.parts or not _drop_unpickled(change)
            if key in self._items and self._items_checksum(before.items) != self._items[key]:  # changed within
                items = items_of(target)
                change.parts |= {(k,): own for k, own in items.items()} if isinstance(items, dict) else {ITEMS: items}
            if key in self._states:
                change.parts = {STATE: _state_of(target)} if key in stale else {}
            if key in self._values and self._values[key].changed(compared):
                change.parts[VALUES] = target.detach() if isinstance(target, Tensor) else np.array(target)
            if key in self._trainable and target.requires_grad != self._trainable[key] and target.is_leaf:
                change.parts["requires_grad"] = target.requires_grad
            if change.parts or not complete:
                yield change, complete

    def _state_checksum(self, target: Any) -> int | None:
        return self._checksum(_StatePacker(None), lambda: _state_of(target) if id(target) in self.places else target)

    def _items_checksum(self, items: Any) -> int | None:
        try:
            return zlib.crc32(marshal.dumps(items, 2))  # ten times faster, for plain data
        except ValueError:
            return self._checksum(Packer(None), lambda: items)

    def _checksum(self, packer: Packer, value: Callable[[], Any]) -> int | None:
        packer.shared = self.places
        try:
            return packer.checksum(value())
        except Exception:
            return None


def _has_values(value: Any) -> bool:
    if issubclass(type(value), np.ndarray):
        return not value.dtype.hasobject and value.flags.writeable and mapped_file(value) is None
    return issubclass(type(value), Tensor)


def _has_state(target: Any) -> bool:
    """Whether `__setstate__` can update `target`. Some objects hand all that they hold to their constructor instead."""
    try:
        return hasattr(target, "__setstate__") and _state_of(target) is not None
    except Exception:
        return False


def _state_of(target: Any) -> Any:
    """What `__setstate__` would get from pickle."""
    if isinstance(target, np.random.Generator):
        return target.bit_generator.state
    return (*reduced(target), None)[2]


def _drop_unpickled(change: Change) -> bool:
    """Remove from `change` the attributes that the object's `__getstate__` leaves out. Returns True if it had any."""
    target = change.target
    if isinstance(target, type | ModuleType) or _plain_state(type(target)):
        return False
    try:
        state = target.__getstate__()
    except Exception:  # a parametrized module refuses
        return False
    names = [name for name in change.parts if name in getattr(target, "__dict__", ())] if type(state) is dict else []
    dropped = [name for name in names if state.get(name) is None and change.parts[name] is not None]
    for name in dropped:
        del change.parts[name]
    return any(name != "_trainer" for name in dropped)


def _plain_state(kind: Any) -> bool:
    return kind.__getstate__ is object.__getstate__

"""Records the changes to one object, so that another process can repeat them or this one can undo them."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import torch_compat
from .object_graph import Step, attributes_of, container_type, items_of

# Keys in `Change.parts` for the parts of an object that are neither attributes nor dict entries.
CLASS = "__class__"
ITEMS = "<items>"
"""All items of a list, set or deque, or the order of a dict's keys."""
VALUES = "<values>"
"""The values of a tensor or an array."""
STATE = "<state>"
"""What an object gives pickle, and takes back in `__setstate__`."""

_SLOTS = (MemberDescriptorType, GetSetDescriptorType)


class Removed:
    """Stands for the value of an attribute or entry that is gone."""


@dataclass
class Change:
    """The new values of some of the parts of `target`."""

    target: Any
    parts: dict[Step, Any] = field(default_factory=dict)

    def apply(self) -> None:
        """Give `target` these values, in place."""
        target = self.target
        for step, value in self.parts.items():
            if isinstance(step, tuple):
                _set_entry(target, step[0], value)
            elif step == ITEMS:
                _set_items(target, value)
            elif step == VALUES:
                _set_values(target, value)
            elif step == STATE:
                set_state(target, value)
            else:
                _set_attribute(target, step, value)


class Contents:
    """A shallow snapshot of the class, attributes and items of `target`."""

    __slots__ = ("attributes", "items", "kind", "target")

    def __init__(self, target: Any) -> None:
        self.target = target
        self.kind = type(target)
        self.attributes = attributes_of(target)
        self.items = items_of(target)

    def change_to(self, other: "Contents", same: Callable[[Any, Any], bool] = operator.is_) -> Change:
        """What turns these contents into `other`. Parts for which `same` holds are left out."""
        parts: dict[Step, Any] = {} if self.kind is other.kind else {CLASS: other.kind}
        parts |= _differences(self.attributes, other.attributes, same)
        old, new = self.items, other.items
        if isinstance(old, dict) and isinstance(new, dict):
            parts |= {(key,): value for key, value in _differences(old, new, same).items()}
            if not all(map(operator.is_, new, [*filter(new.__contains__, old), *(k for k in new if k not in old)])):
                parts[ITEMS] = list(new)
        elif old is not None and new is not None and (len(old) != len(new) or not all(map(same, old, new))):
            parts[ITEMS] = new
        return Change(self.target, parts)

    def restore(self) -> None:
        """Make `target` hold the same objects again."""
        Contents(self.target).change_to(self).apply()


def replace_in(holders: Iterable[Any], replacements: Mapping[int, Any]) -> None:
    """In the attributes and items of `holders`, swap each object whose `id` is in `replacements` for its entry."""

    def new(value: Any) -> Any:
        if type(value) is tuple and replacements.keys() & map(id, value):
            return tuple(map(new, value))
        return replacements.get(id(value), value)

    for holder in holders if replacements else ():
        now, wanted = Contents(holder), Contents(holder)
        wanted.attributes = {name: new(own) for name, own in now.attributes.items()}
        if isinstance(now.items, dict):
            wanted.items = {new(key): new(own) for key, own in now.items.items()}
        elif now.items is not None:
            wanted.items = list(map(new, now.items))
        now.change_to(wanted).apply()


def _differences(old: Mapping[Any, Any], new: Mapping[Any, Any], same: Callable[[Any, Any], bool]) -> dict[Any, Any]:
    gone = {key: Removed for key in old if key not in new}
    return gone | {key: value for key, value in new.items() if key not in old or not same(old[key], value)}


def _set_attribute(target: Any, name: str, value: Any) -> None:
    """Set or delete an attribute, bypassing an instance's `__setattr__`, whose effects are recorded separately."""
    if type(target) is FunctionType and name in target.__code__.co_freevars:
        cell = (target.__closure__ or ())[target.__code__.co_freevars.index(name)]
        cell.cell_contents = None if value is Removed else value
    elif type(target) is FunctionType:
        _set_entry(target.__globals__, name, value)
    elif isinstance(target, type | ModuleType):
        if value is not Removed:
            setattr(target, name, value)
        elif name in vars(target):
            delattr(target, name)
    elif name != CLASS and not isinstance(getattr(type(target), name, None), _SLOTS):
        _set_entry(object.__getattribute__(target, "__dict__"), name, value)
    elif value is not Removed:
        object.__setattr__(target, name, value)
    elif hasattr(target, name):
        object.__delattr__(target, name)


def _set_entry(target: Any, key: Any, value: Any) -> None:
    kind = container_type(target)
    if value is Removed:
        kind.pop(target, key, None)
    else:
        kind.__setitem__(target, key, value)


def _set_items(target: Any, items: list[Any]) -> None:
    kind = container_type(target)
    if kind is None:
        for index, item in enumerate(items):
            target[np.unravel_index(index, target.shape)] = item
    elif issubclass(kind, dict):
        for key in [key for key in items if kind.__contains__(target, key)]:
            kind.__setitem__(target, key, kind.pop(target, key))
    else:
        kind.clear(target)
        (kind.update if kind is set else kind.extend)(target, items)


def _set_values(target: Any, values: Any) -> None:
    if not isinstance(target, Tensor):
        target[...] = values
    elif target.is_meta:
        torch_compat.give_data(target, values)
    elif target.layout != torch.strided:
        torch.utils.swap_tensors(target, values.as_subclass(type(target)).requires_grad_(target.requires_grad))
    elif (target.shape, target.dtype) != (values.shape, values.dtype) or 0 in target.stride():
        target.data = values.to(target.device)
    else:
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(values)  # through `data`, so that graphs which hold the tensor stay valid


def reduced(target: Any) -> Any:
    """The result of `target.__reduce_ex__`, as pickle would get it."""
    with _without_deprecation(target):
        return target.__reduce_ex__(5)


def set_state(target: Any, state: Any) -> None:
    """Give `target` a `state` that came from `reduced`."""
    with _without_deprecation(target):
        target.__setstate__(state)


def _without_deprecation(target: object) -> AbstractContextManager[Any]:
    """Silence the warning that Python 3.14 will not pickle itertools' iterators, which is not the user's doing."""
    warns = type(target).__module__ == "itertools"
    return warnings.catch_warnings(action="ignore", category=DeprecationWarning) if warns else nullcontext()

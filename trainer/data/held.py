"""Inspects a data set and its transforms: the random generators that they hold, and a checksum of their values."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from instep.core import generators, lightning_compat
from instep.core.rng import Key, seed_of
from instep.core.settings import Settings
from instep.strategies.changes import Contents
from instep.strategies.object_graph import ATOMS, ObjectGraph, attributes_of

from .batches import digest

_OPENED_ITEMS = 128
_SAMPLED = 32
_BUFFER = re.compile(r"buf(fer)?_?size|shuffle_?(buf|size)")


def graph_of(dataset: Any, collate: Any, code: bool) -> ObjectGraph:
    """The objects reachable from `dataset` and `collate`, stopping at the Trainer and the model.

    With `code`, the objects that their functions refer to are included.
    """

    def stop(value: Any) -> bool:
        if type(value) in (list, dict, tuple):
            return False
        return issubclass(type(value), Settings | ModuleType) or lightning_compat.is_module(value)

    return ObjectGraph({"dataset": dataset, "collate_fn": collate}, stop, code, _OPENED_ITEMS)


class HeldGenerators:
    """Finds the generators in data sets, and keeps the state in which each was found until `restore`."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, Any]] = {}

    def find(self, dataset: Any, collate: Any) -> list[tuple[Any, int]]:
        """The generators that `dataset` and `collate` hold, each with a number to seed it by.

        Generators that were in the same state get the same number: they transform an image and its mask alike.
        """
        objects = graph_of(dataset, collate, code=True).objects
        kinds = dict.fromkeys(base for own in objects for base in type(own).__mro__)
        objects += [own for kind in kinds for own in vars(kind).values()]  # MONAI keeps one in a base class
        held = {id(own): own for own in objects if generators.is_generator(own) and not generators.is_global(own)}
        for key, generator in held.items():
            self._found.setdefault(key, (generator, generators.state_of(generator)))
        states = [self._found[key][1] for key in held]
        return [(own, states.index(state)) for own, state in zip(held.values(), states, strict=True)]

    def restore(self) -> None:
        """Put each generator back in the state in which it was found, as is done for the global ones."""
        for generator, state in self._found.values():
            generators.set_state(generator, state)


def seed_held(held: Sequence[tuple[Any, int]], key: Key, position: int) -> None:
    """Seed the generators in `held` for the sample at `position` under `key`."""
    for generator, number in held:
        generators.seed(generator, seed_of((*key, "held", number, position)))


def undo_point(stream: Any) -> Callable[[], None]:
    """A function that puts the objects and generators in `stream` back as they are now."""
    objects = graph_of(stream, None, code=False).objects
    contents = [Contents(own) for own in objects if not isinstance(own, FunctionType | MethodType | type)]
    states = [(own, generators.state_of(own)) for own in objects if generators.is_generator(own)]

    def undo() -> None:
        for own in contents:
            own.restore()
        for generator, state in states:
            generators.set_state(generator, state)

    return undo


def has_buffer(stream: Any) -> bool:
    """Whether `stream` seems to buffer samples, as a shuffle does, going by attribute names such as `buffer_size`."""
    values = (pair for own in graph_of(stream, None, code=False).objects for pair in attributes_of(own).items())
    return any(type(value) is int and value > 1 and _BUFFER.search(name) for name, value in values)


def outline(dataset: Any) -> int:
    """A checksum of some of the values that `dataset` holds. It reads no sample."""
    checksum = 0
    for own in graph_of(dataset, None, code=False).objects:
        values: list[Any] = [
            value for value in attributes_of(own).values() if type(value) in ATOMS and not callable(own)
        ]
        if isinstance(own, Tensor | np.ndarray):
            readable = own.ndim and (isinstance(own, np.ndarray) or (type(own) is Tensor and not own.is_sparse))
            values += _spread(own) if readable else []
        elif type(own) in (list, tuple, range):
            values += _spread(own)
        elif type(own) is dict:
            values += islice(own.items(), _SAMPLED)
        shallow = [[_leaf(part) for part in value[:4]] if type(value) is tuple else _leaf(value) for value in values]
        checksum = zlib.crc32(repr(shallow).encode(), checksum)
    return checksum


def _spread(items: Any) -> list[Any]:
    some = items[:: 1 + len(items) // _SAMPLED]
    return [len(items), *([some] if isinstance(some, Tensor | np.ndarray) and some.dtype != object else some)]


def _leaf(value: Any) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return None if getattr(value, "is_meta", False) else digest(value, most=256)
    if isinstance(value, Mapping):
        return [own for own in islice(value.values(), 4) if type(own) in ATOMS]
    return str(value) if type(value) in ATOMS or isinstance(value, np.generic | PurePath) else None

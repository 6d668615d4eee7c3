"""Walks the objects that can be reached from a model, a callback or a data set, each once.

`tree.py` walks nested values, and rebuilds them. This one follows attributes too, and goes by identity.
"""

import copyreg
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import nn

from .own_code import cells_of, home_of, is_own, is_own_module, names_in

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_CONTAINERS = (OrderedDict, dict, list, deque, set)
_CODE = (FunctionType, type, ModuleType)
_PLAIN_HOMES = ("builtins", "collections", "numpy", "torch")
_NESTED_PER_ITEM = 10
_METHODS = (staticmethod, classmethod)

Step = str | tuple[Any]
"""One hop from an object to a part: an attribute's name, or a key or index wrapped in a 1-tuple."""


def own_dict(value: object) -> dict[str, Any]:
    """The `__dict__` of `value`, bypassing its `__getattribute__`. Empty if it exposes none, as some C types do."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def attributes_of(value: Any) -> dict[str, Any]:
    """A copy of the variables that `value` holds: its attributes and slots, or a function's cells and globals."""
    kind = type(value)
    if kind is FunctionType:
        namespace = value.__globals__
        return {name: namespace[name] for name in names_in(value.__code__) if name in namespace} | cells_of(value)
    if issubclass(kind, type | ModuleType):
        return {name: own for name, own in vars(value).items() if name[:2] != "__" and type(own) is not ModuleType}
    attributes = dict(own_dict(value)) if kind.__dictoffset__ else {}
    for name in copyreg._slotnames(kind) if hasattr(kind, "__slots__") else ():  # type: ignore[attr-defined]
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def container_type(value: object) -> Any:
    """The built-in container that `value` is or derives from, whose methods reach the items as they are stored."""
    own = type(value)
    return next(kind for kind in _CONTAINERS if issubclass(own, kind)) if issubclass(own, _CONTAINERS) else None


def items_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """A copy of the items in a mutable container, or in an array of objects."""
    if (kind := container_type(value)) is not None:
        return dict(kind.items(value)) if issubclass(kind, dict) else list(kind.__iter__(value))
    return list(value.flat) if type(value) is np.ndarray and value.dtype == object else None


def _parts(value: Any, code: bool, with_items: bool) -> Iterable[tuple[Step, Any]]:
    kind = type(value)
    if kind is MethodType:
        return [("__self__", value.__self__), ("__func__", value.__func__)]
    if kind is FunctionType or issubclass(kind, type | ModuleType):
        return _parts_of_code(value) if code else ()
    parts: list[tuple[Step, Any]] = list(attributes_of(value).items())
    if kind is partial:
        parts += [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if with_items:
        items = list(value) if issubclass(kind, tuple | frozenset) else items_of(value)
        pairs = items.items() if isinstance(items, dict) else enumerate(items or ())
        parts += [((key,), item) for key, item in pairs if type(item) not in ATOMS]
    if code:
        modules = [own for _, own in parts if type(own) is ModuleType]
        parts += [part for module in modules for part in _parts_of_module(module, None)]
        parts += [("__class__", kind)] * is_own(kind)
    return parts


def _parts_of_code(value: Any) -> Iterator[tuple[Step, Any]]:
    """The objects that one of the user's classes or functions refers to.

    Library code is not followed. In a module, only the variables that some code names are reached.
    """
    if isinstance(value, type) and is_own(value):
        yield from [("__module__", home_of(value)), ("__bases__", value.__bases__)]
        for name, own in vars(value).items():
            own = own.fget if type(own) is property else own.__func__ if type(own) in _METHODS else own
            if name[:2] != "__" or type(own) is FunctionType:
                yield name, own
    elif type(value) is FunctionType:
        yield "__wrapped__", vars(value).get("__wrapped__")
        if is_own(value):
            names, variables = names_in(value.__code__), attributes_of(value)
            yield from [("__module__", home_of(value)), ("__defaults__", value.__defaults__), *variables.items()]
            for module in [*variables.values(), *map(sys.modules.get, names)]:
                if type(module) is ModuleType:
                    yield from _parts_of_module(module, names)


def _parts_of_module(module: ModuleType, names: tuple[str, ...] | None) -> Iterator[tuple[Step, Any]]:
    """The variables that code using `names` may read from the user's `module`. With None or `getattr`: all data."""
    if not is_own_module(module.__name__) or module.__name__ == "__main__":
        return
    yield module.__name__, module
    any_data = names is None or not {"getattr", "vars", "__dict__"}.isdisjoint(names)
    for name, own in list(vars(module).items()):
        if type(own) is ModuleType and name in (names or ()) and own.__name__.startswith(f"{module.__name__}."):
            yield from _parts_of_module(own, names)
        elif name in (names or ()) or (any_data and name[:2] != "__" and not issubclass(type(own), _CODE)):
            yield f"{module.__name__}.{name}", own


class ObjectGraph:
    """The objects that can be reached from some roots, nearest first.

    Args:
        roots: The starting objects, by the names that paths begin with. An object belongs to the first that reaches it.
        stop: Says which objects to leave out, with all that only they lead to.
        code: Whether to follow the user's classes and functions too, to the variables that they name.
        longest: A container with more items is bulk data, and is not opened, unless it holds layers or parameters.
            Nested containers are not opened either, once ten times this many of them have been seen.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        stop: Callable[[Any], bool] = lambda _: False,
        code: bool = False,
        longest: float = float("inf"),
    ) -> None:
        self.objects: list[Any] = []
        self._routes: dict[int, tuple[int | None, Step, str]] = {}
        """For each object's id: its parent's id, the step from that parent, and the root's name."""
        self.unopened: set[int] = set()
        """The `id` of each container that was taken for bulk data."""
        self._longest, self._nested_left = longest, _NESTED_PER_ITEM * longest
        later: deque[tuple[Any, int | None, Step, str]] = deque()
        for name, root in roots.items():
            self._visit(deque([(root, None, name, name)]), later, stop, code)
        self._visit(later, None, stop, code)

    def _visit(self, queue: deque[Any], later: deque[Any] | None, stop: Any, code: bool) -> None:
        """Walk breadth first. Code is put off to `later`, so that an object also held as data is named by that path."""
        while queue:
            value, parent, step, root = entry = queue.popleft()
            if type(value) in ATOMS or id(value) in self._routes or stop(value):
                continue
            if later is not None and issubclass(type(value), _CODE):
                later.append(entry)
                continue
            if later is None and issubclass(type(value), _CODE):
                parent, root = None, ""
                step = "" if type(value) is FunctionType else value.__name__
            self._routes[id(value)] = parent, step, root
            self.objects.append(value)
            queue.extend((part, id(value), own, root) for own, part in _parts(value, code, self._opens(value, step)))

    def _opens(self, value: Any, step: Step) -> bool:
        kind = container_type(value)
        if kind is None:
            return type(value) is not np.ndarray or value.size <= self._longest
        nested = isinstance(step, tuple)
        self._nested_left -= nested
        if kind.__len__(value) <= self._longest and not (nested and self._nested_left < 0):
            return True
        first = next(iter(kind.values(value)) if issubclass(kind, dict) else kind.__iter__(value), None)
        if issubclass(type(first), nn.Module | nn.Parameter):
            return True
        self.unopened.add(id(value))
        return False

    def __contains__(self, value: object) -> bool:
        return id(value) in self._routes

    def root_of(self, value: object) -> str:
        """The name of the root that `value` belongs to. It is empty for what only code leads to."""
        return self._routes[id(value)][2]

    @cached_property
    def _by_id(self) -> dict[int, Any]:
        return {id(own): own for own in self.objects}

    def owner_of(self, value: Any) -> Any:
        """`value`, or if that is a plain container or an array, the nearest object that holds it and is neither."""
        while type(value).__module__ in _PLAIN_HOMES and (holder := self._routes[id(value)][0]) is not None:
            value = self._by_id[holder]
        return value

    def path_of(self, value: object, *steps: Step) -> str:
        """How the user would write `value`, or the part of it that `steps` lead to."""
        at: int | None = id(value)
        while at is not None:
            at, step, _ = self._routes[at]
            steps = (step, *steps)
        path = "".join(f".{step}" if isinstance(step, str) else f"[{_key_text(step[0])}]" for step in steps)
        return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path).lstrip(".")


def _key_text(key: object) -> str:
    return repr(key) if type(key) in ATOMS else "..."

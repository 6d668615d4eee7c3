"""State of module variables that pickle misses, such as a ContextVar's value. Read in the caller, written in a rank."""

import inspect
import threading
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from instep.strategies.changes import Contents
from instep.strategies.object_graph import ATOMS

STEP = "<state>"
"""The last step of a `Variable.path` that refers to such state."""

_UNSET = object()
_OF_DECORATORS = {"register", "dispatch", "registry"}


def read(holder: Any) -> dict[str, Any]:
    """The state of `holder` that pickle would miss, by kind. It is empty for most objects."""
    kind, state = type(holder), dict[str, Any]()
    if kind is ContextVar and (value := holder.get(_UNSET)) is not _UNSET:
        state["value"] = value
    if issubclass(kind, threading.local) or kind is FunctionType:
        held = {name: own for name, own in vars(holder).items() if name[0] != "_" and name not in _OF_DECORATORS}
        state |= {"attributes": held} if held else {}
    if kind is FunctionType and vars(holder).keys() >= _OF_DECORATORS:  # `functools.singledispatch`
        state["registry"] = {key: own for key, own in holder.registry.items() if key is not object}
    if (
        kind.__name__ == "_lru_cache_wrapper"
        and holder.cache_info().currsize
        and not inspect.signature(holder).parameters
    ):
        state |= {} if type(value := holder()) in ATOMS else {"result": value}  # a cached settings singleton
    return state


def write(holder: Any, state: dict[str, Any]) -> None:
    """Give a freshly imported `holder` the `state` that `read` took in the caller."""
    if "value" in state:
        holder.set(state["value"])
    for name, value in state.get("attributes", {}).items():
        setattr(holder, name, value)
    for key, function in state.get("registry", {}).items():
        holder.register(key, function)
    if "result" in state:
        Contents(holder()).change_to(Contents(state["result"])).apply()

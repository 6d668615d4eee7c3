"""State that a module's variable holds where pickle does not look: it is read in the caller, and written in a rank."""

import inspect
import threading
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from instep.strategies.changes import Contents
from instep.strategies.object_graph import ATOMS

STEP = "<state>"
"""Ends the path of such state."""

_UNSET = object()
_OF_DECORATORS = {"register", "dispatch", "registry"}


def read(holder: Any) -> dict[str, Any]:
    """What `holder` hides, by kind. It is empty for most objects."""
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
        state |= {} if type(value := holder()) in ATOMS else {"result": value}  # one object of settings for all
    return state


def write(holder: Any, state: dict[str, Any]) -> None:
    """Give a fresh `holder` the `state` of the caller's."""
    if "value" in state:
        holder.set(state["value"])
    for name, value in state.get("attributes", {}).items():
        setattr(holder, name, value)
    for key, function in state.get("registry", {}).items():
        holder.register(key, function)
    if "result" in state:
        Contents(holder()).change_to(Contents(state["result"])).apply()

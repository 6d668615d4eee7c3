"""Reads and writes the value at a survey's `Path` in a module."""

import warnings
from types import FunctionType, ModuleType
from typing import Any

from instep.strategies.changes import ITEMS, Change
from instep.strategies.launch.transport import OR_TORCHRUN
from instep.strategies.own_code import is_own_module

from .authorship import is_scripts_doing
from .survey import Mark, Path, value_of

ABSENT = object()
"""What `find` returns for a path that leads nowhere."""


def find(start: object, path: Path) -> Any:
    """The value at `path` from `start`, or `ABSENT`. It runs no `__getattr__`, which might import something."""
    found: Any = start
    for step in path:
        if isinstance(step, tuple):
            found = dict.get(found, _key_of(step[0]), ABSENT) if isinstance(found, dict) else ABSENT
        elif step in ("__defaults__", "__kwdefaults__"):
            found = getattr(found, step, ABSENT)
        else:
            found = getattr(found, "__dict__", {}).get(step, ABSENT)
    return found


def _key_of(mark: Mark) -> Any:
    return mark[1] if mark[0] == "own" else value_of(mark)


def assign(module: ModuleType, path: Path, value: Any, in_place: bool) -> None:
    """Set `path` in `module` to `value`. With `in_place` a list or set is refilled, since other modules may hold it."""
    owner, step, old = find(module, path[:-1]), path[-1], find(module, path)
    if in_place and type(old) is type(value) and type(old) in (list, set):
        Change(old, {ITEMS: list(value)}).apply()
    elif isinstance(step, tuple) and isinstance(owner, dict):
        Change(owner, {(_key_of(step[0]),): value}).apply()
    elif isinstance(owner, FunctionType):
        setattr(owner, str(step), value)
    elif isinstance(step, str) and owner is not ABSENT and hasattr(owner, "__dict__"):
        Change(owner, {step: value}).apply()


def is_set_by_script(
    module: ModuleType, path: Path, mentioned: frozenset[str], *, is_group: bool, is_record: bool = False
) -> bool:
    """`is_scripts_doing` for `path` in `module`. If the value `is_group`, its items may be what has changed."""
    if is_own_module(module.__name__):
        return True
    last = max(index for index, step in enumerate(path) if isinstance(step, str))
    owner, in_container = find(module, path[:last]), is_group or last < len(path) - 1
    return is_scripts_doing(module, owner, str(path[last]), in_container, mentioned, is_record)


def warn_unsent(name: str, path: Path, what: str) -> None:
    """Warn that `path` in the module `name` holds a value of the class `what`, which the ranks have not got."""
    place = "".join(f".{step}" if isinstance(step, str) else f"[{step[0][-1]!r}]" for step in path)
    warnings.warn(
        f"`{name}{place}` was changed after its module was imported, to a {what} that cannot be sent to the ranks. "
        f"They have the value of a fresh import. Change it in the `setup` hook, which runs in each rank, {OR_TORCHRUN}",
        stacklevel=1,
    )

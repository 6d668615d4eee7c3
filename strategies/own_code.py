"""Tells the user's own code from that of libraries, and says which names a piece of code uses."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, partial, partialmethod
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = {"site-packages", "dist-packages"}
_NEVER_OWN = frozenset({type(None), bool, int, float, str, bytes, dict, list, set, BuiltinFunctionType})
_WRAPPERS = frozenset({MethodType, staticmethod, classmethod, partial, partialmethod, property})


@cache
def _is_own_file(path: str, name: str) -> bool:
    if name.partition(".")[0] == "instep" or not path.endswith(".py"):
        return False
    if path.startswith(_STANDARD_LIBRARY) or _INSTALLED & {*path.split(os.sep)}:
        return False
    parents = Path(path).parents
    depth = name.count(".") + (os.path.basename(path) == "__init__.py")
    return depth >= len(parents) or not _is_install_target(parents[depth])


@cache
def _is_install_target(folder: Path) -> bool:
    """Whether pip has put packages in `folder`, which is on the path. An editable install leaves no record there."""
    return any(folder.glob("*.dist-info/RECORD"))


def is_own_module(name: object) -> bool:
    """Whether the module `name` is the script, the notebook, or a file of the user's project."""
    if not isinstance(name, str):
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return name == "__main__" or (isinstance(file, str) and _is_own_file(file, name))


def is_own(value: object) -> bool:
    """Whether `value` is a function or class of the user's, or an instance of such a class."""
    if type(value) is FunctionType:
        return is_own_module(value.__globals__.get("__name__"))
    return is_own_module(getattr(value if issubclass(type(value), type) else type(value), "__module__", None))


def at_own_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """For a message: the first of `frames`, each with its line, that runs the user's code. Empty if none does."""
    for frame, line in frames:
        if is_own_module(frame.f_globals.get("__name__")):
            return f", at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return ""


def wrapped_by(value: Any) -> list[Any]:
    """The objects that `value` wraps, if it is a method, partial, property, closure or tuple."""
    kind = type(value)
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind in (partial, partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    if kind is property:
        return [value.fget, value.fset]
    if kind is FunctionType:
        return list(cells_of(value).values())
    return list(value[:8]) if issubclass(kind, tuple) else []


def holds_own(value: Any, depth: int = 2) -> bool:
    """Whether `value` is the user's own, or a thin wrapper around something that is."""
    kind = type(value)
    if kind in _NEVER_OWN:
        return False
    if is_own(value):
        return True
    may_wrap = value.__closure__ if kind is FunctionType else kind in _WRAPPERS or issubclass(kind, tuple)
    return bool(depth and may_wrap) and any(holds_own(part, depth - 1) for part in wrapped_by(value))


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables that `function` has from enclosing functions."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return cells


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and imports that `code` names."""
    return tuple(dict.fromkeys(name for inner in codes_in(code) for name in inner.co_names))


def mentions(function: Any, word: str) -> bool:
    """Whether `word` is part of a name in `function` itself. What it calls is not looked at."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return code is not None and any(word in name for name in names_in(code))


def home_of(value: Any) -> ModuleType | None:
    """The module from which another process can import the function or class `value`, if there is one."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    found: Any = module
    for name in value.__qualname__.split("."):
        found = inspect.getattr_static(found, name, None)
    found = found.__func__ if type(found) in (staticmethod, classmethod) else found
    return module if found is value and value.__module__ != "__main__" else None

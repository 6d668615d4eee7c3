"""Finds the attributes of libraries that the running script assigns, as in `np.float = float`, from its bytecode.

A survey cannot tell all of these from what a library does by itself. Here the author is certain.
"""

import dis
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any

from instep.strategies.own_code import codes_in, is_own_module

from .authorship import own_frames
from .paths import ABSENT, find
from .survey import Path, is_surveyed

_Target = tuple[str | None, tuple[str, ...]]
"""Where an assignment goes: the module that its path starts in, or None for the code's globals, and that path."""


def assigned_by_script() -> dict[tuple[str, Path], Any]:
    """The present values of those attributes of libraries' modules and classes, by module name and path."""
    found = {}
    for frame in own_frames():
        for start, (*way, name) in _targets(frame.f_code):
            owner: Any = frame.f_globals.get(way.pop(0)) if start is None else sys.modules.get(start)
            for step in way:  # other objects are not touched, since any access may run their code
                owner = vars(owner).get(step) if issubclass(type(owner), ModuleType | type) else None
            if (place := _place_of(owner)) and name in vars(owner):
                found[place[0], (*place[1], name)] = vars(owner)[name]
    return found


def _place_of(owner: Any) -> tuple[str, Path] | None:
    """The module and path at which a rank finds `owner`, if that is a library's module or class."""
    if issubclass(type(owner), ModuleType):
        name, path = vars(owner).get("__name__"), tuple[str, ...]()
    elif issubclass(type(owner), type):
        name, path = owner.__module__, tuple(owner.__qualname__.split("."))
    else:
        return None
    is_librarys = isinstance(name, str) and is_surveyed(name) and not is_own_module(name)
    return (name, path) if is_librarys and find(sys.modules.get(name), path) is owner else None


@cache
def _targets(code: CodeType) -> list[_Target]:
    return list(dict.fromkeys(target for inner in codes_in(code) for target in _targets_in(inner)))


def _targets_in(code: CodeType) -> Iterator[_Target]:
    """The target of each `a.b.c = ...` in `code` whose `a` is a global, or a local that an import has bound."""
    imports: dict[str, _Target] = {}
    module, before = "", ""
    loaded: _Target | None = None
    for step in dis.get_instructions(code):
        operation, name = step.opname, step.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation == "IMPORT_NAME":
            module, loaded = name, (name.partition(".")[0], ())
        elif operation == "IMPORT_FROM":  # `import a.b as c` compiles to one too
            is_renaming = module.endswith(f".{name}") and find(sys.modules.get(module), (name,)) is ABSENT
            loaded = (module, ()) if is_renaming else (module, (name,))
        elif operation == "LOAD_ATTR":
            loaded = loaded and (loaded[0], (*loaded[1], name))
        elif operation in ("LOAD_NAME", "LOAD_GLOBAL"):
            loaded = None, (name,)
        elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            loaded = imports.get(name[-1] if isinstance(name, tuple) else name)  # Python 3.13 loads two at once
        else:
            if loaded and operation == "STORE_ATTR":
                yield loaded[0], (*loaded[1], name)
            elif loaded and operation.startswith("STORE_") and before.startswith("IMPORT_"):
                imports[name[0] if isinstance(name, tuple) else name] = loaded
            loaded = None
        before = operation

"""Decides whether the script changed a module's value, or the module's own code did as it ran.

What a library keeps for itself, such as a flag that says that it has started a thread, must not reach a rank.
"""

import ast
import dis
import inspect
import linecache
import re
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from instep.strategies.own_code import codes_in, is_own_module, names_in, wrapped_by

_SETTER = re.compile(r"_?(set|enable|disable|use|register|unregister|add|allow|config|turn|activate|deactivate)", re.I)
_MUTATORS = {"append", "add", "extend", "update", "setdefault", "insert"}
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "getpid"}


def names_in_running_code() -> frozenset[str]:
    """Names in the user's code on the call stack: the private ones that it uses, and as "name=" those it may assign.

    A public name counts as assigned only through a module or a class, since most belong to the user's own objects.
    """
    names: set[str] = set()
    frame = inspect.currentframe()
    while frame is not None:
        if is_own_module(frame.f_globals.get("__name__")):
            names.update(_private_names(frame.f_code))
            for variable, name in _assigned_attributes(frame.f_code):
                if variable is None or issubclass(type(frame.f_globals.get(variable)), ModuleType | type):
                    names.add(f"{name}=")
        frame = frame.f_back
    return frozenset(names)


@cache
def _private_names(code: CodeType) -> frozenset[str]:
    steps = [step for inner in codes_in(code) for step in dis.get_instructions(inner)]
    assigned = {
        step.argval for step in steps if step.opname in ("STORE_ATTR", "LOAD_CONST") and type(step.argval) is str
    }
    return frozenset(name for name in (*names_in(code), *(f"{own}=" for own in assigned)) if name[:1] == "_")


@cache
def _assigned_attributes(code: CodeType) -> frozenset[tuple[str | None, str]]:
    """For each `a.b.c = ...` in `code`, "a" and "c". None stands for an "a" that `code` itself imports."""
    steps = [step for inner in codes_in(code) for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
    imported = {step.argval for before, step in pairwise(steps) if before.opname in ("IMPORT_NAME", "IMPORT_FROM")}
    pairs = pairwise(step for step in steps if step.opname != "LOAD_ATTR")
    found = [(before.argval, step.argval) for before, step in pairs if step.opname == "STORE_ATTR"]
    return frozenset((None if own in imported else own, name) for own, name in found if isinstance(own, str))


def is_scripts_doing(module: ModuleType, owner: Any, name: str, in_container: bool, mentioned: frozenset[str]) -> bool:
    """Whether a library's changed value is a setting: only setters write it, or nothing does and it is public.

    Args:
        module: Where the value was found.
        owner: The module, class or object that has the attribute.
        name: The attribute.
        in_container: Whether its items have changed, and not the attribute itself.
        mentioned: From `names_in_running_code`.
    """
    kind = None if owner is module else owner if isinstance(owner, type) else type(owner)
    writers = [
        code.co_name
        for code in _codes_of(module, kind)
        if name in code.co_names and code.co_name not in ("__init__", "__post_init__")
        if _writes(code, name, in_container)
    ]
    setters = [
        own.fset for base in getattr(kind, "__mro__", ()) for own in vars(base).values() if type(own) is property
    ]
    by_property = not in_container and any(
        name in _effects(own.__code__)[0] for own in setters if inspect.isfunction(own)
    )
    by_user = (name if in_container else f"{name}=") in mentioned
    return by_user or by_property or (any(map(_SETTER.match, writers)) if writers else not name.startswith("_"))


@cache
def _codes_of(module: ModuleType, kind: type | None) -> list[CodeType]:
    values = [own for own in vars(module).values() if issubclass(type(own), FunctionType | type)]
    values = [own for own in values if own.__module__ == module.__name__]
    values += () if kind is None else kind.__mro__
    codes: list[CodeType] = []
    for value in values:
        for member in vars(value).values() if isinstance(value, type) else [value]:
            for function in [member, *wrapped_by(member)]:
                if type(function) is FunctionType:
                    codes += codes_in(getattr(inspect.unwrap(function), "__code__", function.__code__))
    return codes


def _writes(code: CodeType, name: str, in_container: bool) -> bool:
    assigned, mutates = _effects(code)
    return name in assigned or (in_container and mutates)


@cache
def _effects(code: CodeType) -> tuple[set[str], bool]:
    """The globals and attributes that `code` assigns, and whether it changes any container."""
    steps = list(dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    return assigned, any(step.opname == "STORE_SUBSCR" for step in steps) or not _MUTATORS.isdisjoint(code.co_names)


@cache
def set_by_rank(module: ModuleType) -> frozenset[str]:
    """The globals that `module` derives from the rank as it is imported. Each process must keep its own."""
    source = "".join(linecache.getlines(vars(module).get("__file__") or ""))
    if not any(word in source for word in _RANK_VARIABLES):
        return frozenset()
    names: set[str] = set()
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if isinstance(statement, ast.ImportFrom):
            names |= {alias.asname or alias.name for alias in statement.names if alias.name in _RANK_VARIABLES}
        nodes = list(ast.walk(statement))
        used = {own.value for own in nodes if isinstance(own, ast.Constant) and isinstance(own.value, str)}
        used |= {own.attr for own in nodes if isinstance(own, ast.Attribute)}
        read = {own.id for own in nodes if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Load)}
        if used & _RANK_VARIABLES or read & names:
            names |= {own.id for own in nodes if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Store)}
    return frozenset(names)

"""Decides whether the script changed a module's value, or the module's own code did as it ran.

What a library keeps for itself, such as a flag that says that it has started a thread, must not reach a rank.
"""

import ast
import dis
import inspect
import linecache
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from instep.strategies.own_code import codes_in, is_own_module, names_in, wrapped_by

_SETTER = re.compile(r"_?(set|enable|disable|use|register|unregister|add|allow|config|turn|activate|deactivate)", re.I)
_MUTATORS = {"append", "add", "extend", "update", "setdefault", "insert"}
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "getpid"}


def own_frames() -> Iterator[FrameType]:
    """The frames on the call stack that run the user's code."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_own_module(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def names_in_running_code() -> frozenset[str]:
    """The private names that the user's code on the call stack uses. Those it may assign also appear as "name="."""
    return frozenset(name for frame in own_frames() for name in _private_names(frame.f_code))


@cache
def _private_names(code: CodeType) -> frozenset[str]:
    steps = [step for inner in codes_in(code) for step in dis.get_instructions(inner)]
    assigned = {
        step.argval for step in steps if step.opname in ("STORE_ATTR", "LOAD_CONST") and type(step.argval) is str
    }
    return frozenset(name for name in (*names_in(code), *(f"{own}=" for own in assigned)) if name[:1] == "_")


def is_scripts_doing(
    module: ModuleType, owner: Any, name: str, in_container: bool, mentioned: frozenset[str], is_record: bool
) -> bool:
    """Whether a library's changed value is a setting: a setter writes it, or nothing does and it is public.

    Args:
        module: Where the value was found.
        owner: The module, class or object that has the attribute.
        name: The attribute.
        in_container: Whether its items have changed, and not the attribute itself.
        mentioned: From `names_in_running_code`.
        is_record: Whether the value is a whole dict. Libraries keep notes in those, so only setters may write it.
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
    by_setter = (all if is_record else any)(map(_SETTER.match, writers))
    return by_user or by_property or (by_setter if writers else not name.startswith("_"))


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

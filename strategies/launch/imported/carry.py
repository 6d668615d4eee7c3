"""Carries the state of the caller's imported modules to the ranks.

Variables of the user's modules are pickled if the job's code names them, and so is user code patched into a library.
For the rest, a survey (see `survey.py`) is sent, which a rank compares with each module that it imports.
"""

import inspect
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from instep.strategies import torch_compat
from instep.strategies.changes import ITEMS, Change
from instep.strategies.launch.transport import OR_TORCHRUN, checksum_of
from instep.strategies.object_graph import ATOMS, ObjectGraph, container_type
from instep.strategies.own_code import holds_own, is_own, is_own_module

from . import hidden
from .authorship import is_scripts_doing, names_in_running_code, set_by_rank
from .survey import (
    GROUP,
    NAMED,
    OTHER,
    PLAIN,
    Mark,
    PackedSurveys,
    Path,
    mark_of,
    pristine,
    survey_all,
    value_of,
)

_ABSENT = object()
_CONFIG_STATE: dict[str, Path] = {
    "omegaconf.basecontainer": ("BaseContainer", "_resolvers"),
    "hydra.core.singleton": ("Singleton", "_instances"),
}
"""The tables that a config needs in order to resolve."""


@dataclass
class Variable:
    """A `value` that travels with the job, for the place `path` in the module named `module`."""

    module: str
    path: Path
    value: Any

    def placeholder(self) -> "Variable":
        """This variable with an `Unsendable` for its value, which a rank uses if the real value does not arrive."""
        unsent = Unsendable(type(self.value).__name__, holds_own(self.value))
        return self if type(self.value) in ATOMS else Variable(self.module, self.path, unsent)


def own_variables(module: ModuleType, graph: ObjectGraph) -> Iterator[Variable]:
    """What `graph` reaches in one of the user's modules: globals, classes' attributes and functions' defaults."""
    name, by_rank = module.__name__, set_by_rank(module)

    def variables(owner: Any, path: Path) -> Iterator[Variable]:
        for key, value in list(vars(owner).items()):
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            function = function.fget if type(function) is property else function
            if type(value) not in ATOMS and function not in graph:
                continue
            if state := hidden.read(value):
                yield Variable(name, (*path, key, hidden.STEP), state)
            if _is_defined_as(function, module, ".".join([*map(str, path), key])):
                if isinstance(value, type) and not issubclass(value, Enum):
                    yield from variables(value, (*path, key))
                for defaults in ("__defaults__", "__kwdefaults__") if type(value) is FunctionType else ():
                    if getattr(value, defaults):
                        yield Variable(name, (*path, key, defaults), getattr(value, defaults))
            elif type(function) is FunctionType and (path or key[:2] == "__"):
                yield from [Variable(name, (*path, key), value)] * is_own(inspect.unwrap(function))
            elif key[:2] == "__" or (path and (key == "_abc_impl" or hasattr(type(value), "__get__"))):
                continue
            elif key not in by_rank and not issubclass(type(value), ModuleType):
                yield Variable(name, (*path, key), value)

    return variables(module, ())


def _is_defined_as(value: Any, module: ModuleType, name: str) -> bool:
    """Whether `value` is the function or class that the source of `module` defines as `name`, decorated or not."""
    if issubclass(type(value), type):
        return (value.__module__, value.__qualname__) == (module.__name__, name)
    if type(value) is not FunctionType:
        return False
    layers = [value, inspect.unwrap(value)]
    foreign = is_own(value) and value.__globals__ is not vars(module)
    return not foreign and any(getattr(own, "__qualname__", None) == name for own in layers)


def _without_librarys(variables: list[Variable]) -> list[Variable]:
    """Drop the objects imported from a library, such as `environ` from `os`. A rank must keep its library's own."""
    names, theirs = {own.path[-1] for own in variables if type(own.value) not in ATOMS}, set()
    for name, module in list(sys.modules.items()) if names else ():
        held = getattr(module, "__dict__", {})
        if (common := held.keys() & names) and not is_own_module(name) and name != "__mp_main__":
            theirs |= {(key, id(held[key])) for key in common}
    return [own for own in variables if type(own.value) in ATOMS or (own.path[-1], id(own.value)) not in theirs]


def _config_variables() -> Iterator[Variable]:
    for name, path in _CONFIG_STATE.items():
        for key, value in list(_find(sys.modules[name], path).items()) if name in sys.modules else ():
            if isinstance(key, str):
                wanted = not key.startswith("oc.") or holds_own(value)
            else:
                wanted = key.__name__ in ("HydraConfig", "JobRuntime") and _hydra_is_running()
            yield from [Variable(name, (*path, (mark_of(key),)), value)] * wanted


def _hydra_is_running() -> bool:
    module = sys.modules.get("hydra.core.hydra_config")
    return module is not None and bool(module.HydraConfig.initialized())


class Surveys:
    """The caller's module state for the ranks: a survey of all modules, and the variables to pickle.

    Those include each variable of the user's `needed` modules that `graph` reaches.
    """

    def __init__(self, needed: Iterable[ModuleType], graph: ObjectGraph) -> None:
        surveys = survey_all()
        self.mentioned = names_in_running_code()
        self.data = PackedSurveys(surveys.values())
        variables = _without_librarys([own for module in needed for own in own_variables(module, graph)])
        self.variables = [*_config_variables(), *variables]
        for name, survey in surveys.items():
            for path, value in survey.own.items():
                is_code = isinstance(path[-1], tuple) or callable(value)
                if is_code or _by_script(survey.module, path, self.mentioned, True):
                    self.variables.append(Variable(name, path, value))


@dataclass
class Unsendable:
    """Stands for a value that cannot be pickled: the name of its `kind`, and whether it is the user's `own` code."""

    kind: str
    own: bool


def _find(module: ModuleType, path: Path) -> Any:
    found: Any = module
    for step in path:
        if isinstance(step, tuple):
            found = dict.get(found, _key_of(step[0]), _ABSENT) if isinstance(found, dict) else _ABSENT
        elif step in ("__defaults__", "__kwdefaults__"):
            found = getattr(found, step, _ABSENT)
        else:
            found = getattr(found, "__dict__", {}).get(step, _ABSENT)
    return found


def _key_of(mark: Mark) -> Any:
    return mark[1] if mark[0] == "own" else value_of(mark)


def _assign(module: ModuleType, path: Path, value: Any, in_place: bool) -> None:
    """Set `path` in `module` to `value`. With `in_place` a list or set is refilled, since other modules may hold it."""
    owner, step, old = _find(module, path[:-1]), path[-1], _find(module, path)
    if in_place and type(old) is type(value) and type(old) in (list, set):
        Change(old, {ITEMS: list(value)}).apply()
    elif isinstance(step, tuple) and isinstance(owner, dict):
        Change(owner, {(_key_of(step[0]),): value}).apply()
    elif isinstance(owner, FunctionType):
        setattr(owner, str(step), value)
    elif isinstance(step, str) and owner is not _ABSENT and hasattr(owner, "__dict__"):
        Change(owner, {step: value}).apply()


def _warn(name: str, path: Path, what: str) -> None:
    place = "".join(f".{step}" if isinstance(step, str) else f"[{step[0][-1]!r}]" for step in path)
    warnings.warn(
        f"`{name}{place}` was changed after its module was imported, to a {what} that cannot be sent to the ranks. "
        f"They have the value of a fresh import. Change it in the `setup` hook, which runs in each rank, {OR_TORCHRUN}",
        stacklevel=1,
    )


def import_all(names: Iterable[str]) -> list[ModuleType | None]:
    """In a rank: the modules with these `names`, or None for one that the caller did not get from the path."""
    for name in names:
        with suppress(ModuleNotFoundError):
            __import__(name)
    return [sys.modules.get(name) for name in names]


def install(variables: Sequence[Variable]) -> None:
    """In a rank: assign `variables` in their modules, and rebind any alias of an old value in the user's modules."""
    replaced: dict[int, tuple[Any, Any]] = {}
    for variable in variables:
        (module,), path, value = import_all([variable.module]), variable.path, variable.value
        if module is None:
            continue
        fresh, own = _find(module, path), is_own_module(variable.module)
        if path[-1] == hidden.STEP:
            if not isinstance(value, Unsendable) and (holder := _find(module, path[:-1])) is not _ABSENT:
                hidden.write(holder, value)
        elif isinstance(value, Unsendable):
            if type(fresh).__name__ != value.kind or (value.own and not holds_own(fresh)):
                _warn(variable.module, path, value.kind)
        elif fresh is not value and (fresh is _ABSENT or (own and _is_data(value)) or _differ(fresh, value)):
            _assign(module, path, value, in_place=not own)
            replaced |= {id(fresh): (fresh, value)} if own and _is_data(fresh) else {}
    for name in pristine.own_modules() if replaced else ():
        held = getattr(sys.modules.get(name), "__dict__", {})
        held.update({key: replaced[id(old)][1] for key, old in held.items() if id(old) in replaced})


def show_in_main(namespaces: Sequence[dict[str, Any]]) -> None:
    """In a rank: make the script's variables attributes of `__main__`, which is where dynamo looks for them.

    The script's functions come by value, with their globals in `namespaces` that belong to no module.
    """

    def holder(name: str) -> dict[str, Any] | None:
        return next((own for own in namespaces if name in own and name[:2] != "__"), None)

    class Script(ModuleType):
        """The class of a rank's `__main__`."""

        def __getattribute__(self, name: str) -> Any:
            return super().__getattribute__(name) if (own := holder(name)) is None else own[name]

        def __setattr__(self, name: str, value: Any) -> None:
            (vars(self) if (own := holder(name)) is None else own)[name] = value

    if namespaces:
        sys.modules["__main__"].__class__ = Script


def _is_data(value: object) -> bool:
    """Whether `value` is mutable data, which replaces even an equal value, so that module and job share one object."""
    mutable = container_type(value) or issubclass(type(value), Tensor | np.ndarray | nn.Module)
    return bool(mutable) or (is_own(value) and not callable(value))


def _differ(fresh: object, value: object) -> bool:
    return checksum_of(fresh) != checksum_of(value)


def _by_script(module: ModuleType, path: Path, mentioned: frozenset[str], grouped: bool) -> bool:
    last = max(index for index, step in enumerate(path) if isinstance(step, str))
    owner, in_container = _find(module, path[:last]), grouped or last < len(path) - 1
    return is_own_module(module.__name__) or is_scripts_doing(module, owner, str(path[last]), in_container, mentioned)


class Follower(MetaPathFinder):
    """In a rank: an import hook that updates each module to match the caller's survey, now or once it is imported.

    Args:
        data: `Surveys.data`.
        mentioned: `Surveys.mentioned`.
        installed: The variables that `install` has set, which are left alone.
    """

    def __init__(self, data: PackedSurveys, mentioned: frozenset[str], installed: Sequence[Variable]) -> None:
        self.installed = {(own.module, own.path) for own in installed if not isinstance(own.value, Unsendable)}
        self.data = data
        self.waiting = {
            name: place for name, place in data.places().items() if place[0] != pristine.places.get(name, (None,))[0]
        }
        self.mentioned = mentioned
        self.imported = [name for name in self.waiting if name in sys.modules]
        self.depth = threading.local()
        sys.meta_path.insert(0, self)
        self.follow()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in list(sys.meta_path) if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Watched(spec.loader, self)  # type: ignore[assignment]
        return spec

    def follow(self) -> None:
        """Update the modules that have been imported since the last call."""
        while self.imported:
            name = self.imported.pop(0)
            if name in self.waiting and (marks := pristine.marks_of(name)) is not None:
                for path, mark in self.data.marks_at(self.waiting.pop(name)).items():
                    own = marks.get(path, ())
                    if own != mark or (mark[0] != OTHER and repr(own) != repr(mark)):  # 1 equals True
                        self._carry(sys.modules[name], path, mark)

    def _carry(self, module: ModuleType, path: Path, mark: Mark) -> None:
        name, is_users = module.__name__, is_own_module(module.__name__)
        if any((name, path[:length]) in self.installed for length in range(1, len(path) + 1)):
            return
        if not all(_is_imported(step[0]) for step in path if isinstance(step, tuple)):
            return
        try:
            fresh, is_entry = _find(module, path), isinstance(path[-1], tuple)
        except AttributeError:
            return  # a key that is not found under its name, such as the class of None
        if fresh is _ABSENT and not is_entry and mark[0] in (NAMED, OTHER):
            return  # a name that its package fills in on first use
        parts = list(fresh) if type(fresh) in (list, set) else [fresh]
        if not is_users and any(map(holds_own, parts)):
            return  # `install` has set it
        if torch_compat.is_our_hook(fresh):
            return  # such as the rank's way to show warnings, which the module has kept in order to wrap it
        now = () if fresh is _ABSENT else mark_of(fresh)
        if repr(now) == repr(mark) or (mark[0] == GROUP and not is_users and Counter(mark) == Counter(now)):
            return  # the same, or made from a set, whose order is each process's own
        if mark[0] == OTHER:
            last = str(path[-1])
            public = not is_entry and (is_users or not last.startswith("_")) and "cache" not in last.lower()
            other_kind = public and type(fresh).__name__ != mark[1]
            if other_kind and _by_script(module, path, self.mentioned, False) and path[0] not in set_by_rank(module):
                _warn(name, path, mark[1])
            return
        if (is_entry or mark[0] == GROUP) and not _is_imported(mark):
            return  # if this rank ever imports that module, it will register itself
        is_setting = (is_entry and mark[0] == NAMED) or _by_script(module, path, self.mentioned, mark[0] == GROUP)
        if is_setting and path[0] not in set_by_rank(module):
            with suppress(ImportError, AttributeError):  # a function that is not found under its name
                if repr(mark_of(value := value_of(mark))) == repr(mark):  # or a patch has taken that name
                    _assign(module, path, value, in_place=True)


def _is_imported(mark: Mark) -> bool:
    return all(map(_is_imported, mark[2:])) if mark[0] == GROUP else mark[0] == PLAIN or mark[1] in sys.modules


class _Watched:
    """Wraps a module's `loader`, and tells `follower` when the outermost import has ended.

    Until then, other modules may still add to this one's registries, and would find their entries taken.
    """

    def __init__(self, loader: Any, follower: Follower) -> None:
        self._loader, self._follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        depth, name = self._follower.depth, module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        depth.count = getattr(depth, "count", 0) + 1
        try:
            self._loader.exec_module(module)
            self._follower.imported.append(name)
        finally:
            depth.count -= 1
        if not depth.count:
            self._follower.follow()

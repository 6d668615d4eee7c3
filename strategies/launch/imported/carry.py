"""Carries variables of the caller's imported modules to the ranks, in the job's pickle.

Those are the variables of the user's modules that the job's code names, user code that is patched into a library, and
what the running script assigns in one (`assignments.py`). For the rest, a survey is sent (`survey.py`), which a rank
compares with each module that it imports (`follower.py`).
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from instep.strategies.launch.transport import checksum_of
from instep.strategies.object_graph import ATOMS, ObjectGraph, container_type
from instep.strategies.own_code import holds_own, is_own, is_own_module

from . import hidden
from .assignments import assigned_by_script
from .authorship import names_in_running_code, set_by_rank
from .paths import ABSENT, assign, find, is_set_by_script, warn_unsent
from .survey import PackedSurveys, Path, mark_of, pristine, survey_all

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
        for key, value in list(find(sys.modules[name], path).items()) if name in sys.modules else ():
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
        patches = assigned_by_script()
        for name, survey in surveys.items():
            for path, value in survey.own.items():
                is_code = isinstance(path[-1], tuple) or callable(value)
                if is_code or is_set_by_script(survey.module, path, self.mentioned, is_group=True):
                    patches[name, path] = value
        self.variables += [Variable(name, path, value) for (name, path), value in patches.items()]


@dataclass
class Unsendable:
    """Stands for a value that cannot be pickled: the name of its `kind`, and whether it is the user's `own` code."""

    kind: str
    own: bool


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
        fresh, own = find(module, path), is_own_module(variable.module)
        if path[-1] == hidden.STEP:
            if not isinstance(value, Unsendable) and (holder := find(module, path[:-1])) is not ABSENT:
                hidden.write(holder, value)
        elif isinstance(value, Unsendable):
            if type(fresh).__name__ != value.kind or (value.own and not holds_own(fresh)):
                warn_unsent(variable.module, path, value.kind)
        elif fresh is not value and (fresh is ABSENT or (own and _is_data(value)) or _differ(fresh, value)):
            assign(module, path, value, in_place=not own)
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

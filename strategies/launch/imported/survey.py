"""A survey of what a script can change in a module: its settings, its registries, and its functions and classes.

The caller has no record of a module's original state. So a rank surveys its fresh copy, and compares the two.
"""

import marshal
import operator
import pickle
import sys
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum
from functools import cache, partial, partialmethod
from itertools import takewhile
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch

from instep.strategies.lazy import collector_paused
from instep.strategies.object_graph import ATOMS, container_type, own_dict
from instep.strategies.own_code import holds_own, is_own_module

Mark = tuple[Any, ...]
"""A value in a form that can be compared and marshalled. It starts with one of the four kinds below."""
PLAIN, NAMED, GROUP, OTHER = "plain", "named", "group", "other"

Path = tuple[str | tuple[Mark], ...]
"""The path from a module to a value: attribute names, and the marks of dict keys, each wrapped in a 1-tuple."""

_DEPTH = 3  # such as module, class, dict, entry
_LONGEST = 2000
_GROUPS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_CODE = (FunctionType, BuiltinFunctionType, type)
_COMPILED = frozenset({"method_descriptor", "ufunc", "_ArrayFunctionDispatcher", "cython_function_or_method"})
"""The names of further classes of functions. Every version of Cython has a class of its own."""
_METHODS = (FunctionType, MethodDescriptorType, partialmethod)

_NOT_SURVEYED = (
    # What these hold describes a process, and not a computation.
    *("instep", "__main__", "__mp_main__", "cloudpickle", "IPython", "ipykernel", "jupyter_client", "traitlets"),
    *("zmq", "tornado", "debugpy", "pydevd", "prompt_toolkit", "jedi", "parso", "pygments", "psutil", "hydra"),
    *("pytest", "_pytest", "pluggy", "xdist", "execnet", "hypothesis", "coverage", "setuptools", "pkg_resources"),
    *("wandb", "torch.cuda", "torch.xpu", "torch.distributed", "torch.multiprocessing", "torch._C", "torch._ops"),
    # These hold no settings, and differ from one import to the next.
    *("numpy._core", "numpy.f2py", "scipy._lib", "scipy.sparse._data", "pyparsing", "torch.masked"),
    # The compiler's insides, which are large. `ProcessSettings` carries its configuration.
    *("sympy", "mpmath", "networkx", "triton", "torchgen", "torch._dynamo", "torch._inductor", "torch._functorch"),
    *("torch._subclasses", "torch._export", "torch._higher_order_ops", "torch._refs", "torch._prims", "torch._decomp"),
    *("torch._logging", "torch._library", "torch._guards", "torch.library", "torch.fx", "torch.jit", "torch.export"),
    *("torch.onnx", "torch.ops", "torch.classes", "torch.utils._sympy", "torch.utils._config_module"),
    *("torch._numpy", "torch._meta_registrations"),
)
_SKIPPED = tuple(f"{name}." for name in _NOT_SURVEYED)
_FALSE_ALARMS = frozenset({("fsspec", "_pid"), ("numpy", "array_function_dispatch")})
"""Names in packages that look changed or patched in every job, which each rank would have to rule out."""
_ONLY_CODE = ("scipy.", "matplotlib._", "matplotlib.cm.", "matplotlib.colors.", "fontTools.")
"""Modules that are checked only for patched code. Their data are large tables of constants, not settings."""


@cache
def is_surveyed(name: str) -> bool:
    """Whether the module `name` is looked at. `ProcessSettings` carries the standard library's settings."""
    return not f"{name}.".startswith(_SKIPPED) and (
        name.partition(".")[0] not in sys.stdlib_module_names or is_own_module(name)
    )


def _is_code(kind: type) -> bool:
    return issubclass(kind, _CODE) or kind.__name__ in _COMPILED


def _home_of(code: Any) -> object:
    """The name of the module that defines the function or class `code`, if it has a record of that."""
    return getattr(code.__objclass__ if type(code) is MethodDescriptorType else code, "__module__", None)


def mark_of(value: Any, depth: int = 2, dicts: bool = False) -> Mark:
    """The `Mark` of `value`. One of the kind OTHER holds only the type's name.

    Tuples, lists and sets are opened to `depth`, and with `dicts` small dicts are too.
    """
    kind = type(value)
    if kind in ATOMS:
        return (PLAIN, value) if kind not in (str, bytes) or len(value) < _LONGEST else (OTHER, kind.__name__)
    if _is_code(kind):
        module, name = _home_of(value), getattr(value, "__qualname__", value.__name__)
        name = value.__name__ if kind is BuiltinFunctionType else name
        return (NAMED, module, name) if isinstance(module, str) and "<" not in name else (OTHER, kind.__name__)
    if kind is torch.dtype:
        return NAMED, "torch", str(value).removeprefix("torch.")
    if issubclass(kind, Enum) and isinstance(value._name_, str):
        return NAMED, kind.__module__, f"{kind.__qualname__}.{value._name_}"
    if kind is torch.device or issubclass(kind, PurePath):
        return NAMED, kind.__module__, kind.__name__, str(value)
    if kind is dict and dicts and depth and len(value) <= _LONGEST // 100:
        marks = [mark_of(part, depth - 1, dicts) for item in list(value.items()) for part in item]
        if all(own[0] != OTHER for own in marks):
            return GROUP, "dict", *marks
    if kind in _GROUPS.values() and depth and len(value) <= _LONGEST // 10:
        marks = [mark_of(item, depth - 1, dicts) for item in value]
        if all(own[0] != OTHER for own in marks):
            return GROUP, kind.__name__, *(sorted(marks, key=repr) if kind in (set, frozenset) else marks)
    return OTHER, kind.__name__


def mark_at(path: Path, value: Any) -> Mark:
    """The `Mark` of the `value` at `path`. A dict that is an entry of another may be new, so it is described whole."""
    return mark_of(value, _DEPTH, dicts=True) if type(value) is dict and type(path[-1]) is tuple else mark_of(value)


def has_surveyed_entries(path: Path) -> bool:
    """Whether the entries or attributes of a value at `path` have marks of their own."""
    return len(path) < _DEPTH and "cache" not in str(path[-1]).lower()


def value_of(mark: Mark) -> Any:
    """The reverse of `mark_of`, which imports what `mark` names."""
    if mark[0] == PLAIN:
        return mark[1]
    if mark[0] == GROUP:
        parts = list(map(value_of, mark[2:]))
        return dict(zip(parts[::2], parts[1::2], strict=True)) if mark[1] == "dict" else _GROUPS[mark[1]](parts)
    __import__(mark[1])
    found = operator.attrgetter(mark[2])(sys.modules[mark[1]])
    return found(mark[3]) if len(mark) > 3 else found


class Survey:
    """A snapshot of `module`, by path: its values as `marks`, and in `own` the values that hold the user's code.

    A function or class that stands under its own name, in its own package, is left out. That is most of them.
    A module that is known to be `unpatched` is not searched for the user's code, which takes a third of the time.
    """

    def __init__(self, module: ModuleType, name: str, unpatched: bool = False) -> None:
        self.module, self.name = module, name
        self.package = name.partition(".")[0]
        self.is_own = is_own_module(name)
        self._with_patches = not (self.is_own or unpatched)
        self._with_data = not f"{name}.".startswith(_ONLY_CODE)
        self.marks: dict[Path, Mark] = {}
        self.own: dict[Path, Any] = {}
        self._tables: list[Any] = []
        self._values: list[Any] = []
        self._open(vars(module), ())
        self.data = marshal.dumps(self.marks, 2)  # later versions depend on which strings are one object
        self.checksum = zlib.crc32(self.data)

    def is_current(self) -> bool:
        """Whether every table still holds the same objects. This is much faster than a new survey."""
        now: list[Any] = []
        for table in self._tables:
            now += table
        return len(now) == len(self._values) and all(map(operator.is_, now, self._values))

    def _watch(self, values: Any) -> None:
        self._tables.append(values)
        self._values += values

    def _watch_within(self, group: Any) -> None:
        """Watch the containers that the mark of `group` describes."""
        if type(group) in (dict, list, set):
            self._watch(group)
        if type(group) is dict:
            self._watch(group := group.values())
        for part in list(group):
            if type(part) in (dict, list, set, tuple):
                self._watch_within(part)

    def _open(self, attributes: Any, path: Path) -> None:
        self._watch(attributes.values())
        for name, value in list(attributes.items()):
            kind = type(value)
            if kind is FunctionType:  # most values are, so this is decided first
                is_plain = value.__closure__ is None and value.__name__ == name
                if is_plain and value.__globals__.get("__name__") == value.__module__ == self.name:
                    continue
            elif kind is ModuleType or (kind is MethodDescriptorType and value.__name__ == name):
                continue
            if type(name) is str and (name[:2] != "__" or kind in _METHODS):
                self._look(value, (*path, name))

    def _open_entries(self, table: Any, path: Path) -> None:
        kind = container_type(table)
        self._watch(kind.keys(table))
        self._watch(kind.values(table))
        for key, value in list(kind.items(table)):
            if self._with_patches and holds_own(key):
                self.own[*path, (("own", key),)] = value
            elif (mark := mark_of(key))[0] != OTHER:
                self._look(value, (*path, (mark,)))

    def _look(self, value: Any, path: Path) -> None:
        kind, name = type(value), path[-1]
        if (self.package, name) in _FALSE_ALARMS:
            return
        if kind in ATOMS:
            if self._with_data:
                self.marks[path] = mark_of(value)
        elif issubclass(kind, ModuleType):
            return
        elif kind in (list, set) and len(value) > _LONGEST:
            self.marks[path] = OTHER, kind.__name__
        elif self._with_patches and self._is_patch(value, name):
            self.own[path] = value
        elif _is_code(kind):
            home = _home_of(value)
            package = home.partition(".")[0] if isinstance(home, str) else self.package
            is_usual = package == self.package or (package in sys.stdlib_module_names and package != "builtins")
            if value.__name__ != name or not is_usual:
                self.marks[path] = mark_of(value)
            elif issubclass(kind, type) and home == self.name and len(path) == 1 and not issubclass(value, Enum):
                self._open(vars(value), path)
        elif self._with_data and not hasattr(kind, "__get__"):
            self._look_at_data(value, path)

    def _is_patch(self, value: Any, name: object) -> bool:
        kind = type(value)
        if kind in (list, set):
            self._watch(value)
            return any(type(item) not in ATOMS and holds_own(item) for item in value)
        if holds_own(value):
            return True
        # Such as `torch.load = partial(torch.load, ...)`. What a partialmethod gives is called `_method`.
        return kind in (partial, partialmethod) and getattr(value.func, "__name__", None) in (name, "_method")

    def _look_at_data(self, value: Any, path: Path) -> None:
        kind = type(value)
        self.marks[path] = mark = mark_at(path, value)
        if mark[0] == GROUP:
            self._watch_within(value)
        elif self.is_own and kind in (list, set):
            self._watch(value)
        if (mark[0] != OTHER and kind is not dict) or not has_surveyed_entries(path):
            return
        if container_type(value) in (dict, OrderedDict) and dict.__len__(value) <= _LONGEST:
            self._open_entries(value, path)
        ours = str(kind.__module__).partition(".")[0]
        is_record = ours not in sys.stdlib_module_names or ours in ("argparse", "types")
        if kind.__dictoffset__ and is_record and not issubclass(kind, torch.nn.Module):
            self._open(own_dict(value), path)


_surveys: dict[str, Survey] = {}


def _surveyed_module(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    is_surveyable = is_surveyed(name) and issubclass(type(module), ModuleType) and vars(module).get("__name__") == name
    return module if is_surveyable else None


def survey_of(name: str) -> Survey | None:
    """The survey of the imported module `name` as it is now, if it is one that is surveyed."""
    if (module := _surveyed_module(name)) is None:
        return None
    known = _surveys.get(name)
    if known is None or known.module is not module or not known.is_current():
        known = _surveys[name] = Survey(module, name)
    return known


def survey_all() -> dict[str, Survey]:
    """The surveys of all imported modules, by name."""
    with collector_paused():
        return {name: survey for name in list(sys.modules) if (survey := survey_of(name)) is not None}


class PackedSurveys:
    """The marks of `surveys` in one buffer, which a rank maps into memory. It decodes only the few that it needs."""

    def __init__(self, surveys: Iterable[Survey]) -> None:
        index, buffer = [], bytearray()
        for own in surveys:
            if own.marks:
                index.append((own.name, own.checksum, len(own.data)))
                buffer += own.data
        self._index = marshal.dumps(index)
        self._buffer: Any = pickle.PickleBuffer(buffer)

    def places(self) -> dict[str, tuple[int, int, int]]:
        """For each module: the checksum of its marks, and where they start and end."""
        found, start = {}, 0
        for name, checksum, length in marshal.loads(self._index):
            found[name] = checksum, start, start + length
            start += length
        return found

    def marks_at(self, place: tuple[int, int, int]) -> dict[Path, Mark]:
        """The marks of the module that has this `place`."""
        marks: dict[Path, Mark] = marshal.loads(memoryview(self._buffer)[place[1] : place[2]])
        return marks


class _Pristine:
    """In the fork server and its ranks: the surveys of the preloaded modules, so that no rank need make them."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[int, int, int]] = {}
        self._own: list[str] = []
        self._last = ""

    def take(self) -> None:
        """Survey all modules. Each survey is freed before the next, or they would fragment the ranks' heap."""
        modules = {name: own for name in list(sys.modules) if (own := _surveyed_module(name)) is not None}
        self._packed = PackedSurveys(Survey(own, name, unpatched=True) for name, own in modules.items())
        self.places = self._packed.places()
        self._own, self._last = list(filter(is_own_module, sys.modules)), next(reversed(sys.modules))

    def own_modules(self) -> list[str]:
        """The names of the user's modules in this rank. It leaves the pages of the server's libraries untouched."""
        return [*self._own, *filter(is_own_module, list(takewhile(self._last.__ne__, reversed(sys.modules))))]

    def marks_of(self, name: str) -> dict[Path, Mark] | None:
        """The marks of the module `name` in this rank: as the server imported it, or else as it is now."""
        if name in self.places and not is_own_module(name):
            return self._packed.marks_at(self.places[name])
        survey = survey_of(name)
        return None if survey is None else survey.marks


pristine = _Pristine()

"""How to pickle what pickle would refuse, or would change without a word: hooks, parametrized modules, open files."""

import gc
import inspect
import io
import linecache
import marshal
import multiprocessing
import os
import random
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache, reduce
from multiprocessing.sharedctypes import Synchronized, SynchronizedArray
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from instep.strategies import system, torch_compat
from instep.strategies.changes import reduced, set_state
from instep.strategies.own_code import home_of, is_own

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_CACHED = type(lru_cache(len))
_GLOBAL_GENERATORS = {
    id(torch.default_generator): ("torch", "default_generator"),
    id(np.random.random.__self__): ("numpy.random", "random.__self__"),  # type: ignore[attr-defined]
    id(random.random.__self__): ("random", "random.__self__"),  # type: ignore[attr-defined]
}

written_files: list[tuple[Any, int]] = []
"""In a rank: the files that were opened again for writing, each with its position at the start."""
_sentinel_homes: dict[int, str] = {}
"""By `id`, the module in which a bare `object()` was last found. Searching all modules is slow."""


def reducer(value: Any) -> Any:
    """What `value.__reduce__` should have returned, or None where pickle does well by itself."""
    kind: Any = type(value)
    if issubclass(kind, Tensor):
        return _reduce_tensor(value)
    if issubclass(kind, nn.Module):
        return _reduce_module(value)
    if kind is OrderedDict and any(map(torch_compat.is_our_hook, filter(inspect.isfunction, value.values()))):
        return kind, ([item for item in value.items() if not torch_compat.is_our_hook(item[1])],)  # in a copied layer
    if issubclass(kind, np.ndarray):
        return _reduce_memmap(value)
    if kind is types.FunctionType or issubclass(kind, type):
        return _reduce_patched(value)
    if kind is types.CodeType:
        # cloudpickle drops the file's name, which tracebacks and hang reports need. A cell's text is in no file.
        source = () if os.path.exists(value.co_filename) else linecache.cache.get(value.co_filename, ())
        return _code, (marshal.dumps(value), source if len(source) > 1 else None)
    if issubclass(kind, types.ModuleType) and kind is not types.ModuleType:
        return by_name, (value.__name__,)  # such as torch.backends.cudnn
    if kind in _FILES and not any(value is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
        return _reduce_file(value)
    if id(value) in _GLOBAL_GENERATORS:  # a copy would not be seeded along with the real one
        return by_name, _GLOBAL_GENERATORS[id(value)]
    if kind is _CACHED and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind.__module__ == "itertools":
        return *(*reduced(value), None)[:3], None, None, set_state
    if kind is weakref.ref:  # as packages for averaging weights hold parameters
        return _weak_reference, (value(),)
    if kind in (Synchronized, SynchronizedArray):
        shared = value.get_obj()
        make = _shared_value if kind is Synchronized else _shared_array
        return make, (type(shared), shared.value) if kind is Synchronized else (shared._type_, list(shared))
    if kind.__new__ is object.__new__ and kind.__reduce_ex__ is object.__reduce_ex__:
        return _reduce_sentinel(value)
    return _reduce_checked(value) if _new_needs_arguments(kind) else None


def _new_needs_arguments(kind: Any) -> bool:
    """Whether `kind.__new__` checks the constructor's arguments, so that pickle's call of it with none would fail."""
    if type(kind.__new__) is not types.FunctionType:
        return False
    plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    is_told = hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")
    if not plain or is_told:
        return False
    on_builtin = any(type(vars(base).get("__new__")) is types.BuiltinMethodType for base in kind.__mro__[:-1])
    return not on_builtin and kind.__new__.__code__.co_argcount - len(kind.__new__.__defaults__ or ()) > 1


def _reduce_checked(value: Any) -> Any:
    return _bare, (type(value),), value.__getstate__()


def concrete_class(make: Any, arguments: tuple[Any, ...]) -> type:
    """Build a class with `make(*arguments)`, and mark it as not abstract.

    While it is unpickled the class is still empty, and so abstract, but its attributes may hold instances of it.
    """
    kind: Any = make(*arguments)
    kind.__abstractmethods__ = frozenset()
    return kind  # type: ignore[no-any-return]


def _bare(kind: type) -> Any:
    return object.__new__(kind)


def _reduce_sentinel(value: Any) -> Any:
    """Pickle a sentinel, an empty object that a module holds, by name, since it is compared by identity."""
    kind: Any = type(value)
    if kind.__reduce__ is not object.__reduce__ or hasattr(kind, "__slots__") or getattr(value, "__dict__", None):
        return None
    for name in _likely_homes(value) if kind is object else [kind.__module__]:
        held = getattr(sys.modules.get(name), "__dict__", {})
        if held.get("__name__") == name != "__main__":
            for key, own in list(held.items()):
                if own is value:
                    _sentinel_homes[id(value)] = name
                    return _sentinel, (kind, name, key)
    return None


def _likely_homes(value: object) -> Iterator[str]:
    if id(value) in _sentinel_homes:
        yield _sentinel_homes[id(value)]
    yield from list(sys.modules)


def _sentinel(kind: type, module: str, name: str) -> Any:
    found = vars(by_name(module)).get(name)
    _sentinel_homes[id(found)] = module
    return found if type(found) is kind else object.__new__(kind)


def by_name(module: str, name: str = "") -> Any:
    """Import `module`, and return it or what the dotted `name` leads to in it."""
    __import__(module)
    return reduce(getattr, name.split(".") if name else [], sys.modules[module])


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


def _code(data: bytes, source: Any) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def _reduce_patched(value: Any) -> Any:
    """Pickle by name a library's function or class that a patch has replaced. A rank looks it up before patching."""
    name = value.__qualname__
    if "<" in name or value.__module__ not in sys.modules or is_own(value) or home_of(value) is not None:
        return None
    if isinstance(value, type):
        replaced = name in vars(sys.modules[value.__module__])
    else:
        replaced = value.__code__.co_qualname == name and value.__globals__ is vars(sys.modules[value.__module__])
    return (by_name, (value.__module__, name)) if replaced else None


def _reduce_tensor(tensor: Tensor) -> Any:
    hooks = torch_compat.users_hooks(tensor) if tensor.is_leaf else {}
    gradient = tensor.grad if tensor.is_leaf else None
    rest = (vars(tensor), hooks, gradient), None, None, _complete_tensor
    if nn.parameter.is_lazy(tensor):  # torch forgets its dtype
        return type(tensor), (tensor.requires_grad, None, tensor.dtype), *rest
    if (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.numel() > 0 == tensor.untyped_storage().nbytes()
    ):
        raise TypeError("it is a view of weights that FSDP has freed, and needs a `.clone()`")
    if type(tensor).__reduce_ex__ is nn.Parameter.__reduce_ex__:  # which forgets a subclass
        return torch_compat.as_subclass, (type(tensor), tensor.data, tensor.requires_grad), *rest
    if type(tensor) is Tensor and tensor.device.type not in ("cpu", "meta"):
        return to_device, (tensor.detach().cpu(), tensor.device, tensor.requires_grad and tensor.is_leaf), *rest
    if type(tensor) is Tensor and (hooks or gradient is not None or not tensor.is_leaf):
        return Tensor.requires_grad_, (tensor.detach(), tensor.requires_grad and tensor.is_leaf), *rest
    return None


def _complete_tensor(tensor: Tensor, state: tuple[dict[str, Any], dict[str, Any], Tensor | None]) -> None:
    attributes, hooks, gradient = state
    vars(tensor).update(attributes)
    for name, table in hooks.items():
        setattr(tensor, name, table)
    if gradient is not None and (gradient.shape, gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = gradient.to(tensor.device)


def to_device(tensor: Tensor, device: torch.device, requires_grad: bool) -> Tensor:
    """The `tensor` that came over the host, back on `device`, and with `requires_grad` set."""
    return tensor.to(device).requires_grad_(requires_grad)


def _reduce_module(module: nn.Module) -> Any:
    """Reduce a module that pickle refuses: a parametrized one, or one whose `__new__` needs arguments."""
    if "parametrizations" not in torch_compat.own_children(module) or not parametrize.is_parametrized(module):
        own_new = inspect.isfunction(type(module).__new__) and type(module).__reduce_ex__ is object.__reduce_ex__
        told = type(module).__reduce__ is not object.__reduce__ or any(
            "__getnewargs" in name for name in dir(type(module)) if own_new
        )
        return (object.__new__, (type(module),), module.__getstate__()) if own_new and not told else None
    kind = parametrize.type_before_parametrizations(module)
    return object.__new__, (kind,), (kind.__getstate__(module), list(module.parametrizations)), None, None, _parametrize  # type: ignore[arg-type,call-arg]


def _parametrize(module: nn.Module, state: tuple[Any, list[str]]) -> None:
    module.__setstate__(state[0])
    torch_compat.give_parametrized_class(module, state[1])


def _reduce_memmap(array: np.ndarray[Any, Any]) -> Any:
    """Pickle a view of a memory-mapped file by the file's name, because its contents may not fit in memory."""
    root = mapped_file(array)
    if root is None:
        return None
    offset, mode = root.offset + array.ctypes.data - root.ctypes.data, "r" if root.mode == "r" else "r+"
    return _view_file, (root.filename, mode, array.shape, array.dtype, offset, array.strides)


def mapped_file(array: np.ndarray[Any, Any]) -> Any:
    """The `numpy.memmap` of which `array` is a view, if other processes can map the same file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    named = isinstance(root, np.memmap) and root.filename and root.mode != "c" and os.path.exists(root.filename)
    return root if named else None


def _view_file(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), offset, strides)


def _reduce_file(file: Any) -> Any:
    """Pickle a file so that a rank reopens it at the same position. cloudpickle copies the text, moving offsets."""
    text = isinstance(file, io.TextIOWrapper)
    if file.closed:
        return _closed_file, (file.name, text)
    binary = file.buffer if text else file
    if type(getattr(binary, "raw", binary)) is not io.FileIO:
        raise TypeError("it is a compressed file or a stream, which a rank cannot open again at the same place")
    path = os.path.realpath(system.path_of(file.fileno()))
    if not os.path.isfile(path):
        raise TypeError("it is a pipe, a terminal or a deleted file, which a rank cannot open again")
    position = file.tell()
    file.seek(position)  # writes out what waits, and drops what was read ahead
    mode = "r+" if file.readable() and file.writable() else "a" if file.writable() else "r"
    options = {"encoding": file.encoding, "errors": file.errors, "newline": _newline_of(file)} if text else {}
    return _open_again, (path, file.name, mode + "b" * (not text), options, position)


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` that `file` was opened with. It has no attribute for that, but holds the string."""
    return next((own for own in gc.get_referents(file) if type(own) is str and own in ("", "\n", "\r", "\r\n")), None)


def _open_again(path: str, name: Any, mode: str, options: dict[str, Any], position: int) -> Any:
    file: Any = open(path, mode, buffering=1 if options and "a" in mode else -1, **options)  # noqa: SIM115
    (file.buffer if options else file).raw.name = name
    if "a" not in mode:
        file.seek(position)
    if file.writable():
        written_files.append((file, file.tell()))
    return file


def _closed_file(name: Any, text: bool) -> Any:
    with open(os.devnull, "rb") as file:
        file.raw.name = name  # type: ignore[attr-defined]
        return io.TextIOWrapper(file) if text else file


def _shared_value(kind: Any, value: Any) -> Any:
    return multiprocessing.Value(kind, value)


def _shared_array(kind: Any, values: list[Any]) -> Any:
    return multiprocessing.Array(kind, values)

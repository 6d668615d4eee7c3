"""Python objects in checkpoints: saving those of a script from a rank, and reading past them without running code."""

import pickle
import sys
from collections import OrderedDict
from types import FunctionType, ModuleType
from typing import Any

import torch

from instep.strategies import tree

HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_TYPES = ("hparams_type", "datamodule_hparams_type")


class _Pickler(pickle.Pickler):
    """A pickler that first adds the script's classes and functions to `__main__`.

    A rank received them by value, but pickle looks them up by name.
    """

    def reducer_override(self, value: Any) -> Any:
        by_name = isinstance(value, type | FunctionType) and value.__qualname__.isidentifier()
        if by_name and value.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(value.__qualname__, value)
        return NotImplemented


PICKLE = ModuleType("pickle")
"""For the `pickle_module` of `torch.save`."""
vars(PICKLE).update(vars(pickle), Pickler=_Pickler)


class _Nowhere:
    """A file that keeps nothing."""

    def write(self, data: bytes) -> int:
        return len(data)


def can_be_saved(value: Any) -> bool:
    """Whether `torch.save` takes `value`. Its tensors are not copied to find out."""
    pickler = _Pickler(_Nowhere())
    pickler.persistent_id = lambda own: 0 if isinstance(own, torch.Tensor) else None  # type: ignore[method-assign]
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False
    return True


class _Placeholder:
    """Stands for any class, function or instance that a file names. It takes any arguments, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _MappingPlaceholder(_Placeholder):
    """The placeholder for a dict subclass. torch fills only plain dicts, so it builds one, with a marker entry."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return OrderedDict({_Placeholder: _Placeholder})


def _placeholder_for(name: str) -> type:
    module, _, last = name.rpartition(".")
    known = getattr(sys.modules.get(module), "__dict__", {}).get(last)
    return _MappingPlaceholder if isinstance(known, type) and issubclass(known, dict) else _Placeholder


def _has_placeholder(value: Any) -> bool:
    parts = dict(enumerate(value)) if isinstance(value, set) else tree.children(value)
    if parts is not None:
        return any(map(_has_placeholder, (*parts, *parts.values())))
    return issubclass(value if isinstance(value, type) else type(value), _Placeholder)


def load_with_placeholders(path: str) -> Any:
    """Load `path` with `weights_only=True`, with a placeholder for each Python object. None if that fails."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    try:
        with torch.serialization.safe_globals([(_placeholder_for(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, TypeError, AttributeError):
        return None


def load_without_hyperparameters(path: str) -> dict[str, Any] | None:
    """The checkpoint at `path`, without the hyperparameters that are objects. None if anything else is one."""
    checkpoint = load_with_placeholders(path)
    if not isinstance(checkpoint, dict):
        return None
    for key in _THEIR_TYPES:
        checkpoint.pop(key, None)
    for key in checkpoint.keys() & HYPERPARAMETERS:
        saved = checkpoint[key].items() if isinstance(checkpoint[key], dict) else ()
        checkpoint[key] = {name: value for name, value in saved if not _has_placeholder(value)}
    return None if _has_placeholder(checkpoint) else checkpoint

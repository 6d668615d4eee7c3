"""Snapshots a module's state, so that its forward can be repeated without side effects. Cheap enough for each pass."""

import copy
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from . import torch_compat, tree

T = TypeVar("T")

_COPIED_BYTES = 1 << 20
_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}


def without_caches(arguments: T) -> T:
    """`arguments`, with None for a key-value cache of transformers. A second run would add to it again."""

    def is_cache(value: Any) -> bool:
        kinds = type(value).__mro__
        return any(own.__name__ == "Cache" and own.__module__.startswith("transformers.") for own in kinds)

    return tree.replaced(arguments, lambda _, own: None if is_cache(own) else own)


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        is_small = value.layout == torch.strided and value.nbytes <= _COPIED_BYTES
        return value.clone() if is_small and not value.requires_grad else value
    if kind is torch.Generator:
        return torch.Generator(value.device).set_state(value.get_state())
    if kind in (random.Random, np.random.Generator, np.random.RandomState):
        return copy.deepcopy(value)
    return kind(value) if kind in (list, dict, set) else value


def _own(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in _OF_TORCH}


def _replace(table: dict[str, Any], values: dict[str, Any]) -> None:
    for name in _own(table).keys() - values.keys():
        del table[name]
    table.update(values)


class ModuleState:
    """A snapshot of the attributes and buffers in `module`, the default dtype, and Python's and numpy's RNG state.

    Objects that the attributes lead to are not looked into, and large tensors are not copied.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tables = [table for own in module.modules() for table in (vars(own), torch_compat.own_buffers(own))]
        self._values = [{name: _copy(value) for name, value in _own(table).items()} for table in self._tables]
        self._globals = self._read_globals()

    @staticmethod
    def _read_globals() -> tuple[Any, ...]:
        return torch.get_default_dtype(), random.getstate(), np.random.get_state()

    @staticmethod
    def _write_globals(dtype: torch.dtype, python: Any, numpy: Any) -> None:
        torch.set_default_dtype(dtype)
        random.setstate(python)
        np.random.set_state(numpy)

    @contextmanager
    def again(self) -> Iterator[None]:
        """A context that restores the snapshot. On exit, the state from before the context is put back."""
        now, globals_now = list(map(_own, self._tables)), self._read_globals()
        for table, values in zip(self._tables, self._values, strict=True):
            _replace(table, {name: _copy(value) for name, value in values.items()})
        large = [(name, own) for values in self._values for name, own in values.items() if type(own) is Tensor]
        versions = [torch_compat.version_of(own) for _, own in large]
        self._write_globals(*self._globals)
        try:
            yield
        finally:
            self._write_globals(*globals_now)
            for table, values in zip(self._tables, now, strict=True):
                _replace(table, values)
            for (name, tensor), version in zip(large, versions, strict=True):
                if torch_compat.version_of(tensor) != version:
                    warnings.warn(
                        f"`{type(self._module).__name__}` changes `{name}` in place, and its forward has to run twice. "
                        "A tensor of this size is not put back, so the change counts twice. Make it elsewhere.",
                        stacklevel=1,
                    )

"""Undoing the side effects of a pass that must not count."""

import sys
import warnings
from collections.abc import Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from instep.core import lightning_compat
from instep.core.generators import is_generator, set_state, state_of
from instep.core.settings import Settings
from instep.strategies import torch_compat
from instep.strategies.changes import VALUES, Change, Contents
from instep.strategies.object_graph import ObjectGraph, container_type
from instep.strategies.own_code import is_own

_COPIED_BYTES = 1 << 20
_OPENED_ITEMS = 256
_RECORDS = ("builtins", "collections", "types", "argparse")


def is_machinery(value: Any) -> bool:
    """Whether `value` is no state of the user's: a part of the run, an iterator, or such a thing as a queue."""
    kind = type(value)
    if issubclass(kind, nn.Module | Tensor | np.ndarray) or container_type(value) or is_generator(value):
        return False
    package = str(kind.__module__).partition(".")[0]
    if hasattr(kind, "__next__") or issubclass(kind, Settings) or lightning_compat.is_logger(value):
        return True
    standard = package in sys.stdlib_module_names and package not in _RECORDS
    if str(kind.__module__).startswith(("torch.distributed", "torch._")):
        return True
    ours = package == "instep" and not kind.__module__.startswith("instep.examples")
    return not is_own(value) and (standard or ours or package in ("tqdm", "rich", "wandb"))


def can_be_restored(value: Any) -> bool:
    """Whether `Contents` applies to `value`. Of functions and classes, that is so for the user's own."""
    return is_own(value) if issubclass(type(value), FunctionType | type) else type(value) is not MethodType


class Snapshot:
    """A copy of all that a step may change in `model` and in the variables of its code, but for most parameters.

    Large tensors that are not buffers are not copied either. A change to one of those gets a warning.

    Args:
        model: The user's module.
        parameters: The parameters to copy too.
        except_for: Objects to leave as they are.
        callbacks: The callbacks to copy too.
        code: False leaves out the variables of classes, functions and modules.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor] = (),
        except_for: Sequence[object] = (),
        callbacks: Sequence[Any] = (),
        code: bool = True,
    ) -> None:
        modules = list(model.modules())
        skipped = {id(own) for own in except_for}
        for module in modules:  # most of a model's objects, and managed by the strategy
            skipped.add(id(torch_compat.own_parameters(module)))
            skipped.update(map(id, torch_compat.hook_tables(module)))

        def stop(value: Any) -> bool:
            foreign = issubclass(type(value), nn.Parameter | Optimizer | Dataset | DataLoader | ModuleType)
            return id(value) in skipped or foreign or is_machinery(value)

        self._graph = graph = ObjectGraph({"model": model, "callbacks": list(callbacks)}, stop, code, _OPENED_ITEMS)
        buffers = {id(own) for own in model.buffers()}
        self._contents = [Contents(own) for own in graph.objects if can_be_restored(own)]
        self._generators = [(own, state_of(own)) for own in graph.objects if is_generator(own)]
        self._values = [Change(own, {VALUES: own.detach().clone()}) for own in parameters]
        self._versions: list[tuple[Tensor, int]] = []
        for own in graph.objects:
            if isinstance(own, Tensor) and not nn.parameter.is_lazy(own) and not own.is_meta:
                if own.grad_fn is not None or type(own) is not Tensor or own.is_sparse:
                    continue
                if id(own) in buffers or own.nbytes <= _COPIED_BYTES:
                    self._values.append(Change(own, {VALUES: own.detach().clone()}))
                else:
                    self._versions.append((own, torch_compat.version_of(own)))
            elif type(own) is np.ndarray and own.flags.writeable and own.nbytes <= _COPIED_BYTES:
                self._values.append(Change(own, {VALUES: own.copy()}))

    def restore(self) -> None:
        """Put it all back."""
        for contents in self._contents:
            contents.restore()
        for change in self._values:
            change.apply()
        for generator, state in self._generators:
            set_state(generator, state)
        for tensor, version in self._versions:
            if torch_compat.version_of(tensor) != version:
                warnings.warn(
                    f"The step changes `{self._graph.path_of(tensor)}` in place, and instep had to run a pass that "
                    "should not count. A tensor of this size is put back only if it is a buffer: use "
                    "`register_buffer`.",
                    stacklevel=1,
                )

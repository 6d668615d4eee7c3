"""The user's own objects, on which `verify` runs: keeping them as they are, and reading the numbers in them."""

from collections.abc import Mapping
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from instep.core import generators, lightning_compat
from instep.step.snapshot import can_be_restored, is_machinery
from instep.strategies.changes import VALUES, Change, Contents
from instep.strategies.object_graph import ObjectGraph, attributes_of, items_of
from instep.strategies.own_code import is_own, is_own_module

_COPIED_DATA_BYTES = 1 << 20
_OPENED_ITEMS = 10_000


class Preserved:
    """A snapshot of all that a fit may change in `roots` and `data`, at any depth. Large arrays in `data` are skipped.

    Without `with_weights`, the parameters are skipped too.
    """

    def __init__(self, roots: Mapping[str, object], data: Mapping[str, object], with_weights: bool = True) -> None:
        graph = ObjectGraph({**roots, **data}, is_machinery, code=True, longest=_OPENED_ITEMS)
        objects = [own for own in graph.objects if can_be_restored(own)]
        objects = [own for own in objects if with_weights or not isinstance(own, nn.Parameter)]
        self._contents = [
            Contents(own) for own in objects if not isinstance(own, ModuleType) or is_own_module(own.__name__)
        ]
        self._generators = [(own, generators.state_of(own)) for own in objects if generators.is_generator(own)]
        self._tensors = [
            (own, own.data, own.grad, own.requires_grad) for own in objects if isinstance(own, Tensor) and own.is_leaf
        ]
        self._values = []
        for own in objects:
            if isinstance(own, Tensor | np.ndarray) and _has_values(own):
                is_data = graph.root_of(own) not in roots and not isinstance(own, nn.Parameter)
                if not (is_data and own.nbytes > _COPIED_DATA_BYTES):
                    target: Any = own.data if isinstance(own, Tensor) else own
                    self._values.append(
                        Change(target, {VALUES: target.clone() if isinstance(own, Tensor) else own.copy()})
                    )

    def restore(self) -> None:
        """Put it all back. It can be called again after the next run."""
        for change in self._values:
            change.apply()
        for tensor, data, gradient, requires_grad in self._tensors:
            tensor.grad = None
            tensor.data = data
            tensor.grad, tensor.requires_grad = gradient, requires_grad
        for contents in self._contents:
            contents.restore()
        for generator, state in self._generators:
            generators.set_state(generator, state)


def _has_values(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject and not isinstance(array, np.memmap)
    return not (nn.parameter.is_lazy(array) or array.is_meta or array.layout != torch.strided or array.grad_fn)


def held_generators(model: nn.Module) -> list[Any]:
    """The state of each generator that `model` holds."""
    objects = ObjectGraph({"model": model}, is_machinery, longest=256).objects
    return [generators.state_of(own) for own in objects if generators.is_generator(own)]


def numbers_in(roots: Mapping[str, object]) -> dict[str, Tensor]:
    """A copy of each number, tensor and list's length in `roots`, by its path. Data and optimisers are left out."""

    def stop(value: Any) -> bool:
        left_out = issubclass(type(value), Dataset | DataLoader | Optimizer) or lightning_compat.is_datamodule(value)
        return left_out or is_machinery(value) or id(value) in in_metrics

    in_metrics: set[int] = set()
    metrics = [own for own in ObjectGraph(roots, stop, longest=_OPENED_ITEMS).objects if isinstance(own, Metric)]
    in_metrics = {id(part) for own in metrics for part in vars(own).values() if isinstance(part, Tensor | list)}
    graph, found = ObjectGraph(roots, stop, longest=_OPENED_ITEMS), dict[str, Any]()
    for own in graph.objects:
        if isinstance(own, Metric):  # how a list state is cut up, and the order of its rows, do not matter
            for name, state in own.metric_state.items():
                parts = [part for part in (state if isinstance(state, list) else [state]) if isinstance(part, Tensor)]
                found[graph.path_of(own, name)] = sum(float(part.detach().sum()) for part in parts)
        elif isinstance(own, Tensor | np.ndarray):
            readable = _has_values(own) if isinstance(own, Tensor) else own.dtype.kind in "biuf"
            found |= {graph.path_of(own): own} if readable and not isinstance(own, DTensor) else {}
        elif not issubclass(type(own), FunctionType | MethodType | ModuleType | type):
            items = items_of(own) or {}
            pairs = items.items() if isinstance(items, dict) else enumerate(items)
            held: list[Any] = [
                (name, part) for name, part in attributes_of(own).items() if name[0] != "_" or is_own(own)
            ]
            held += [((key,), part) for key, part in pairs if not isinstance(own, set)]
            found |= {graph.path_of(own, step): float(part) for step, part in held if isinstance(part, Real)}
            found |= {f"len({graph.path_of(own)})": len(own)} if isinstance(own, list | set) else {}
    return {path: _copy(own) for path, own in found.items()}


def _copy(value: Any) -> Tensor:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else torch.tensor(np.array(value))

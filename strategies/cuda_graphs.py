"""Copies out the tensors that outlive a step, since CUDA graphs reuse their memory in the next step.

Those are the step's outputs, the gradients, and each tensor that the step has left in an object: a logged value, a
metric's state, an attribute of the model.
"""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, count
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from . import compile_compat, torch_compat, tree
from .changes import ITEMS, Change
from .object_graph import ATOMS, ObjectGraph, attributes_of, container_type
from .own_code import is_own

_OPENED_ITEMS = 10_000
_FEW_ITEMS = 256
"""In a container longer than this, only new or replaced items are visited, unless it holds lists or deques."""
_VALUE_HOMES = ("types", "argparse", "collections", "queue", "torch.distributions", "transformers.", "instep.examples")


def asks_for_graphs(options: Mapping[str, Any]) -> bool:
    """Whether `torch.compile` captures CUDA graphs with these `options`."""
    by_name = options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
    return by_name or bool((options.get("options") or {}).get("triton.cudagraphs", compile_compat.graphs_by_default()))


def has_graphs(model: nn.Module, options: Mapping[str, Any] | None) -> bool:
    """Whether a step of `model` that is compiled with `options` runs CUDA graphs, its own or a submodule's."""
    return (options is not None and asks_for_graphs(options)) or bool(_compiled_parts(model))


def _compiled_parts(model: nn.Module) -> list[nn.Module]:
    compiled = [own for own in model.modules() if compile_compat.uncompiled(own) is not own]
    return [own for own in compiled if asks_for_graphs(compile_compat.compile_options(own))]


@contextmanager
def submodule_outputs_copied(model: nn.Module) -> Iterator[None]:
    """In this context, submodules of `model` that run CUDA graphs return copies. Hooks may call them too."""
    with ExitStack() as stack:
        for part in _compiled_parts(model):
            stack.enter_context(part.register_forward_hook(_copy_output))
        yield


def _copy_output(module: nn.Module, arguments: Any, output: Any) -> Any:
    return tree.map_tensors(Tensor.clone, output)


def _is_foreign(value: Any) -> bool:
    """Whether the search skips `value`, since a step leaves no tensors in such an object."""
    kind = type(value)
    if issubclass(kind, nn.Parameter | Optimizer | DataLoader | ModuleType):
        return True
    if issubclass(kind, nn.Module | Tensor | tuple | FunctionType | type) or container_type(value):
        return False
    return not (is_own(value) or kind.__module__.startswith(_VALUE_HOMES))


class GraphMemory:
    """Runs the steps of `model`, and copies the tensors that they leave in it, in `callbacks` or in `lists()`."""

    def __init__(self, model: nn.Module, callbacks: Sequence[Any], lists: Callable[[], list[list[Any]]]) -> None:
        self.model = model
        self.callbacks = callbacks
        self.lists = lists
        self._safe: Any = WeakIdKeyDictionary()
        """The tensors that are known to be outside the graphs' memory."""
        self._holders: dict[int, Any] = {id(own): own for own in model.modules() if isinstance(own, Metric)}
        """The objects that a step has left tensors in. Others are searched after a compilation, and now and then."""
        self._holders[id(model)] = model
        self._passes = Counter[str]()
        self._leaves: list[Tensor] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._copying = False
        self._items: dict[int, tuple[Any, list[Any]]] = {}
        """Each long container, with its items at the last visit."""

    def run(self, step: str, call: Callable[[], Any]) -> Any:
        """Run `call`, the model's method `step`, as the next CUDA graph step. Returns a copy of its output."""
        self._passes[step] += 1
        if looks := self._passes[step].bit_count() == 1:
            graph = self._walk()
            self._safe.update(dict.fromkeys((own for own in graph.objects if isinstance(own, Tensor)), True))
            self._leaves = [own for own in graph.objects if isinstance(own, Tensor) and own.is_leaf]
        self.copy_gradients()
        self._visit_holders(copying=False)  # hooks may have put tensors of their own there
        compilations = compile_compat.compilations()
        torch.compiler.cudagraph_mark_step_begin()
        output = call()
        if looks or compilations != compile_compat.compilations():
            graph = self._walk()
            new = [own for own in graph.objects if isinstance(own, Tensor) and own not in self._safe]
            self._holders |= {id(holder): holder for holder in map(graph.owner_of, new)}
        return self._visit_holders(copying=True, output=output)

    def _walk(self) -> ObjectGraph:
        return ObjectGraph(
            {"model": self.model, "callbacks": tuple(self.callbacks)}, _is_foreign, code=True, longest=_OPENED_ITEMS
        )

    def copy_gradients(self) -> None:
        """Copy new gradients out of the graphs' memory, since autograd adopts a backward's result without a copy.

        DDP's gradients are views of its buckets, and need no copy.
        """
        for own in (*self.model.parameters(), *self._leaves):
            gradient = own.grad
            if type(gradient) is Tensor and not torch_compat.is_view(gradient) and gradient not in self._safe:
                own.grad = gradient.clone()
                self._safe[own.grad] = True

    def _visit_holders(self, copying: bool, output: Any = None) -> Any:
        self._copying, self._earlier_items, self._items = copying, self._items, {}
        for holder in (*self._holders.values(), *self.lists()):
            self._copies[id(holder)] = holder, holder
            self._visit_parts(holder)
        output = self._visit(output)
        self._copies, self._earlier_items = {}, {}
        return output

    def _visit(self, value: Any) -> Any:
        """`value`, or its copy if it is a new tensor or a tuple with one. Other objects get the copies in place."""
        kind = type(value)
        if kind in ATOMS or (container_type(value) and kind.__module__ in ("builtins", "collections") and not value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value
            if issubclass(kind, Tensor):
                self._copies[id(value)] = value, self._copy(value)
            elif issubclass(kind, tuple):
                items = [self._visit(own) for own in value]
                if any(new is not old for new, old in zip(items, value, strict=True)):
                    self._copies[id(value)] = value, kind(*items) if hasattr(kind, "_fields") else kind(items)
            elif not (issubclass(kind, nn.Module | Dataset | FunctionType | type) or _is_foreign(value)):
                self._visit_parts(value)
        return self._copies[id(value)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or tensor in self._safe:
            return tensor
        copy = tensor.clone() if self._copying else tensor
        self._safe[copy] = True
        return copy

    def _visit_parts(self, holder: Any) -> None:
        parts = attributes_of(holder).items()
        Change(holder, {name: new for name, old in parts if (new := self._visit(old)) is not old}).apply()
        if (kind := container_type(holder)) is None:
            return
        items = list(kind.values(holder) if issubclass(kind, dict) else kind.__iter__(holder))
        places = self._places_to_visit(holder, items)
        copies = {place: new for place in places if (new := self._visit(items[place])) is not items[place]}
        for place, new in copies.items():
            items[place] = new
        if copies and issubclass(kind, dict):
            keys = list(kind.keys(holder))
            Change(holder, {(keys[place],): new for place, new in copies.items()}).apply()
        elif copies:
            Change(holder, {ITEMS: items}).apply()

    def _places_to_visit(self, holder: Any, items: list[Any]) -> Sequence[int]:
        if len(items) <= _FEW_ITEMS or type(items[0]) in (list, deque):
            return range(len(items))
        _, earlier = self._earlier_items.get(id(holder), (None, []))
        self._items[id(holder)] = holder, items
        return [*compress(count(), map(operator.is_not, items, earlier)), *range(len(earlier), len(items))]

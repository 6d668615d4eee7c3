"""A copy of the model for one of `dp`'s threads, which lasts for one pass."""

import operator
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from . import torch_compat
from .checksums import checksum
from .devices import move_between_devices
from .object_graph import ATOMS
from .own_code import cells_of


class Replica:
    """Holds in `model` a copy of `original` on `device`. Gradients flow back to the original. Metrics are shared."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        self.device = device
        self.has_forward_hooks = False
        self._made: dict[int, Any] = {}
        """The copies made so far, by the `id` of the original, so that shared modules and weights stay shared."""
        self._pairs: list[tuple[str, nn.Module, nn.Module]] = []
        self._lists: dict[int, tuple[list[Any], list[Any], list[Any]]] = {}
        """By the `id` of the replica's copy of a list: the module's list, that copy, and its items before the step."""
        self.model = self._module(original, "model")
        for _, module, replica in self._pairs:
            self._attributes(module, replica)

    def _module(self, module: Any, path: str) -> Any:
        if module is None or isinstance(module, Metric | MetricCollection):
            return module
        if id(module) not in self._made:
            replica = self._made[id(module)] = torch_compat.hollow_copy(module)
            self._pairs.append((path, module, replica))
            for table in (torch_compat.own_parameters, torch_compat.own_buffers):
                table(replica).update({name: self._tensor(own) for name, own in table(module).items()})
            children = torch_compat.own_children(module).items()
            torch_compat.own_children(replica).update({k: self._module(own, f"{path}.{k}") for k, own in children})
        return self._made[id(module)]

    def _tensor(self, tensor: Tensor | None) -> Tensor | None:
        """The replica's copy of `tensor`. It is a copy even on the same device, since the step may write to it."""
        if tensor is not None and id(tensor) not in self._made:
            copy = self._made[id(tensor)] = tensor.clone() if tensor.device == self.device else tensor.to(self.device)
            vars(copy).update(vars(tensor) | vars(copy))
        return self._made.get(id(tensor))

    def _attributes(self, module: nn.Module, replica: nn.Module) -> None:
        own = vars(replica)
        for name, value in vars(module).items():
            if type(value) in ATOMS:
                continue
            if type(value) is list:
                own[name] = [self._made.get(id(item), item) for item in value]
                self._lists[id(own[name])] = value, own[name], own[name].copy()
            elif isinstance(value, torch.device) and value.type == self.device.type:
                own[name] = self.device  # among them, a LightningModule's `device`
            elif isinstance(value, Tensor) and value.device.type == self.device.type:
                own[name] = self._made[id(value)] if id(value) in self._made else value.to(self.device)
            elif type(value) is OrderedDict and value and "_hooks" in name:
                own[name] = OrderedDict((key, self._rebound(hook)) for key, hook in value.items())
            elif type(value) in (MethodType, FunctionType, partial):
                own[name] = self._rebound(value)
        self.has_forward_hooks |= torch_compat.has_forward_hooks(module)

    def _rebound(self, value: Any) -> Any:
        """A method, closure or partial that holds the replica's modules where `value` holds the original's."""
        if type(value) is MethodType and id(value.__self__) in self._made:
            return MethodType(value.__func__, self._made[id(value.__self__)])
        if type(value) is partial:
            keywords = {name: self._rebound(own) for name, own in value.keywords.items()}
            return partial(self._rebound(value.func), *map(self._rebound, value.args), **keywords)
        if type(value) is FunctionType and any(id(own) in self._made for own in cells_of(value).values()):
            held = cells_of(value)
            cells = [
                CellType(self._made[id(held[name])]) if id(held.get(name)) in self._made else cell
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            ]
            function = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return self._made.get(id(value), value)

    def hand_over_appended(self, device: torch.device) -> None:
        """Add what the step has appended to the replica's lists to the original's, on `device`."""
        for original, own, before in self._lists.values():
            if self._only_grew(own):
                original += move_between_devices(own[len(before) :], device)

    def _only_grew(self, value: Any) -> bool:
        """Whether `value` is one of the replica's lists, and still starts with the items that it had."""
        if id(value) not in self._lists:
            return False
        before = self._lists[id(value)][2]
        return len(value) >= len(before) and all(map(operator.is_, value, before))

    def differences(self) -> Iterator[str]:
        """The names of the buffers, numbers, tensors and lists in which the replica now differs from the original."""
        for path, module, replica in self._pairs:
            if not isinstance(module, torch_compat.BatchNorm):  # it has a warning of its own
                theirs = vars(module) | torch_compat.own_buffers(module) | torch_compat.own_parameters(module)
                ours = vars(replica) | torch_compat.own_buffers(replica) | torch_compat.own_parameters(replica)
                for name, own in ours.items():
                    if not self._only_grew(own) and _differ(own, theirs.get(name, own)):
                        yield f"{path}.{name}"


def _differ(ours: Any, theirs: Any) -> bool:
    """Whether two values differ. Tensors with a `grad_fn` are ignored: they are activations, kept only for the step."""
    if type(ours) is list and type(theirs) is list:
        return any(map(_differ, ours, theirs))
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return theirs.grad_fn is None and (ours.shape != theirs.shape or int(checksum(ours)) != int(checksum(theirs)))
    return isinstance(ours, int | float) and ours is not theirs and ours != theirs

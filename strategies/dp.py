"""One process, with a replica and a thread for each device."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from . import torch_compat, tree
from .base import Strategy
from .bundle import Arguments, Bundle
from .devices import bind, move_between_devices
from .distributed.thread_group import Abandoned, ThreadGroup, this_thread

_Lists = list[tuple[list[Any], list[Any], int]]
"""A module's list, a replica's copy, and its length before the step. What replicas append is added in their order."""


class DataParallel(Strategy):
    """Replicas are rebuilt from the model for each step, and their gradients flow back to it."""

    name = "dp"
    unsupported: ClassVar[Mapping[str, str]] = {
        "compile": "torch.compile cannot trace in several threads at once. Use strategy=compiled_ddp.",
        "manual optimisation": "each replica's thread would step the optimiser. Use strategy=ddp.",
    }

    def assign(self, devices: list[torch.device]) -> list[list[torch.device]]:
        return [devices]

    @property
    def replica_devices(self) -> list[torch.device]:
        return self.devices

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        return _Replicas(bundle, self.devices)


class _Replicas(nn.Module):
    """Runs the bundle's step in a thread for each device, on a fresh replica of the model."""

    def __init__(self, bundle: Bundle, devices: list[torch.device]) -> None:
        super().__init__()
        self.bundle, self.devices = bundle, devices
        self.threads = ThreadPoolExecutor(len(devices), thread_name_prefix="instep-replica")
        # Replicas that draw from one random generator take turns, or their noise would depend on timing.
        own_generators = hasattr(torch.get_device_module(devices[0]), "default_generators")
        self.in_turns = not own_generators or len(set(devices)) < len(devices)

    def forward(self, step: str, calls: Sequence[Arguments]) -> list[Any]:
        if len(calls) < 2:
            outputs: list[Any] = self.bundle(step, calls)
            return outputs
        model = self.bundle.model
        lists: _Lists = []
        replicas = [model, *(_replicate(model, device, {}, lists) for device in self.devices[1 : len(calls)])]
        group, grad, inference = ThreadGroup(len(calls)), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def run(index: int) -> Any:
            bind(self.devices[index])
            with group.member(index), torch.inference_mode(inference), torch.set_grad_enabled(grad):
                if self.in_turns:
                    group.take_turn(index)
                return self.bundle.forward(step, [calls[index]], replicas[index])[0]

        with _metrics_shared(model, self.devices):
            futures = [self.threads.submit(run, index) for index in range(len(calls))]
            errors = [(index, error) for index, future in enumerate(futures) if (error := future.exception())]
        for index, error in sorted(errors, key=lambda failure: isinstance(failure[1], Abandoned)):
            error.add_note(f"Raised in replica {index}, on {self.devices[index]}.")
            raise error
        for original, own, length in lists:
            original += move_between_devices(own[length:], self.devices[0])
        return [future.result() for future in futures]


def _replicate(module: nn.Module, device: torch.device, made: dict[int, Any], lists: _Lists) -> nn.Module:
    """A copy of `module` on `device`, whose gradients flow back. `made` keeps shared modules and weights shared."""
    if isinstance(module, Metric | MetricCollection):
        return module

    def once(original: Any, make: Callable[[], Any]) -> Any:
        if original is not None and id(original) not in made:
            made[id(original)] = make()
        return made.get(id(original))

    replica = torch_compat.hollow_copy(module)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(replica)[name] = MethodType(value.__func__, replica)
        elif type(value) is list:
            vars(replica)[name] = own = list(value)
            lists.append((value, own, len(value)))
        elif isinstance(value, torch.device) and value.type == device.type:
            vars(replica)[name] = device  # among them, a LightningModule's `device`
        elif isinstance(value, Tensor) and value.device.type == device.type:
            vars(replica)[name] = value.to(device)
    for name, p in torch_compat.own_parameters(module).items():
        torch_compat.own_parameters(replica)[name] = once(p, lambda: p.to(device))  # noqa: B023
    for name, buffer in torch_compat.own_buffers(module).items():
        torch_compat.own_buffers(replica)[name] = once(buffer, lambda: buffer.to(device, copy=True))  # noqa: B023
    for name, child in torch_compat.own_children(module).items():
        torch_compat.own_children(replica)[name] = once(child, lambda: _replicate(child, device, made, lists))  # noqa: B023
    return replica


@contextmanager
def _metrics_shared(model: nn.Module, devices: list[torch.device]) -> Iterator[None]:
    """All replicas update the model's own metrics, on its device and in replica order."""
    nested = threading.local()

    def shared(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(nested, "inside", False) or this_thread.group is None:
                return method(*args, **kwargs)
            this_thread.group.take_turn(this_thread.index)
            nested.inside = True
            try:
                args, kwargs = tree.map_tensors(lambda tensor: tensor.to(devices[0]), (args, kwargs))
                return tree.map_tensors(lambda tensor: tensor.to(devices[this_thread.index]), method(*args, **kwargs))
            finally:
                nested.inside = False

        return call

    metrics = [module for module in model.modules() if isinstance(module, Metric | MetricCollection)]
    before = [(metric, name, vars(metric).get(name)) for metric in metrics for name in ("forward", "update")]
    for metric, name, _ in before:
        vars(metric)[name] = shared(getattr(metric, name))
    try:
        yield
    finally:
        for metric, name, own in before:
            if own is None:
                del vars(metric)[name]
            else:
                vars(metric)[name] = own

"""One process, with a replica and a thread for each device."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from . import tree
from .base import Strategy
from .bundle import Arguments, Bundle
from .devices import bind
from .distributed.thread_group import Abandoned, ThreadGroup, this_thread
from .errors import listed
from .replicate import Replica

_COMPARE_EVERY = 100


class DataParallel(Strategy):
    """One process with a thread per device. Each step copies the model anew, and the gradients flow back to it."""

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
        self.passes = Counter[str]()
        self.named: set[str] = set()

    def forward(self, step: str, calls: Sequence[Arguments]) -> list[Any]:
        if len(calls) < 2:
            outputs: list[Any] = self.bundle(step, calls)
            return outputs
        model = self.bundle.model
        copies = [Replica(model, device) for device in self.devices[1 : len(calls)]]
        replicas = [model, *(own.model for own in copies)]
        in_turns = self.in_turns or copies[0].has_forward_hooks  # hooks often write to one shared place
        group, grad, inference = ThreadGroup(len(calls)), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def run(index: int) -> Any:
            bind(self.devices[index])
            with group.member(index), torch.inference_mode(inference), torch.set_grad_enabled(grad):
                if in_turns:
                    group.take_turn(index)
                return self.bundle.forward(step, [calls[index]], replicas[index])[0]

        with _metrics_shared(model, self.devices):
            futures = [self.threads.submit(run, index) for index in range(len(calls))]
            errors = [(index, error) for index, future in enumerate(futures) if (error := future.exception())]
        for index, error in sorted(errors, key=lambda failure: isinstance(failure[1], Abandoned)):
            error.add_note(f"Raised in replica {index}, on {self.devices[index]}.")
            raise error
        for own in copies:
            own.hand_over_appended(self.devices[0])
        if self.passes[step] < 2 or self.passes[step] % _COMPARE_EVERY == 0:
            self._warn_of_lost(step, [name for own in copies for name in own.differences()])
        self.passes[step] += 1
        return [future.result() for future in futures]

    def _warn_of_lost(self, step: str, names: list[str]) -> None:
        if new := [name for name in dict.fromkeys(names) if name not in self.named]:
            self.named.update(new)
            warnings.warn(
                f"`{step}` gives {listed(new)} another value on each replica, and the model keeps only the first's, "
                "which covers its share. Take such a value from `self.global_mean` or `self.all_gather`, append it "
                "to a list, or use torchmetrics.",
                stacklevel=1,
            )


@contextmanager
def _metrics_shared(model: nn.Module, devices: list[torch.device]) -> Iterator[None]:
    """A context in which all replicas update the original model's metrics, on its device and in replica order."""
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

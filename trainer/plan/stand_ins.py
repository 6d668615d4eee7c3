"""Puts fake tensors in the place of the user's weights, and afterwards leaves all their objects as they were."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from instep.step.snapshot import can_be_restored, is_machinery
from instep.strategies import changes
from instep.strategies.object_graph import ObjectGraph
from instep.verify.objects import Preserved

from . import fake_compat
from .fake_devices import FakeDevices

_OPENED_ITEMS = 10_000


def _needs_one(value: object) -> bool:
    is_weight = isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.is_meta)
    return is_weight and not fake_compat.is_fake(value) and not hasattr(value, "device_mesh")


def _stand_in(tensor: Tensor, devices: FakeDevices) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        with fake_compat.without_modes():
            return copy.deepcopy(tensor)
    fake = devices.like(tensor, torch.device("cpu", 0), with_values=False)
    fake = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    vars(fake).update(vars(tensor))
    return fake


def replace_weights(roots: Mapping[str, object], devices: FakeDevices) -> None:
    """Replace each real or empty weight reachable from `roots` with a fake on `devices`, wherever it is held."""
    graph = ObjectGraph(roots, is_machinery, code=True, longest=_OPENED_ITEMS)
    fakes = {id(own): _stand_in(own, devices) for own in graph.objects if _needs_one(own)}
    changes.replace_in(filter(can_be_restored, graph.objects), fakes)


@contextmanager
def standing_in(roots: Mapping[str, object], data: Mapping[str, object], devices: FakeDevices) -> Iterator[None]:
    """Give `roots` and new modules fake weights on `devices`. At the end, restore `roots` and `data`."""

    def on_parameter(module: nn.Module, name: str, parameter: Any) -> Any:
        is_plain = type(parameter) is nn.Parameter and not nn.parameter.is_lazy(parameter)
        return _stand_in(parameter, devices) if is_plain else None

    with fake_compat.without_modes():
        preserved = Preserved(roots, data, with_weights=False)
    try:
        replace_weights(roots, devices)
        with nn.modules.module.register_module_parameter_registration_hook(on_parameter):
            yield
    finally:
        with fake_compat.without_modes():
            preserved.restore()

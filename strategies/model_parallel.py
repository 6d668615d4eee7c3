"""DDP in which each rank's model spans several devices."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .ddp import DDP
from .devices import move_between_devices
from .errors import ConfigError, suggest
from .submodules import CONTAINERS
from .torch_compat import own_children


class ModelParallelDDP(DDP):
    """DDP in which each rank's model spans several devices.

    A placed submodule takes its input from any device and returns its output to its parent's, so `forward` needs no
    `.to()`.

    Args:
        devices_per_replica: How many devices each rank has.
        device_map: Gives submodules, by name, an index into the rank's devices; the rest stay on the first. "auto"
            balances them by size.
        ddp: The arguments of `DDP`.
    """

    name = "model_parallel_ddp"
    alters_model = True

    def __init__(self, devices_per_replica: int = 2, device_map: str | Mapping[str, int] = "auto", **ddp: Any) -> None:
        super().__init__(**ddp)
        if not isinstance(devices_per_replica, int) or devices_per_replica < 1:
            raise ConfigError(f"devices_per_replica={devices_per_replica!r} must be a count of at least 1.")
        if device_map != "auto" and not isinstance(device_map, Mapping):
            raise ConfigError(f"device_map={device_map!r} must be 'auto' or a mapping such as {{'encoder': 1}}.")
        self.devices_per_replica = devices_per_replica
        self.device_map = dict(device_map) if isinstance(device_map, Mapping) else None
        for name, index in (self.device_map or {}).items():
            if index not in range(devices_per_replica):
                raise ConfigError(
                    f"device_map puts `{name}` on {index!r}. It counts a rank's own devices, "
                    f"so use 0 to {devices_per_replica - 1}."
                )

    @property
    def devices_per_rank(self) -> int:
        return self.devices_per_replica

    def place(self, model: nn.Module) -> str:
        found = {p.device for p in model.parameters()} - {torch.device("cpu")}
        placed_itself = self.device_map is None and bool(found - {self.devices[0]})
        if placed_itself:
            plan = self._own_plan(model, sorted(found, key=str))
        else:
            plan = _balance(model, len(self.devices)) if self.device_map is None else self.device_map
        homes = _homes(model, plan)
        self._move(model, homes)
        for name, module in model.named_modules():
            if name and not isinstance(module, CONTAINERS):
                self._connect(model, name, homes, returns=not placed_itself)
        sizes = [0] * len(self.devices)
        for name, parameter in model.named_parameters():
            sizes[homes[name.rpartition(".")[0]]] += parameter.numel()
        lines = ["placement on rank 0" + (", as the module placed itself:" if placed_itself else ":")]
        for index, device in enumerate(self.devices):
            names = [name for name in plan if plan[name] == index] + ["the rest"] * (index == 0)
            lines.append(f"  device {index} ({device}), {sizes[index]:,} parameters: {', '.join(names) or 'nothing'}")
        return "\n".join(lines)

    def _own_plan(self, model: nn.Module, found: list[torch.device]) -> dict[str, int]:
        """The module's own placement, carried over in order to this rank's devices if it names others."""
        if len(found) > len(self.devices):
            raise ConfigError(f"The model placed itself on {len(found)} devices: set devices_per_replica={len(found)}.")
        order = self.devices if set(found) <= set(self.devices) else found
        plan: dict[str, int] = {}
        for name, module in model.named_modules():
            devices = {p.device for p in module.parameters()}
            if name and len(devices) == 1 and devices <= set(order) and not any(name.startswith(f"{n}.") for n in plan):
                plan[name] = order.index(*devices)
        return plan

    def _move(self, model: nn.Module, homes: dict[str, int]) -> None:
        """Move each module's own tensors once, so that the whole model never has to fit on one device."""
        owners: dict[Tensor, tuple[str, int]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            home = homes[name.rpartition(".")[0]]
            first, first_home = owners.setdefault(parameter, (name, home))
            if first_home != home:
                raise ConfigError(
                    f"`{first}` and `{name}` are one tied weight, but device_map puts them on devices "
                    f"{first_home} and {home}. Give both the same device."
                )
        for name, module in model.named_modules():
            with _without_children(module):
                module.to(self.devices[homes[name]])

    def _connect(self, model: nn.Module, name: str, homes: dict[str, int], returns: bool) -> None:
        module, parent = model.get_submodule(name), name.rpartition(".")[0]
        while isinstance(model.get_submodule(parent), CONTAINERS):
            parent = parent.rpartition(".")[0]
        if homes[name] == homes[parent]:
            return
        here, there = self.devices[homes[name]], self.devices[homes[parent]]
        module.register_forward_pre_hook(partial(_bring_input, here), with_kwargs=True)
        siblings = [f"{parent}.{key}".lstrip(".") for key, _ in model.get_submodule(parent).named_children()]
        in_chain = type(model.get_submodule(parent)) is nn.Sequential and name in siblings[:-1]
        if returns and not (in_chain and homes[siblings[siblings.index(name) + 1]] != homes[parent]):
            module.register_forward_hook(partial(_return_output, there))


@contextmanager
def _without_children(module: nn.Module) -> Iterator[None]:
    children = own_children(module)
    kept = dict(children)
    children.clear()
    try:
        yield
    finally:
        children.update(kept)


def _bring_input(device: torch.device, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return move_between_devices((args, kwargs), device)


def _return_output(device: torch.device, module: nn.Module, args: Any, output: Any) -> Any:
    return move_between_devices(output, device)


def _homes(model: nn.Module, plan: Mapping[str, int]) -> dict[str, int]:
    """Each module's device index: its entry in the plan, under any of its names, or else its parent's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = list(modules)
    for name in plan:
        if name not in names:
            raise ConfigError(f"device_map names `{name}`, which is no submodule.{suggest(name, names[1:])}")
    homes, planned = {"": plan.get("", 0)}, {id(modules[name]): index for name, index in plan.items()}
    for name in names[1:]:
        homes[name] = plan.get(name, planned.get(id(modules[name]), homes[name.rpartition(".")[0]]))
    return homes


def _size(module: nn.Module) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in chain(module.parameters(), module.buffers()))


def _blocks(module: nn.Module, most: float, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The submodules to place whole, in order. One above `most` bytes is split up, unless it owns parameters."""
    for name, child in module.named_children():
        if next(child.parameters(), None) is None:
            continue
        if _size(child) > most and next(child.parameters(recurse=False), None) is None:
            yield from _blocks(child, most, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _balance(model: nn.Module, count: int) -> dict[str, int]:
    """A plan that balances `model` by size over `count` devices.

    Consecutive blocks share a device, which keeps copies few. Tied weights stay together.
    """
    blocks = list(_blocks(model, _size(model) / count))
    total, before = sum(_size(block) for _, block in blocks), 0
    plan: dict[str, int] = {}
    homes: dict[Tensor, int] = dict.fromkeys(model.parameters(recurse=False), 0)
    for name, block in blocks:
        middle = int((before + _size(block) / 2) * count / total)
        plan[name] = next((homes[p] for p in block.parameters() if p in homes), middle)
        homes.update(dict.fromkeys(block.parameters(), plan[name]))
        before += _size(block)
    return plan

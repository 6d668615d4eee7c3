"""The options of optimisers and schedulers as they were built."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .optimizers import Optimizers

Groups = list[list[dict[str, Any]]]
"""The options of each group of each optimiser."""

RATES = ("max_lr", "initial_lr", "lr", "min_lr")
"""The first of these that a group has is the rate that the user chose. A scheduler derives the others."""
_KERNELS = ("fused", "foreach")
LISTED_RATES = {"base_lrs": "initial_lr", "base_values": "initial_lr", "_last_lr": "lr"}
"""The keys of a scheduler's state that hold one rate for each group, each with the option that it mirrors."""


def is_plain(value: Any) -> bool:
    """Whether `value` is None, a number or a string."""
    return type(value) in (type(None), bool, int, float, str)


def of_groups(optimizers: Optimizers) -> Groups:
    """The plain options of each group of `optimizers`, without the choice of kernel."""

    def options(group: Mapping[str, Any]) -> dict[str, Any]:
        values = {
            key: own.item() if isinstance(own, Tensor) and own.numel() == 1 else own for key, own in group.items()
        }
        return {
            key: own
            for key, own in values.items()
            if key not in _KERNELS and (is_plain(own) or (type(own) is tuple and all(map(is_plain, own))))
        }

    return [[options(group) for group in optimizer.param_groups] for optimizer in optimizers.all]


def named(optimizers: Optimizers, groups: Groups) -> dict[str, Any]:
    """The classes of `optimizers` and the options in `groups`, by names such as `optimizer.lr`."""
    values: dict[str, Any] = {}
    for number, (optimizer, own) in enumerate(zip(optimizers.all, groups, strict=False)):
        name = "optimizer" if len(groups) == 1 else f"optimizer[{number}]"
        values[name] = type(optimizer).__name__
        for position, group in enumerate(own):
            prefix = name if len(own) == 1 else f"{name}.param_groups[{position}]"
            values |= {f"{prefix}.{key}": value for key, value in group.items() if key not in RATES}
            values |= {f"{prefix}.lr": group[key] for key in reversed(RATES[:3]) if key in group}
    return values


def of_schedulers(optimizers: Optimizers, states: Sequence[Any]) -> dict[str, Any]:
    """The classes of the schedulers of `optimizers`, and their `states`, by names such as `scheduler.gamma`."""

    def leaves(node: Any, name: str) -> dict[str, Any]:
        if isinstance(node, Counter):  # MultiStepLR's milestones
            node = sorted(node.elements())
        if isinstance(node, list | tuple) and all(map(is_plain, node)):
            return {name: list(node)}
        if isinstance(node, Mapping | list | tuple):
            parts = node.items() if isinstance(node, Mapping) else enumerate(node[:8])
            found = [leaves(part, f"{name}.{key}") for key, part in parts if key not in LISTED_RATES]
            return {key: value for part in found for key, value in part.items()}
        return {name: node} if is_plain(node) else {}

    values: dict[str, Any] = {}
    for number, (config, state) in enumerate(zip(optimizers.schedulers, states, strict=False)):
        name = scheduler_name(number, len(states))
        values |= {name: type(config.scheduler).__name__, f"{name}._interval": config.interval} | leaves(state, name)
    return values


def scheduler_name(number: int, count: int) -> str:
    """The name in settings of the scheduler with this `number`, among `count` schedulers."""
    return "scheduler" if count == 1 else f"scheduler[{number}]"

"""The options of optimisers and schedulers as they were built, and giving a saved state other ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .optimizers import Optimizers

Groups = list[list[dict[str, Any]]]
"""The options of each group of each optimiser."""

RATES = ("max_lr", "initial_lr", "lr", "min_lr")
"""The first of these that a group has is the rate that the user chose. A scheduler derives the others."""
_KERNELS = ("fused", "foreach")
_LISTED_RATES = {"base_lrs": "initial_lr", "max_lrs": "max_lr", "_last_lr": "lr"}


def _is_plain(value: Any) -> bool:
    return type(value) in (type(None), bool, int, float, str)


def of_groups(optimizers: Optimizers) -> Groups:
    """The numbers and words in the groups of `optimizers`."""

    def options(group: Mapping[str, Any]) -> dict[str, Any]:
        values = {
            key: own.item() if isinstance(own, Tensor) and own.numel() == 1 else own for key, own in group.items()
        }
        return {
            key: own
            for key, own in values.items()
            if key not in _KERNELS and (_is_plain(own) or (type(own) is tuple and all(map(_is_plain, own))))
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


def of_schedulers(optimizers: Optimizers) -> dict[str, Any]:
    """The classes and state of the schedulers of `optimizers`, less the rates, by names such as `scheduler.gamma`."""

    def leaves(node: Any, name: str) -> dict[str, Any]:
        if isinstance(node, Mapping | list | tuple):
            parts = node.items() if isinstance(node, Mapping) else enumerate(node[:8])
            found = [leaves(part, f"{name}.{key}") for key, part in parts if key not in _LISTED_RATES]
            return {key: value for part in found for key, value in part.items()}
        return {name: node} if _is_plain(node) else {}

    values: dict[str, Any] = {}
    for number, (config, state) in enumerate(zip(optimizers.schedulers, optimizers.scheduler_states(), strict=True)):
        name = "scheduler" if len(optimizers.schedulers) == 1 else f"scheduler[{number}]"
        values |= {name: type(config.scheduler).__name__} | leaves(state, name)
    return values


def adopt(optimizers: Optimizers, old: Groups, new: Groups, states: Sequence[Any], schedules: Sequence[Any]) -> None:
    """Edit saved states, so that each option which was built as in `old` and is now built as in `new` takes effect.

    A rate keeps its place in its schedule: one that had fallen to half of the old rate becomes half of the new one.

    Args:
        optimizers: As they are built now.
        old: Their options when the run began.
        new: Their options now.
        states: The saved state of each optimiser.
        schedules: That of each scheduler.
    """
    for optimizer, state, befores, afters in zip(optimizers.all, states, old, new, strict=False):
        pairs = zip(optimizers.schedulers, schedules, strict=False)
        own = [schedule for config, schedule in pairs if config.scheduler.optimizer is optimizer]
        floor = max((schedule.get("eta_min", 0.0) for schedule in own), default=0.0)
        for position, (saved, before, after) in enumerate(zip(state["param_groups"], befores, afters, strict=False)):
            changed = {key: after[key] for key in before.keys() & after.keys() if before[key] != after[key]}
            base = "initial_lr" if "initial_lr" in before.keys() & after.keys() else "lr"
            if base in changed:
                changed["lr"] = _rescaled(float(saved["lr"]), before[base], after[base], floor)
            for key, value in changed.items():
                saved[key] = saved[key].new_tensor(value) if isinstance(saved.get(key), Tensor) else value
            for schedule in own:
                _set_rates(schedule, position, changed)


def _rescaled(rate: float, old: float, new: float, floor: float) -> float:
    return new if old in (rate, floor) else floor + (rate - floor) * (new - floor) / (old - floor)


def _set_rates(schedule: Any, position: int, changed: Mapping[str, Any]) -> None:
    """Also in the schedulers that `schedule` holds."""
    parts = schedule.items() if isinstance(schedule, dict) else enumerate(schedule) if type(schedule) is list else ()
    for key, part in parts:
        rate = _LISTED_RATES.get(str(key), "")
        if rate in changed and type(part) is list and position < len(part):
            part[position] = changed[rate]
        else:
            _set_rates(part, position, changed)

"""Editing the saved state of optimisers and schedulers, so that a resume takes the options that they have now."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from instep.core.progress import Progress
from instep.strategies.errors import ConfigError

from . import options
from .optimizers import Optimizers

_NEED_STATE = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


def adopt(
    optimizers: Optimizers,
    saved: dict[str, Any],
    old: options.Groups,
    old_values: Mapping[str, Any],
    progress: Progress,
) -> None:
    """Edit the `saved` state, so that options which have changed since the run began take effect.

    A schedule that has changed is stepped anew up to where the run stands. One that follows a metric cannot be: it
    keeps its state, and a rate that had fallen to half of the old one becomes half of the new one.

    Args:
        optimizers: The optimisers and schedulers as they are built now, before any step.
        saved: Holds the states that the fit is to load, as "optimizers" and "schedulers".
        old: The options of the groups when the run began.
        old_values: The schedulers' options when the run began, as `options.of_schedulers` gives them.
        progress: Where the run stands.
    """
    new, count = options.of_groups(optimizers), len(optimizers.schedulers)
    values = options.of_schedulers(optimizers, optimizers.scheduler_states())
    names = [options.scheduler_name(number, count) for number in range(count)]
    swapped = len(saved["schedulers"]) != count or any(
        old_values.get(key, values[key]) != values[key] for name in names for key in (name, f"{name}._interval")
    )
    schedules = [{} for _ in names] if swapped else saved["schedulers"]
    for number, (optimizer, state) in enumerate(zip(optimizers.all, saved["optimizers"], strict=False)):
        own = [at for at, config in enumerate(optimizers.schedulers) if config.scheduler.optimizer is optimizer]
        changes = [
            {key: value for key, value in after.items() if before.get(key) != value}
            for before, after in zip(old[number], new[number], strict=False)
        ]
        _refuse_missing_state(type(optimizer).__name__, state, changes)
        edited = [key for key in values if old_values.get(key, values[key]) != values[key]]
        edited = [key for key in edited if key.startswith(tuple(f"{names[at]}." for at in own))]
        configs = [optimizers.schedulers[at] for at in own]
        is_new = swapped or edited or any(key in options.RATES for group in changes for key in group)
        if is_new and (swapped or (own and all(map(_can_replay, configs)))):
            _replay(configs, [_steps(optimizers.schedulers[at], schedules[at], progress) for at in own])
            for group, changed, before in zip(
                options.of_groups(optimizers)[number], changes, new[number], strict=False
            ):
                changed |= {key: value for key, value in group.items() if key in options.RATES or before[key] != value}
            for at in own:
                schedules[at] = optimizers.scheduler_states()[at]
        elif is_new:
            for position, (group, changed) in enumerate(zip(state["param_groups"], changes, strict=False)):
                _rescale(changed, float(group["lr"]), old[number][position])
                for at in own:
                    _set_rates(schedules[at], position, changed)
            for at in own:
                built = optimizers.scheduler_states()[at].items()
                schedules[at] |= {key: value for key, value in built if f"{names[at]}.{key}" in edited}
        for group, changed in zip(state["param_groups"], changes, strict=False):
            for key, value in changed.items():
                group[key] = group[key].new_tensor(value) if isinstance(group.get(key), Tensor) else value
    saved["schedulers"] = schedules


def _refuse_missing_state(kind: str, state: Mapping[str, Any], changes: Sequence[Mapping[str, Any]]) -> None:
    for option, needed in _NEED_STATE.items():
        lacks = any(needed not in own for own in state["state"].values()) and (
            option != "momentum" or kind == "RMSprop"
        )
        if lacks and any(own.get(option) for own in changes):
            raise ConfigError(
                f"`{option}` needs state that the run's {kind} has not kept, so it cannot be turned on in a resume. "
                "Start anew from the weights, with `load_from_checkpoint`."
            )


def _can_replay(config: LRSchedulerConfig) -> bool:
    return isinstance(config.scheduler, LRScheduler) and not config.reduce_on_plateau


def _steps(config: LRSchedulerConfig, saved: Mapping[str, Any], progress: Progress) -> int:
    """How often the scheduler has stepped, or for a new one, how often it would have."""
    if not _can_replay(config):
        return 0
    done = progress.step if config.interval == "step" else progress.epoch + progress.last_batch
    return int(saved.get("last_epoch", done // config.frequency))


def _replay(configs: Sequence[LRSchedulerConfig], counts: Sequence[int]) -> None:
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):  # OneCycleLR may now end earlier
        for step in range(max(counts, default=0)):
            for config, count in zip(configs, counts, strict=True):
                if step < count:
                    config.scheduler.step()  # type: ignore[call-arg]


def _rescale(changed: dict[str, Any], rate: float, before: Mapping[str, Any]) -> None:
    base = "initial_lr" if "initial_lr" in before else "lr"
    if base in changed:
        changed["lr"] = changed[base] if before[base] in (rate, 0) else rate * changed[base] / before[base]


def _set_rates(schedule: dict[str, Any], position: int, changed: Mapping[str, Any]) -> None:
    for key, option in options.LISTED_RATES.items():
        if option in changed and position < len(schedule.get(key, ())):
            schedule[key][position] = changed[option]

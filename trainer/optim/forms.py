"""Every form in which `configure_optimizers` may return optimisers and schedulers."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from instep.strategies.errors import ConfigError, suggest


def parse(returned: Any, automatic: bool) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """The optimisers and schedulers in what `configure_optimizers` `returned`. If `automatic`, we step the latter."""
    if returned is None:
        warnings.warn("`configure_optimizers` returned None, so this fit changes no weights.", stacklevel=1)
        return [], []
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    schedulers: list[tuple[Any, str | None]] = []
    if len(items) == 2 and isinstance(items[0], list | tuple):
        schedulers = [(own, None) for own in (items[1] if isinstance(items[1], list | tuple) else [items[1]])]
        items = list(items[0])
    optimizers = []
    for item in items:
        if isinstance(item, Mapping):
            _check_keys(item, ["optimizer", "lr_scheduler", "monitor"])
            if item.get("lr_scheduler") is not None:
                schedulers.append((item["lr_scheduler"], item.get("monitor")))
        optimizers.append(item["optimizer"] if isinstance(item, Mapping) else item)
        if not hasattr(optimizers[-1], "param_groups"):
            raise ConfigError(
                f"`configure_optimizers` returned a {type(optimizers[-1]).__name__} where an optimiser belongs. Return "
                "one, a list of them, ([optimisers], [schedulers]), or dicts with 'optimizer' and 'lr_scheduler'."
            )
    return optimizers, [_scheduler(given, monitor, optimizers, automatic) for given, monitor in schedulers]


def _check_keys(given: Mapping[str, Any], known: list[str]) -> None:
    for key in given:
        if key not in known:
            problem = f"`configure_optimizers` returned a dict with the unknown key {key!r}"
            if known[0] not in given:
                raise ConfigError(f"{problem}.{suggest(key, known)}")
            warnings.warn(f"{problem}, which is not used.{suggest(key, known)}", RuntimeWarning, stacklevel=1)
    if known[0] not in given:
        raise ConfigError(f"`configure_optimizers` returned a dict without the key {known[0]!r}.")


def _scheduler(given: Any, monitor: str | None, optimizers: list[Optimizer], automatic: bool) -> LRSchedulerConfig:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(options, known := [field.name for field in fields(LRSchedulerConfig)])
    options = {key: value for key, value in options.items() if key in known}
    defaults: dict[str, Any] = {
        "monitor": monitor,
        "reduce_on_plateau": isinstance(options["scheduler"], ReduceLROnPlateau),
    }
    config = LRSchedulerConfig(**(defaults | options))
    name = type(config.scheduler).__name__
    if getattr(config.scheduler, "optimizer", None) not in optimizers:
        raise ConfigError(f"The scheduler {name} belongs to no optimiser that `configure_optimizers` returned.")
    if config.interval not in ("step", "epoch"):
        raise ConfigError(f"The interval of {name} is {config.interval!r}. Use 'step' or 'epoch'.")
    if automatic and config.reduce_on_plateau and config.monitor is None:
        raise ConfigError(f"{name} needs a metric: return {{'scheduler': ..., 'monitor': 'val/loss'}} for it.")
    if automatic and isinstance(config.scheduler, OneCycleLR) and config.interval == "epoch":
        warnings.warn("OneCycleLR is stepped once an epoch. It usually wants 'interval': 'step'.", stacklevel=1)
    return config

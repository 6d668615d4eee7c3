"""For models whose optimiser and scheduler come from a config."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from instep.strategies.errors import ConfigError


def configure(module: LightningModule, optimizer: Callable[..., Optimizer] | None, scheduler: Any = None) -> Any:
    """What `configure_optimizers` should return.

    Args:
        module: Whose parameters to optimise.
        optimizer: Makes an optimiser from parameters. By default Adam.
        scheduler: Makes a scheduler from an optimiser, or is Lightning's scheduler dict with such a maker under
            "scheduler". A `total_steps` or `T_max` that it leaves open becomes the run's updates, or its epochs.
    """
    built = (optimizer or torch.optim.Adam)(module.parameters())
    if scheduler is None:
        return built
    options = dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
    make, trainer = options["scheduler"], module.trainer
    given = getattr(make, "keywords", {})
    unset = [n for n in ("total_steps", "T_max") if n in inspect.signature(make).parameters and n not in given]
    lengths = {}
    if unset and "epochs" not in given:
        lengths[unset[0]] = length = _length_of_run(trainer, in_steps=options.get("interval") == "step")
        if not math.isfinite(length):
            raise ConfigError(
                f"The scheduler needs `{unset[0]}`, and the length of this run is not known beforehand. Give the "
                f"scheduler its `{unset[0]}`, or set max_steps and the scheduler's interval='step'."
            )
    return {"optimizer": built, "lr_scheduler": options | {"scheduler": make(built, **lengths)}}


def _length_of_run(trainer: Any, in_steps: bool) -> Any:
    """The run's length, in updates or in epochs. It is infinite if the run has no end, or its loader no length."""
    if not in_steps and trainer.max_epochs not in (None, -1):
        return trainer.max_epochs
    steps, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
    if in_steps:
        return steps
    if math.inf in (steps, batches):
        return math.inf
    return math.ceil(steps / max(1, math.ceil(batches / trainer.accumulate_grad_batches)))

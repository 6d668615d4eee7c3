"""For models whose optimiser and scheduler come from a config."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim import Optimizer


def configure(module: LightningModule, optimizer: Callable[..., Optimizer] | None, scheduler: Any = None) -> Any:
    """What `configure_optimizers` should return.

    Args:
        module: Whose parameters to optimise.
        optimizer: Makes an optimiser from parameters. By default Adam.
        scheduler: Makes a scheduler from an optimiser, or is Lightning's scheduler dict with such a maker under
            "scheduler". A `total_steps` or `T_max` that it leaves open becomes the length of the run.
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
        lengths[unset[0]] = (
            trainer.estimated_stepping_batches if options.get("interval") == "step" else trainer.max_epochs
        )
    return {"optimizer": built, "lr_scheduler": options | {"scheduler": make(built, **lengths)}}

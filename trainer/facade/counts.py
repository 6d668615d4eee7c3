"""The lengths of loaders between runs, when no rank has opened them."""

from typing import Any

import torch

from instep.core.progress import Progress
from instep.core.seeder import Seeder
from instep.data.loaders import Loaders
from instep.strategies.distributed.mesh import Mesh
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError


def count_batches(trainer: Any, stage: str) -> None:
    """Fetch the loaders of `stage` for `trainer`. Between runs that calls their hook alone, and keeps the counts."""
    if trainer.active_run is not None:
        trainer.active_run.loaders.lengths(stage)
        return
    if trainer.lightning_module is None:
        raise ConfigError("The Trainer has no data yet. Count its batches in `configure_optimizers`, or later.")
    world, layout = World(), trainer.rank_layout
    world.mesh = Mesh(0, layout.world_size)
    loaders = Loaders(
        passed=trainer.attached_loaders,
        datamodule=trainer.datamodule,
        model=trainer.lightning_module,
        originals=trainer.attached_loaders,
        settings=trainer,
        progress=Progress() if stage in ("train", "val") else None,
        world=world,
        seeder=Seeder(trainer.run_seed, trainer.run_seed, [torch.device("cpu")]),
        replicas=len(layout.ranks[0]) // trainer.strategy.devices_per_rank,
    )
    counts = loaders.lengths(stage)
    loaders.close()
    name = "num_training_batches" if stage == "train" else f"num_{stage}_batches"
    trainer.final_counts[name] = sum(counts) if stage == "train" else counts

"""The user's hooks that come before the model is placed: `prepare_data`, `setup` and `configure_model`."""

import torch

from instep.core import lightning_compat
from instep.core.hooks import Hooks, invoke
from instep.core.precision import Precision
from instep.core.rng import host_state, seed_all, set_host_state
from instep.core.seeder import Seeder
from instep.facade.facade import Facade
from instep.strategies.changes import Change, Contents
from instep.strategies.launch.transport import checksum_of


def prepare_data(trainer: Facade) -> None:
    """A collective: run `prepare_data` of the data module and the model of `trainer`, on one rank for each machine."""
    world = trainer.strategy.world
    for owner in (trainer.datamodule, trainer.lightning_module):
        if lightning_compat.override(owner, "prepare_data"):
            before, prepares = Contents(owner), (world.local_rank if owner.prepare_data_per_node else world.rank) == 0
            if prepares:
                owner.prepare_data()
            # Give all ranks what the hook assigned, such as a count of classes, as one process would have it.
            assigned = before.change_to(Contents(owner)).parts if world.size > 1 and world.rank == 0 else {}
            assigned = world.broadcast({name: own for name, own in assigned.items() if checksum_of(own) is not None})
            if not prepares:
                Change(owner, assigned).apply()


def run_hooks(trainer: Facade, hooks: Hooks, precision: Precision, seeder: Seeder, replay_earlier_stages: bool) -> None:
    """Run the `setup` and `configure_model` `hooks` of `trainer`, in `precision` and under the seed of `seeder`.

    With `replay_earlier_stages`, the data module first repeats `setup` for earlier stages that ran only in ranks.
    """
    module, datamodule, stage = trainer.lightning_module, trainer.datamodule, trainer.state.fn
    seed_all((seeder.setup_seed, "setup"), seeder.devices)  # the same on all ranks, so that a random split agrees
    if trainer.setup_generators is not None:
        set_host_state(trainer.setup_generators)
    torch_seed = torch.initial_seed()
    if datamodule is not None:
        for earlier in trainer.data_stages if replay_earlier_stages else ():
            if earlier != stage:  # one process would still hold what those set up
                datamodule.setup(stage=earlier)
        datamodule.setup(stage=stage)
    hooks.follow_callbacks()
    with lightning_compat.device_shown_as(module, seeder.devices[0]):
        for hook in hooks.of("setup"):
            invoke(hook, stage=stage)
        with precision.default_dtype():
            if lightning_compat.override(type(module), "configure_sharded_model"):
                module.configure_sharded_model()
            module.configure_model()
    hooks.follow_callbacks()
    module.trainer = trainer  # also for the modules that those hooks made
    seeder.after_setup = None if trainer.setup_generators is None else host_state()
    if trainer.seed is None:  # the Trainer's own seed comes before one that is only meant to fix a split
        seeder.note_seeding(torch_seed, all_generators=trainer.setup_generators is None)

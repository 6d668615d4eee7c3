"""Saves a run's state as a checkpoint and restores it, calling the user's checkpoint hooks."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from instep.callbacks.run_checkpoint import saves_sharded
from instep.checkpoints import base_model, files, hyperparameters, lightning_counters, schema, seals, selection
from instep.checkpoints.registry import CHECKPOINT, WEIGHTS_ONLY, Kind, Resume, State, StateRegistry
from instep.checkpoints.weights import transformers_configs
from instep.core import lightning_compat
from instep.empty import sources
from instep.empty.recording import loading_quietly
from instep.facade.facade import Facade
from instep.folders.atomic import FilePath
from instep.loops.fit import FitLoop
from instep.strategies import gathering, regions, tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, listed
from instep.strategies.watchdog.heartbeat import Phase

from .request import Request


def read(trainer: Facade, request: Request, registry: StateRegistry) -> dict[str, Any]:
    """Read the checkpoint that `request` names. For a fit, load the position of `trainer` through `registry`."""
    assert request.ckpt_path is not None
    if trainer.storage.plugin is None:
        request.ckpt_path = _whole_one(trainer, request, request.ckpt_path)
    checkpoint = trainer.storage.read(request.ckpt_path, request.weights_only)
    if request.command == "fit":
        if not schema.holds(checkpoint, "optimizers"):
            raise ConfigError(
                f"{request.ckpt_path} holds weights only. To train on from them, use `load_from_checkpoint`."
            )
        state = schema.unpack(checkpoint, trainer.datamodule)
        if "progress" not in state:  # Lightning wrote it
            state["progress"] = lightning_counters.progress_of(checkpoint)
        registry.load(state, Kind.POSITION)
    elif trainer.seed is None:  # so that `setup` splits the data as it did in training
        state = schema.unpack(checkpoint, None)
        registry.load({name: state[name] for name in ("seed", "setup_generators") if name in state}, Kind.POSITION)
    return checkpoint


def _whole_one(trainer: Facade, request: Request, path: str) -> str:
    """A collective: check `path`. If it is damaged and "last" was asked for, return the newest intact checkpoint.

    On a cluster, this is the only place where a sharded checkpoint's parts are checked.
    """
    check = partial(trainer.storage.verify_together, world=trainer.strategy.world)
    try:
        check(path)
    except seals.Damaged:
        if request.asked_for != "last":
            raise
        folders, for_training = selection.folders(trainer), request.command == "fit"
        return files.newest_whole(folders, for_training, files.run_of(path), check=check) or path
    return path


@loading_quietly()
def restore_objects(trainer: Facade, request: Request, checkpoint: dict[str, Any], registry: StateRegistry) -> State:
    """Load the model, data module and callbacks of `trainer` from the `checkpoint` of `request`, through `registry`.

    Each `on_load_checkpoint` may edit the checkpoint first. Returns the state as they have left it.
    """
    model = trainer.lightning_module
    base_model.fill_in(checkpoint, model, str(request.ckpt_path))
    model.on_load_checkpoint(checkpoint)
    _require(checkpoint, request, "weights")
    registry.load(schema.unpack(checkpoint, trainer.datamodule), Kind.WEIGHTS, Kind.DATAMODULE)
    for callback in trainer.callbacks if schema.holds(checkpoint, "callbacks") else ():
        callback.on_load_checkpoint(trainer, model, checkpoint)
    if request.command == "fit":
        _require(checkpoint, request, "optimizers", "schedulers")
    state = schema.unpack(checkpoint, trainer.datamodule)
    if request.ckpt_path is not None and selection.holds(trainer, request.ckpt_path):
        selection.follow_move(trainer, state.get("callbacks", {}))
    registry.load(state, Kind.CALLBACKS)
    return {"hook_seeds": [{"hooks": {}, "epoch": {}}]} | state  # a file without them followed its own seed alone


def warn_of_missing_callbacks(trainer: Facade, saved: State) -> None:
    """Warn of callbacks with a `saved` state that `trainer` lacks, other than checkpoint callbacks and timers."""
    present = {own.state_key for own in trainer.callbacks}
    missing = [key for key in map(str, saved.keys() - present) if "Checkpoint" not in key and "Timer" not in key]
    if missing:
        warnings.warn(
            f"The checkpoint holds the state of {listed(sorted(missing))}, and this Trainer has no such callback. "
            "Add it to go on as before.",
            stacklevel=1,
        )


def _require(checkpoint: dict[str, Any], request: Request, *names: str) -> None:
    """Raise if `checkpoint` lacks one of the parts `names`, which the registry would silently skip."""
    for name in names:
        if not schema.holds(checkpoint, name):
            raise ConfigError(
                f"{request.ckpt_path} has no `{schema.ENTRIES[name].path[0]}`, or an `on_load_checkpoint` hook removed "
                f"it, so the {name} cannot be restored. For the weights alone, use `load_from_checkpoint`."
            )


def restore_now(
    trainer: Facade, request: Request, registry: StateRegistry, path: FilePath, weights_only: bool | None
) -> None:
    """A collective: put the running `request` of `trainer` back to the file `path`, read as `weights_only` says."""
    request = replace(request, ckpt_path=str(path), weights_only=weights_only)
    trainer.storage.wait(trainer.strategy.world)
    checkpoint = read(trainer, request, registry)
    with trainer.whole_model():
        state = restore_objects(trainer, request, checkpoint, registry)
    Resume(registry, state).restore()
    trainer.strategy.world.barrier()  # the file may be removed next


def assemble(trainer: Facade, state: State) -> dict[str, Any]:
    """Make a checkpoint of `state`, and pass it through the hooks of `trainer`."""
    model, datamodule = trainer.lightning_module, trainer.datamodule
    checkpoint: dict[str, Any] = schema.pack(state, trainer.run_progress, datamodule) | {"epoch": trainer.current_epoch}
    for owner in (model, datamodule):
        checkpoint |= hyperparameters.entries(owner, trainer.conventions.saves_objects)
    ours = {schema.BUILT_EMPTY: sources.was_built_empty(model), schema.CONFIGS: transformers_configs(model)}
    for key, value in ours.items():
        if value:
            checkpoint.setdefault(schema.KEY, {})[key] = value
    for callback in trainer.callbacks if "callbacks" in state else ():
        callback.on_save_checkpoint(trainer, model, checkpoint)
    model.on_save_checkpoint(checkpoint)
    return checkpoint


def write(trainer: Facade, checkpoint: dict[str, Any], path: FilePath, options: Any) -> None:
    """Between the runs of `trainer`, write `checkpoint` to `path`, with the storage `options` of a plugin."""
    owners = trainer.lightning_module, trainer.datamodule
    if not saves_sharded(trainer):
        trainer.storage.write(checkpoint, path, owners, options, trainer.is_global_zero)
    elif trainer.is_global_zero:
        trainer.storage.write_sharded(checkpoint, path, owners, World())


class Saver:
    """What `save_checkpoint` does while `trainer` runs: it saves from `registry`. Only a fit is `resumable`."""

    def __init__(self, trainer: Facade, registry: StateRegistry, resumable: bool) -> None:
        self.trainer = trainer
        self.registry = registry
        self.resumable = resumable
        self.loop: FitLoop | None = None
        """The fit's loop, once it exists. It must be told of every save."""
        self.base: dict[str, int] = {}
        """For `trainable_only`: the fingerprints of the frozen weights, as the run found them."""

    def dump(self, weights_only: bool, as_shards: bool = False, everywhere: bool = True) -> dict[str, Any]:
        """A collective: a checkpoint as a dict, with or without (`weights_only`) what a resume needs.

        Unless it stays `as_shards`, rank 0 gets the whole tensors. On a cluster, with `everywhere`, all ranks do.
        """
        if self.loop is not None:
            self.loop.prepare_to_save()
        trainer, strategy, world = self.trainer, self.trainer.strategy, self.trainer.strategy.world
        whole = partial(gathering.with_wholes, world=world, everywhere=everywhere and world.joined)
        with world.heartbeat.during(Phase.CHECKPOINT):
            with strategy.keeping_shards():
                kinds = CHECKPOINT if self.resumable and not weights_only else WEIGHTS_ONLY
                state = self.registry.save(*kinds, everywhere=everywhere)
            gathers = strategy.shards_weights and not as_shards
            late = trainer.storage.trainable_only  # what is left out need not be gathered
            checkpoint = assemble(trainer, whole(state) if gathers and not late else state)
            if late:
                base_model.leave_out(checkpoint, self.base, world)
            if gathers:  # hooks may have added shards
                return whole(checkpoint)
            return tree.replaced(checkpoint, lambda _, own: regions.whole_of(own) if regions.is_partial(own) else own)

    def wait(self) -> None:
        """A collective: wait for a save in the background."""
        world = self.trainer.strategy.world
        with world.heartbeat.during(Phase.CHECKPOINT):
            self.trainer.storage.wait(world)

    def save(self, path: FilePath, weights_only: bool, options: Any) -> None:
        """A collective: write `dump(weights_only)` to `path`, with the storage `options` of a plugin."""
        self.wait()
        trainer, world, sharded = self.trainer, self.trainer.strategy.world, saves_sharded(self.trainer)
        owners = trainer.lightning_module, trainer.datamodule
        hooked = any(lightning_compat.override(own, "on_save_checkpoint") for own in (owners[0], *trainer.callbacks))
        checkpoint = self.dump(weights_only, as_shards=sharded, everywhere=world.joined and world.any(hooked))
        with world.heartbeat.during(Phase.CHECKPOINT):
            if sharded:
                trainer.storage.write_sharded(checkpoint, path, owners, world)
            else:
                trainer.storage.write(checkpoint, path, owners, options, trainer.is_global_zero)
            world.barrier()
        if self.loop is not None and not weights_only:
            self.loop.control.note_save()

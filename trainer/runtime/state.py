"""Every stateful part of a run, with how it is saved and loaded. To make something new survive, add it here.

A part that goes into checkpoints also needs its place in `checkpoints/schema.py`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from instep.checkpoints.registry import Kind, StateRegistry
from instep.checkpoints.weights import load_weights
from instep.constraints.multipliers import Multipliers
from instep.core.precision import Precision
from instep.core.progress import Progress
from instep.core.seeder import Seeder
from instep.data.batches import digest
from instep.data.loaders import Loaders
from instep.facade.facade import Facade
from instep.metrics.logs import Logs
from instep.metrics.writer import only_numbers
from instep.optim.optimizers import Optimizers
from instep.step.micro_batches import MicroBatcher
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .changed_settings import RunSettings


def add_objects(
    registry: StateRegistry,
    trainer: Facade,
    weights: Callable[[], Mapping[str, Any]],
    source: str = "",
    strict: bool = False,
) -> None:
    """Register what exists in the caller's process as well as in a run.

    Args:
        registry: Where to add the parts.
        trainer: Holds the model, the data module, the callbacks and the counters.
        weights: Gives the model's whole state dict.
        source: Where loaded weights come from, for an error.
        strict: Whether all their keys must match, whatever the model's `strict_loading` says.
    """
    model, datamodule, progress = trainer.lightning_module, trainer.datamodule, trainer.run_progress
    add = registry.add
    if trainer.run_id is not None:
        add("run", Kind.IDENTITY, lambda: trainer.run_id, partial(setattr, trainer, "run_id"))
    add("seed", Kind.POSITION, lambda: trainer.run_seed, partial(setattr, trainer, "run_seed"))
    add(
        "setup_generators",
        Kind.POSITION,
        lambda: trainer.setup_generators,
        partial(setattr, trainer, "setup_generators"),
    )
    add("exact_noise", Kind.POSITION, lambda: trainer.exact_noise, partial(_load_exact_noise, trainer))
    add("progress", Kind.POSITION, lambda: copy.copy(progress), lambda saved: vars(progress).update(vars(saved)))
    add(
        "weights",
        Kind.WEIGHTS,
        weights,
        lambda saved: load_weights(model, saved, strict or model.strict_loading, source),
    )
    if datamodule is not None:
        add("datamodule", Kind.DATAMODULE, datamodule.state_dict, lambda own: own and datamodule.load_state_dict(own))
    add("callbacks", Kind.CALLBACKS, partial(_callback_states, trainer), partial(_load_callbacks, trainer))


def add_optimizers(registry: StateRegistry, optimizers: Optimizers) -> None:
    """Register `optimizers` and their schedulers in `registry`."""
    registry.add("optimizers", Kind.TRAINING, optimizers.states, optimizers.load_states)
    registry.add("schedulers", Kind.TRAINING, optimizers.scheduler_states, optimizers.load_scheduler_states)


def add_training(
    registry: StateRegistry,
    *,
    model: nn.Module,
    precision: Precision,
    loaders: Loaders,
    batcher: MicroBatcher,
    multipliers: Multipliers,
    logs: Logs,
    progress: Progress,
    seeder: Seeder,
    settings: RunSettings,
    world: World,
) -> None:
    """Register in `registry` the rest of what a fit needs to go on. The other arguments are the fit's parts."""

    def own_of(shares: Sequence[Any]) -> Any:
        """This rank's entry of `shares`. If the world size has changed, all ranks take the first."""
        return shares[world.mesh.data_rank if len(shares) == world.mesh.data_size else 0]

    def load_micro_batch_size(size: int | None) -> None:
        batcher.size = size if batcher.automatic else batcher.size

    add, training, metrics = registry.add, Kind.TRAINING, logs.results.callback
    if (scaler := precision.scaler) is not None:
        add("loss_scale", training, scaler.state_dict, scaler.state.update)
    add("global_batch", training, loaders.global_batch, lambda saved: _check_batch(saved, loaders, progress))
    add("micro_batch_size", training, lambda: batcher.size if batcher.automatic else None, load_micro_batch_size)
    add("constraint_rules", training, multipliers.state_dict, multipliers.load_state_dict)
    add(
        "callback_metrics",
        training,
        partial(only_numbers, metrics),
        lambda saved: metrics.update({name: logs.results.as_tensor(value) for name, value in saved.items()}),
    )
    load_logs = partial(logs.training.load_states, common=multipliers.epoch_names())
    add("running_logs", training, logs.training.state, load_logs, per_share=True)
    add("settings", training, settings.state, lambda _: None)  # `reconcile` has read them, and the new ones count
    place = loaders.place
    add(
        "stream",
        training,
        lambda: place.stream,
        lambda shares: setattr(place, "stream", own_of(shares)),
        per_share=True,
    )
    add("bookmark", training, place.state, lambda shares: place.load_state(own_of(shares)), per_share=True)
    add(
        "own_buffers",
        training,
        lambda: _buffers_unlike_rank_zeros(model, world),
        lambda shares: _load_buffers(model, own_of(shares)),
        per_share=True,
    )
    add("hook_seeds", training, seeder.state, lambda shares: seeder.load_state(own_of(shares)), per_share=True)
    add("csv_rows", Kind.LOG_FILES, logs.writer.mark, lambda rows: logs.writer.rewind(rows, progress.step))


def _load_exact_noise(trainer: Facade, saved: bool) -> None:
    trainer.exact_noise |= saved and not trainer.noise_was_chosen


def _callback_states(trainer: Facade) -> dict[str, Any]:
    return {callback.state_key: state for callback in trainer.callbacks if (state := callback.state_dict())}


def _load_callbacks(trainer: Facade, states: Mapping[str, Any]) -> None:
    for callback in trainer.callbacks:
        if state := states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))


def _check_batch(saved: int | None, loaders: Loaders, progress: Progress) -> None:
    if progress.batch and not progress.last_batch and saved is not None and loaders.global_batch() not in (None, saved):
        raise ConfigError(
            f"The run stopped in the middle of an epoch, at a global batch of {saved}. It is now "
            f"{loaders.global_batch()}, so samples would be skipped or repeated. Go on with the same global batch."
        )


def _buffers_unlike_rank_zeros(model: nn.Module, world: World) -> dict[str, Tensor]:
    """A collective: the buffers that differ from rank 0's, as under unsynchronised BatchNorm.

    The saved weights hold only rank 0's.
    """
    buffers = dict(model.named_buffers()) if world.size > 1 else {}
    digests = {name: digest(buffer, most=None) for name, buffer in buffers.items()}
    firsts = world.broadcast(digests, tag="the saving of the state")
    return {name: buffer for name, buffer in buffers.items() if digests[name] != firsts.get(name)}


def _load_buffers(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])

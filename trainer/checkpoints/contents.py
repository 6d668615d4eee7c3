"""What a checkpoint holds, and how a run takes it up again."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from instep.core import lightning_compat
from instep.core.progress import Progress
from instep.data.batches import digest
from instep.strategies.errors import ConfigError
from instep.strategies.torch_compat import without_compile_prefix

from . import hyperparameters
from .files import KEY

if TYPE_CHECKING:
    from instep.runtime.session import Session

_SCALER_KEY = "MixedPrecision"  # where Lightning keeps it
_CPU = torch.device("cpu")


def renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    vars(result).update(getattr(state, "__dict__", {}))  # the modules' versions
    return result


def load_weights(model: nn.Module, saved: Mapping[str, Any], strict: bool, source: str) -> None:
    """Nothing is loaded unless everything fits."""
    own = model.state_dict(keep_vars=True)
    names = {without_compile_prefix(key): key for key in own}
    state = renamed(saved, lambda key: names.get(without_compile_prefix(key), key))
    reshaped = [
        f"{key} is {tuple(state[key].shape)} there and {tuple(value.shape)} here"
        for key, value in own.items()
        if isinstance(value, nn.Parameter) and key in state and not nn.parameter.is_lazy(value)
        if value.shape != state[key].shape
    ]
    problems = {"other shapes": reshaped}
    if strict:
        problems["missing"] = [key for key in own if key not in state]
        problems["unexpected"] = [key for key in state if key not in own]
    listed = [
        f"{kind}: {', '.join(keys[:5])}{' and more' * (len(keys) > 5)}" for kind, keys in problems.items() if keys
    ]
    if listed:
        raise ConfigError(f"{source} is for another model ({'; '.join(listed)}). Build the model as it was then.")
    model.load_state_dict(state, strict=False)


def training_state(session: "Session") -> dict[str, Any]:
    """A collective: all that a fit needs to go on, except for the weights."""
    world, scaler = session.world, session.precision.scaler
    buffers = {name: buffer for name, buffer in session.model.named_buffers() if world.size > 1}
    firsts = world.broadcast({name: digest(buffer, most=None) for name, buffer in buffers.items()})
    own = {
        "logs": session.aggregator.state(),
        "stream": session.progress.stream_state,
        "buffers": {name: b for name, b in buffers.items() if world.rank and digest(b, most=None) != firsts.get(name)},
    }
    ours = {
        "seed": session.seed,
        "progress": {f.name: getattr(session.progress, f.name) for f in fields(Progress) if f.name != "stream_state"},
        "global_batch": session.global_batch,
        "micro_batch": session.runner.micro if session.runner.retries else None,
        "constraints": session.multipliers.state_dict(),
        "metrics": {name: float(value) for name, value in session.trainer.results.callback.items()},
        "tables": session.writer.mark(),
        "ranks": world.gather(move_data_to_device(own, _CPU)),
    }
    state = {KEY: ours, **session.optimizers.state_dict()}
    return state if scaler is None else state | {_SCALER_KEY: dict(scaler.state)}


def assemble(trainer: Any, weights: dict[str, Any], training: Mapping[str, Any] | None) -> dict[str, Any]:
    """A checkpoint in Lightning's layout, passed through the hooks. `training` is None for weights only."""
    model, datamodule = trainer.lightning_module, trainer.datamodule
    checkpoint = lightning_compat.checkpoint_header(trainer.progress) | {
        "state_dict": renamed(weights, without_compile_prefix)
    }
    checkpoint |= hyperparameters.entries(model) | hyperparameters.entries(datamodule)
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    if training is not None:
        checkpoint |= {**training, **callback_states(trainer)}
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, model, checkpoint)
    model.on_save_checkpoint(checkpoint)
    return checkpoint


def restore_modules(trainer: Any, checkpoint: dict[str, Any], source: str) -> None:
    model, datamodule = trainer.lightning_module, trainer.datamodule
    model.on_load_checkpoint(checkpoint)
    load_weights(model, checkpoint["state_dict"], model.strict_loading, source)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    if "callbacks" in checkpoint:
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, model, checkpoint)
        restore_callbacks(trainer, checkpoint)


def callback_states(trainer: Any) -> dict[str, Any]:
    return {"callbacks": {own.state_key: state for own in trainer.callbacks if (state := own.state_dict())}}


def restore_callbacks(trainer: Any, checkpoint: Mapping[str, Any], but: object = None) -> None:
    for callback in trainer.callbacks:
        if callback is not but and (state := checkpoint.get("callbacks", {}).get(callback.state_key)):
            callback.load_state_dict(copy.deepcopy(state))


def progress_in(checkpoint: dict[str, Any]) -> Progress:
    saved = checkpoint.get(KEY, {}).get("progress")
    return lightning_compat.progress_of(checkpoint) if saved is None else Progress(**saved)


def restore_training(session: "Session", checkpoint: dict[str, Any], from_file: bool) -> None:
    ours, world, progress = checkpoint.get(KEY, {}), session.world, session.progress
    session.optimizers.load_state_dict(checkpoint)
    if session.precision.scaler is not None:
        session.precision.scaler.state.update(checkpoint.get(_SCALER_KEY, {}))
    if from_file:
        session.writer.rewind(ours.get("tables", {}), progress.step)
    if "ranks" not in ours:
        return
    midway = progress.batch and not progress.last_batch
    if (
        midway
        and None not in (ours["global_batch"], session.global_batch)
        and ours["global_batch"] != session.global_batch
    ):
        raise ConfigError(
            f"The run stopped in the middle of an epoch, at a global batch of {ours['global_batch']}. It is now "
            f"{session.global_batch}, so samples would be skipped or repeated. Go on with the same global batch."
        )
    session.multipliers.load_state_dict(ours["constraints"])
    session.aggregator.load_states([own["logs"] for own in ours["ranks"]])
    session.trainer.results.callback.update(
        {k: torch.tensor(v, dtype=torch.float64) for k, v in ours["metrics"].items()}
    )
    same_ranks = len(ours["ranks"]) == world.size
    own = ours["ranks"][world.rank if same_ranks else 0]
    progress.stream_state = own["stream"]
    if session.runner.retries:
        session.runner.micro = ours["micro_batch"]
    buffers: dict[str, Tensor] = dict(session.model.named_buffers())
    for name in own["buffers"].keys() & buffers.keys():
        buffers[name].copy_(own["buffers"][name])

"""Checks of callbacks, models and data before any rank starts. What instep cannot serve is refused by name."""

import inspect
import warnings
from typing import Any

from instep.core import lightning_compat
from instep.core.settings import Settings
from instep.data.distribute import flatten
from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError

from .averaged_weights import averages_weights
from .request import LOADER_STAGES, STEPS
from .special_hooks import saves_on_exception

_GONE = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
}


def check_callbacks(callbacks: list[Any], strategy: Strategy, ranks: int) -> None:
    """Refuse `callbacks` that cannot work under `strategy` on this many `ranks`."""
    keys = []
    for callback in callbacks:
        name = type(callback).__name__
        if isinstance(callback, type) or not hasattr(callback, "state_key"):
            raise ConfigError(f"`callbacks` holds a {name}, which is no instance of lightning's Callback.")
        if averages_weights(callback):
            strategy.require("weight averaging")
        if lightning_compat.is_callback(callback, "ModelPruning"):
            strategy.require("pruning")
        if saves_on_exception(callback) and ranks > 1:
            warnings.warn(
                f"{name} saves nothing after an error here: a checkpoint needs all {ranks} ranks, and an error stops "
                "one. A stop signal still saves.",
                stacklevel=1,
            )
        if lightning_compat.override(callback, "state_dict"):
            if callback.state_key in keys:
                raise ConfigError(f"Two {name} callbacks would save under one key. Give each its own `state_key`.")
            keys.append(callback.state_key)


def check_model(model: Any, command: str, settings: Settings, strategy: Strategy) -> None:
    """Refuse a `model` that lacks what `command` needs, or that cannot work with `settings` and `strategy`."""
    name, step = type(model).__name__, STEPS[command]
    needed = {"fit": [step, "configure_optimizers"], "predict": []}.get(command, [step])
    for hook in needed:
        if not lightning_compat.override(model, hook):
            raise ConfigError(f"`{command}` needs `{name}.{hook}`, which is not defined.")
    if command == "predict" and not (
        lightning_compat.override(model, step) or lightning_compat.override(model, "forward")
    ):
        raise ConfigError(f"`predict` needs `{name}.predict_step` or `{name}.forward`, and neither is defined.")
    for hook, instead in _GONE.items():
        if lightning_compat.override(model, hook):
            raise ConfigError(f"The hook `{name}.{hook}` is not supported. Use `{instead}`.")
    for hook in (step, *["validation_step"] * (command == "fit")):
        taken = inspect.signature(own).parameters if (own := lightning_compat.override(model, hook)) else {}
        if "dataloader_iter" in taken:
            raise ConfigError(
                f"`{name}.{hook}(dataloader_iter)` is not supported: instep must see each batch, to weigh it and to "
                "resume after it. Take `(batch, batch_idx)`."
            )
        if "optimizer_idx" in taken:
            raise ConfigError(f"`{name}.{hook}(optimizer_idx)` is not supported. Take `(batch, batch_idx)`.")
    if command == "fit" and not model.automatic_optimization:
        _check_manual(settings, strategy)
    if settings.micro_batch_size is not None:
        _check_micro_batches(model, command, settings, strategy)


def _check_manual(settings: Settings, strategy: Strategy) -> None:
    strategy.require("manual optimisation")
    used = {
        "gradient_clip_val": (settings.gradient_clip_val, "Call `self.clip_gradients` in the step."),
        "accumulate_grad_batches": (settings.accumulate_grad_batches > 1, "Step the optimisers every few batches."),
        "micro_batch_size": (settings.micro_batch_size, "Cut the batch inside the step."),
    }
    for argument, (given, instead) in used.items():
        if given:
            raise ConfigError(f"`{argument}` does not work with manual optimisation. {instead}")


def _check_micro_batches(model: Any, command: str, settings: Settings, strategy: Strategy) -> None:
    if settings.micro_batch_size == "auto":
        strategy.require("micro_batch_size='auto'")
    layers = [name for name, layer in batch_norms(model).items() if layer.training and command == "fit"]
    if layers and settings.sync_batchnorm:
        raise ConfigError(
            "sync_batchnorm=True cannot be exact with micro_batch_size, since no pass sees the whole batch. "
            "Drop one of them, or use GroupNorm or LayerNorm."
        )
    if layers:
        warnings.warn(
            f"BatchNorm (`{layers[0]}`) takes its statistics from each micro-batch, so micro_batch_size changes the "
            "result. GroupNorm and LayerNorm do not have this problem.",
            stacklevel=2,
        )


def check_data(command: str, passed: dict[str, Any], model: Any, datamodule: Any, settings: Settings) -> None:
    """Check the loaders that were `passed`, and that `command` gets data from them, `datamodule` or `model`."""
    for stage, loader in passed.items():
        if getattr(settings, f"limit_{stage}_batches"):
            flatten(loader, stage, settings.conventions.skips_empty)
    needed = LOADER_STAGES[command][0]
    hook = f"{needed}_dataloader"
    wanted = getattr(settings, f"limit_{needed}_batches")
    if wanted and needed not in passed and not lightning_compat.data_hook(datamodule, model, hook):
        raise ConfigError(f"`{command}` has no data. Pass a loader or a data module, or define `{hook}` in the model.")
    if "val" in passed and not lightning_compat.override(model, "validation_step"):
        warnings.warn("A validation loader was passed, but the model has no `validation_step`.", stacklevel=5)

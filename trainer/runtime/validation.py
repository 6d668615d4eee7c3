"""Checks of callbacks, models and data before any rank starts. What instep cannot serve is refused by name."""

import inspect
import warnings
from typing import Any

from instep.core import lightning_compat
from instep.core.settings import Settings
from instep.data.distribute import flatten
from instep.module import Module
from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError

from .attach import RUN_METHODS
from .request import LOADER_STAGES, STEPS

_CALLBACKS = {
    "ProgressBar": "instep draws one bar for the whole job; enable_progress_bar=False turns it off.",
    "ModelSummary": "instep prints its own; enable_model_summary=False turns it off.",
    "DeviceStatsMonitor": "Log torch.accelerator.max_memory_allocated() from a callback of your own.",
    "ThroughputMonitor": "The progress bar shows samples/s, and the end of a run shows where the time went.",
    "GradientAccumulationScheduler": "Set `trainer.accumulate_grad_batches` in an `on_train_epoch_start` hook.",
    "StochasticWeightAveraging": "Use WeightAveraging.",
    "BatchSizeFinder": "Use micro_batch_size='auto', which fits memory without changing the result.",
    "LearningRateFinder": "Sweep the rate: `instep fit --multirun optimizer.lr=1e-4,1e-3,1e-2`.",
    "BasePredictionWriter": "Use `trainer.predict(..., output_dir=...)` and `instep.load_predictions`.",
    "SpikeDetection": "Use gradient_clip_val, or on_nonfinite='skip'.",
    "OnExceptionCheckpoint": "instep saves on SIGTERM and Ctrl-C and by time; after an error, use ckpt_path='last'.",
    "ModelPruning": "Prune with torch.nn.utils.prune between two calls of `fit`.",
}
_GONE = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
    "configure_sharded_model": "configure_model",
}


def check_callbacks(callbacks: list[Any], strategy: Strategy, ranks: int) -> None:
    """Refuse `callbacks` that cannot work under `strategy` on this many `ranks`."""
    keys = []
    for callback in callbacks:
        name = type(callback).__name__
        if not lightning_compat.is_callback(callback):
            raise ConfigError(f"`callbacks` holds a {name}, which is no instance of lightning's Callback.")
        for kind, instead in _CALLBACKS.items():
            if lightning_compat.is_callback(callback, kind):
                raise ConfigError(f"The callback {name} is not supported. {instead}")
        if lightning_compat.is_callback(callback, "WeightAveraging"):
            strategy.require("weight averaging")
        if getattr(callback, "save_on_exception", False) and ranks > 1:
            raise ConfigError(f"{name}(save_on_exception=True) needs all ranks, and an error stops one. Turn it off.")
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
    for hook in STEPS.values():
        for argument in {"dataloader_iter", "optimizer_idx"} & inspect.signature(
            getattr(model, hook)
        ).parameters.keys():
            raise ConfigError(f"`{name}.{hook}({argument})` is not supported. Take `(batch, batch_idx)`.")
    for method in () if isinstance(model, Module) else RUN_METHODS:
        if lightning_compat.override(model, method):
            raise ConfigError(f"`{name}` overrides `{method}`, which instep must supply. Subclass instep.Module.")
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
            flatten(loader, stage)
    needed = LOADER_STAGES[command][0]
    hook = f"{needed}_dataloader"
    if needed not in passed and not lightning_compat.data_hook(datamodule, model, hook):
        raise ConfigError(f"`{command}` has no data. Pass a loader or a data module, or define `{hook}` in the model.")
    if "val" in passed and not lightning_compat.override(model, "validation_step"):
        warnings.warn("A validation loader was passed, but the model has no `validation_step`.", stacklevel=5)

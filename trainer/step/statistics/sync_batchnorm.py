"""Finds a model's BatchNorm layers, and has them take their statistics from the global batch."""

import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from instep.core.context import CONTEXT, Statistics, StepContext
from instep.strategies.own_code import names_in
from instep.strategies.torch_compat import BatchNorm

from .batchnorm_function import global_batch_norm

_STOCK = (BatchNorm.forward, nn.SyncBatchNorm.forward)
_REPLACED = "_instep_replaced_forward"
"""The attribute that keeps a `forward` which was assigned to the layer itself."""


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """The BatchNorm layers of `model`, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, BatchNorm)}


def warn_of_shares(model: nn.Module) -> None:
    """Warn if `model` trains BatchNorm layers. Call it where several replicas do not synchronise them."""
    if names := [name for name, layer in batch_norms(model).items() if layer.training]:
        warnings.warn(
            f"BatchNorm (`{names[0]}`) takes its statistics from each replica's share, so the number of devices "
            "changes the result. Set sync_batchnorm=True to get the result of one device.",
            stacklevel=1,
        )


@contextmanager
def synchronised(model: nn.Module, context: StepContext) -> Iterator[None]:
    """For this context, have the BatchNorm layers of `model` take their statistics through `context`.

    So do other modules whose forward calls `F.batch_norm`. All keep their class, so checkpoints and the caller's model
    show no trace of this.
    """
    layers = [own for own in model.modules() if isinstance(own, BatchNorm) or _calls_batch_norm(own)]
    before = [{name: vars(layer)[name] for name in (CONTEXT, "forward") if name in vars(layer)} for layer in layers]
    for layer, own in zip(layers, before, strict=True):
        vars(layer).update({CONTEXT: context, _REPLACED: own.get("forward"), "forward": MethodType(forward, layer)})
    try:
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            del vars(layer)[CONTEXT], vars(layer)[_REPLACED], vars(layer)["forward"]
            vars(layer).update(own)


def _calls_batch_norm(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "batch_norm" in names_in(code) and not hasattr(module, "batch_norm")


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """A BatchNorm layer's forward, with the statistics of the global batch."""
    context, replaced = vars(self).get(CONTEXT), vars(self).get(_REPLACED)
    own = partial(type(self).forward, self) if replaced is None else replaced
    is_frozen = isinstance(self, BatchNorm) and not self.training and self.running_mean is not None
    if context is None or context.statistics is None or is_frozen:
        return own(*args, **kwargs)
    if replaced is None and type(self).forward in _STOCK and len(args) == 1:
        return _stock_forward(self, context.statistics, args[0])
    mode = _GlobalBatchNorm(context.statistics)  # `with ... as` would give None after a graph break
    with mode:
        output = own(*args, **kwargs)
    if isinstance(self, BatchNorm) and not isinstance(self, nn.SyncBatchNorm):
        _warn_if_inexact(self, args, mode.shapes)
    return output


def _warn_if_inexact(layer: Any, args: tuple[Any, ...], shapes: list[torch.Size]) -> None:
    """A subclass is exact if it gives `F.batch_norm` all of its input. `shapes` are what it gave."""
    if not shapes:
        warnings.warn(
            f"sync_batchnorm cannot reach `{type(layer).__name__}`, whose forward does not call `F.batch_norm`. Any "
            "statistics that it takes are those of each replica's share: take them with `self.global_mean`.",
            stacklevel=1,
        )
    elif args and isinstance(args[0], Tensor):
        regrouped = [own for own in shapes if own[1] != layer.num_features or math.prod(own) != args[0].numel()]
        if regrouped:
            warnings.warn(
                f"`{type(layer).__name__}` normalises parts of its input, as ghost batch norm does. sync_batchnorm "
                "joins each part with the same part on the other replicas. If the parts are chosen by position in the "
                "batch, the number of devices changes the result.",
                stacklevel=1,
            )


def _stock_forward(layer: Any, statistics: Statistics, x: Tensor) -> Tensor:
    """Replaces torch's forward, which waits for the device if `momentum` is None. SyncBatchNorm's needs a GPU."""
    if not (layer.training and layer.track_running_stats):
        return global_batch_norm(statistics, x, None, None, layer.weight, layer.bias, eps=layer.eps)
    layer.num_batches_tracked += 1
    momentum = 1 / layer.num_batches_tracked.to(layer.running_mean) if layer.momentum is None else layer.momentum
    running = layer.running_mean, layer.running_var
    return global_batch_norm(statistics, x, *running, layer.weight, layer.bias, True, momentum, layer.eps)


class _GlobalBatchNorm(TorchFunctionMode):
    """For a layer with a forward of its own, such as one with an activation: replaces its calls of `F.batch_norm`."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.shapes: list[torch.Size] = []
        """The shape of each call's input."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.batch_norm:
            return function(*args, **(kwargs or {}))
        self.shapes.append(args[0].shape)
        return global_batch_norm(self.statistics, *args, **(kwargs or {}))

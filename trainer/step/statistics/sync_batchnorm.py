"""BatchNorm over the global batch, on any backend and for uneven shares."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from instep.core.context import CONTEXT, StepContext
from instep.strategies.torch_compat import BatchNorm


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """The BatchNorm layers of `model`, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, BatchNorm)}


def warn_of_shares(model: nn.Module) -> None:
    """Say so if `model` trains BatchNorm layers. Call it where several replicas do not synchronise them."""
    if names := [name for name, layer in batch_norms(model).items() if layer.training]:
        warnings.warn(
            f"BatchNorm (`{names[0]}`) takes its statistics from each replica's share, so the number of devices "
            "changes the result. Set sync_batchnorm=True for that of one device.",
            stacklevel=1,
        )


@contextmanager
def synchronised(model: nn.Module, context: StepContext) -> Iterator[None]:
    """For this context, have the BatchNorm layers of `model` take their statistics through `context`.

    The layers keep their class, so checkpoints and the caller's model show no trace of this.
    """
    layers = batch_norms(model).values()
    for layer in layers:
        vars(layer).update({CONTEXT: context, "forward": MethodType(forward, layer)})
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)[CONTEXT], vars(layer)["forward"]


def forward(self: Any, x: Tensor) -> Tensor:
    """A BatchNorm layer's forward, with the statistics of the global batch."""
    context = vars(self).get(CONTEXT)
    if context is None or context.statistics is None or not (self.training or self.running_mean is None):
        return type(self).forward(self, x)  # type: ignore[no-any-return]
    dims, shape = [0, *range(2, x.ndim)], (1, -1, *[1] * (x.ndim - 2))
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    # Each share's moments are taken about its own mean, and joined in float64, so that nothing cancels.
    own_variance, own_mean = (moment.double() for moment in torch.var_mean(values, dims, correction=0))
    count = x.numel() // x.shape[1]
    own = torch.cat([own_mean, own_variance + own_mean.square(), own_mean.new_ones(1)]) * count
    total = context.statistics.batch_total(own)
    mean, squares = (total[:-1] / total[-1]).chunk(2)
    variance = (squares - mean.square()).clamp_min(0)
    if self.training and self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            momentum = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
            unbiased = variance * total[-1] / (total[-1] - 1).clamp_min(1)
            self.running_mean.lerp_(mean.to(self.running_mean), momentum)
            self.running_var.lerp_(unbiased.to(self.running_var), momentum)
    result: Tensor = (values - mean.to(values).view(shape)) * (variance + self.eps).rsqrt().to(values).view(shape)
    if self.weight is not None:
        result = result * self.weight.view(shape)
    if self.bias is not None:
        result = result + self.bias.view(shape)
    return result.to(x.dtype)

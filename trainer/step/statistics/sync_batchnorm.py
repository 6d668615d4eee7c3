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
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    # Each share's moments are taken about its own mean, and joined in float64, so that nothing cancels.
    total = context.statistics.batch_total(_sums(values))
    mean, squares = (total[:-1] / total[-1]).chunk(2)
    variance = (squares - mean.square()).clamp_min(0)
    if self.training and self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            momentum = 1 / self.num_batches_tracked.to(self.running_mean) if self.momentum is None else self.momentum
            unbiased = variance * total[-1] / (total[-1] - 1).clamp_min(1)
            self.running_mean.lerp_(mean.to(self.running_mean), momentum)
            self.running_var.lerp_(unbiased.to(self.running_var), momentum)
    scale = (variance + self.eps).rsqrt().to(values)
    scale = scale if self.weight is None else scale * self.weight
    return _affine(values, mean.to(values), scale, self.bias).to(x.dtype)


def _affine(values: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """`(values - centre) * scale + shift` for each channel, in one kernel that is differentiable in all four."""
    fixed = centre.detach()
    moved = (fixed - centre) * scale  # zero, but it carries the centre's gradient
    bias = moved if shift is None else moved + shift
    with torch.autocast(values.device.type, enabled=False):
        return torch.batch_norm(values, scale, bias, fixed, torch.ones_like(fixed), False, 0.0, 0.0, False)


def _sums(values: Tensor) -> Tensor:
    """For each channel the sum and the sum of squares, and then the count, in float64."""
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    else:
        mean, variance = _Moments.apply(values)  # type: ignore[no-untyped-call]
    mean = mean.double()
    return torch.cat([mean, variance + mean.square(), mean.new_ones(1)]) * (values.numel() // values.shape[1])


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by BatchNorm's own kernels. They are several times faster than `var_mean`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
        ctx.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        count = values.numel() // values.shape[1]
        return _affine(values, mean, gradients[1] * (2 / count), gradients[0] / count)

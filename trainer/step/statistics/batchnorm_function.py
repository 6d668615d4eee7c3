"""The arithmetic of BatchNorm over the global batch, on any backend and for uneven shares."""

from typing import Any

import torch
from torch import Tensor, nn

from instep.core.context import Statistics


def global_batch_norm(
    statistics: Statistics,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm` over the global batch, whose sums `statistics` takes. The other arguments are torch's."""
    if not training and running_mean is not None:
        return nn.functional.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    # Each share's moments are taken about its own mean, and joined in float64, so that nothing cancels.
    total = statistics.batch_total(_sums(values))
    mean, squares = (total[:-1] / total[-1]).chunk(2)
    variance = (squares - mean.square()).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            unbiased = variance * total[-1] / (total[-1] - 1).clamp_min(1)
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_(unbiased.to(running_var), momentum)
    scale = (variance + eps).rsqrt().to(values)
    scale = scale if weight is None else scale * weight
    return _affine(values, mean.to(values), scale, bias).to(input.dtype)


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

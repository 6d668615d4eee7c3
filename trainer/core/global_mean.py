"""The arithmetic of a mean over all samples of an update. `step/statistics/` fetches the sums that it lacks."""

from typing import Any

import torch
from torch import Tensor

from instep.strategies.errors import ConfigError

from .context import StepContext


def global_mean(
    context: StepContext | None, values: Tensor, weights: Tensor | None = None, label: str = "", is_mean: bool = False
) -> Tensor:
    """The differentiable mean of `values` over the whole update.

    Args:
        context: That of the run, or None outside one, where this is a plain mean.
        values: Samples first, or their mean.
        weights: For the leading dimensions of `values`.
        label: A constraint's name, under which the mean is kept for its multiplier.
        is_mean: Whether `values` has no dimension of samples. A 0-dim tensor never has.
    """
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    statistics = None if context is None else context.statistics
    is_mean = is_mean or values.ndim == 0
    if weights is None and statistics is None:
        mean = values if is_mean else values.mean(0)
    elif weights is None and statistics is not None:  # the weight is a count, and has no gradient
        count = statistics.samples().to(values) if is_mean else values.new_full((), len(values))
        sums = values * count if is_mean else values.sum(0)
        total = statistics.total(_joined(sums, count), label)
        mean = (total[:-1] if sums.ndim else total[0]) / total.detach()[-1].clamp_min(1)
        mean = mean.view(sums.shape) if sums.ndim > 1 else mean
    else:
        sums, weight = _sums(values.unsqueeze(0) if is_mean else values, weights)
        vector = _joined(sums, weight)
        mean = mean_of(vector if statistics is None else statistics.total(vector, label)).view(sums.shape)
    if label and context is not None and statistics is None and context.in_step:
        context.means.append((label, mean.detach()))
    return mean


def mean_of(total: Tensor) -> Tensor:
    """The means in `total`, which holds sums followed by their weight. The mean of nothing is 0."""
    weight = total[-1]
    return total[:-1] / weight.masked_fill(weight.logical_not(), 1)


def _joined(sums: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([sums.reshape(-1), weight.reshape(1)]) if sums.ndim else torch.stack([sums, weight])


def _sums(values: Tensor, weights: Any) -> tuple[Tensor, Tensor]:
    weights = torch.as_tensor(weights).to(values)
    if weights.shape != values.shape[: weights.ndim]:
        raise ConfigError(
            f"`global_mean` got weights of shape {tuple(weights.shape)} for values of shape {tuple(values.shape)}. "
            "The weights must match the leading dimensions of the values."
        )
    if weights.ndim == 0 and values.ndim:
        weights = weights.expand(len(values))
    flat = weights.reshape(-1, *[1] * (values.ndim - weights.ndim))
    values = values.reshape(len(flat), *values.shape[weights.ndim :])
    return (torch.where(flat == 0, 0, values) * flat).sum(0), flat.sum()

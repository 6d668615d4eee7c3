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
    else:
        if is_mean:
            values = values.unsqueeze(0)
            weights = statistics.samples() if weights is None and statistics else weights  # it counts by its samples
        sums = _sums(values, weights)
        vector = torch.cat([sums[0].reshape(-1), sums[1].reshape(1)])
        mean = mean_of(vector if statistics is None else statistics.total(vector, label)).view(sums[0].shape)
    if label and context is not None and statistics is None and context.in_step:
        context.means.append((label, mean.detach()))
    return mean


def mean_of(total: Tensor) -> Tensor:
    """The means in `total`, which holds sums followed by their weight. The mean of nothing is 0."""
    return total[:-1] / torch.where(total[-1] == 0, 1, total[-1])


def _sums(values: Tensor, weights: Any) -> tuple[Tensor, Tensor]:
    if weights is None:
        return values.sum(0), values.new_full((), len(values))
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

"""The arithmetic of a mean over all samples of an update. `step/statistics/` fetches the sums that it lacks."""

import torch
from torch import Tensor

from instep.strategies.errors import ConfigError

from .context import StepContext, Weight


def global_mean(context: StepContext | None, values: Tensor, weights: Tensor | None = None) -> Tensor:
    """The differentiable mean of `values` over the whole update. The arguments are those of `mean_and_weight`."""
    return mean_and_weight(context, values, weights)[0]


def mean_and_weight(
    context: StepContext | None,
    values: Tensor,
    weights: Tensor | None = None,
    label: str = "",
    is_mean: bool = False,
    by_entry: bool = False,
) -> tuple[Tensor, Weight]:
    """The differentiable mean of `values` over the whole update, and the total weight that it stands for.

    Args:
        context: The run's context. With None, outside a run, this is a plain mean.
        values: One row for each sample, or their mean.
        weights: Matches the leading dimensions of `values`.
        label: A constraint's name, under which the mean is kept for its multiplier.
        is_mean: Whether `values` has no dimension of samples. A 0-dim tensor never has.
        by_entry: Whether `values` and `weights` are both (samples, entries), and each entry has a mean of its own.
    """
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    statistics = None if context is None else context.statistics
    is_mean = is_mean or values.ndim == 0
    weight: Weight
    if weights is None and statistics is None:
        mean, weight = (values, None) if is_mean else (values.mean(0) if len(values) else values.sum(0), len(values))
    elif weights is None and statistics is not None:  # the weight is a count, and has no gradient
        count = statistics.samples().to(values) if is_mean else values.new_full((), len(values))
        sums = values * count if is_mean else values.sum(0)
        total = statistics.total(_joined(sums, count), label)
        weight = total.detach()[-1]
        mean = (total[:-1] if sums.ndim else total[0]) / weight.clamp_min(1)
        mean = mean.view(sums.shape) if sums.ndim > 1 else mean
    else:
        values, weights = values.unsqueeze(0) if is_mean else values, torch.as_tensor(weights).to(values)
        sums, own = (_weighted(values, weights).sum(0), weights.sum(0)) if by_entry else _sums(values, weights)
        total = torch.stack([sums, own]) if by_entry else _joined(sums, own)
        total = total if statistics is None else statistics.total(total, label)
        mean, weight = mean_of(total).view(sums.shape), total.detach()[-1]
    if label and context is not None and statistics is None and context.in_step:
        context.means.append((label, mean.detach(), weight))
    return mean, weight


def mean_of(total: Tensor) -> Tensor:
    """The means in `total`: sums followed by their weight, or by a row of weights. The mean of nothing is 0."""
    weight = total[-1]
    return total[:-1] / weight.masked_fill(weight.logical_not(), 1)


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    return torch.where(weights == 0, 0, values) * weights  # a value of no weight may be NaN


def _joined(sums: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([sums.reshape(-1), weight.reshape(1)]) if sums.ndim else torch.stack([sums, weight])


def _sums(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    if weights.shape != values.shape[: weights.ndim]:
        raise ConfigError(
            f"`global_mean` got weights of shape {tuple(weights.shape)} for values of shape {tuple(values.shape)}. "
            "The weights must match the leading dimensions of the values."
        )
    if weights.ndim == 0 and values.ndim:
        weights = weights.expand(len(values))
    flat = weights.reshape(-1, *[1] * (values.ndim - weights.ndim))
    values = values.reshape(len(flat), *values.shape[weights.ndim :])
    return _weighted(values, flat).sum(0), flat.sum()

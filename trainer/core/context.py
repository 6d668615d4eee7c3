"""What the user's code can reach during a run: the log queue, and operations across a batch's shares."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from instep.strategies.distributed.thread_group import this_thread
from instep.strategies.errors import ConfigError

if TYPE_CHECKING:
    from instep.step.statistics.batch_statistics import BatchStatistics

CONTEXT = "_instep_context"
"""The attribute under which modules and constraints hold it."""


class StepContext:
    """Its methods only append to lists and compute with tensors, so that they compile with the step."""

    def __init__(self, replicas: int) -> None:
        self.queues: list[list[tuple[Any, ...]]] = [[] for _ in range(replicas)]
        self.threaded = replicas > 1
        self.in_step = False
        self.statistics: BatchStatistics | None = None
        """Set during a step that sees only part of its update's samples."""
        self.means: list[tuple[str, Tensor]] = []
        """The labelled means of a step that sees them all."""

    def log(self, entry: tuple[Any, ...]) -> None:
        self.queues[this_thread.index if self.threaded else 0].append(entry)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of a module takes no part in the run


def global_mean(
    context: StepContext | None, values: Tensor, weights: Tensor | None = None, label: str = "", is_mean: bool = False
) -> Tensor:
    """`is_mean` says that `values` has no dimension of samples, as a 0-dim tensor never has."""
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
    """From sums followed by their weight. The mean of nothing is 0."""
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

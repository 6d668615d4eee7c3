"""The state of torchmetrics objects: saved, restored, and merged over ranks. Contract tests pin the private names."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from instep.strategies import tree
from instep.strategies.distributed.world import World

__all__ = ["Metric"]

_worlds: dict[int, World] = {}


def named_metrics(model: nn.Module) -> dict[str, Metric]:
    """The metrics in `model`, by their paths."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Metric)}


def state_of(metric: Metric) -> dict[str, Any]:
    """A copy of what `metric` has accumulated. Checkpoints hold it under these keys."""
    states = {name: list(s) if isinstance(s, list) else s.detach().clone() for name, s in metric.metric_state.items()}
    return {"states": states, "updates": metric._update_count}


def load_state(metric: Metric, state: dict[str, Any]) -> None:
    """Put a `state` from `state_of` or `merged` into `metric`."""
    for name, value in tree.to_device(state["states"], metric.device).items():
        setattr(metric, name, list(value) if isinstance(value, list) else value.clone())
    metric._update_count, metric._computed = state["updates"], None


def merged(metric: Metric, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As torchmetrics would merge the ranks' states, but leaving out those that saw no samples."""
    states = [state for state in states if state["updates"]] or states[:1]
    if len(states) == 1:
        return states[0]
    result: dict[str, Any] = {}
    for name, reduce in metric._reductions.items():
        parts: Any = [state["states"][name] for state in states]
        if isinstance(parts[0], list):
            result[name] = [item for part in parts for item in part]
        else:
            result[name] = reduce(torch.stack(parts)) if callable(reduce) else torch.stack(parts)
    return {"states": result, "updates": sum(state["updates"] for state in states)}


def batch_value(metric: Metric) -> Tensor | None:
    """What the metric's last call returned."""
    value: Tensor | None = metric._forward_cache
    return value


def compute(metric: Metric) -> Any:
    """A collective: the value of `metric` over all ranks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update``")  # as on a rank with no samples
        return metric.compute()


def _sync_dist(metric: Metric, *args: Any, **kwargs: Any) -> None:
    """torchmetrics' own version gathers tensor by tensor, and hangs when a rank has fewer or none."""
    if id(metric) not in _worlds:  # a copy
        return Metric._sync_dist(metric, *args, **kwargs)
    updates = metric._update_count
    own = tree.to_device(state_of(metric), torch.device("cpu"))
    state = merged(metric, _worlds[id(metric)].gather_shares(own, "a metric's `compute`"))
    for name, value in state["states"].items():
        if isinstance(value, list) and value and callable(reduce := metric._reductions[name]):
            state["states"][name] = reduce(value)
    load_state(metric, {**state, "updates": updates})
    return None


@contextmanager
def synchronised_over(model: nn.Module, world: World) -> Iterator[None]:
    """In this context, the metrics in `model` merge their states over `world` when they compute."""
    metrics = [m for m in named_metrics(model).values() if type(m)._sync_dist is Metric._sync_dist]
    caching = [metric.compute_with_cache for metric in metrics]
    for metric in metrics:
        _worlds[id(metric)] = world
        vars(metric)["_sync_dist"] = MethodType(_sync_dist, metric)
        metric.compute_with_cache &= world.size == 1  # a rank that answers from its cache would skip the gather
    try:
        yield
    finally:
        for metric, cached in zip(metrics, caching, strict=True):
            del _worlds[id(metric)], vars(metric)["_sync_dist"]
            metric.compute_with_cache = cached

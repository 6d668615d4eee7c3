"""The state of torchmetrics objects: saved, restored, and merged over ranks. Contract tests pin the private names."""

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.regression import pearson

from instep.core.context import StepContext
from instep.strategies import tree
from instep.strategies.distributed.world import World

__all__ = ["Metric"]

_CPU = torch.device("cpu")


def is_metric(value: object) -> TypeGuard[Metric]:
    """Whether `value` is a Metric. For each new class, `isinstance` would ask all of Metric's many subclasses."""
    return Metric in type(value).__mro__


def named_metrics(model: nn.Module) -> dict[str, Metric]:
    """The metrics in `model`, by their paths."""
    return {name: module for name, module in model.named_modules() if is_metric(module)}


def state_of(metric: Metric) -> dict[str, Any]:
    """A copy of what `metric` has accumulated. Checkpoints hold it under these keys."""
    states = {name: list(s) if isinstance(s, list) else s.detach().clone() for name, s in metric.metric_state.items()}
    return {"states": states, "updates": metric._update_count}


def load_state(metric: Metric, state: dict[str, Any]) -> None:
    """Put a `state` from `state_of` or `merged` into `metric`."""
    for name, value in tree.to_device(state["states"], metric.device).items():
        setattr(metric, name, list(value) if isinstance(value, list) else value.clone())
    metric._update_count, metric._computed = state["updates"], None


def _has_samples(metric: Metric, state: dict[str, Any]) -> bool:
    """Whether `state` has seen data. The update count is not enough: a collection shares states without counting."""
    return bool(state["updates"]) or any(
        len(own) if isinstance(own, list) else not torch.equal(own.cpu(), metric._defaults[name].to(_CPU, own.dtype))  # type: ignore[union-attr]
        for name, own in state["states"].items()
    )


def merged(metric: Metric, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge the ranks' `states` of `metric` as torchmetrics would, leaving out those that saw no samples."""
    states = [state for state in states if _has_samples(metric, state)] or states[:1]
    if len(states) == 1:
        return states[0]
    result: dict[str, Any] = {}
    for name, reduce in metric._reductions.items():
        parts: Any = [state["states"][name] for state in states]
        if isinstance(parts[0], list):
            result[name] = [item for part in parts for item in part]
        else:
            result[name] = reduce(torch.stack(parts)) if callable(reduce) else torch.stack(parts)
    if isinstance(metric, pearson.PearsonCorrCoef) and list(result)[-1] == "n_total":
        # Its `compute` can join stacked states, but its `update` cannot.
        result = dict(zip(result, pearson._final_aggregation(*result.values()), strict=True))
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


@contextmanager
def synchronised_over(world: World, context: StepContext) -> Iterator[None]:
    """In this context, every metric merges its state over `world` when it computes. `context` counts that.

    torchmetrics' own way gathers tensor by tensor, and hangs when a rank has fewer or none.
    """
    theirs, caching = Metric._sync_dist, []

    def sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        if metric.process_group is not None:
            return theirs(metric, *args, **kwargs)
        if metric.compute_with_cache and world.size > 1:  # a rank that answers from its cache would skip the gather
            metric.compute_with_cache = False
            caching.append(weakref.ref(metric))
        context.gathers += 1
        state = merged(metric, world.gather_shares(tree.to_device(state_of(metric), _CPU), "a metric's `compute`"))
        for name, value in state["states"].items():
            if isinstance(value, list) and value and callable(reduce := metric._reductions[name]):
                state["states"][name] = reduce(value)
        return load_state(metric, {**state, "updates": metric._update_count})

    if not world.has_process_group:
        yield
        return
    Metric._sync_dist = sync  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        Metric._sync_dist = theirs  # type: ignore[method-assign]
        for metric in (own() for own in caching):
            if metric is not None:
                metric.compute_with_cache = True


def leave_to_first_share(metrics: Mapping[str, Metric], world: World) -> None:
    """Reset `metrics` on all but the first share of `world`. Each rank got a copy, and earlier data must count once."""
    for metric in metrics.values():
        metric._computed = None
        if world.mesh.data_rank and metric.sync_on_compute:
            load_state(metric, {"states": metric._defaults, "updates": 0})


def merge_states(metrics: Mapping[str, Metric], world: World) -> None:
    """A collective: give each of `metrics` the state that one process would have. They are matched by their keys."""
    own = {path: state_of(metric) for path, metric in metrics.items() if metric.sync_on_compute}
    everyone = world.gather_shares(tree.to_device(own, _CPU), "the end of the run")
    for path in own if len(everyone) > 1 else ():
        states = [share[path] for share in everyone if path in share]
        load_state(metrics[path], merged(metrics[path], states))

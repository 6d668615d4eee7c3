"""Collects what `self.log` queued, and reduces it by name over the ranks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep.core.context import StepContext
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, suggest

from . import torchmetrics_compat

_REDUCTIONS = ("mean", "sum", "max", "min")
_FOLD_AFTER = 256  # values wait as tensors, since reading one would make the host wait for its device


class Route(NamedTuple):
    """Where a reduced value goes."""

    prog_bar: bool
    logger: bool
    alias: str | None
    """The bare name of a value that is logged both by step and by epoch."""
    loader: int | None


class Reduced(NamedTuple):
    value: float
    route: Route


@dataclass(slots=True)
class Tally:
    reduction: str
    route: Route
    stamp: int = 0
    total: float = 0.0
    weight: float = 0.0
    waiting: list[tuple[Any, Any]] = field(default_factory=list)

    def fold(self) -> None:
        for value, weight in self.waiting:
            if weight := float(weight):  # the value of no samples may be 0/0
                self.add(float(value) * weight if self.reduction == "mean" else float(value), weight)
        self.waiting.clear()

    def add(self, total: float, weight: float) -> None:
        if self.reduction in ("mean", "sum") or not self.weight or math.isnan(total):
            self.total += total
        else:
            self.total = (max if self.reduction == "max" else min)(self.total, total)
        self.weight += weight

    def export(self) -> tuple[Any, ...]:
        self.fold()
        return self.reduction, tuple(self.route), self.stamp, self.total, self.weight


def _combine(exports: Iterable[dict[str, Any]]) -> dict[str, Tally]:
    """For each name, the tallies with the newest stamp, added up."""
    tallies: dict[str, Tally] = {}
    for export in exports:
        for name, (reduction, route, stamp, total, weight) in export.items():
            if weight and (name not in tallies or tallies[name].stamp < stamp):
                tallies[name] = Tally(reduction, Route(*route), stamp)
            if weight and tallies[name].stamp == stamp:
                tallies[name].add(total, weight)
    return tallies


class Aggregator:
    """The logs of training, or of one evaluation."""

    def __init__(self, context: StepContext, world: World, model: nn.Module, training: bool) -> None:
        self.context, self.world, self.model, self.training = context, world, model, training
        self.steps: dict[str, Tally] = {}
        self.epoch: dict[str, Tally] = {}
        self.objects: dict[str, tuple[str, tuple[Any, ...]]] = {}
        """torchmetrics objects that are logged: name -> attribute path, and the route of any epoch value."""
        self.computed: dict[str, Reduced] = {}
        self.samples: int | None = None
        """Of the share whose hooks are running. None between batches."""
        self.loader: int | None = None
        self.stamp = 0
        self._plans: dict[tuple[Any, ...], list[tuple[bool, str, str, Route]]] = {}

    def begin_loader(self, loader: int | None) -> None:
        """A metric whose name has no loader in it goes on counting."""
        self.loader = loader
        self.computed = {name: value for name, value in self.computed.items() if value.route.loader is not None}

    def begin_batch(self, samples: int) -> None:
        self.samples = samples
        self.stamp += 1

    def take(self) -> list[list[tuple[Any, ...]]]:
        taken = [queue.copy() for queue in self.context.queues]
        self.discard()
        return taken

    def discard(self) -> None:
        for queue in self.context.queues:
            queue.clear()

    def collect(self) -> None:
        """Take in what hooks have logged. Whatever is logged during a step waits for the step's end."""
        if self.context.queues[0] and not self.context.in_step:
            self.record(self.take(), [1 if self.samples is None else self.samples])

    def record(self, queues: Sequence[Sequence[tuple[Any, ...]]], sizes: Sequence[int]) -> None:
        for queue, size in zip(queues, sizes, strict=False):
            for name, value, weight, options in queue if size else ():
                key = (name, options, self.samples is None, self.loader)
                plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(name, *options))
                for by_step, full_name, reduction, route in plan:
                    if type(value) is not tuple:
                        self._add(by_step, full_name, reduction, route, value, size if weight is None else weight)
                        continue
                    self._add_object(full_name, None if by_step else route, value[0])
                    if by_step and value[1] is not None:
                        self._add(True, full_name, "mean", route, value[1].detach(), size)

    def _plan(
        self, name: str, prog_bar: bool, logger: bool | None, on_step: bool | None, on_epoch: bool | None, *rest: Any
    ) -> list[tuple[bool, str, str, Route]]:
        reduce_fx, add_loader = rest
        in_batch = self.samples is not None
        if on_step and not in_batch:
            raise ConfigError(f"`self.log({name!r}, on_step=True)` works only in a step or a batch's hooks.")
        by_step = self.training and in_batch if on_step is None else on_step
        by_epoch = not (self.training and in_batch) if on_epoch is None else on_epoch
        if not by_step and not by_epoch:
            raise ConfigError(f"`self.log({name!r})` has both on_step and on_epoch off. Turn one of them on.")
        reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if reduction not in _REDUCTIONS:
            raise ConfigError(
                f"`self.log({name!r})`: reduce_fx={reduce_fx!r} is unknown.{suggest(reduction, _REDUCTIONS)}"
            )
        suffix = f"/dataloader_idx_{self.loader}" if self.loader is not None and add_loader else ""
        forked = by_step and by_epoch
        route = Route(prog_bar, logger is not False, name + suffix if forked else None, self.loader if suffix else None)
        levels = [(True, "_step")] * by_step + [(False, "_epoch")] * by_epoch
        return [(level, name + fork * forked + suffix, reduction, route) for level, fork in levels]

    def _add(self, by_step: bool, name: str, reduction: str, route: Route, value: Any, weight: Any) -> None:
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
            what = (
                f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            raise ConfigError(f"`self.log({name!r})` got {what}. Log one number, such as its mean, or use `log_dict`.")
        tallies = self.steps if by_step else self.epoch
        tally = tallies.get(name)
        if tally is None or (by_step and tally.stamp != self.stamp):
            tally = tallies[name] = Tally(reduction, route, self.stamp if by_step else 0)
        tally.waiting.append((value, weight))
        if len(tally.waiting) >= _FOLD_AFTER:
            tally.fold()

    def _add_object(self, name: str, route: Route | None, metric: Any) -> None:
        if name not in self.objects:
            paths = [path for path, own in torchmetrics_compat.named_metrics(self.model).items() if own is metric]
            if not paths:
                raise ConfigError(
                    f"`self.log({name!r})` got a metric that is not a submodule of the model, so other ranks cannot "
                    "find it. Assign it to an attribute in `__init__` (several go in an `nn.ModuleDict`)."
                )
            self.objects[name] = paths[0], tuple(route or ())

    def reduce_step(self) -> dict[str, Reduced]:
        """A collective: the newest value of each name that is logged by step."""
        return _values(_combine(self.world.gather({name: tally.export() for name, tally in self.steps.items()})))

    def reduce_epoch(self) -> dict[str, Reduced]:
        """A collective: the epoch's values so far."""
        exports = self.world.gather(({name: tally.export() for name, tally in self.epoch.items()}, self.objects))
        for _, objects in exports:
            self.objects = objects | self.objects
        for name in sorted(self.objects.keys() - self.computed.keys()):
            path, route = self.objects[name]
            if not route:
                continue
            value = torchmetrics_compat.compute(self.model.get_submodule(path))  # type: ignore[arg-type]
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise ConfigError(
                    f"The metric logged as {name!r} computes several values. Log each in an epoch-end hook."
                )
            self.computed[name] = Reduced(value.item(), Route(*route))
        return _values(_combine(tallies for tallies, _ in exports)) | self.computed

    def end_epoch(self) -> None:
        for path, _ in self.objects.values():
            self.model.get_submodule(path).reset()  # type: ignore[operator]
        self.steps, self.epoch, self.objects, self.computed = {}, {}, {}, {}

    def state(self) -> dict[str, Any]:
        """This rank's running values."""
        metrics = torchmetrics_compat.named_metrics(self.model)
        return {
            "steps": {name: tally.export() for name, tally in self.steps.items()},
            "epoch": {name: tally.export() for name, tally in self.epoch.items()},
            "objects": dict(self.objects),
            "stamp": self.stamp,
            "metrics": {
                path: torchmetrics_compat.state_of(metric) for path, metric in metrics.items() if metric.update_called
            },
        }

    def load_states(self, states: Sequence[dict[str, Any]]) -> None:
        """From the states of all ranks, at any world size: each is taken over by exactly one rank."""
        own = states[self.world.rank :: self.world.size]
        self.steps, self.epoch = (_combine(state[level] for state in own) for level in ("steps", "epoch"))
        self.objects = {name: entry for state in states for name, entry in state["objects"].items()}
        self.stamp = states[0]["stamp"]
        for path, metric in torchmetrics_compat.named_metrics(self.model).items():
            if saved := [state["metrics"][path] for state in own if path in state["metrics"]]:
                torchmetrics_compat.load_state(metric, torchmetrics_compat.merged(metric, saved))
            else:
                metric.reset()


def _values(tallies: dict[str, Tally]) -> dict[str, Reduced]:
    return {
        name: Reduced(tally.total / tally.weight if tally.reduction == "mean" else tally.total, tally.route)
        for name, tally in tallies.items()
    }


def as_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)

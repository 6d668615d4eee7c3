"""Collects what `self.log` queued, and reduces it by name over the ranks."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from instep.core.context import StepContext
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, suggest

from . import torchmetrics_compat
from .vectors import VectorTally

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
    """A logged value, reduced over all ranks."""

    value: float
    route: Route


@dataclass(slots=True)
class Tally:
    """The running sum, or extreme, of what was logged under one name."""

    reduction: str
    route: Route
    stamp: int = 0
    """Which batch a step value is from, so that a rank's older value is not mixed with another's newer one."""
    total: float = 0.0
    weight: float = 0.0
    waiting: list[tuple[Any, Any]] = field(default_factory=list)

    def fold(self) -> None:
        """Add the waiting values to the total. This waits for their device."""
        for value, weight in self.waiting:
            if weight := float(weight):  # the value of no samples may be 0/0
                self.add(float(value) * weight if self.reduction == "mean" else float(value), weight)
        self.waiting.clear()

    def add(self, total: float, weight: float) -> None:
        """Add a `total` that stands for `weight` samples."""
        if self.reduction in ("mean", "sum") or not self.weight or math.isnan(total):
            self.total += total
        else:
            self.total = (max if self.reduction == "max" else min)(self.total, total)
        self.weight += weight

    def folded(self) -> "Tally":
        """A copy with no values waiting."""
        self.fold()
        return replace(self, waiting=[])


@dataclass
class RunningLogs:
    """What one share has logged so far in an epoch, as a checkpoint holds it."""

    steps: dict[str, Tally]
    epoch: dict[str, Tally]
    objects: dict[str, tuple[str, Route | None]]
    stamp: int
    metrics: dict[str, dict[str, Any]]
    """The state of each torchmetrics object, by its path in the model."""


def _export(tallies: dict[str, Tally]) -> dict[str, Any]:
    """Tallies as tuples of numbers and strings, which are quick to send."""
    for tally in tallies.values():
        tally.fold()
    return {name: (t.reduction, tuple(t.route), t.stamp, t.total, t.weight) for name, t in tallies.items()}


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


def _differing_means(names: Iterable[str], exports: Sequence[dict[str, Any]]) -> dict[str, list[float | None]]:
    """Each share's mean of those `names` on which the shares disagree. None for a share that did not log it."""
    differing = {}
    for name in names:
        found = [export.get(name) for export in exports]
        values = [own[3] / own[4] if own and own[0] == "mean" and own[4] else None for own in found]
        if len({f"{value:.6g}" if value is not None else None for value in values}) > 1:
            differing[name] = values
    return differing


def _equal_sums(names: Iterable[str], exports: Sequence[dict[str, Any]]) -> set[str]:
    """The `names` under which every share, of two or more, has logged the same non-zero sum."""
    found = {name: [export.get(name) for export in exports] for name in names if len(exports) > 1}
    sums = {name: {own[3] if own and own[0] == "sum" else 0 for own in found[name]} for name in found}
    return {name for name, values in sums.items() if len(values) == 1 and 0 not in values}


class Aggregator:
    """Adds up the logged values of training, or of one evaluation.

    Args:
        context: Holds the queues that `self.log` fills.
        world: The ranks to reduce over.
        model: Holds the torchmetrics objects.
        training: Whether a value logged in a batch is by default a step value, and not an epoch value.
    """

    def __init__(self, context: StepContext, world: World, model: nn.Module, training: bool) -> None:
        self.context, self.world, self.model, self.training = context, world, model, training
        self.steps: dict[str, Tally] = {}
        self.epoch: dict[str, Tally] = {}
        self.objects: dict[str, tuple[str, Route | None]] = {}
        """torchmetrics objects that are logged: name -> attribute path, and the route of any epoch value."""
        self.computed: dict[str, Reduced] = {}
        self.samples: int | None = None
        """The size of this rank's share of the batch, which is the weight of what hooks log. None between batches."""
        self.loader: int | None = None
        self.stamp = 0
        self.reduced_stamp = 0
        """The `stamp` at the latest `reduce_step`."""
        self.unreduced: set[str] = set()
        """The names that have been logged between batches since the latest `reduce_epoch`."""
        self.by_share: dict[str, list[float | None]] = {}
        """For means logged between batches on which the shares disagreed: each share's own value."""
        self.summed_alike: set[str] = set()
        """The names of the sums logged between batches that were the same in all shares."""
        self.loaders_of: dict[str, set[int | None]] = {}
        """The loaders in whose batches each name was logged. None stands for a hook outside them."""
        self._held: dict[int, dict[str, Tally]] = {}
        self._plans: dict[tuple[Any, ...], list[tuple[bool, str, str, Route]]] = {}
        self._vectors: dict[tuple[str, int | None], VectorTally] = {}

    def begin_loader(self, loader: int | None) -> None:
        """Go on to the loader with the index `loader`. A metric whose name has no index in it goes on counting."""
        self.loader = loader
        self.computed = {name: value for name, value in self.computed.items() if value.route.loader is not None}

    def begin_batch(self, samples: int) -> None:
        """Start a batch of which this rank has `samples`."""
        self.samples = samples
        self.stamp += 1

    def take(self) -> list[list[tuple[Any, ...]]]:
        """Empty the queues, and return what they held, for `record`."""
        taken = [queue.copy() for queue in self.context.queues]
        self.discard()
        return taken

    def discard(self) -> None:
        """Empty the queues."""
        for queue in self.context.queues:
            queue.clear()

    def collect(self) -> None:
        """Take in what hooks have logged. Whatever is logged during a step waits for the step's end."""
        if self.context.queues[0] and not self.context.in_step:
            self.record(self.take(), [1 if self.samples is None else self.samples])

    def record(self, queues: Sequence[Sequence[tuple[Any, ...]]], sizes: Sequence[int]) -> None:
        """Add up the entries of `queues`, each weighted by its replica's samples in `sizes`."""
        for queue, size in zip(queues, sizes, strict=False):
            for name, value, weight, options in queue if size else ():
                key = (name, options, self.samples is None, self.loader)
                plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(name, *options))
                for by_step, full_name, reduction, route in plan:
                    if self.samples is None:
                        self.unreduced.add(full_name)
                    if type(value) is not tuple:
                        self._add(by_step, full_name, reduction, route, value, size if weight is None else weight)
                        continue
                    self._add_object(full_name, None if by_step else route, value[0])
                    if by_step and value[1] is not None:
                        self._add(True, full_name, "mean", route, value[1].detach(), size)

    def record_means(self, names: Sequence[str], values: Tensor, weights: Any) -> None:
        """Add a batch's `values` under their `names`, by step and epoch, with one weight or `weights` for each."""
        options = (False, None, self.training, True, "mean", True)
        if len(names) == 1:
            return self.record([[(names[0], values, weights, options)]], [1])
        if (key := (names[0], self.loader)) not in self._vectors:
            self._vectors[key] = VectorTally([self._plan(name, *options) for name in names])
        return self._vectors[key].add(values, weights, self.stamp)

    def spill(self) -> None:
        """Move what `record_means` holds into `steps` and `epoch`. This waits for the device."""
        for vector in self._vectors.values():
            with self.world.heartbeat.waiting_for_device:
                latest, everything = vector.take()
            for plan, of_step, of_epoch in zip(vector.plans, latest, everything, strict=False):
                for by_step, name, reduction, route in plan:
                    if by_step:
                        self.steps[name] = Tally(reduction, route, vector.stamp, *of_step)
                    else:
                        self.epoch.setdefault(name, Tally(reduction, route)).add(*of_epoch)

    def own_epoch_means(self, names: Iterable[str]) -> dict[str, float]:
        """This rank's means so far, for those `names` that have any."""
        self.spill()
        tallies = {name: self.epoch[name].folded() for name in names if name in self.epoch}
        return {name: own.total / own.weight for name, own in tallies.items() if own.weight}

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
        plan = [(level, name + fork * forked + suffix, reduction, route) for level, fork in levels]
        self.loaders_of.setdefault(plan[-1][1], set()).add(self.loader if in_batch else None)
        return plan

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
            with self.world.heartbeat.waiting_for_device:
                tally.fold()

    def _add_object(self, name: str, route: Route | None, metric: Any) -> None:
        if name not in self.objects:
            paths = [path for path, own in torchmetrics_compat.named_metrics(self.model).items() if own is metric]
            if not paths:
                raise ConfigError(
                    f"`self.log({name!r})` got a metric that is not a submodule of the model, so other ranks cannot "
                    "find it. Assign it to an attribute in `__init__` (several go in an `nn.ModuleDict`)."
                )
            self.objects[name] = paths[0], route

    def reduce_step(self) -> dict[str, Reduced]:
        """A collective: the newest value of each name that is logged by step."""
        self.reduced_stamp = self.stamp
        own = self._read(self.steps)
        own = own if self.world.mesh.leads_share else {}
        total = self.world.reduce(own, lambda exports: _export(_combine(exports)), "the logging of a step")
        return _values(_combine([total]))

    def hold_step(self, step: int) -> None:
        """Set the values that are logged by step aside, as those of `step`, for `reduce_held`."""
        if self.steps:
            self._held[step], self.steps = self.steps, {}

    def reduce_held(self) -> dict[int, dict[str, Reduced]]:
        """A collective: reduce the values that any share has set aside with `hold_step`, in step order."""
        own, self._held = {step: self._read(tallies) for step, tallies in self._held.items()}, {}
        shares = self.world.gather_shares(own, "the logging of a step")
        steps = sorted({step for share in shares for step in share})
        return {step: _values(_combine(share.get(step, {}) for share in shares)) for step in steps}

    def _read(self, tallies: dict[str, Tally]) -> dict[str, Any]:
        self.spill()
        with self.world.heartbeat.waiting_for_device:
            return _export(tallies)

    def reduce_epoch(self) -> dict[str, Reduced]:
        """A collective: the epoch's values so far."""
        exports = self.world.gather_shares(
            (self._read(self.epoch), self.objects, self.unreduced), "the logging of an epoch"
        )
        tallies = [own for own, _, _ in exports]
        for _, objects, names in exports:
            self.objects = objects | self.objects
            self.by_share |= _differing_means(names, tallies)
            self.summed_alike |= _equal_sums(names, tallies)
        self.unreduced = set()
        for name in sorted(self.objects.keys() - self.computed.keys()):
            path, route = self.objects[name]
            if route is None:
                continue
            value = torchmetrics_compat.compute(self.model.get_submodule(path))  # type: ignore[arg-type]
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise ConfigError(
                    f"The metric logged as {name!r} computes several values. Log each in an epoch-end hook."
                )
            self.computed[name] = Reduced(value.item(), route)
        return _values(_combine(tallies for tallies, _, _ in exports)) | self.computed

    def pending(self) -> set[str]:
        """The names whose newest value has not been reduced yet."""
        self.spill()
        names = {entry[0] for queue in self.context.queues for entry in queue if self._shows_at_once(entry[3][2])}
        for name, tally in self.steps.items():
            if tally.stamp > self.reduced_stamp:
                names |= {name, tally.route.alias or name}
        return names | self.unreduced

    def _shows_at_once(self, on_step: bool | None) -> bool:
        return self.samples is None or (self.training if on_step is None else on_step)

    def end_epoch(self) -> None:
        """Forget all values, and reset the torchmetrics objects that were logged."""
        for path, _ in self.objects.values():
            self.model.get_submodule(path).reset()  # type: ignore[operator]
        self.steps, self.epoch, self.objects, self.computed = {}, {}, {}, {}
        for vector in self._vectors.values():
            vector.take()

    def state(self) -> RunningLogs:
        """This rank's running values."""
        self.spill()
        metrics = torchmetrics_compat.named_metrics(self.model)
        return RunningLogs(
            steps={name: tally.folded() for name, tally in self.steps.items()},
            epoch={name: tally.folded() for name, tally in self.epoch.items()},
            objects=dict(self.objects),
            stamp=self.stamp,
            metrics={path: torchmetrics_compat.state_of(own) for path, own in metrics.items() if own.update_called},
        )

    def load_states(self, states: Sequence[RunningLogs], common: Container[str] = ()) -> None:
        """Take over the `states` of all shares, saved at any world size. Each goes to exactly one share.

        The names in `common` are those of epoch values that every share has in full.
        """
        own = states[self.world.mesh.data_rank :: self.world.mesh.data_size]
        self.steps = _combine(_export(state.steps) for state in own)
        self.epoch = _combine(_export(state.epoch) for state in own)
        self.epoch |= {name: tally.folded() for name, tally in states[0].epoch.items() if name in common}
        self.objects = {name: entry for state in states for name, entry in state.objects.items()}
        self.stamp = states[0].stamp
        for path, metric in torchmetrics_compat.named_metrics(self.model).items():
            if saved := [state.metrics[path] for state in own if path in state.metrics]:
                torchmetrics_compat.load_state(metric, torchmetrics_compat.merged(metric, saved))
            else:
                metric.reset()


def _values(tallies: dict[str, Tally]) -> dict[str, Reduced]:
    return {
        name: Reduced(tally.total / tally.weight if tally.reduction == "mean" else tally.total, tally.route)
        for name, tally in tallies.items()
    }

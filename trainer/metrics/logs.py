"""A run's logging as a whole: which aggregator takes `self.log` now, and where its results go."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from instep.core.context import StepContext
from instep.core.hooks import Hooks
from instep.strategies.distributed.world import World
from instep.strategies.own_code import mentions
from instep.strategies.watchdog.heartbeat import Phase

from .aggregator import Aggregator, Reduced
from .stale import StaleMetrics
from .writer import Loggers, Results, Writer


class Logs:
    """Connects the queue of `self.log` in `context` to the Trainer's `results` and `loggers`."""

    def __init__(self, context: StepContext, world: World, model: nn.Module, results: Results, loggers: Loggers):
        self.context = context
        self.results = results
        self.writer = Writer(results, loggers if world.rank == 0 else list)
        self.training = self._current = Aggregator(context, world, model, training=True)
        self.read_in_batch = False
        """Whether the user's code has read `callback_metrics` during a training batch."""
        self._world = world
        self._model = model
        self._named: set[str] = set()

    def collect(self) -> None:
        """Take in what hooks have logged."""
        self._current.collect()

    @contextmanager
    def evaluation(self) -> Iterator[Aggregator]:
        """Send logged values to a new aggregator, so that an evaluation's do not mix with those of training."""
        previous = self._current
        self.context.gathers = 0
        self._current = Aggregator(self.context, self._world, self._model, training=False)
        try:
            yield self._current
        finally:
            self._current = previous

    def reduce_step(self) -> dict[str, Reduced]:
        """A collective: reduce the latest training step's values, and show them in `results`."""
        self._world.heartbeat.enter(Phase.LOGGING)
        reduced = self.training.reduce_step()
        self.results.show(reduced)
        return reduced

    def call_epoch_end(self, hooks: Hooks, name: str) -> dict[str, Reduced]:
        """A collective: run the `hooks` with this `name`. Returns the epoch's values, or nothing if there are none.

        What they log is reduced after them, and before each one that names `callback_metrics`.
        """
        groups: list[list[Any]] = []
        for hook in hooks.of(name):
            groups += [[]] if not groups or mentions(hook, "callback_metrics") else []
            groups[-1].append(hook)
        counts = set(self._world.gather(len(groups), "the end of an epoch"))
        reduced: dict[str, Reduced] = {}
        for group in groups if len(counts) == 1 else [hooks.of(name)]:
            hooks.run(group)
            self.results.show(reduced := self._current.reduce_epoch())
        self._warn_of_shares()
        self._warn_of_totals()
        return reduced

    def _warn_of_shares(self) -> None:
        by_share, self._current.by_share = self._current.by_share, {}
        may_be_whole = self._current is self.training or self.context.gathers > 0
        for name, values in by_share.items():
            own = [value for value in values if value is not None]
            if len({f"{value:.6g}" for value in own}) > 1:
                shown = ", ".join(f"{value:.4g}" for value in own[:4])
                problem = f"differs between the ranks ({shown}), so the result is a mean of per-rank scores"
            elif not may_be_whole:
                problem = "comes from only some of the ranks, and nothing was gathered for it"
            else:
                continue
            if name not in self._named and self._world.rank == 0:
                self._named.add(name)
                warnings.warn(
                    f"`{name}` is logged outside a batch and {problem}. A rank sees only its share of the data. For "
                    "the score of all of it, join the shares first with `self.all_gather` or `self.gather_objects`, "
                    "or use torchmetrics.",
                    stacklevel=1,
                )

    def _warn_of_totals(self) -> None:
        alike, self._current.summed_alike = self._current.summed_alike, set()
        for name in sorted(alike - self._named) if self.context.gathers and self._world.rank == 0 else ():
            self._named.add(name)
            warnings.warn(
                f"`{name}` is logged with reduce_fx='sum' after a gather, and is the same on all ranks. `self.log` "
                "always adds up the ranks' values, so if this is the total already, leave out `reduce_fx`.",
                stacklevel=1,
            )

    def catch_up(self) -> None:
        """Update `results` with all that has been logged. It does nothing on several ranks, as it would communicate."""
        current = self._current
        if self._world.size == 1:
            current.collect()
            current.spill()
            if current.steps and current.samples is not None:
                self.results.show(current.reduce_step(), of_evaluation_step=current is not self.training)
            if current.unreduced:
                self.results.show(current.reduce_epoch())

    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest values that are known without asking other ranks. Reading one that is out of date gives a warning.

        A read during a training batch is noted in `read_in_batch`. The fit loop then reduces after every batch.
        """
        current = self._current
        self.read_in_batch |= current.samples is not None and current is self.training
        self.catch_up()
        pending = current.pending()
        return StaleMetrics(self.results.callback, pending, self._named) if pending else self.results.callback

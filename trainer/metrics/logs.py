"""A run's logging as a whole: which aggregator takes `self.log` now, and where its results go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from instep.core.context import StepContext
from instep.strategies.distributed.world import World
from instep.strategies.watchdog.heartbeat import Phase

from .aggregator import Aggregator, Reduced
from .writer import Results, Writer


class Logs:
    """Connects the queue of `self.log` in `context` to the Trainer's `results` and `loggers`."""

    def __init__(self, context: StepContext, world: World, model: nn.Module, results: Results, loggers: Sequence[Any]):
        self.context = context
        self.results = results
        self.writer = Writer(results, loggers if world.rank == 0 else [])
        self.training = self._current = Aggregator(context, world, model, training=True)
        self.read_in_batch = False
        """Whether the user's code has read `callback_metrics` during a training batch."""
        self._world = world
        self._model = model

    def collect(self) -> None:
        """Take in what hooks have logged."""
        self._current.collect()

    @contextmanager
    def evaluation(self) -> Iterator[Aggregator]:
        """Send logged values to a new aggregator, so that an evaluation's do not mix with those of training."""
        previous = self._current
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

    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest values that are known without asking other ranks.

        A read during a training batch is noted in `read_in_batch`. The fit loop then reduces after every batch.
        """
        if self.training.samples is not None and self._current is self.training:
            self.read_in_batch = True
            if self._world.size == 1:
                self.results.show(self.training.reduce_step())
        return self.results.callback

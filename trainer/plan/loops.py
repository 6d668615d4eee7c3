"""The real loops, made to run the batches that they are given."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from instep.data.share import Share
from instep.loops.evaluate import EvaluationLoop
from instep.loops.fit import FitLoop
from instep.loops.predict import PredictionLoop
from instep.step.statistics.gather_cache import GatherCache

from . import fake_compat


class Updates(FitLoop):
    """A fit loop that runs one window at a time."""

    def begin(self) -> None:
        """Run the hooks that come before the first batch."""
        self.hooks.call("on_fit_start")
        self.hooks.follow_callbacks()
        self._begin_training()
        self._begin_epoch()

    def update(self, window: list[Share], part: float) -> None:
        """Run `window`, each of whose shares is this `part` of a whole one."""
        self.status.enter("train")
        self._counters.done = True
        with _gathering_all(part):
            update = self.step.run(window, ("step", 0), self)
        self.logs.training.collect()
        self.progress.step += 1
        self.end_batch(window[-1], update.outputs, ends_window=True)


def _gathering_all(part: float) -> AbstractContextManager[None]:
    """A context in which `all_gather` also gives rows for the micro-batches that are not run."""
    join = GatherCache.join

    def join_all(cache: GatherCache, offers: Sequence[list[Any]]) -> None:
        join(cache, offers)
        for gather in [own for gathers in cache.gathers.values() for own in gathers if len(own.rows)]:
            gather.rows = gather.rows[torch.arange(round(len(gather.rows) / part)) % len(gather.rows)]

    return fake_compat.replaced(GatherCache, "join", join_all)


class Given(EvaluationLoop):
    """An evaluation loop over the `given` shares, without the hooks at its end."""

    given: list[list[Share]]
    """The shares for each loader."""

    def _shares(self, *_: Any, **__: Any) -> Iterator[Share]:
        self._counters.done = True
        yield from self.given.pop(0)

    def _close(self, reduced: Any, aggregator: Any) -> Any:
        aggregator.end_epoch()
        return {}


class GivenPredictions(Given, PredictionLoop):
    """A prediction loop over the `given` shares."""

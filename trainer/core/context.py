"""What the user's code can reach during a run: the log queue, and statistics across a batch's shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from instep.strategies.distributed.thread_group import this_thread

CONTEXT = "_instep_context"
"""The attribute under which modules and constraints hold the context."""

Weight = Tensor | int | None
"""What a mean is over: one weight, or one for each entry. None stands for the update's samples."""

Measured = tuple[str, Tensor, Weight]
"""A constraint's name, and the mean that it took, with its weight."""


class Statistics(Protocol):
    """Sums and gathers over samples that the running forward pass does not hold. See `BatchStatistics`."""

    def samples(self) -> Tensor: ...
    def total(self, vector: Tensor, label: str) -> Tensor: ...
    def batch_total(self, vector: Tensor) -> Tensor: ...
    def gather(self, rows: Tensor) -> Tensor: ...


class StepContext:
    """Ties `self.log`, `self.global_mean` and constraints to the running step of `replicas` replicas.

    It holds only lists and flags, so that code which uses it compiles with the step.
    """

    def __init__(self, replicas: int) -> None:
        self.queues: list[list[tuple[Any, ...]]] = [[] for _ in range(replicas)]
        """What each replica has logged, and the aggregator has not yet taken."""
        self.threaded = replicas > 1
        self.in_step = False
        self.rows: Sequence[range] = ()
        """For each replica in the running step, the places of its samples among all those of the update."""
        self.statistics: Statistics | None = None
        """Set during a step that sees only part of its update's samples."""
        self.means: list[Measured] = []
        """The means that constraints took, in a step that sees all of its update's samples."""
        self.gathers = 0
        """How many gathers the user's code has made, in steps or hooks. `CounterCheck` reads it."""
        self.said_it_concatenates = False
        """Whether a plain LightningModule has been told that `all_gather` adds no dimension."""

    def log(self, entry: tuple[Any, ...]) -> None:
        """Queue an `entry` of name, value, weight and options for the calling replica."""
        self.queues[this_thread.index if self.threaded else 0].append(entry)

    def lists(self) -> list[list[Any]]:
        """The lists in which a step leaves tensors: the log queues and `means`."""
        return [*self.queues, self.means]

    @contextmanager
    def trial(self, statistics: Statistics | None = None) -> Iterator[None]:
        """A context for a step that this rank tries alone, with no collectives but `statistics`. Logs are dropped."""
        before, logged = dict(vars(self)), [len(queue) for queue in self.queues]
        self.in_step, self.statistics, self.means = True, statistics, []
        try:
            yield
        finally:
            vars(self).update(before)
            for queue, length in zip(self.queues, logged, strict=True):
                del queue[length:]

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """A context for code that activation checkpointing repeats. Its logs and means are dropped as duplicates."""
        in_step, lengths = self.in_step, [len(own) for own in self.lists()]
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = in_step
            for own, length in zip(self.lists(), lengths, strict=True):
                del own[length:]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of a module takes no part in the run

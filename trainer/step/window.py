"""The forward passes of a window: the batches that make one update, or the one batch of an evaluation step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from instep.core.rng import Key
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.strategies.distributed.host_channel import Message
from instep.strategies.errors import ConfigError
from instep.strategies.schedule import Schedule

from .micro_batches import MicroBatch, MicroBatcher
from .outputs import Pass
from .placed_model import PlacedModel
from .snapshot import Snapshot
from .statistics.batch_statistics import BatchStatistics
from .statistics.collectives import FIRST_PASS, SAME_CALLS


@dataclass(kw_only=True, eq=False)
class Window:
    """Runs each of a window's batches through one of the model's steps, a micro-batch at a time.

        window.begin(shares, key)
        for micro_batch in window.micro_batches(number):
            window.forward(micro_batch)

    Around those calls it keeps the ranks' batch statistics in step, and records what the step logged.
    """

    model: PlacedModel
    step: str
    """The name of the model's method."""
    batcher: MicroBatcher
    schedule: Schedule
    aggregator: Aggregator
    loader_index: int | None = None
    """Passed to the step, if there are several loaders."""
    reads_losses: bool = False
    """True under automatic optimisation, where the step returns a loss for us to weigh."""
    always_meets: bool = False
    """Whether the ranks exchange a message after every batch, even before any has used a batch statistic."""

    def __post_init__(self) -> None:
        self.world = self.model.strategy.world
        self.statistics = BatchStatistics(self.world)
        self.collectives = self.statistics.collectives
        self._passes: list[Pass] = []
        self._first_batch = True
        self._muted = False

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        """Start a window, in which this rank has `shares`. All noise in its passes depends on `key`."""
        batcher = self.batcher
        self.shares = shares
        self.key = key
        self.samples = sum([sum(share.sizes) for share in shares])
        """Of the whole window, on all ranks."""
        self.weight = 0.0
        """Of this rank's passes so far."""
        self._in_micro_batches = batcher.size is not None and any(batcher.count(max(s.sizes)) > 1 for s in shares)
        several_passes = self._in_micro_batches or len(shares) > 1
        self._sees_a_part = several_passes or self.world.size > 1 or len(batcher.devices) > 1
        self.statistics.begin_window(several_passes)
        self.model.context.means.clear()

    def rewind(self) -> None:
        """Start the same window again."""
        self.begin(self.shares, self.key)

    @property
    def means(self) -> list[tuple[str, Tensor]]:
        """The global means that the window's constraints took."""
        return self.statistics.means if self._sees_a_part else self.model.context.means

    def micro_batches(self, number: int) -> Iterator[MicroBatch]:
        """The micro-batches of the window's batch `number`. Call `forward` on each before asking for the next."""
        context, statistics = self.model.context, self.statistics
        context.statistics = statistics if self._sees_a_part else None
        self._passes = []
        if number == 0 and statistics.several_passes and statistics.expects_means:
            self._first_pass(0)
        uneven = 0 in self.shares[number].sizes
        self.collectives.begin(expected=self._first_batch or self.always_meets or self.batcher.automatic or uneven)
        self._first_batch = False
        for micro_batch in self._cut(number):
            snapshot = Snapshot(self.model.module) if micro_batch.dummy else None
            yield micro_batch
            if snapshot is not None:
                snapshot.restore()
        context.statistics = None
        if self.batcher.automatic:  # nothing is recorded until no rank can still run out of memory
            self.collectives.end_backward(always=True)
        for result in () if self._muted else self._passes:
            self.aggregator.record(result.logs, result.sizes)

    def forward(self, micro_batch: MicroBatch) -> Pass:
        """Run the step on `micro_batch`, on all of this rank's replicas."""
        model, statistics = self.model, self.statistics
        index = self.shares[micro_batch.number].index
        snapshot = Snapshot(model.module) if statistics.may_need_two_passes and not self.weight else None
        parts = self.batcher.spread(micro_batch)
        model.context.rows = [range(part.start, part.start + part.rows[0]) for part in parts]
        result = Pass(micro_batch, list(map(len, model.context.rows)), [])
        if self._sees_a_part:
            statistics.begin_pass(micro_batch, result.sizes, self._in_micro_batches)

        calls = [model.arguments(self.step, part.batch, index, self.loader_index) for part in parts]
        with model.in_step((*self.key, index, self.world.mesh.data_rank, micro_batch.position)):
            result.outputs = model.strategy.run_forward(model.wrapped, self.step, calls)

        result.logs = self.aggregator.take()
        if self.reads_losses:
            result.read_loss(model.device)
        if self._sees_a_part:
            statistics.end_pass(result.weights)
        if statistics.needs_two_passes:  # its mean needs every micro-batch: discard this pass, and run it again
            del result
            self._switch_to_two_passes(snapshot, micro_batch.number)
            return self.forward(micro_batch)
        if not statistics.in_first_pass:
            self._keep(result)
        return result

    def take_passes(self) -> list[Pass]:
        """Hand over the passes of the latest batch that had samples."""
        passes, self._passes = self._passes, []
        return passes

    def discard(self) -> None:
        """Drop all that the current batch's passes hold, and free their memory."""
        for result in self.take_passes():
            result.outputs, result.loss = [], None
        self.aggregator.discard()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A context for passes that are run again: they log nothing, and their side effects are undone."""
        snapshot, was_muted = Snapshot(self.model.module), self._muted
        self._muted = True
        try:
            yield
        finally:
            self._muted = was_muted
            snapshot.restore()

    def _cut(self, number: int) -> list[MicroBatch]:
        share = self.shares[number]
        earlier = sum([sum(own.sizes) for own in self.shares[:number]]) if number else 0
        start = earlier + sum(share.sizes[: self.world.mesh.data_rank])
        return self.batcher.cut(share, self.loader_index or 0, number, start, self.schedule)

    def _keep(self, result: Pass) -> None:
        micro_batch = result.micro_batch
        self.weight += result.weight
        if micro_batch.rows and not micro_batch.dummy:
            self._passes.append(result)
        if micro_batch.last:
            self.collectives.end_forward(any(result.weights), lambda: self._first_pass(micro_batch.number))

    def _switch_to_two_passes(self, snapshot: Snapshot | None, number: int) -> None:
        if snapshot is None:
            raise ConfigError(f"A pass took a mean that the update's earlier passes did not. {SAME_CALLS}")
        snapshot.restore()
        self.collectives.round(Message(FIRST_PASS))  # calls in the ranks that have no samples
        self._first_pass(number)

    def _first_pass(self, start: int) -> None:
        """Run the window from its batch `start` without gradients, to collect the sums of its means. See `TwoPass`."""
        if self.weight:
            raise ConfigError(f"Another rank took a mean that this update's earlier passes did not. {SAME_CALLS}")
        with self.statistics.first_pass(), self.muted(), torch.no_grad():
            for number in range(start, len(self.shares)):
                self.collectives.begin(expected=True)
                for micro_batch in self._cut(number):
                    self.forward(micro_batch)
                self.collectives.end_forward(has_loss=False)
        self.collectives.begin(expected=True)

"""The forward passes of a window: the batches that make one update, or the one batch of an evaluation step."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from instep.core.context import Measured
from instep.core.rng import Key
from instep.core.seeder import Seeder
from instep.data.merge import Merger
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.strategies.distributed.host_channel import Message
from instep.strategies.errors import ConfigError
from instep.strategies.schedule import Schedule, WithDummies

from .micro_batches import MicroBatch, MicroBatcher
from .noise.places import WindowNoise
from .noise.prober import NoisyPass
from .outputs import Pass, as_dict
from .parameter_writes import ParameterWrites
from .placed_model import PlacedModel
from .snapshot import Snapshot
from .statistics.batch_statistics import BatchStatistics
from .statistics.calls import FIRST_PASS, SAME_CALLS
from .statistics.two_pass import names_means, without_gradients
from .trial import try_other_size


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
    seeder: Seeder
    loader_index: int | None = None
    """Passed to the step, if there are several loaders."""
    reads_losses: bool = False
    """True under automatic optimisation, where the step returns a loss for us to weigh."""
    reads_weights: bool = True
    """Whether the key "weight" in the step's output says what its loss is a mean over."""
    always_meets: bool = False
    """Whether the ranks exchange a message after every batch, even before any has used a batch statistic."""
    noise: WindowNoise | None = None
    """Keys the passes' noise. None unless `exact_noise` is on."""

    def __post_init__(self) -> None:
        self.world = self.model.strategy.world
        self.statistics = BatchStatistics(self.world, self.model.device, self.model.one_graph)
        self.collectives = self.statistics.collectives
        self.writes = ParameterWrites(self.model.module, possible=self.step == "training_step")
        self.shares: Sequence[Share] = ()
        self._passes: list[Pass] = []
        self._merger = Merger()
        self._first_batch = True
        self._muted = False
        self._names_means: bool | None = None

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        """Start a window, in which this rank has `shares`. The keys of its passes' noise start with `key`."""
        batcher = self.batcher
        if self.shares is not shares:  # otherwise it is a rewind
            if self.shares:
                self.release(-1, needed_again=False)  # a loader's iterator may still hold it
            if self.noise is not None:
                self.noise.begin(shares, key)
        self.shares = shares
        self.key = key
        self._keys: dict[tuple[int, int], Key] = {}
        """Each pass's RNG key, kept so that a repeat has the same noise even if a hook has set a seed since."""
        self.samples = sum([sum(share.sizes) for share in shares])
        """The number of samples in the whole window, on all ranks."""
        self.weight = 0.0
        """The total loss weight of this rank's passes so far."""
        self._in_micro_batches = batcher.size is not None and any(batcher.count(max(s.sizes)) > 1 for s in shares)
        several_passes = self._in_micro_batches or len(shares) > 1
        self._sees_a_part = several_passes or self.world.size > 1 or len(batcher.devices) > 1
        self.statistics.begin_window(several_passes)
        self.model.context.means.clear()

    def rewind(self) -> None:
        """Start the same window again."""
        keys = self._keys
        self.begin(self.shares, self.key)
        self._keys = keys

    @property
    def means(self) -> list[Measured]:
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
        if self.shares[number].last or uneven:
            self._allow_for_own_collectives(self.shares[number].sizes)
        self.collectives.begin(expected=self._first_batch or self.always_meets or self.batcher.automatic or uneven)
        self._first_batch = False
        for micro_batch in self._cut(number):
            snapshot = Snapshot(self.model.module) if micro_batch.dummy else None
            yield micro_batch
            micro_batch.batch = None  # or the caller's variable would keep it on the device, beside the next
            if snapshot is not None:
                snapshot.restore()
        if self.reads_losses and statistics.two_pass and statistics.two_pass.cache.needs_third_pass(number):
            snapshot, statistics.in_third_pass = self.writes.snapshot(), True
            yield from self._cut(number)
            statistics.in_third_pass = False
            snapshot.restore()
        context.statistics = None
        if self.noise is not None:
            self.noise.end_batch()
        if self.batcher.automatic:  # nothing is recorded until no rank can still run out of memory
            self.collectives.end_backward(always=True)
        for result in () if self._muted else self._passes:
            self.aggregator.record(result.logs, result.sizes)

    def forward(self, micro_batch: MicroBatch) -> Pass:
        """Run the step on `micro_batch`, on all of this rank's replicas."""
        model, statistics = self.model, self.statistics
        share = self.shares[micro_batch.number]
        index = share.index
        may_repeat = statistics.may_need_two_passes and not self.weight and self._may_take_means()
        snapshot = self.writes.snapshot() if may_repeat else None
        parts = self.batcher.spread(micro_batch)
        if self.writes.written is None and parts:
            self.writes.watch()
        model.context.rows = [range(part.start, part.start + part.rows[0]) for part in parts]
        result = Pass(micro_batch, list(map(len, model.context.rows)), [])
        if self._sees_a_part:
            statistics.begin_pass(micro_batch, result.sizes, self._in_micro_batches, sum(share.sizes))

        calls = [model.arguments(self.step, part.batch, index, self.loader_index) for part in parts]
        key = self.seeder.pass_key(self.key, index, self.world.mesh.data_rank, micro_batch.position)
        key, noisy = self._keys.setdefault((index, micro_batch.position), key), None
        if self.noise is not None:
            counts = not (micro_batch.dummy or statistics.in_first_pass or statistics.in_third_pass)
            places = [self.noise.place_of(part, counts) for part in parts]
            shares, undo = [share] * len(parts), self.writes.snapshot
            noisy = NoisyPass(self.step, self.loader_index, calls, shares, places, key, self.schedule, undo)
            self.noise.exact.before(noisy)
        if statistics.gathers_again and parts:
            self.writes.watch_buffers()
        try:
            with model.in_step(key):
                result.outputs = model.strategy.run_forward(model.wrapped, self.step, calls)
        except Exception as error:
            if share.last and min(share.sizes) < max(share.sizes):
                error.add_note(
                    f"This is the loader's last batch, and the ranks have {list(share.sizes)} of its samples: instep "
                    "pads nothing. If the step needs equal or larger shares, give the loader drop_last=True."
                )
            raise

        if self.writes.watching and parts:
            self.writes.note(self.step, self._in_micro_batches)
        if self.writes.buffers:
            self.writes.note_buffers(self.step)
        result.logs = self.aggregator.take()
        if self.reads_losses:
            result.read_loss(model.device, self.reads_weights)
        if self._sees_a_part:
            statistics.end_pass(result.weights)
        if statistics.needs_two_passes:  # its mean needs every micro-batch: discard this pass, and run it again
            del result
            self._switch_to_two_passes(snapshot, micro_batch.number)
            return self.forward(micro_batch)
        if statistics.in_third_pass:
            result = Pass(micro_batch, result.sizes, [], loss=statistics.surrogate_loss(), is_surrogate=True)
        elif not statistics.in_first_pass:
            self._keep(result)
        if self.noise is not None and noisy is not None:
            self.noise.exact.after(noisy)
        return result

    def take_passes(self) -> list[Pass]:
        """Hand over the passes of the latest batch that had samples."""
        passes, self._passes = self._passes, []
        return passes

    def take_output(self) -> Any:
        """Hand over what the step would have returned for the latest batch's whole share."""
        passes = self.take_passes()
        outputs = [output for result in passes for output in result.outputs]
        if len(outputs) < 2:
            return next(iter(outputs), None)
        sizes = [size for result in passes for size in result.sizes]
        weights = [weight for result in passes for weight in result.weights]
        weighted = self.reads_losses and self.reads_weights
        share = self.shares[passes[0].micro_batch.number]

        def prepare(output: Any) -> Any:
            return as_dict(output, keeps_weight=not weighted) if self.reads_losses else output

        def trial() -> Any:
            if not self.schedule.ranks_run_alone:
                return None
            transfer, snapshot = self.batcher.transfer, self.writes.snapshot()
            return prepare(
                try_other_size(self.model, self.step, transfer, share, self.loader_index, sizes[0], snapshot)
            )

        merged = self._merger.merge([prepare(own) for own in outputs], sizes, weights or None, trial)
        if weighted and any(isinstance(own, Mapping) and "weight" in own for own in outputs):
            merged["weight"] = sum(weights)
        return merged

    def release(self, number: int, needed_again: bool) -> None:
        """Free the batch `number` on the device, unless it may be `needed_again` and hooks would then run twice."""
        if not (needed_again and self.batcher.transfer.has_hooks):
            self.batcher.transfer.release(self.shares[number])

    def discard(self) -> None:
        """Drop all that the current batch's passes hold, and free their memory."""
        for result in self.take_passes():
            result.outputs, result.loss = [], None
        self.aggregator.discard()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A context for passes that are run again: they log nothing, and their side effects are undone."""
        snapshot, was_muted = self.writes.snapshot(), self._muted
        self._muted = True
        try:
            yield
        finally:
            self._muted = was_muted
            snapshot.restore()

    def _allow_for_own_collectives(self, sizes: Sequence[int]) -> None:
        """Use dummy batches for uneven shares if the step calls torch.distributed, which an absent rank would hang."""
        if min(sizes) < max(sizes) and (function := self.model.own_collective):
            self.schedule = WithDummies() if self.schedule.ranks_run_alone else self.schedule
            warnings.warn(
                f"`{function}` calls torch.distributed itself, and the ranks have {list(sizes)} samples of a batch. A "
                "rank with none repeats another's, which count in such a call but not in the loss or the logs. "
                "`self.all_gather` and `self.global_mean` are exact for any shares.",
                stacklevel=1,
            )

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

    def _may_take_means(self) -> bool:
        """Whether this pass may take a mean and be run again, and so needs a slow snapshot. The first always may."""
        if self._names_means is None:
            self._names_means = names_means(self.model.module)
            return True
        return self._names_means

    def _switch_to_two_passes(self, snapshot: Snapshot | None, number: int) -> None:
        if self.weight or self.statistics.two_pass is not None:
            raise ConfigError(
                f"This micro-batch took a global mean or gathered, and earlier ones did not. {SAME_CALLS}"
            )
        if snapshot is not None:
            snapshot.restore()
        else:
            self._names_means = True
            warnings.warn(
                f"`{self.step}` has called `global_mean` or `all_gather` for the first time, through code that instep "
                "cannot see. This one pass is run again, and what it changed in the model, such as BatchNorm's "
                "statistics, counts twice.",
                stacklevel=1,
            )
        self.collectives.round(Message(FIRST_PASS))  # makes the ranks with no samples join the first pass
        self._first_pass(number)

    def _first_pass(self, start: int) -> None:
        """Run the window from its batch `start` without gradients, to collect the sums of its means. See `TwoPass`."""
        if self.weight:
            raise ConfigError(f"Another rank took a global mean, and earlier micro-batches here did not. {SAME_CALLS}")
        with self.statistics.first_pass(), self.muted(), without_gradients():
            for number in range(start, len(self.shares)):
                self.collectives.begin(expected=True)
                for micro_batch in self._cut(number):
                    self.forward(micro_batch)
                self.collectives.end_forward(has_loss=False)
                if number > start:
                    self.release(number, needed_again=True)
        self.collectives.begin(expected=True)

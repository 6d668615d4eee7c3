"""A window: the batches whose samples make one update, or the one batch of an evaluation step."""

import gc
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep.core.rng import Key
from instep.data.batches import merge
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.strategies.errors import ConfigError

from .micro_batches import MicroBatch, Runner, is_out_of_memory
from .snapshot import Snapshot
from .statistics.batch_statistics import BatchStatistics
from .statistics.collectives import OUT_OF_MEMORY, SAME_CALLS, Message, RetryInPieces
from .statistics.two_pass import TwoPass


@dataclass(slots=True)
class Pass:
    outputs: list[Any]
    sizes: list[int]
    dummy: bool = False
    weights: Sequence[float] = ()
    weight: float = 0.0
    loss: Tensor | None = None


class Window:
    """Runs each share through the model, in as many passes as it takes. `Update` adds the backward."""

    def __init__(self, runner: Runner, step: str, aggregator: Aggregator, loader: int | None = None) -> None:
        self.runner, self.step, self.aggregator, self.world = runner, step, aggregator, runner.world
        self.loader, self.extra = loader or 0, () if loader is None else (loader,)
        self.statistics = BatchStatistics(runner.world)
        self.collectives = self.statistics.collectives
        self.lockstep = runner.strategy.lockstep
        self.shares: Sequence[Share] = ()
        self.key: Key = ()
        self.fresh, self.muted = True, False

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        runner = self.runner
        self.shares, self.key = shares, key
        self.in_pieces = runner.micro is not None and any(runner.piece_count(max(s.sizes)) > 1 for s in shares)
        several = self.in_pieces or len(shares) > 1
        self.coupled = several or self.world.size > 1 or len(runner.devices) > 1
        self.statistics.begin_window(several)
        runner.context.means.clear()
        self.weight = 0.0

    @property
    def means(self) -> list[tuple[str, Tensor]]:
        """The global means that the window's constraints took."""
        return self.statistics.means if self.coupled else self.runner.context.means

    def run(self, number: int) -> list[Pass]:
        """Run the window's next share. With micro_batch_size='auto', all ranks start again if one runs out."""
        if not self.runner.retries:
            return self._run(number)
        snapshot, redo = Snapshot(self.runner.model), False
        while True:
            try:
                if redo:
                    self.restart(number)
                return self._run(number)
            except Exception as error:
                if is_out_of_memory(error):
                    with suppress(RetryInPieces):
                        self.collectives.round(Message(OUT_OF_MEMORY))
                elif not isinstance(error, RetryInPieces):
                    raise
                self.runner.halve(self.shares, error)
                traceback.clear_frames(error.__traceback__)
            redo = True
            snapshot.restore()
            self.aggregator.discard()
            self.world.resynchronise()
            gc.collect()
            warnings.warn(f"Out of memory: going on with micro-batches of {self.runner.micro}.", stacklevel=1)

    def restart(self, count: int) -> None:
        """Begin again, and run the first `count` shares without logging or counting them a second time."""
        self.begin(self.shares, self.key)
        with self.muting():
            for number in range(count):
                self._run(number)

    @contextmanager
    def muting(self) -> Iterator[None]:
        snapshot, was_muted, self.muted = Snapshot(self.runner.model), self.muted, True
        try:
            yield
        finally:
            self.muted = was_muted
            snapshot.restore()

    def _run(self, number: int) -> list[Pass]:
        share, statistics = self.shares[number], self.statistics
        self.runner.context.statistics = statistics if self.coupled else None
        if number == 0 and statistics.several_passes and statistics.expects_means:
            self._rehearse(0)
        self._open(share)
        pieces = self.runner.pieces(share, self.loader, self.lockstep)
        passes, logs = [], []
        for position, piece in enumerate(pieces or [None]):
            snapshot = Snapshot(self.runner.model) if piece and piece.dummy else None
            result = self._try_forward(number, position, piece)
            logs.append((self.aggregator.take(), result))
            last = position >= len(pieces) - 1
            self.settle(result, number, last)
            if snapshot is not None:
                snapshot.restore()
            elif piece is not None:
                passes.append(result)
        self.runner.context.statistics = None
        if self.runner.retries:
            self.collectives.end_backward(always=True)  # nothing is counted until every rank is through
        for queues, result in logs:
            if not self.muted and not result.dummy:
                self.aggregator.record(queues, result.sizes)
        return passes

    def _open(self, share: Share) -> None:
        self.collectives.begin(self.fresh or self.runner.retries or self.lockstep or 0 in share.sizes)
        self.fresh = False

    def settle(self, result: Pass, number: int, last: bool) -> None:
        """What follows a forward. `last` is true for a share's last piece."""
        if last:
            self.end_forward(number, has_loss=False)

    def end_forward(self, number: int, has_loss: bool) -> None:
        self.collectives.end_forward(has_loss, lambda: self._rehearse(number))

    def weigh(self, result: Pass) -> None:
        """Read the loss and its weight from a pass's outputs."""

    def _try_forward(self, number: int, position: int, piece: MicroBatch | None) -> Pass:
        """The first mean in a window of several passes turns the pass into a false start."""
        statistics = self.statistics
        tentative = statistics.several_passes and statistics.rehearsal is None and not self.weight
        snapshot = Snapshot(self.runner.model) if tentative else None
        result = self._forward(number, position, piece)
        if statistics.needs_rehearsal:
            if snapshot is None:
                raise ConfigError(f"A pass took a mean that the update's earlier passes did not. {SAME_CALLS}")
            del result
            snapshot.restore()
            self.aggregator.discard()
            self.collectives.round(Message("rehearse"))
            self._rehearse(number)
            result = self._forward(number, position, piece)
        self.weight += result.weight
        return result

    def _forward(self, number: int, position: int, piece: MicroBatch | None) -> Pass:
        runner, index = self.runner, self.shares[number].index
        parts = [] if piece is None else runner.spread(piece)
        result = Pass([], [size for _, size in parts], piece is not None and piece.dummy)
        if self.coupled:
            self.statistics.begin_pass((number, position), result.sizes, result.dummy, self.in_pieces)
        calls = [runner.arguments(self.step, batch, index, self.extra) for batch, _ in parts]
        result.outputs = runner.forward(self.step, calls, (*self.key, index, self.world.rank, position))
        self.weigh(result)
        if self.coupled:
            with_loss = [replica for replica, weight in enumerate(result.weights) if weight]
            self.statistics.end_pass(result.weight, with_loss)
        return result

    def _rehearse(self, start: int) -> None:
        statistics = self.statistics
        if self.weight:
            raise ConfigError(f"Another rank took a mean that this update's earlier passes did not. {SAME_CALLS}")
        statistics.rehearsal, statistics.rehearsing = TwoPass(self.collectives), True
        with self.muting(), torch.no_grad():
            for number in range(start, len(self.shares)):
                self.collectives.begin(expected=True)
                pieces = self.runner.pieces(self.shares[number], self.loader, self.lockstep)
                for position, piece in enumerate(pieces or [None]):
                    self._forward(number, position, piece)
                    self.aggregator.discard()
                self.collectives.end_forward(has_loss=False)
        statistics.conclude_rehearsal()
        self.collectives.begin(expected=True)


def merged_output(passes: Sequence[Pass]) -> Any:
    """What the step would have returned for the whole share."""
    outputs = [output for result in passes for output in result.outputs]
    sizes = [size for result in passes for size in result.sizes]
    weights = [weight for result in passes for weight in result.weights]
    return merge(outputs, sizes, weights or None)

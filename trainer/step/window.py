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

from instep.strategies.errors import ConfigError

from ..data.batches import merge
from ..data.share import Share
from ..metrics.logbook import Logbook
from ..seeding import Key
from .conversation import OUT_OF_MEMORY, SAME_CALLS, Message, RetryInPieces
from .coupling import Coupling
from .rehearsal import Rehearsal
from .runner import Piece, Runner, is_out_of_memory
from .snapshot import Snapshot


@dataclass(slots=True)
class Pass:
    outputs: list[Any]
    sizes: list[int]
    stand_in: bool = False
    weights: Sequence[float] = ()
    weight: float = 0.0
    loss: Tensor | None = None


class Window:
    """Runs each share through the model, in as many passes as it takes. `Update` adds the backward."""

    def __init__(self, runner: Runner, step: str, logbook: Logbook, loader: int | None = None) -> None:
        self.runner, self.step, self.logbook, self.world = runner, step, logbook, runner.world
        self.loader, self.extra = loader or 0, () if loader is None else (loader,)
        self.coupling = Coupling(runner.world)
        self.talk = self.coupling.talk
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
        self.coupling.begin_window(several)
        runner.context.means.clear()
        self.weight = 0.0

    @property
    def means(self) -> list[tuple[str, Tensor]]:
        """The global means that the window's constraints took."""
        return self.coupling.means if self.coupled else self.runner.context.means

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
                        self.talk.round(Message(OUT_OF_MEMORY))
                elif not isinstance(error, RetryInPieces):
                    raise
                self.runner.halve(self.shares, error)
                traceback.clear_frames(error.__traceback__)
            redo = True
            snapshot.restore()
            self.logbook.discard()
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
        share, coupling = self.shares[number], self.coupling
        self.runner.context.coupling = coupling if self.coupled else None
        if number == 0 and coupling.several_passes and coupling.expects_means:
            self._rehearse(0)
        self._open(share)
        pieces = self.runner.pieces(share, self.loader, self.lockstep)
        passes, logs = [], []
        for position, piece in enumerate(pieces or [None]):
            snapshot = Snapshot(self.runner.model) if piece and piece.stand_in else None
            result = self._try_forward(number, position, piece)
            logs.append((self.logbook.take(), result))
            last = position >= len(pieces) - 1
            self.settle(result, number, last)
            if snapshot is not None:
                snapshot.restore()
            elif piece is not None:
                passes.append(result)
        self.runner.context.coupling = None
        if self.runner.retries:
            self.talk.end_backward(always=True)  # nothing is counted until every rank is through
        for queues, result in logs:
            if not self.muted and not result.stand_in:
                self.logbook.record(queues, result.sizes)
        return passes

    def _open(self, share: Share) -> None:
        self.talk.begin(self.fresh or self.runner.retries or self.lockstep or 0 in share.sizes)
        self.fresh = False

    def settle(self, result: Pass, number: int, last: bool) -> None:
        """What follows a forward. `last` is true for a share's last piece."""
        if last:
            self.end_forward(number, has_loss=False)

    def end_forward(self, number: int, has_loss: bool) -> None:
        self.talk.end_forward(has_loss, lambda: self._rehearse(number))

    def weigh(self, result: Pass) -> None:
        """Read the loss and its weight from a pass's outputs."""

    def _try_forward(self, number: int, position: int, piece: Piece | None) -> Pass:
        """The first mean in a window of several passes turns the pass into a false start."""
        coupling = self.coupling
        tentative = coupling.several_passes and coupling.rehearsal is None and not self.weight
        snapshot = Snapshot(self.runner.model) if tentative else None
        result = self._forward(number, position, piece)
        if coupling.needs_rehearsal:
            if snapshot is None:
                raise ConfigError(f"A pass took a mean that the update's earlier passes did not. {SAME_CALLS}")
            del result
            snapshot.restore()
            self.logbook.discard()
            self.talk.round(Message("rehearse"))
            self._rehearse(number)
            result = self._forward(number, position, piece)
        self.weight += result.weight
        return result

    def _forward(self, number: int, position: int, piece: Piece | None) -> Pass:
        runner, index = self.runner, self.shares[number].index
        parts = [] if piece is None else runner.spread(piece)
        result = Pass([], [size for _, size in parts], piece is not None and piece.stand_in)
        if self.coupled:
            self.coupling.begin_pass((number, position), result.sizes, result.stand_in, self.in_pieces)
        calls = [runner.arguments(self.step, batch, index, self.extra) for batch, _ in parts]
        result.outputs = runner.forward(self.step, calls, (*self.key, index, self.world.rank, position))
        self.weigh(result)
        if self.coupled:
            with_loss = [replica for replica, weight in enumerate(result.weights) if weight]
            self.coupling.end_pass(result.weight, with_loss)
        return result

    def _rehearse(self, start: int) -> None:
        coupling = self.coupling
        if self.weight:
            raise ConfigError(f"Another rank took a mean that this update's earlier passes did not. {SAME_CALLS}")
        coupling.rehearsal, coupling.rehearsing = Rehearsal(self.talk), True
        with self.muting(), torch.no_grad():
            for number in range(start, len(self.shares)):
                self.talk.begin(expected=True)
                pieces = self.runner.pieces(self.shares[number], self.loader, self.lockstep)
                for position, piece in enumerate(pieces or [None]):
                    self._forward(number, position, piece)
                    self.logbook.discard()
                self.talk.end_forward(has_loss=False)
        coupling.conclude_rehearsal()
        self.talk.begin(expected=True)


def merged_output(passes: Sequence[Pass]) -> Any:
    """What the step would have returned for the whole share."""
    outputs = [output for result in passes for output in result.outputs]
    sizes = [size for result in passes for size in result.sizes]
    weights = [weight for result in passes for weight in result.weights]
    return merge(outputs, sizes, weights or None)

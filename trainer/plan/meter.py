"""Runs single updates and evaluations of a trial on fake devices, and reads their memory and traffic."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import current_thread
from typing import Any

import numpy as np

from instep.data.share import Share
from instep.facade.facade import Facade
from instep.runtime import make_loops
from instep.runtime.build import Parts
from instep.strategies.bundle import Bundle
from instep.strategies.own_code import at_own_line

from . import doubts, sizes
from .batches import Batches
from .fake_devices import FakeDevices
from .ledger import Memory
from .loops import Given, GivenPredictions
from .report import Estimate
from .sizes import bytes_in
from .state import TrainedState

_NOTABLE_GROWTH = 0.01
"""The growth in memory over an epoch, as a fraction of the peak, above which the plan warns."""
_USUAL_EPOCH = 1000


@dataclass(frozen=True)
class Measured:
    """The memory and traffic measured in one update or evaluation."""

    peak: Memory
    peak_of_rank: int
    sent: int


@dataclass(kw_only=True, eq=False)
class Meter:
    """Measures the step of one candidate, for any number of samples in a pass."""

    trainer: Facade
    parts: Parts
    devices: FakeDevices
    batches: Batches
    shares: dict[str, list[Share]]
    """The largest batches of each stage."""
    loop: Any
    """The fit loop. None in a plan of prediction."""
    state: TrainedState
    estimate: Estimate
    doubts: list[str]

    def __post_init__(self) -> None:
        self.ledger, self.replicas = self.devices.ledger, len(self.parts.batcher.devices)
        self._sent_at_steps: list[float] = []
        for bundle in [own for own in self.parts.model.wrapped.modules() if isinstance(own, Bundle)]:
            bundle.precision = partial(self._in_step, bundle.precision, current_thread())

    @contextmanager
    def _in_step(self, precision: Callable[[], AbstractContextManager[Any]], home: object) -> Iterator[None]:
        """Around each call of the user's step. Under `dp` it runs in other threads, which need the fake devices too."""
        self._sent_at_steps.append(self.ledger.sent)
        before = _drawn()
        with ExitStack() as stack:
            if current_thread() is not home:
                stack.enter_context(self.devices)
            with precision():
                yield
        if _drawn() != before:
            self.doubts.append(doubts.OF_DRAWS)

    def measure(self, samples: int, limits_evaluation: bool, watches_growth: bool = False) -> Measured:
        """Measure an update in passes of `samples`, and a validation batch, cut likewise if `limits_evaluation`."""
        run = self._watched if watches_growth else lambda _, measure: measure()
        if self.loop is None:
            self.parts.batcher.size = None if self.estimate.micro_batches == "refused" else samples
            return self._evaluation("predict", samples, at_least=samples)
        measured: Measured = run("train", partial(self.update, samples))
        if "val" in self.shares:
            most = samples * self.replicas if limits_evaluation else None
            self.parts.batcher.size = None
            try:
                validated = run("val", partial(self._evaluation, "val", most, at_least=0))
            except Exception as error:
                del self.shares["val"]
                self.doubts.append(f"Validation is left out, since it fails on fake tensors. {in_a_line(error)}")
                return measured
            peak = max(measured.peak, validated.peak, key=lambda own: own.total)
            return Measured(peak, max(measured.peak_of_rank, validated.peak_of_rank), measured.sent)
        return measured

    def _watched(self, stage: str, measure: Callable[[], Measured]) -> Measured:
        """Call `measure`, and once more if it leaves memory behind: that may happen only once, or with every batch."""
        batches, before, measured = self.batches.in_epoch(stage), self.ledger.live(), measure()
        least = _NOTABLE_GROWTH * measured.peak.total / (batches or _USUAL_EPOCH)
        if (after := self.ledger.live()) - before > least:
            measure()
            if (growth := self.ledger.live() - after) > least:
                total = None if batches is None else sizes.show(growth * batches)
                self.doubts.append(doubts.of_growth(stage, sizes.show(growth), total))
        return measured

    def update(self, samples: int, most_passes: int = 2) -> Measured:
        """Measure one update. Two passes stand for any number: the first, and one that adds to existing gradients."""
        (share,), each = self.shares["train"], samples * self.replicas
        refused = self.estimate.micro_batches == "refused"
        self.parts.batcher.size, cuts = (None, 1) if refused else (samples, -(-share.rows[0] // each))
        passes = cuts * self.trainer.accumulate_grad_batches
        rows = share.rows[0] if samples == self.estimate.share else each * min(cuts, most_passes)
        window = [self.batches.resized(share, rows) for _ in range(min(passes, most_passes) // min(cuts, most_passes))]
        self._sent_at_steps, before = [], self.ledger.sent
        self.ledger.restart()
        self.loop.update(window, part=min(1, rows / share.rows[0]) if cuts > 1 else 1)
        marks, sent = self._sent_at_steps, self.ledger.sent - before
        if passes > 2 and len(marks) > 1:
            between_calls = (marks[-1] - marks[0]) / (len(marks) - 1)  # a pass may call the step several times
            sent += (passes - 2) * between_calls * len(marks) / 2
        return self._measured(_not_run(share, rows) * (cuts > 1), sent, self.state.idle_bytes)

    def _evaluation(self, stage: str, most: int | None, at_least: int) -> Measured:
        shares, parts = self.shares[stage], make_loops.evaluation_parts(self.trainer, self.parts)
        given = [self.batches.resized(own, max(min(own.rows[0], most or own.rows[0]), at_least)) for own in shares]
        if stage == "predict":
            loop: Given = GivenPredictions(stage=stage, in_fit=False, folder=None, keeps_outputs=False, **parts)
            loop.given = [[replace(share, index=own) for own in range(self.replicas)] for share in given]
        else:
            loop = Given(stage="validation", in_fit=True, **parts)
            loop.given = [[share] for share in given]
        before = self.ledger.sent
        self.ledger.restart()
        loop.run()
        rest = max(_not_run(share, own.rows[0]) for share, own in zip(shares, given, strict=True))
        return self._measured(rest, self.ledger.sent - before)

    def _measured(self, rest: int, sent: float, gradients: int = 0) -> Measured:
        """What the ledger has seen, with the `rest` of the batch, and `gradients` that only later steps make."""
        self.state.label()
        peak = self.ledger.peak()
        peak = replace(peak, activations=peak.activations + rest, gradients=peak.gradients + gradients)
        return Measured(peak, self.ledger.peak(together=True).total + rest + gradients, round(sent))


def _not_run(share: Share, rows: int) -> int:
    """The bytes of `share` beyond so many `rows`. They go to the device all the same."""
    return bytes_in(share.batch) * max(share.rows[0] - rows, 0) // share.rows[0]


def _drawn() -> object:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(own).tolist() for own in state.values()]


def in_a_line(error: Exception) -> str:
    """The type of `error`, the user's line that raised it, and the first line of its message."""
    line = at_own_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{type(error).__name__}{line}: {str(error).partition(chr(10))[0]}"

"""One candidate: rank 0's real `build`, and then a few updates on fake devices."""

import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from threading import current_thread
from typing import Any

import numpy as np

from instep.checkpoints.registry import StateRegistry
from instep.data.share import Share
from instep.facade.facade import Facade
from instep.runtime import make_loops, validation
from instep.runtime.build import Parts
from instep.runtime.request import LOADER_STAGES, Request
from instep.runtime.worker import Job, Outcome
from instep.runtime.wrapping import Wrapping
from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies.bundle import Bundle
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import RankContext
from instep.strategies.own_code import at_own_line

from . import doubts, files, search, sizes
from .batches import Batches
from .fake_devices import FakeDevices
from .ledger import WEIGHTS, Memory
from .loops import Given, GivenPredictions, Updates
from .report import Estimate
from .sizes import bytes_in
from .state import TrainedState

_NOTABLE_GROWTH = 0.01
"""The growth in memory over an epoch, as a fraction of the peak, above which the plan warns."""
_USUAL_EPOCH = 1000


@dataclass(frozen=True)
class _Measured:
    """The memory and traffic measured in one update or evaluation."""

    peak: Memory
    peak_of_rank: int
    sent: int


class Trial(Job):
    """Fills in `estimate` for the `request` of `trainer`, on the fake `devices`. `budget` is a device's memory."""

    def __init__(
        self, trainer: Facade, request: Request, devices: FakeDevices, estimate: Estimate, budget: int | None
    ) -> None:
        super().__init__(trainer, request)
        self.devices, self.ledger, self.estimate, self.budget = devices, devices.ledger, estimate, budget
        self.notes: list[str] = []
        self.doubts: list[str] = []
        """Why a real run may take more."""
        self.kept_files: dict[str, None] = {}
        """The files that the user's code would have written or removed."""
        self.saves_frozen = True
        """Whether a checkpoint holds the frozen weights."""
        self._sent_at_steps: list[float] = []

    def __call__(self, rank: RankContext) -> Outcome:
        with self._installed(rank), ExitStack() as cleanup:
            return self._run(rank, StateRegistry(rank.world), Wrapping(self.model, self.trainer.strategy), cleanup)

    def _run_command(self, parts: Parts) -> Outcome:
        self.parts, self.replicas, command = parts, len(parts.batcher.devices), self.request.command
        self.ledger.label(chain(self.model.parameters(), self.model.buffers()), WEIGHTS)  # FSDP shows its shards now
        for bundle in [own for own in parts.model.wrapped.modules() if isinstance(own, Bundle)]:
            bundle.precision = partial(self._in_step, bundle.precision, current_thread())
        self.batches, stages = Batches(parts, self.devices, self.notes, self.doubts), LOADER_STAGES[command]
        self.shares = {stage: shares for stage in stages if (shares := self.batches.largest(stage))}
        if stages[0] not in self.shares:
            raise ConfigError(f"The {stages[0]} loader gave no batches, so there is nothing to plan.")
        self.loop: Any = make_loops.fit_loop(self.trainer, self.request, parts, Updates) if command == "fit" else None
        self.state = TrainedState(self.model, self.trainer.optimizers if self.loop else [], self.ledger, self.notes)
        with files.left_alone(self.kept_files), self.state.followed():
            self._try_steps(max(self.shares[stages[0]], key=lambda own: own.rows[0]))
        self.estimate.checkpoint = self.state.checkpoint_bytes(self.trainer.strategy, self.saves_frozen)
        return Outcome()

    def _try_steps(self, share: Share) -> None:
        try:
            if self.loop is not None:
                self.loop.begin()
            self.devices.in_steps = True
            self._estimate(share)
        except Exception as error:
            if isinstance(error, ConfigError) or self.trainer.strategy.explain(error) is not None:
                raise
            self.estimate.problem = _in_a_line(error)
        if self.estimate.problem is not None:
            self._estimate_without_step()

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

    def _estimate(self, share: Share) -> None:
        estimate, setting = self.estimate, self.parts.batcher.size
        estimate.share = whole = share.rows[0] if self.loop is None else -(-share.rows[0] // self.replicas)
        estimate.micro_batch = first = min(setting or whole, whole)
        estimate.micro_batches = self._micro_batches()
        can_cut = self._can_cut(share)
        if self.loop is not None:  # the optimisers' state, and DDP's buckets, come with the first update
            self._update(first, most_passes=1)
            if idle := self.state.update_idle():
                self.doubts.append(doubts.of_idle_weights(idle))
        measured = self._measure(first, limits_evaluation=setting is not None, watches_growth=True)
        estimate.memory, estimate.peak = measured.peak, measured.peak.total
        estimate.peak_of_rank, estimate.sent = measured.peak_of_rank, measured.sent
        if self.budget is None:
            return
        estimate.fits = measured.peak.total <= self.budget
        if not can_cut:
            return

        @cache
        def peak_at(samples: int) -> Memory:
            is_same = samples == first and (estimate.fits or setting is not None or "val" not in self.shares)
            return measured.peak if is_same else self._measure(samples, limits_evaluation=True).peak

        estimate.largest_micro_batch = search.largest_fitting(self._or_too_large(peak_at), first, self.budget)
        if not estimate.largest_micro_batch:
            estimate.least_peak = self._or_too_large(peak_at)(1).total

    def _or_too_large(self, peak_at: Callable[[int], Memory]) -> Callable[[int], Memory]:
        """Wrap `peak_at` so that a size at which the step fails counts as too large. BatchNorm needs two samples."""
        failures: list[int] = []

        def tried(samples: int) -> Memory:
            try:
                return peak_at(samples)
            except (RuntimeError, ValueError, AssertionError, IndexError) as error:
                failures.append(samples)
                if len(failures) == 1:
                    self.notes.append(f"Sizes with which the step fails were taken not to fit. {_in_a_line(error)}")
                self.parts.logs.training.discard()
                return Memory(weights=max(self.estimate.peak or 0, (self.budget or 0) + 1))

        return tried

    def _can_cut(self, share: Share) -> bool:
        try:
            self.batches.resized(share, share.rows[0] + 1)
        except ConfigError as error:
            self.estimate.micro_batches = "refused"
            self.notes.append(f"Only the batch's own size was tried: {error}")
            return False
        return True

    def _micro_batches(self) -> str:
        settings = self.trainer
        before, settings.micro_batch_size = settings.micro_batch_size, 1
        try:
            validation.check_model(self.model, self.request.command, settings, settings.strategy)
        except ConfigError:
            return "refused"
        finally:
            settings.micro_batch_size = before
        uses_batch = self.loop is not None and any(own.training for own in batch_norms(self.model).values())
        return "inexact" if uses_batch else "exact"

    def _measure(self, samples: int, limits_evaluation: bool, watches_growth: bool = False) -> _Measured:
        """Measure an update in passes of `samples`, and a validation batch, cut likewise if `limits_evaluation`."""
        run = self._watched if watches_growth else lambda _, measure: measure()
        if self.loop is None:
            self.parts.batcher.size = None if self.estimate.micro_batches == "refused" else samples
            return self._evaluation("predict", samples, at_least=samples)
        measured: _Measured = run("train", partial(self._update, samples))
        if "val" in self.shares:
            most = samples * self.replicas if limits_evaluation else None
            self.parts.batcher.size = None
            try:
                validated = run("val", partial(self._evaluation, "val", most, at_least=0))
            except Exception as error:
                del self.shares["val"]
                self.doubts.append(f"Validation is left out, since it fails on fake tensors. {_in_a_line(error)}")
                return measured
            peak = max(measured.peak, validated.peak, key=lambda own: own.total)
            return _Measured(peak, max(measured.peak_of_rank, validated.peak_of_rank), measured.sent)
        return measured

    def _watched(self, stage: str, measure: Callable[[], _Measured]) -> _Measured:
        """Call `measure`, and once more if it leaves memory behind: that may happen only once, or with every batch."""
        batches, before, measured = self.batches.in_epoch(stage), self.ledger.live(), measure()
        least = _NOTABLE_GROWTH * measured.peak.total / (batches or _USUAL_EPOCH)
        if (after := self.ledger.live()) - before > least:
            measure()
            if (growth := self.ledger.live() - after) > least:
                total = None if batches is None else sizes.show(growth * batches)
                self.doubts.append(doubts.of_growth(stage, sizes.show(growth), total))
        return measured

    def _update(self, samples: int, most_passes: int = 2) -> _Measured:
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

    def _evaluation(self, stage: str, most: int | None, at_least: int) -> _Measured:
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

    def _measured(self, rest: int, sent: float, gradients: int = 0) -> _Measured:
        """What the ledger has seen, with the `rest` of the batch, and `gradients` that only later steps make."""
        self.state.label()
        peak = self.ledger.peak()
        peak = replace(peak, activations=peak.activations + rest, gradients=peak.gradients + gradients)
        return _Measured(peak, self.ledger.peak(together=True).total + rest + gradients, round(sent))

    def _estimate_without_step(self) -> None:
        self.devices.in_steps = True
        self.state.update_all()
        self.ledger.restart()
        self.estimate.memory = memory = replace(self.ledger.peak(), activations=0, buffers=0)
        self.estimate.peak = None
        self.estimate.fits = False if self.budget is not None and memory.total > self.budget else None


def _not_run(share: Share, rows: int) -> int:
    """The bytes of `share` beyond so many `rows`. They go to the device all the same."""
    return bytes_in(share.batch) * max(share.rows[0] - rows, 0) // share.rows[0]


def _drawn() -> object:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(own).tolist() for own in state.values()]


def _in_a_line(error: Exception) -> str:
    line = at_own_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{type(error).__name__}{line}: {str(error).partition(chr(10))[0]}"

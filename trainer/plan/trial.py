"""One candidate: rank 0's real `build`, and then a few updates on fake devices."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

from instep.checkpoints.registry import StateRegistry
from instep.data.share import Share
from instep.facade.facade import Facade
from instep.runtime import make_loops, validation
from instep.runtime.build import Parts
from instep.runtime.request import LOADER_STAGES, Request
from instep.runtime.worker import Job, Outcome
from instep.runtime.wrapping import Wrapping
from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import RankContext

from . import doubts, files, search
from .batches import Batches
from .fake_devices import FakeDevices
from .ledger import WEIGHTS, Memory
from .loops import Updates
from .meter import Meter, in_a_line
from .report import Estimate
from .state import TrainedState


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

    def __call__(self, rank: RankContext) -> Outcome:
        with self._installed(rank), ExitStack() as cleanup:
            return self._run(rank, StateRegistry(rank.world), Wrapping(self.model, self.trainer.strategy), cleanup)

    def _run_command(self, parts: Parts) -> Outcome:
        self.parts, command = parts, self.request.command
        self.ledger.label(chain(self.model.parameters(), self.model.buffers()), WEIGHTS)  # FSDP shows its shards now
        self.batches, stages = Batches(parts, self.devices, self.notes, self.doubts), LOADER_STAGES[command]
        self.shares = {stage: shares for stage in stages if (shares := self.batches.largest(stage))}
        if stages[0] not in self.shares:
            raise ConfigError(f"The {stages[0]} loader gave no batches, so there is nothing to plan.")
        self.loop: Any = make_loops.fit_loop(self.trainer, self.request, parts, Updates) if command == "fit" else None
        self.state = TrainedState(self.model, self.trainer.optimizers if self.loop else [], self.ledger, self.notes)
        self.meter = Meter(
            trainer=self.trainer,
            parts=parts,
            devices=self.devices,
            batches=self.batches,
            shares=self.shares,
            loop=self.loop,
            state=self.state,
            estimate=self.estimate,
            doubts=self.doubts,
        )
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
            self.estimate.problem = in_a_line(error)
        if self.estimate.problem is not None:
            self._estimate_without_step()

    def _estimate(self, share: Share) -> None:
        estimate, setting = self.estimate, self.parts.batcher.size
        estimate.share = whole = share.rows[0] if self.loop is None else -(-share.rows[0] // self.meter.replicas)
        estimate.micro_batch = first = min(setting or whole, whole)
        estimate.micro_batches = self._micro_batches()
        can_cut = self._can_cut(share)
        if self.loop is not None:  # the optimisers' state, and DDP's buckets, come with the first update
            self.meter.update(first, most_passes=1)
            if idle := self.state.update_idle():
                self.doubts.append(doubts.of_idle_weights(idle))
        measured = self.meter.measure(first, limits_evaluation=setting is not None, watches_growth=True)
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
            return measured.peak if is_same else self.meter.measure(samples, limits_evaluation=True).peak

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
                    self.notes.append(f"Sizes with which the step fails were taken not to fit. {in_a_line(error)}")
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

    def _estimate_without_step(self) -> None:
        self.devices.in_steps = True
        self.state.update_all()
        self.ledger.restart()
        self.estimate.memory = memory = replace(self.ledger.peak(), activations=0, buffers=0)
        self.estimate.peak = None
        self.estimate.fits = False if self.budget is not None and memory.total > self.budget else None

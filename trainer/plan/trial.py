"""One candidate: rank 0's real `build`, and then a few updates on fake devices."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from threading import current_thread
from typing import Any

import torch
from torch import Tensor

from instep.checkpoints.registry import StateRegistry
from instep.data.share import Share
from instep.facade.facade import Facade
from instep.loops.evaluate import EvaluationLoop
from instep.loops.fit import FitLoop
from instep.loops.predict import PredictionLoop
from instep.runtime import make_loops, validation
from instep.runtime.build import Parts
from instep.runtime.request import LOADER_STAGES, Request
from instep.runtime.worker import Job, Outcome
from instep.runtime.wrapping import Wrapping
from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies import gathering, tree
from instep.strategies.bundle import Bundle
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import RankContext
from instep.strategies.own_code import at_own_line

from . import fake_compat, search
from .fake_devices import FakeDevices
from .ledger import GRADIENTS, OPTIMIZER, WEIGHTS, Memory
from .report import Estimate

_BATCHES_LOOKED_AT = 8
_HOST = torch.device("cpu")


class _Updates(FitLoop):
    """A fit loop that runs the windows which it is given."""

    def begin(self) -> None:
        self.hooks.call("on_fit_start")
        self.hooks.follow_callbacks()
        self._begin_training()
        self._begin_epoch()

    def update(self, window: list[Share]) -> None:
        self.status.enter("train")
        self._counters.done = True
        update = self.step.run(window, ("step", 0), self)
        self.logs.training.collect()
        self.progress.step += 1
        self.end_batch(window[-1], update.outputs, ends_window=True)


class _Given(EvaluationLoop):
    """An evaluation of the shares that it is `given`, without the hooks at its end."""

    given: list[Share]

    def _shares(self, *_: Any, **__: Any) -> Iterator[Share]:
        self._counters.done = True
        yield from self.given

    def _close(self, reduced: Any, aggregator: Any) -> Any:
        aggregator.end_epoch()
        return {}


class _GivenPredictions(_Given, PredictionLoop):
    """The same for a prediction."""


@dataclass(frozen=True)
class _Measured:
    """One update."""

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
        self.saves_frozen = True
        """Whether a checkpoint holds the frozen weights."""
        self._sent_at_steps: list[float] = []

    def __call__(self, rank: RankContext) -> Outcome:
        with self._installed(rank), ExitStack() as cleanup:
            return self._run(rank, StateRegistry(rank.world), Wrapping(self.model, self.trainer.strategy), cleanup)

    def _run_command(self, parts: Parts) -> Outcome:
        self.parts, self.replicas = parts, len(parts.batcher.devices)
        self.ledger.label(chain(self.model.parameters(), self.model.buffers()), WEIGHTS)  # FSDP shows its shards now
        for bundle in [own for own in parts.model.wrapped.modules() if isinstance(own, Bundle)]:
            bundle.precision = partial(self._in_step, bundle.precision, current_thread())
        stages = LOADER_STAGES[self.request.command]
        self.shares = {stage: share for stage in stages if (share := self._largest_share(stage)) is not None}
        if stages[0] not in self.shares:
            raise ConfigError(f"The {stages[0]} loader gave no batches, so there is nothing to plan.")
        self.loop: Any = None
        try:
            if self.request.command == "fit":
                self.loop = make_loops.fit_loop(self.trainer, self.request, parts, _Updates)
                self.loop.begin()
            self.devices.in_steps = True
            self._estimate(self.shares[stages[0]])
        except Exception as error:
            if isinstance(error, ConfigError) or self.trainer.strategy.explain(error) is not None:
                raise
            line = at_own_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            self.estimate.problem = f"{type(error).__name__}{line}: {str(error).partition(chr(10))[0]}"
        if self.estimate.problem is not None:
            self._estimate_without_step()
        self.estimate.checkpoint = self._checkpoint_bytes()
        return Outcome()

    @contextmanager
    def _in_step(self, precision: Callable[[], AbstractContextManager[Any]], home: object) -> Iterator[None]:
        """Around each call of the user's step. Under `dp` it runs in other threads, which need the fake devices too."""
        self._sent_at_steps.append(self.ledger.sent)
        with ExitStack() as stack:
            if current_thread() is not home:
                stack.enter_context(self.devices)
            with precision():
                yield

    # The data.

    def _largest_share(self, stage: str) -> Share | None:
        """Of the first few, as fake tensors on the host, so that it can be repeated at no cost."""
        with fake_compat.without_modes():
            shares: list[Share] = []
            for loader in self.parts.loaders.open(stage)[:1]:
                with closing(loader.source.shares(0, limit=loader.limit)) as source:  # type: ignore[type-var]
                    shares = list(islice(source, _BATCHES_LOOKED_AT))
        if not shares:
            return None
        if len({_bytes_in(own.batch) // max(own.rows[0], 1) for own in shares}) > 1:
            self.notes.append(
                f"The {stage} batches differ in size. The figures are for the largest of the first {len(shares)}, and "
                "a later one may need more."
            )
        share = max(shares, key=lambda own: _bytes_in(own.batch))
        if 0 in share.sizes and stage == "train":
            self.notes.append(f"A batch has only {sum(share.sizes)} samples, so some replicas would get none.")
        fake = partial(self.devices.like, device=_HOST, with_values=True)
        is_dense = lambda own: type(own) is Tensor and own.layout == torch.strided  # noqa: E731
        return replace(share, batch=tree.map_where(is_dense, fake, share.batch))

    def _resized(self, share: Share, samples: int) -> Share:
        batch, rows = self.parts.batcher.transfer.splitter.repeated(share.batch, share.rows, samples)
        return Share(batch, rows, [rows[0]] * len(share.sizes), rows[0], share.index, last=False)

    # The figures.

    def _estimate(self, share: Share) -> None:
        estimate, setting = self.estimate, self.parts.batcher.size
        estimate.share = whole = share.rows[0] if self.loop is None else -(-share.rows[0] // self.replicas)
        estimate.micro_batch = first = min(setting or whole, whole)
        estimate.micro_batches = self._micro_batches()
        can_cut = self._can_cut(share)
        if self.loop is not None:  # the optimisers' state, and DDP's buckets, come with the first update
            self.loop.update(
                [self._resized(share, min(share.rows[0], 2 * self.replicas) if can_cut else share.rows[0])]
            )
            self._label()
        measured = self._measure(first, limits_evaluation=setting is not None)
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
        """A step may work only for some sizes, as BatchNorm needs two samples."""

        def tried(samples: int) -> Memory:
            try:
                return peak_at(samples)
            except (RuntimeError, ValueError, AssertionError, IndexError):
                self.parts.logs.training.discard()
                return Memory(weights=max(self.estimate.peak or 0, (self.budget or 0) + 1))

        return tried

    def _can_cut(self, share: Share) -> bool:
        try:
            self._resized(share, share.rows[0] + 1)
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

    def _measure(self, samples: int, limits_evaluation: bool) -> _Measured:
        """An update in passes of so many `samples`, and a batch of validation, which they may also be the limit for."""
        self.parts.batcher.size = None if self.estimate.micro_batches == "refused" else samples
        if self.loop is None:
            return self._evaluation("predict", samples, at_least=samples)
        measured = self._update(samples)
        if "val" in self.shares:
            most = samples * self.replicas if limits_evaluation else self.shares["val"].rows[0]
            self.parts.batcher.size = None
            try:
                validated = self._evaluation("val", most, at_least=0)
            except Exception as error:
                del self.shares["val"]
                self.notes.append(f"Validation is left out, since it fails on fake tensors: {error!r}")
                return measured
            peak = max(measured.peak, validated.peak, key=lambda own: own.total)
            return _Measured(peak, max(measured.peak_of_rank, validated.peak_of_rank), measured.sent)
        return measured

    def _update(self, samples: int) -> _Measured:
        """Two passes show all that any number would: the first, and one that finds gradients there."""
        share, each = self.shares["train"], samples * self.replicas
        cuts = 1 if self.estimate.micro_batches == "refused" else -(-share.rows[0] // each)
        passes = cuts * self.trainer.accumulate_grad_batches
        rows = share.rows[0] if samples == self.estimate.share else each * min(cuts, 2)
        window = [self._resized(share, rows) for _ in range(min(passes, 2) // min(cuts, 2))]
        self._sent_at_steps, before = [], self.ledger.sent
        self.ledger.restart()
        self.loop.update(window)
        self._label()
        marks, sent = self._sent_at_steps, self.ledger.sent - before
        if passes > 2 and len(marks) > 1:
            between_calls = (marks[-1] - marks[0]) / (len(marks) - 1)  # a pass may call the step several times
            sent += (passes - 2) * between_calls * len(marks) / 2
        return self._measured(share, rows if cuts > 1 else share.rows[0], sent)

    def _evaluation(self, stage: str, most: int, at_least: int) -> _Measured:
        share, parts = self.shares[stage], make_loops.evaluation_parts(self.trainer, self.parts)
        rows = max(min(share.rows[0], most), at_least)
        if stage == "predict":
            loop: _Given = _GivenPredictions(stage=stage, in_fit=False, folder=None, keeps_outputs=False, **parts)
            loop.given = [replace(self._resized(share, rows), index=own) for own in range(self.replicas)]
        else:
            loop = _Given(stage="validation", in_fit=True, **parts)
            loop.given = [self._resized(share, rows)]
        before = self.ledger.sent
        self.ledger.restart()
        loop.run()
        self._label()
        return self._measured(share, rows, self.ledger.sent - before)

    def _measured(self, share: Share, rows: int, sent: float) -> _Measured:
        """A whole `share` goes to the device, where only so many `rows` were run."""
        rest = _bytes_in(share.batch) * max(share.rows[0] - rows, 0) // share.rows[0]
        peak = self.ledger.peak()
        peak = replace(peak, activations=peak.activations + rest)
        return _Measured(peak, self.ledger.peak(together=True).total + rest, round(sent))

    def _optimizers(self) -> list[Any]:
        return self.trainer.optimizers if self.request.command == "fit" else []

    def _trained(self) -> list[Tensor]:
        return [own for optimizer in self._optimizers() for group in optimizer.param_groups for own in group["params"]]

    def _label(self) -> None:
        self.ledger.label([own.grad for own in chain(self.model.parameters(), self._trained())], GRADIENTS)
        self.ledger.label(tree.leaves([list(own.state.values()) for own in self._optimizers()]), OPTIMIZER)

    def _estimate_without_step(self) -> None:
        """Give every trained weight a gradient, and step on that."""
        self.devices.in_steps = True
        for own in self._trained():
            own.grad = torch.zeros_like(own) if own.requires_grad else None
        for optimizer in self._optimizers():
            try:
                optimizer.step()
            except Exception as error:
                self.notes.append(f"The optimiser's state is left out, since it cannot step alone: {error!r}")
        self._label()
        self.ledger.restart()
        self.estimate.memory = memory = replace(self.ledger.peak(), activations=0, buffers=0)
        self.estimate.peak = None
        self.estimate.fits = False if self.budget is not None and memory.total > self.budget else None

    def _checkpoint_bytes(self) -> int:
        strategy = self.trainer.strategy
        with strategy.keeping_shards():
            weights = strategy.state_dict(self.model)
            states = [strategy.state_dict(own) for own in self._optimizers()]
        frozen = {name for name, own in self.model.named_parameters(remove_duplicate=False) if not own.requires_grad}
        left_out = set() if self.saves_frozen else frozen
        saved = [own for name, own in weights.items() if name not in left_out] + list(tree.leaves(states))
        tensors = {_identity(own): own for own in saved if isinstance(own, Tensor)}
        return sum(own.numel() * own.element_size() for own in tensors.values())


def _identity(tensor: Tensor) -> object:
    if fake_compat.is_fake(tensor):
        return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape
    return gathering.identity(tensor)


def _bytes_in(batch: Any) -> int:
    return sum(own.numel() * own.element_size() for own in tree.leaves(batch) if isinstance(own, Tensor))

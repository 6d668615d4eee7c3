"""The loop of validation and testing. Prediction changes only how one loader is run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from instep.constraints.multipliers import Multipliers
from instep.core.hooks import Hooks
from instep.core.progress import Progress, Status
from instep.core.rng import Key
from instep.core.seeder import Seeder
from instep.core.settings import Settings
from instep.data.distribute import DistributedLoader
from instep.data.loaders import Loaders
from instep.data.share import Share
from instep.data.transfer import HookOutputs
from instep.metrics.aggregator import Aggregator, Reduced
from instep.metrics.logs import Logs
from instep.step.memory_retry import MemoryRetry
from instep.step.micro_batches import MicroBatcher
from instep.step.noise.exact import ExactNoise
from instep.step.noise.places import WindowNoise
from instep.step.placed_model import PlacedModel
from instep.step.window import Window
from instep.strategies.errors import ConfigError, Interrupted
from instep.strategies.launch.signals import StopRequest
from instep.strategies.watchdog.heartbeat import Phase

from .control import Stopped, StopPoll
from .counters import CounterCheck
from .reporter import Reporter
from .rollback import Rollback


@dataclass(kw_only=True, eq=False)
class EvaluationLoop:
    """Runs a stage's loaders through its step, without gradients, and reduces what was logged."""

    stage: str
    """As in the hooks' names: "validation", "test" or "predict"."""
    in_fit: bool
    model: PlacedModel
    batcher: MicroBatcher
    loaders: Loaders
    multipliers: Multipliers
    hooks: Hooks
    logs: Logs
    reporter: Reporter
    settings: Settings
    status: Status
    progress: Progress
    seeder: Seeder
    stop_request: StopRequest
    noise: ExactNoise | None

    def __post_init__(self) -> None:
        self.world = self.model.strategy.world
        self.step = f"{self.stage}_step"
        self._loader_stage = "val" if self.stage == "validation" else self.stage
        self._logged_steps = 0
        """The step under which on_step values are logged outside a fit. In a fit, `progress` has the count."""
        self._counters = CounterCheck(self.model.module, self.hooks.callbacks, self.batcher, self.logs.context)

    def run(self, sanity: bool = False, may_give_up: bool = False) -> list[dict[str, float]]:
        """Run the stage over all its loaders. Returns each loader's metrics.

        Args:
            sanity: Take only a few batches, and write no logs. A stop signal cuts it short.
            may_give_up: For a fit. On a signal, undo what has run so far, and raise `Stopped` on all ranks.
        """
        if not (loaders := self.loaders.open(self._loader_stage)):
            return []
        self.hooks.check_loader_index(self.stage, len(loaders))
        self.status.enter("sanity_check" if sanity else "validate" if self.stage == "validation" else self.stage)
        self._sanity = sanity
        self._key: Key = (self.stage, self.progress.step if self.in_fit else 0)
        self._poll = StopPoll(self.world, self.stop_request) if sanity or may_give_up else None
        self._rollback = Rollback(self.hooks, self.logs) if may_give_up else None
        logged_steps = self.progress.logged_val_steps
        try:
            with self.seeder.evaluation(*self._key), self.logs.evaluation() as aggregator, self._evaluation_mode():
                reduced = self._run_loaders(aggregator)
        except Stopped:
            assert self._rollback is not None
            self._rollback.restore(self.world, self._for_closing_hooks)
            self.progress.logged_val_steps = logged_steps
            raise
        finally:
            self._rollback = None
        owners = self._owners(aggregator) if len(loaders) > 1 else {}
        shown = {name: value for name, (value, route) in reduced.items() if route.logger}
        return [
            {name: value for name, value in shown.items() if {None, number} & owners.get(name, {None})}
            for number in range(len(loaders))
        ]

    def _owners(self, aggregator: Aggregator) -> dict[str, set[int | None]]:
        """A collective: `Aggregator.loaders_of`, over all ranks."""
        shares = self.world.gather_shares(aggregator.loaders_of, "the end of an evaluation")
        return {name: {own for other in shares for own in other.get(name, ())} for share in shares for name in share}

    def _run_loaders(self, aggregator: Aggregator) -> dict[str, Reduced]:
        self.hooks.call(f"on_{self.stage}_start")
        self.hooks.call(f"on_{self.stage}_epoch_start")
        loaders = self.loaders.open(self._loader_stage)  # a hook may have reloaded them, as BatchSizeFinder does
        self.status.evaluation_batch = 0
        self.model.strategy.refresh(self.model.wrapped)
        reduced: dict[str, Reduced] = {}
        for number, loader in enumerate(loaders):
            aggregator.begin_loader(number if len(loaders) > 1 else None)
            self.seeder.begin_pass()
            self._run_loader(loader, aggregator.loader, aggregator)
            aggregator.samples = aggregator.loader = None
            reduced = aggregator.reduce_epoch()
        return self._close(reduced, aggregator)

    def _close(self, reduced: dict[str, Reduced], aggregator: Aggregator) -> dict[str, Reduced]:
        """Run the closing hooks. Returns the `reduced` values, with what the hooks have logged."""
        stage, hooks, progress = self.stage, self.hooks, self.progress
        self.logs.results.show(reduced)
        reduced = self.logs.call_epoch_end(hooks, f"on_{stage}_epoch_end") or reduced
        if not self._sanity:
            progress.validated |= self.in_fit
            self.logs.writer.write(reduced, progress.log_step if self.in_fit else progress.step, progress.epoch)
        aggregator.end_epoch()
        hooks.call(f"on_{stage}_end")
        hooks.call(f"on_{stage}_end", late=True)
        return reduced

    def _run_loader(self, loader: DistributedLoader, loader_index: int | None, aggregator: Aggregator) -> None:
        window = Window(
            model=self.model,
            step=self.step,
            batcher=self.batcher,
            schedule=self.model.strategy.build_schedule(),
            aggregator=aggregator,
            seeder=self.seeder,
            loader_index=loader_index,
            noise=None if self.noise is None else WindowNoise(self.noise, self.seeder),
        )
        retry = MemoryRetry(window, replay=lambda _: window.rewind())
        hook_outputs = HookOutputs(self.batcher.transfer.splitter)
        batches = 0
        for share in self._shares(loader):
            batches += 1
            aggregator.begin_batch(share.size)
            if not self._counters.done:
                self._counters.before([share])
            self._call_batch_hooks("start", share, loader_index)
            window.begin([share], (*self._key, loader_index or 0))
            for attempt in retry.attempts(0):
                with attempt:
                    for micro_batch in window.micro_batches(0):
                        window.forward(micro_batch)
            self.multipliers.observe(window.means, aggregator, self._loader_stage, window.samples)
            if self.hooks.of(f"on_{self.stage}_batch_end"):
                self._call_batch_hooks("end", share, loader_index, hook_outputs.for_share(share, window.take_output()))
            window.take_passes()  # they hold the batch, which must not stay on the device beside the next
            self.seeder.end_batch(share.index)
            if not self._counters.done:
                self._counters.after()
            if not self._sanity:
                self._log_step(aggregator, first=batches == 1)
            if self.in_fit:
                self.reporter.validating(share.index + 1, self.logs.results.bar)
            else:
                self.reporter.advance(window.samples, share.index + 1, {})
        if batches > 1 and not self._sanity and not self._logs_steps:
            for step, reduced in aggregator.reduce_held().items():
                self._write_step(reduced, step)
        if not batches and loader.source.length != 0:
            raise ConfigError(
                f"The {self._loader_stage} loader gave no batches. A generator is used up after one pass."
            )

    @contextmanager
    def _for_closing_hooks(self) -> Iterator[None]:
        with self.logs.evaluation(), torch.no_grad(), self.model.strategy.evaluating(self.model.wrapped):
            yield

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        module = self.model.module
        self.seeder.reseed(self._key)
        if self.in_fit:  # all ranks evaluate the model that a checkpoint would hold
            self.model.buffers.make_equal()
        if self.in_fit and not self._sanity and (hook := self.hooks.override("on_validation_model_zero_grad")):
            hook()
        modes = {own: own.training for own in module.modules()}
        try:
            getattr(module, f"on_{self.stage}_model_eval")()
            stopped = None
            with self._without_gradients(), self.model.strategy.evaluating(self.model.wrapped):
                try:
                    yield
                except Stopped as error:  # the strategy, and the hook below, may have weights to put back
                    stopped = error
            if hook := self.hooks.override(f"on_{self.stage}_model_train"):
                modes = {}
                hook()
            if stopped is not None:
                raise stopped
        finally:
            for own, mode in modes.items():
                own.training = mode

    def _without_gradients(self) -> AbstractContextManager[Any]:
        """`no_grad`, or `inference_mode` if asked for. As in Lightning, that is only outside a fit, where it works."""
        model = self.model
        plain = not (self.world.has_process_group or model.context.threaded or model.strategy.compile is not None)
        return torch.inference_mode() if self.settings.inference_mode and plain and not self.in_fit else torch.no_grad()

    def _shares(self, loader: DistributedLoader, **choice: Any) -> Iterator[Share]:
        heartbeat, limit, steps = self.world.heartbeat, loader.limit, self.settings.num_sanity_val_steps
        if self._sanity and steps >= 0:
            limit = steps if limit is None else min(limit, steps)
        heartbeat.enter(Phase.STARTUP)
        if not self.in_fit:
            self.reporter.begin_pass(self.stage, loader.length)
        for share in loader.source.shares(self.progress.epoch if self.in_fit else 0, limit=limit, **choice):
            if not self.in_fit:
                if self.stop_request.signal:
                    raise Interrupted(self.stop_request.signal)
                heartbeat.at_step(share.index)
            self.status.evaluation_batch += 1
            self.status.evaluation_batches += not self._sanity
            yield share
            heartbeat.enter(Phase.DATA)
            if self._poll is not None and not share.last and (number := self._poll.signal()):
                if self._sanity:
                    break
                raise Stopped(number)
        if not self.in_fit:
            self.reporter.end_pass()

    def _call_batch_hooks(self, end: str, share: Share, loader_index: int | None, *outputs: Any) -> None:
        name, extra = f"on_{self.stage}_batch_{end}", () if loader_index is None else (loader_index,)
        (self.seeder.begin_batch if end == "start" else self.seeder.end_batch)(share.index)
        if self.hooks.of(name):
            batch = self.batcher.transfer.for_hooks(share, loader_index or 0)
            self.hooks.call(name, *outputs, batch, share.index, *extra)

    def _log_step(self, aggregator: Aggregator, first: bool) -> None:
        """Write the values logged with on_step=True.

        If no rank has any at the `first` batch, later ones wait for the loader's end. That saves a collective a batch.
        """
        if first:
            self._logs_steps = self.world.any(bool(aggregator.steps), "the logging of a step")
        step = self.progress.logged_val_steps if self.in_fit else self._logged_steps
        if self._logs_steps or (self.world.size == 1 and aggregator.steps):
            self._write_step(aggregator.reduce_step(), step)
            aggregator.steps.clear()
        else:
            aggregator.hold_step(step)
        self._logged_steps += 1
        self.progress.logged_val_steps += self.in_fit

    def _write_step(self, reduced: dict[str, Reduced], step: int) -> None:
        self.logs.results.show(reduced, of_evaluation_step=True)
        self.logs.writer.write(reduced, step, epoch=None)

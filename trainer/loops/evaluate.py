"""The loop of validation and testing. Prediction changes only how a feed is run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from instep.core.rng import Key, seed_all
from instep.data.batches import Splitter
from instep.data.loaders import DistributedLoader
from instep.data.share import Rows, Share
from instep.metrics.aggregator import Aggregator, Reduced
from instep.runtime import validation
from instep.runtime.session import Session
from instep.step.window import Window, merged_output
from instep.strategies.errors import ConfigError, Interrupted
from instep.strategies.watchdog.heartbeat import Phase


class HollowOutputs:
    """For the hooks of a rank with no samples: its latest outputs, cut down to no rows."""

    def __init__(self, splitter: Splitter) -> None:
        self.splitter = splitter
        self.latest: tuple[Any, Rows] = None, ()

    def choose(self, share: Share, outputs: Any) -> Any:
        if share.size:
            self.latest = outputs, share.rows
            return outputs
        return self.splitter.emptied(*self.latest)


class Evaluation:
    def __init__(self, session: Session, stage: str) -> None:
        """`stage` is as in the hooks' names: validation, test or predict."""
        self.session, self.stage, self.step = session, stage, f"{stage}_step"
        self.trainer, self.hooks, self.world = session.trainer, session.hooks, session.world
        self.short = "val" if stage == "validation" else stage
        self.in_fit = session.request.command == "fit"
        self.logged_steps = 0

    def run(self, sanity: bool = False) -> list[dict[str, float]]:
        """Returns each loader's metrics."""
        session, trainer, stage = self.session, self.trainer, self.stage
        feeds = session.feeds(self.short)
        if not feeds:
            return []
        validation.check_loader_index(session.model, trainer.callbacks, stage, self.step, len(feeds))
        trainer.enter_stage("sanity_check" if sanity else {"validation": "validate"}.get(stage, stage))
        self.sanity, self.epoch = sanity, session.progress.epoch if self.in_fit else 0
        self.aggregator = aggregator = Aggregator(session.context, self.world, session.model, training=False)
        self.key: Key = (session.seed, stage, session.progress.step if self.in_fit else 0)
        seed_all(self.key, session.site.devices)
        with session.logging_to(aggregator), self._evaluation_mode():
            self.hooks.call(f"on_{stage}_start")
            self.hooks.call(f"on_{stage}_epoch_start")
            reduced: dict[str, Reduced] = {}
            for number, feed in enumerate(feeds):
                aggregator.begin_loader(number if len(feeds) > 1 else None)
                self.run_feed(feed, aggregator.loader)
                aggregator.samples = aggregator.loader = None
                reduced = aggregator.reduce_epoch()
            trainer.results.show(reduced)
            if self.hooks.of(f"on_{stage}_epoch_end"):
                self.hooks.call(f"on_{stage}_epoch_end")
                trainer.results.show(reduced := aggregator.reduce_epoch())
            if not sanity:
                session.progress.validated |= self.in_fit
                self._write(reduced, session.progress.log_step if self.in_fit else session.progress.step)
            aggregator.end_epoch()
            self.hooks.call(f"on_{stage}_end")
            self.hooks.call(f"on_{stage}_end", late=True)
        return [
            {name: value for name, (value, route) in reduced.items() if route.logger and route.loader in (None, number)}
            for number in range(len(feeds))
        ]

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        session, model = self.session, self.session.model
        if self.in_fit:  # all ranks evaluate the model that a checkpoint would hold
            self.world.broadcast_tensors(model.buffers())
        if hook := self.hooks.override(f"on_{self.stage}_model_zero_grad"):
            hook()
        modes = {module: module.training for module in model.modules()}
        getattr(model, f"on_{self.stage}_model_eval")()
        with torch.no_grad(), session.strategy.evaluating(session.runner.wrapped):
            yield
        if hook := self.hooks.override(f"on_{self.stage}_model_train"):
            hook()
        else:
            for module, mode in modes.items():
                module.training = mode

    def _write(self, reduced: Mapping[str, Reduced], step: int, with_epoch: bool = True) -> None:
        self.session.writer.write(reduced, step, self.session.progress.epoch if with_epoch else None)

    def shares(self, feed: DistributedLoader, **choice: Any) -> Iterator[Share]:
        limit, steps = feed.limit, self.trainer.num_sanity_val_steps
        if self.sanity and steps >= 0:
            limit = steps if limit is None else min(limit, steps)
        self.world.heartbeat.enter(Phase.STARTUP)
        if not self.in_fit:
            self.session.reporter.begin_pass(self.stage, feed.length)
        for share in feed.source.shares(self.epoch, limit=limit, **choice):
            if self.session.site.stop.signal and not self.in_fit:  # a fit finishes its validation, and then saves
                raise Interrupted(self.session.site.stop.signal)
            if not self.in_fit:
                self.world.heartbeat.at_step(share.index)
            yield share
            self.world.heartbeat.enter(Phase.DATA)
        if not self.in_fit:
            self.session.reporter.end_pass()

    def call_hooks(self, end: str, share: Share, loader: int | None, *outputs: Any) -> None:
        name, extra = f"on_{self.stage}_batch_{end}", () if loader is None else (loader,)
        if self.hooks.of(name):
            self.hooks.call(name, *outputs, self.session.runner.for_hooks(share, loader or 0), share.index, *extra)

    def run_feed(self, feed: DistributedLoader, loader: int | None) -> None:
        session, aggregator, batches = self.session, self.aggregator, 0
        window, hollow = Window(session.runner, self.step, aggregator, loader), HollowOutputs(session.runner.splitter)
        for share in self.shares(feed):
            batches += 1
            aggregator.begin_batch(share.size)
            self.call_hooks("start", share, loader)
            window.begin([share], (*self.key, loader or 0))
            passes = window.run(0)
            session.multipliers.observe(window.means, aggregator, self.short, sum(share.sizes))
            if self.hooks.of(f"on_{self.stage}_batch_end"):
                self.call_hooks("end", share, loader, hollow.choose(share, merged_output(passes)))
            if not self.sanity:
                self._log_step(first=batches == 1)
            if self.in_fit:
                session.reporter.validating(share.index + 1, self.trainer.results.bar)
            else:
                session.reporter.advance(sum(share.sizes), share.index + 1, {})
        if not batches:
            raise ConfigError(f"The {self.short} loader gave no batches. A generator is used up after one pass.")

    def _log_step(self, first: bool) -> None:
        """Values logged with on_step=True. Whether there are any is agreed once, at the first batch."""
        if first:
            self.logs_steps = self.world.any(bool(self.aggregator.steps))
        if self.logs_steps or (self.world.size == 1 and self.aggregator.steps):
            reduced = self.aggregator.reduce_step()
            self.aggregator.steps.clear()
            self.trainer.results.show(reduced)
            self._write(reduced, self.logged_steps, with_epoch=False)
        self.logged_steps += 1

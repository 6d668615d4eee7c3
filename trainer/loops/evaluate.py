"""The loop of validation and testing. Prediction changes only how a feed is run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from instep.strategies.errors import ConfigError, Interrupted
from instep.strategies.watchdog import pulse

from .. import support
from ..data.batches import Splitter
from ..data.feed import Feed
from ..data.share import Rows, Share
from ..metrics.logbook import Logbook, Reduced
from ..seeding import Key, seed_all
from ..session import Session
from ..step.window import Window, merged_output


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
        support.check_loader_index(session.model, trainer.callbacks, stage, self.step, len(feeds))
        trainer.enter_stage("sanity_check" if sanity else {"validation": "validate"}.get(stage, stage))
        self.sanity, self.epoch = sanity, session.progress.epoch if self.in_fit else 0
        self.logbook = logbook = Logbook(session.context, self.world, session.model, training=False)
        self.key: Key = (session.seed, stage, session.progress.step if self.in_fit else 0)
        seed_all(self.key, session.site.devices)
        with session.logging_to(logbook), self._evaluation_mode():
            self.hooks.call(f"on_{stage}_start")
            self.hooks.call(f"on_{stage}_epoch_start")
            reduced: dict[str, Reduced] = {}
            for number, feed in enumerate(feeds):
                logbook.begin_loader(number if len(feeds) > 1 else None)
                self.run_feed(feed, logbook.loader)
                logbook.samples = logbook.loader = None
                reduced = logbook.reduce_epoch()
            trainer.results.show(reduced)
            if self.hooks.of(f"on_{stage}_epoch_end"):
                self.hooks.call(f"on_{stage}_epoch_end")
                trainer.results.show(reduced := logbook.reduce_epoch())
            if not sanity:
                session.progress.validated |= self.in_fit
                self._write(reduced, session.progress.log_step if self.in_fit else session.progress.step)
            logbook.end_epoch()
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
        self.session.outlet.write(reduced, step, self.session.progress.epoch if with_epoch else None)

    def shares(self, feed: Feed, **choice: Any) -> Iterator[Share]:
        limit, steps = feed.limit, self.trainer.num_sanity_val_steps
        if self.sanity and steps >= 0:
            limit = steps if limit is None else min(limit, steps)
        self.world.pulse.enter(pulse.STARTUP)
        if not self.in_fit:
            self.session.reporter.begin_pass(self.stage, feed.length)
        for share in feed.source.shares(self.epoch, limit=limit, **choice):
            if self.session.site.stop.signal and not self.in_fit:  # a fit finishes its validation, and then saves
                raise Interrupted(self.session.site.stop.signal)
            if not self.in_fit:
                self.world.pulse.board[pulse.STEP] = share.index
            yield share
            self.world.pulse.enter(pulse.DATA)
        if not self.in_fit:
            self.session.reporter.end_pass()

    def call_hooks(self, end: str, share: Share, loader: int | None, *outputs: Any) -> None:
        name, extra = f"on_{self.stage}_batch_{end}", () if loader is None else (loader,)
        if self.hooks.of(name):
            self.hooks.call(name, *outputs, self.session.runner.for_hooks(share, loader or 0), share.index, *extra)

    def run_feed(self, feed: Feed, loader: int | None) -> None:
        session, logbook, batches = self.session, self.logbook, 0
        window, hollow = Window(session.runner, self.step, logbook, loader), HollowOutputs(session.runner.splitter)
        for share in self.shares(feed):
            batches += 1
            logbook.begin_batch(share.size)
            self.call_hooks("start", share, loader)
            window.begin([share], (*self.key, loader or 0))
            passes = window.run(0)
            session.multipliers.observe(window.means, logbook, self.short, sum(share.sizes))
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
            self.logs_steps = self.world.any(bool(self.logbook.steps))
        if self.logs_steps or (self.world.size == 1 and self.logbook.steps):
            reduced = self.logbook.reduce_step()
            self.logbook.steps.clear()
            self.trainer.results.show(reduced)
            self._write(reduced, self.logged_steps, with_epoch=False)
        self.logged_steps += 1

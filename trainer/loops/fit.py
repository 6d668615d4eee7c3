"""The training loop."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from instep.checkpoints import contents
from instep.core import lightning_compat
from instep.core.progress import AFTER_BATCH, AFTER_EPOCH, AFTER_VALIDATION
from instep.core.rng import seed_all
from instep.data.loaders import DistributedLoader
from instep.data.share import Share
from instep.runtime.session import Session
from instep.step import replicas
from instep.step.manual import Manual
from instep.step.train_step import Automatic
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .evaluate import Evaluation, HollowOutputs

COMPARE_REPLICAS_EVERY = 1000


class Stopped(Exception):
    """All ranks leave the loop at a step boundary, because one of them got a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


class FitLoop:
    def __init__(self, session: Session) -> None:
        self.session, self.trainer, self.progress = session, session.trainer, session.progress
        self.hooks, self.world, self.aggregator = session.hooks, session.world, session.aggregator
        self.results, self.reporter = self.trainer.results, session.reporter
        self.optimization: Automatic | Manual
        if session.model.automatic_optimization:
            self.optimization = Automatic(session, self._flags)
        else:
            self.optimization = session.manual = Manual(session, self._flags)
        session.before_saving = self._catch_up
        self.validation = Evaluation(session, "validation")
        self.sees_batches = bool(self.hooks.of("on_train_batch_start"))
        self.batch_end = self.hooks.of("on_train_batch_end")
        self.window_end = self.batch_end + self.hooks.of("on_train_batch_end", late=True)  # those that save
        self.hollow = HollowOutputs(session.runner.splitter)
        self.scheduler_hook = session.model.lr_scheduler_step
        self.schedules = bool(session.optimizers.schedulers) and session.manual is None
        plateau = any(c.reduce_on_plateau and c.interval == "step" for c in session.optimizers.schedulers)
        self.always_reduce = plateau or any(map(lightning_compat.checks_between_log_steps, self.trainer.callbacks))
        self.time_limit, self.clock = self.trainer.time_limit(), time.monotonic()
        run_checkpoint = self.trainer.run_checkpoint
        self.save_every = (
            math.inf
            if run_checkpoint is None or run_checkpoint.every_minutes is None
            else 60 * run_checkpoint.every_minutes
        )
        self.signal, self.save_due, self.stop_agreed, self.updated = 0, False, False, True
        self.first_batch, self.skipped_rest = True, False

    def run(self) -> None:
        if not self._has_work() or not self.session.feeds("train"):
            return
        self._sanity_check()
        self.trainer.training = True
        self.hooks.call("on_train_start")
        while self._has_work():
            if self.progress.pending != AFTER_EPOCH:
                self._begin_epoch()
                if self.progress.pending:  # a resume, from a checkpoint that a callback saved
                    self._after_update()
                for window in self._windows():
                    self._train_on(window)
                    if self._finished():
                        break
            self._end_epoch()
        self.hooks.call("on_train_end")

    def _train_on(self, window: Sequence[Share]) -> None:
        """One update: a window holds `accumulate_grad_batches` batches, or what the epoch has left."""
        progress = self.progress
        progress.log_step = progress.step
        self.world.heartbeat.at_step(progress.step)
        self.optimization.begin(window, (self.session.seed, "step", progress.epoch))
        for number, share in enumerate(window):
            self.aggregator.begin_batch(share.size)
            self.session.on_last_batch = share.last
            if self.sees_batches and not self._begin_batch(share, number):
                return
            outputs = self.optimization.run(number, wants_outputs=bool(self.window_end))
            if number == len(window) - 1:
                self._update(share, len(window))
            self._end_batch(share, outputs, ends_window=number == len(window) - 1)
        self._after_update()

    def _has_work(self) -> bool:
        """A checkpoint from the last step may still owe that step's validation."""
        return bool(self.progress.pending) or not self._finished()

    def _finished(self) -> bool:
        trainer, progress = self.trainer, self.progress
        epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        out_of_steps = 0 <= trainer.max_steps <= progress.step or progress.step == trainer.stop_after
        return out_of_steps or 0 <= epochs <= progress.epoch or self.stop_agreed

    def _sanity_check(self) -> None:
        trainer = self.trainer
        if trainer.num_sanity_val_steps and self.session.request.fresh and self.session.feeds("val"):
            trainer.sanity_checking = True
            self.hooks.call("on_sanity_check_start")
            self.validation.run(sanity=True)
            self.hooks.call("on_sanity_check_end")
            self.results.callback.clear()
            self.results.bar.clear()

    def _begin_epoch(self) -> None:
        session, progress = self.session, self.progress
        session.data_epoch = progress.epoch
        self.feed: DistributedLoader = session.feeds("train")[0]
        self.validate_every = self._validation_interval()
        progress.log_step, self.updates = progress.log_step if progress.pending else progress.step, 0
        seed_all((session.seed, "epoch", progress.epoch), session.site.devices)
        self.hooks.call("on_train_epoch_start")
        saved = session.checkpoint or session.request.carried
        if saved is not None and progress.batch and self.hooks.of("on_train_epoch_start"):
            # The hook has set up what no checkpoint holds. What one does hold must not be changed twice.
            contents.restore_training(session, saved, from_file=saved is session.checkpoint)
            contents.restore_callbacks(self.trainer, saved, but=self.trainer.run_checkpoint)
        session.checkpoint = session.request.carried = None
        self.reporter.begin_epoch(progress, self.feed.length, self.trainer.max_epochs, self.trainer.max_steps)

    def _validation_interval(self) -> int | None:
        """In batches. None for the end of the epoch."""
        interval, length = self.trainer.val_check_interval, self.feed.length
        if isinstance(interval, int):
            if interval > length and self.trainer.check_val_every_n_epoch is not None and self.session.feeds("val"):
                raise ConfigError(
                    f"val_check_interval={interval}, but an epoch has {length} batches. Lower it, or set "
                    "check_val_every_n_epoch=None to count batches across epochs."
                )
            return interval
        if interval != 1 and length == math.inf:
            raise ConfigError(
                f"val_check_interval={interval} is a fraction, but the loader has no length. Give a count."
            )
        return None if interval == 1 else max(1, int(length * interval))

    def _windows(self) -> Iterator[list[Share]]:
        progress, enter = self.progress, self.world.heartbeat.enter
        if progress.last_batch or self._finished():
            return
        resumed = bool(progress.batch)
        state = progress.stream_state if self.first_batch else None  # after that, the stream keeps its own place
        shares = self.feed.source.shares(progress.epoch, progress.batch, self.feed.limit, state)
        enter(Phase.STARTUP)  # workers start, and a stream may be replayed
        while not progress.last_batch and (window := list(islice(shares, self.trainer.accumulate_grad_batches))):
            yield window
            enter(Phase.DATA)
        if not progress.batch and not self.skipped_rest:
            raise ConfigError(
                "The train loader gave no batches. A generator is used up after one epoch: pass a DataLoader."
            )
        progress.last_batch = True
        scaler = self.session.precision.scaler
        if not (self.updates or resumed or scaler or self.skipped_rest or self.session.manual):
            raise ConfigError(
                f"Epoch {progress.epoch} made no update: `training_step` returned no loss, or no finite one with a "
                "weight, for any batch. Check that it returns its loss."
            )

    def _begin_batch(self, share: Share, number: int) -> bool:
        """False if the module's hook returned -1, to skip the rest of the epoch."""
        session, batch = self.session, self.session.runner.for_hooks(share, 0)
        seed_all((session.seed, "hooks", self.progress.epoch, share.index, self.world.rank), session.site.devices)
        answer = self.hooks.call("on_train_batch_start", batch, share.index)
        self.skipped_rest = isinstance(answer, int) and answer == -1
        if self.skipped_rest and not self.world.unanimous():
            raise ConfigError(
                "`on_train_batch_start` returned -1 on some ranks only. Decide it on values that all share."
            )
        self.world.advance()
        if self.skipped_rest:
            if number:
                self._update(share, number)
            self.progress.last_batch, self.aggregator.samples = True, None
            self._step_schedulers("epoch", plateau=False, count=self.progress.epoch + 1)
        return not self.skipped_rest

    def _update(self, share: Share, batches: int) -> None:
        progress = self.progress
        self.updated = self.optimization.finish()
        self.aggregator.collect()
        self._take_flags(self.optimization.agreed)
        progress.step += self.updated
        progress.batch, progress.last_batch, progress.stream_state = share.index + 1, share.last, share.stream_state
        progress.batches_in_all, progress.window = progress.batches_in_all + batches, batches
        self.updates += self.updated
        if self.updated:
            self._step_schedulers("step", plateau=False, count=share.index + 1)
        if share.last:
            self._step_schedulers("epoch", plateau=False, count=progress.epoch + 1)
        if self.updated and progress.step % COMPARE_REPLICAS_EVERY == 0:
            replicas.compare(self.session.model, self.world, progress.step)

    def _end_batch(self, share: Share, outputs: Any, ends_window: bool) -> None:
        hooks = self.window_end if ends_window else self.batch_end
        self.progress.pending = AFTER_BATCH if ends_window else ""
        if self.first_batch or self.always_reduce or (hooks and ends_window and self._logs_now()):
            self._reduce_step()
            self.first_batch = False
        if hooks:
            outputs = self.hollow.choose(share, outputs) or {}
            outputs = outputs if share.size else outputs | {"loss": torch.zeros(())}
            self.hooks.run(hooks, outputs, self.session.runner.for_hooks(share, 0), share.index)
        self.reporter.advance(sum(share.sizes), share.index + 1, self.results.bar)

    def _logs_now(self) -> bool:
        every = self.trainer.log_every_n_steps
        return bool(every) and self.updated and self.progress.step % every == 0

    def _reduce_step(self) -> Any:
        self.world.heartbeat.enter(Phase.LOGGING)
        reduced = self.aggregator.reduce_step()
        self.results.show(reduced)
        return reduced

    def _after_update(self) -> None:
        """Log, validate and save. A checkpoint from within this says how far it got, in `progress.pending`."""
        progress = self.progress
        self.aggregator.samples = None
        # Under manual optimisation, a batch with no step may leave gradients behind, which no checkpoint holds.
        settled = self.updated or progress.last_batch or self.session.manual is None
        if settled and (self.signal or self.save_due):
            self._save_or_stop()
        if progress.pending != AFTER_VALIDATION:
            if not self.stop_agreed and self._wants_stop():
                self.stop_agreed = self.world.unanimous()  # if not, the wish rides with the next gradients
            self.world.advance()
            if self._logs_now() or self.stop_agreed:
                self.session.writer.write(self._reduce_step(), progress.log_step, progress.epoch)
                self.aggregator.steps.clear()
            if self._validates_now():
                self._catch_up()
                self._reduce_step()
                progress.pending = AFTER_VALIDATION
                self.validation.run()
                self.trainer.training = True
                self._agree()
                if settled and self.signal:
                    self._save_or_stop()
        if self.updated:
            self._step_schedulers("step", plateau=True, count=progress.batch)
        progress.pending = ""

    def _validates_now(self) -> bool:
        """A validation that falls inside a window waits for its end, where a checkpoint can be exact."""
        progress, epochs = self.progress, self.trainer.check_val_every_n_epoch
        count = progress.batches_in_all if epochs is None else progress.batch
        due = progress.last_batch if self.validate_every is None else count % self.validate_every < progress.window
        in_epoch = epochs is None or (progress.epoch + 1) % epochs == 0
        return (due or self.stop_agreed) and in_epoch and bool(self.session.feeds("val"))

    def _end_epoch(self) -> None:
        """An epoch that was cut short gets its hooks too, but stays open, so that a later fit can finish it."""
        progress, session = self.progress, self.session
        self._catch_up()
        if progress.pending != AFTER_EPOCH:
            replicas.compare(session.model, self.world, progress.step)
            self.results.show(self.aggregator.reduce_step() | self.aggregator.reduce_epoch())
            if self.hooks.of("on_train_epoch_end"):
                self.hooks.call("on_train_epoch_end")
                self.results.show(self.aggregator.reduce_epoch())
            progress.pending = AFTER_EPOCH if progress.last_batch else ""
            self.hooks.call("on_train_epoch_end", late=True)
        reduced = self.aggregator.reduce_epoch()
        self.results.show(reduced)
        if progress.last_batch:
            self._step_schedulers("epoch", plateau=True, count=progress.epoch + 1)
        session.writer.write(reduced, progress.log_step, progress.epoch)
        self.reporter.end_epoch(self.results.bar)
        if progress.last_batch:
            self.aggregator.end_epoch()
            progress.epoch, progress.batch, progress.last_batch = progress.epoch + 1, 0, False
            progress.pending, self.skipped_rest, session.on_last_batch = "", False, False
            if (every := self.trainer.reload_dataloaders_every_n_epochs) and progress.epoch % every == 0:
                progress.stream_state = None
            session.checkpoint = session.request.carried = None
        self._agree()
        if self.signal:
            self._save_or_stop()

    def _step_schedulers(self, interval: str, plateau: bool, count: int) -> None:
        if self.schedules:
            self.session.optimizers.step_schedulers(
                interval, plateau, count, self.results.callback, self.scheduler_hook
            )

    def _wants_stop(self) -> bool:
        return self.trainer.should_stop and self.progress.epoch >= (self.trainer.min_epochs or 0)

    def _flags(self) -> list[bool]:
        """What this rank wants of all. They ride with the gradients, so agreeing costs no collective."""
        now, number, session = time.monotonic(), self.session.site.stop.signal, self.session
        self.progress.seconds += now - self.clock
        self.clock = now
        out_of_time = self.time_limit is not None and self.progress.seconds >= self.time_limit
        return [
            self.trainer.should_stop or out_of_time,
            now - session.saved_at >= self.save_every,
            number == signal.SIGINT,
            number == signal.SIGTERM,
            session.metrics_read,
        ]

    def _take_flags(self, flags: Sequence[float]) -> None:
        if any(flags):
            stop, save, interrupt, terminate, metrics_read = flags
            self.trainer.should_stop |= bool(stop)
            self.stop_agreed |= bool(stop) and self._wants_stop()
            self.save_due |= bool(save)
            self.signal = self.signal or (signal.SIGTERM if terminate else signal.SIGINT if interrupt else 0)
            self.always_reduce |= bool(metrics_read) and self.world.size > 1

    def _agree(self) -> None:
        self._take_flags([any(column) for column in zip(*self.world.gather(self._flags()), strict=True)])

    def _catch_up(self) -> None:
        self.optimization.catch_up()
        self.save_due = False

    def _save_or_stop(self) -> None:
        self._catch_up()
        run_checkpoint = self.trainer.run_checkpoint
        path = None if run_checkpoint is None or self.trainer.fast_dev_run else run_checkpoint.save(self.trainer)
        if self.signal:
            saved = "Checkpointing is off." if path is None else f"Saved {path}; go on with ckpt_path='last'."
            self.reporter.say(f"Stopped by {signal.Signals(self.signal).name} at step {self.progress.step}. {saved}")
            raise Stopped(self.signal)

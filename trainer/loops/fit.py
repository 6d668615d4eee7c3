"""The training loop. `FitLoop.run` shows all of it, and `step/train_step.py` shows one update."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from instep.checkpoints.registry import Resume
from instep.core import lightning_compat
from instep.core.hooks import Hooks
from instep.core.progress import Progress, SavePoint, Status
from instep.core.seeder import Seeder
from instep.core.settings import Settings
from instep.data.loaders import Loaders
from instep.data.share import Share
from instep.data.transfer import HookOutputs, Transfer
from instep.metrics.logs import Logs
from instep.optim.optimizers import Optimizers
from instep.step import replicas
from instep.step.interface import Step, Update
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .control import Control, Stopped
from .counters import CounterCheck
from .evaluate import EvaluationLoop
from .reporter import Reporter

COMPARE_REPLICAS_EVERY = 1000


@dataclass(kw_only=True, eq=False)
class FitLoop:
    """Runs the epochs of a fit: it hands windows of batches to the step, and logs, validates and saves in between."""

    step: Step
    validation: EvaluationLoop
    control: Control
    loaders: Loaders
    transfer: Transfer
    optimizers: Optimizers
    hooks: Hooks
    logs: Logs
    reporter: Reporter
    settings: Settings
    status: Status
    progress: Progress
    seeder: Seeder
    world: World
    resume: Resume
    fresh: bool
    """Whether this fit starts from step 0."""

    def run(self) -> None:
        """Train until a limit is reached. On a signal it saves, and raises `Stopped`."""
        self.control.agree_on_stop()  # `on_fit_start` may have asked for a stop, as a spent Timer does
        if not self._has_work() or not self.loaders.open("train"):
            return
        self._sanity_check()
        self._begin_training()
        while self._has_work():
            if self.progress.save_point is not SavePoint.AFTER_EPOCH:
                self._begin_epoch()
                if self.progress.save_point:  # a resume, from a checkpoint that a callback saved
                    self._log_validate_and_save()
                for window in self._windows():
                    run = self.step.run_forward_only if self.status.forward_only else self.step.run
                    update = run(window, ("step", self.progress.epoch), self)
                    self._count(update, window)
                    if not self._skipped_rest:
                        self.end_batch(window[-1], update.outputs, ends_window=True)
                        self._log_validate_and_save()
                    if self.control.finished:
                        break
            self._end_epoch()
        self.control.wait_for_save()
        self.hooks.call("on_train_end")

    def __post_init__(self) -> None:
        hooks = self.hooks
        self._automatic = hooks.model.automatic_optimization
        self._counts_every_window = self.settings.conventions.counts_optimizer_calls
        self._hook_outputs = HookOutputs(self.transfer.splitter)
        reads = self.world.size > 1 and any(self.world.gather(hooks.read_metrics_in_batches(), "the start of the fit"))
        self._watches_every_step = reads or any(map(lightning_compat.checks_between_log_steps, hooks.callbacks))
        self._find_hooks()
        hooks.on_new_callbacks.append(self._find_hooks)
        self._counters = CounterCheck(hooks.model, hooks.callbacks, self.step.window.batcher, self.logs.context)
        self._applied = self._counted = True
        """Whether the latest update stepped the optimisers, and whether it counts as a step."""
        self._first_batch = True
        self._skipped_rest = False
        """Whether `on_train_batch_start` has returned -1 in this epoch."""

    def _find_hooks(self) -> None:
        hooks, schedulers = self.hooks, self.optimizers.schedulers
        self._batch_start = hooks.of("on_train_batch_start")
        self._batch_end = hooks.of("on_train_batch_end")
        self._window_end = self._batch_end + hooks.of("on_train_batch_end", late=True)  # and checkpoint callbacks
        self.wants_outputs = bool(self._window_end)
        self._watches_every_step |= any(config.reduce_on_plateau and config.interval == "step" for config in schedulers)
        holds = any(hasattr(type(own), "step") and hasattr(own, "state_dict") for own in vars(hooks.model).values())
        self._may_see_rates = bool(schedulers and (self._batch_start or self._window_end or holds))
        """Whether the user's code may read a scheduled rate without asking the Trainer."""

    def _has_work(self) -> bool:
        """Whether the fit is unfinished, or resumes from a last step whose logging or validation is still to do."""
        return self.progress.save_point is not None or not self.control.finished

    def _sanity_check(self) -> None:
        self.status.enter("sanity_check")
        if self.settings.num_sanity_val_steps and self.fresh and self.loaders.open("val"):
            self.hooks.call("on_sanity_check_start")
            self.validation.run(sanity=True)
            self.hooks.call("on_sanity_check_end")
            self.logs.results.clear()

    def _begin_training(self) -> None:
        seeds = self.seeder.state()
        self.status.enter("train")
        self.status.epoch_left_open = False
        self.hooks.call("on_train_start")
        self.status.restarting &= bool(self.progress.batch) and self.progress.save_point is not SavePoint.AFTER_EPOCH
        self.control.note_validation()
        if not self.fresh:  # a seed that the hook sets belongs to the run's start, and not to this point
            self.seeder.load_state(seeds)

    # An epoch.

    def _begin_epoch(self) -> None:
        progress = self.progress
        self.loaders.epoch = progress.epoch
        self.loaders.open("train")
        self._updates_in_epoch = 0
        self.status.in_last_batch = False
        if progress.save_point is None:
            progress.log_step = progress.step
        self.seeder.begin_pass(progress.total_batches - progress.batch, progress.batch)
        self.seeder.reseed(("epoch", progress.epoch))
        self.hooks.call("on_train_epoch_start")
        if progress.batch and self.hooks.of("on_train_epoch_start"):
            self.resume.restore_again()
        self.resume.release()
        self.status.restarting = False
        self.status.earlier_batches, self.status.batch_index = (
            progress.total_batches - progress.batch,
            progress.batch - 1,
        )
        (self._loader,) = self.loaders.open("train")  # only now, since the hook may have changed or reloaded the data
        self._validate_every = self._validation_interval()
        self.reporter.begin_epoch(progress, self._loader.length, self.settings.max_epochs, self.settings.max_steps)

    def _windows(self) -> Iterator[list[Share]]:
        """This rank's shares for each update: `accumulate_grad_batches` batches, or what the epoch has left."""
        progress, heartbeat = self.progress, self.world.heartbeat
        if progress.last_batch or self.control.finished:
            return
        resumed = bool(progress.batch)
        place = replace(self.loaders.place) if self._first_batch else None  # after that, the stream keeps its own place
        shares = self._loader.source.shares(progress.epoch, progress.batch, self._loader.limit, place)
        heartbeat.enter(Phase.STARTUP)  # workers start, and a stream may be replayed
        while not progress.last_batch and (window := list(islice(shares, self._window_size()))):
            progress.log_step = progress.step
            heartbeat.at_step(progress.step)
            if not self._counters.done:
                self._counters.before(window)
            yield window
            heartbeat.enter(Phase.DATA)
        if not progress.batch and not self._skipped_rest:
            raise ConfigError(
                "The train loader gave no batches. A generator is used up after one epoch: pass a DataLoader."
            )
        progress.last_batch = True
        may_drop_all = not self._automatic or self.settings.precision == "16-mixed"  # the loss scale may be settling
        if not (self._updates_in_epoch or resumed or self._skipped_rest or may_drop_all or self.status.forward_only):
            problem = (
                f"Epoch {progress.epoch} made no update: `training_step` returned no loss, or no finite one with a "
                "weight, for any batch. Check that it returns its loss."
            )
            if not self._counts_every_window:  # `max_steps` would never be reached
                raise ConfigError(problem)
            warnings.warn(problem, stacklevel=1)

    def _window_size(self) -> int:
        return 1 if self.status.forward_only else self.settings.accumulate_grad_batches

    def _end_epoch(self) -> None:
        """Run the closing hooks and log the epoch. One that was cut short stays open, so a later fit can finish it."""
        progress, aggregator, results = self.progress, self.logs.training, self.logs.results
        self.prepare_to_save()
        if progress.save_point is not SavePoint.AFTER_EPOCH:
            replicas.compare(self.hooks.model, self.world, progress.step)
            self.step.window.model.buffers.compare()
            results.show(aggregator.reduce_step() | aggregator.reduce_epoch())
            self.logs.call_epoch_end(self.hooks, "on_train_epoch_end")
            progress.save_point = SavePoint.AFTER_EPOCH if progress.last_batch else None
            self.hooks.call("on_train_epoch_end", late=True)
        reduced = aggregator.reduce_epoch()
        results.show(reduced)
        if progress.last_batch:
            self._step_schedulers("epoch", plateau=True, count=progress.epoch + 1)
        self.logs.writer.write(reduced, progress.log_step, progress.epoch)
        self.reporter.end_epoch(results.bar)
        if progress.last_batch:
            aggregator.end_epoch()
            progress.next_epoch()
            self._skipped_rest = False
            if (every := self.settings.reload_dataloaders_every_n_epochs) and progress.epoch % every == 0:
                self.loaders.place.stream = self.loaders.place.bookmark = None
            self.resume.release()
        self.status.epoch_left_open = bool(progress.batch)
        self.control.exchange_flags()
        if self.control.signal:
            self._save_and_obey_signal()

    # A batch. The step calls `begin_batch` and `end_batch`, as `BatchHooks` describes.

    def begin_batch(self, share: Share) -> bool:
        """Run the hooks before `share`. False if the module's returned -1, to skip the rest of the epoch."""
        self.logs.training.begin_batch(share.size)
        self.seeder.begin_batch(share.index)
        self.status.in_last_batch, self.status.batch_index = share.last, share.index
        self.hooks.follow_callbacks()
        if self._batch_start:
            batch = self.transfer.for_hooks(share, 0)
            data_rank = self.world.mesh.data_rank
            self.seeder.reseed(("hooks", self.progress.epoch, share.index, data_rank), share.index, data_rank)
            answer = self.hooks.run(self._batch_start, batch, share.index)
            self._skipped_rest = isinstance(answer, int) and answer == -1
            if self._skipped_rest and self.world.rendezvous("skipping the rest of the epoch"):
                raise ConfigError(
                    "`on_train_batch_start` returned -1 on some ranks only. Decide it on values that all share."
                )
        self.world.advance()  # with or without hooks, which the ranks need not share
        return not self._skipped_rest

    def end_batch(self, share: Share, outputs: Any, ends_window: bool = False) -> None:
        """Run the hooks after `share`, with its `outputs`. Checkpoint callbacks run only if it `ends_window`."""
        hooks = self._window_end if ends_window else self._batch_end
        self.progress.save_point = SavePoint.AFTER_BATCH if ends_window else None
        self.seeder.end_batch(share.index)
        watched = self._watches_every_step or self.control.metrics_read
        if self._first_batch or watched or (hooks and ends_window and self._logs_now()):
            self.logs.reduce_step()
            self._first_batch = False
        if hooks:
            outputs = self._hook_outputs.for_share(share, outputs) or {}
            outputs = outputs if share.size else outputs | {"loss": torch.zeros(())}
            self.hooks.run(hooks, outputs, self.transfer.for_hooks(share, 0), share.index)
        if ends_window and not self._counters.done:
            self._counters.after()
        self.reporter.advance(sum(share.sizes), share.index + 1, self.logs.results.bar)

    # After an update.

    def _count(self, update: Update, window: Sequence[Share]) -> None:
        """Move the counters and the schedulers past `update`."""
        progress = self.progress
        share = window[update.batches] if self._skipped_rest else window[-1]
        if update.batches:
            self.logs.training.collect()
            if update.flags is None:
                self.control.exchange_flags()
            else:
                self.control.accept(update.flags)
            progress.log_step = progress.step
            progress.batch = share.index + 1
            progress.total_batches += update.batches
            progress.window_size = update.batches
            self.loaders.place.stream, self.loaders.place.bookmark = share.stream_state, share.bookmark
        progress.last_batch = share.last or self._skipped_rest
        if self._skipped_rest:
            self.logs.training.samples, self.status.in_last_batch = None, True
        if update.applied is None and self._may_count_late():
            self._applied, self._counted, batch = False, False, progress.batch
            self.step.late_count.pending = lambda: self._count_step(self.step.was_applied(), batch)
        elif update.batches:
            self._count_step(self.step.was_applied() if update.applied is None else update.applied, progress.batch)
        if progress.last_batch:
            self._step_schedulers("epoch", plateau=False, count=progress.epoch + 1)

    def _count_step(self, applied: bool, batch: int) -> None:
        self._applied, self._counted = applied, applied or (self._counts_every_window and not self.status.forward_only)
        self._updates_in_epoch += applied
        if self._counted:
            self.progress.step += 1
            self._step_schedulers("step", plateau=False, count=batch)
            if self.progress.step % COMPARE_REPLICAS_EVERY == 0:
                replicas.compare(self.hooks.model, self.world, self.progress.step)

    def _may_count_late(self) -> bool:
        """Whether counting this update can wait for the next, since nothing until then depends on its overflow."""
        late, step, settings = self.step.late_count, self.progress.step + 1, self.settings
        was_read, late.was_read = late.was_read, False
        due = step == settings.max_steps or any(
            every and step % every == 0 for every in (settings.log_every_n_steps, COMPARE_REPLICAS_EVERY)
        )
        watched = was_read or self._first_batch or self._watches_every_step or self._may_see_rates
        return not (due or watched or self.progress.last_batch or self._counts_every_window)

    def _log_validate_and_save(self) -> None:
        """Do the work that follows an update. `progress.save_point` tells a checkpoint how far that has got."""
        progress, control = self.progress, self.control
        self.logs.training.samples = None
        # Under manual optimisation, a batch with no step may leave gradients behind, which no checkpoint holds.
        can_save = self._automatic or self._applied or progress.last_batch
        if can_save and (control.signal or control.save_due):
            self._save_and_obey_signal()
        if progress.save_point is not SavePoint.AFTER_VALIDATION:
            control.vote_on_stop()
            if self._logs_now() or control.stopping:
                self.logs.writer.write(self.logs.reduce_step(), progress.log_step, progress.epoch)
                self.logs.training.steps.clear()
            if self._validates_now():
                self._validate(can_save)
        if self._counted:
            self._step_schedulers("step", plateau=True, count=progress.batch)
        progress.save_point = None

    def _validate(self, can_save: bool) -> None:
        """Validate. If it `can_save`, a signal undoes the validation and saves, so that a resume runs it whole."""
        self.prepare_to_save()
        self.logs.reduce_step()
        self.progress.save_point = SavePoint.AFTER_VALIDATION
        try:
            self.validation.run(may_give_up=can_save)
        except Stopped:
            self.progress.save_point = SavePoint.AFTER_BATCH
        self.status.enter("train")
        self.control.note_validation()
        self.control.exchange_flags()
        if can_save and self.control.signal:
            self._save_and_obey_signal()

    def _logs_now(self) -> bool:
        every = self.settings.log_every_n_steps
        every = 1 if self.settings.fast_dev_run else every
        return bool(every) and self._counted and self.progress.step % every == 0

    def _validation_interval(self) -> int | None:
        """The batches between two validations. None for once an epoch, and for a duration."""
        interval, length = self.settings.val_check_interval, self._loader.length
        self._validates_by_time = not isinstance(interval, int | float)
        if not isinstance(interval, int | float):
            return None
        if isinstance(interval, int):
            if interval > length and self.settings.check_val_every_n_epoch is not None and self.loaders.open("val"):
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

    def _validates_now(self) -> bool:
        """Whether to validate now. One that is due inside a window waits for its end, where a checkpoint is exact."""
        progress, every, epochs = self.progress, self._validate_every, self.settings.check_val_every_n_epoch
        count = progress.total_batches if epochs is None else progress.batch
        due = progress.last_batch if every is None else count % every < progress.window_size
        due = self.control.validation_due if self._validates_by_time else due
        in_epoch = epochs is None or (progress.epoch + 1) % epochs == 0
        return (due or self.control.stopping) and in_epoch and bool(self.loaders.open("val"))

    def _step_schedulers(self, interval: str, plateau: bool, count: int) -> None:
        if self._automatic and self.optimizers.schedulers:
            metrics, hook = self.logs.results.callback, self.hooks.model.lr_scheduler_step
            self.optimizers.step_schedulers(interval, plateau, count, metrics, hook)

    def prepare_to_save(self) -> None:
        """Make sure that the latest update was finite. Call it wherever a checkpoint may follow."""
        self.step.catch_up()
        self.control.save_due = False

    def _save_and_obey_signal(self) -> None:
        self.prepare_to_save()
        self.control.save_and_obey_signal()

"""One update under automatic optimisation. `TrainStep.run` shows all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.core.rng import Key
from instep.data.share import Share
from instep.optim.gradients import Gradients
from instep.optim.optimizers import needs_closure, takes_closure
from instep.strategies.devices import widest_float
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .accumulator import LOSS, WEIGHT, ControlValues, GradientAccumulator, on_host
from .closure import Closures
from .finite_check import FiniteCheck, LateFiniteCheck
from .interface import BatchHooks, Step, Update
from .memory_retry import MemoryRetry


@dataclass(kw_only=True, eq=False)
class TrainStep(Step):
    """Turns a window of batches into one step of every optimiser, with the same result under every strategy."""

    def run(self, shares: Sequence[Share], key: Key, batch_hooks: BatchHooks) -> Update:
        """Forward, backward, reduce, check, clip and step. The arguments are those of `Step.run`."""
        window, accumulator, check = self.window, self.accumulator, self.check
        window.begin(shares, key)
        accumulator.begin()

        # Forward and backward, a micro-batch at a time.
        done, outputs = 0, None
        while done < len(shares) and batch_hooks.begin_batch(shares[done]):
            for attempt in self.retry.attempts(done):  # just one, unless micro_batch_size="auto" runs out of memory
                with attempt:
                    for micro_batch in window.micro_batches(done):
                        accumulator.backward(window.forward(micro_batch))
            outputs = self._take_outputs(batch_hooks.wants_outputs)
            done += 1
            if done < len(shares):
                batch_hooks.end_batch(shares[done - 1], outputs)
                window.release(done - 1, needed_again=self._replays)
        if not done:
            return Update(applied=False, batches=0)

        # Reduce: average the gradients over the ranks. Usually the last backward has already done so as it ran.
        control = accumulator.reduce()
        window.world.heartbeat.enter(Phase.OPTIMIZER)

        # Check: all ranks drop an update that has no weight, or that is not finite.
        self.late_count.count_pending()
        factor = check.read(control)
        if factor is None or not check.check_finite(accumulator.rescale(factor), control):
            return Update(False, done, outputs, check.flags)

        # Clip and step: each optimiser, and then the constraints' multipliers.
        self.multipliers.observe(window.means, window.aggregator, "train", window.samples, check.overflow)
        for optimizer in self.optimizers.all:
            self._clip(optimizer)
            self._step(optimizer, control)
        self.multipliers.step()
        return Update(True if check.overflow is None else None, done, outputs, check.flags)

    def was_applied(self) -> bool:
        return self.check.was_applied()

    def catch_up(self) -> None:
        self.late_count.count_pending()
        self.check.catch_up()

    def __post_init__(self) -> None:
        model, hooks = self.window.model, self.hooks
        self._own_zero_grad = hooks.override("optimizer_zero_grad")
        self._own_clip = hooks.override("configure_gradient_clipping")
        self._own_step = hooks.override("optimizer_step")
        self._find_closures()
        self.optimizers.on_replace.append(self._find_closures)
        needs_closures = any(map(needs_closure, self.optimizers.all))
        if needs_closures:
            model.strategy.require("closure optimisers")
            self._check_no_loss_scale()
        self.accumulator = GradientAccumulator(self.window, self.optimizers, hooks, self.own_flags, self._zero_grad)
        if self.settings.conventions.divides_hook_loss:
            self.accumulator.as_hooks_get = lambda loss: loss / self.settings.accumulate_grad_batches
        self.retry = MemoryRetry(self.window, self._replay)
        skips = self.settings.on_nonfinite == "skip"
        needs_result_now = skips or needs_closures or self._own_step
        kind = FiniteCheck if model.device.type == "cpu" or needs_result_now else LateFiniteCheck
        self.check = kind(self.accumulator, self.progress, skips, self._recompute)
        if isinstance(self.check, LateFiniteCheck):
            self.check.device_can_skip = self._device_can_skip

    def _find_closures(self) -> None:
        self._closures = {own: Closures(own) for own in self.optimizers.all if self._own_step or takes_closure(own)}
        self._replays = bool(self._closures) or self.window.batcher.automatic

    def _device_can_skip(self) -> bool:
        """Whether the device alone can skip an overflowed update. Not if a hook would run for it, which it must not."""
        hooked = self._own_clip is not None or self.hooks.of("on_before_optimizer_step")
        return not hooked and self.multipliers.can_skip() and all(map(self.optimizers.can_skip, self.optimizers.all))

    def _take_outputs(self, wanted: bool) -> dict[str, Any] | None:
        if not wanted:
            self.window.take_passes()
            return None
        output = self.window.take_output()
        outputs = {"loss": output} if isinstance(output, Tensor) else dict(output or {})
        return outputs | {"loss": self.accumulator.as_hooks_get(outputs["loss"].detach())} if outputs else outputs

    def _zero_grad(self) -> None:
        for optimizer in self.optimizers.all:
            self.hooks.call("on_before_zero_grad", optimizer)
            if self._own_zero_grad is None:
                self.optimizers.zero_grad(optimizer)
            else:
                self._own_zero_grad(self.progress.epoch, self.window.shares[0].index, optimizer)

    def _clip(self, optimizer: Optimizer) -> None:
        """Clip one optimiser's gradients as the settings say, or as the module's `configure_gradient_clipping` does."""
        self.hooks.call("on_before_optimizer_step", optimizer)
        limit, algorithm = self.settings.gradient_clip_val, self.settings.gradient_clip_algorithm
        if self._own_clip is not None:
            self._own_clip(optimizer, limit, algorithm)
        elif limit:
            Gradients([optimizer], self.window.world).clip(limit, algorithm)

    def _step(self, optimizer: Optimizer, control: ControlValues) -> None:
        if self._own_step is not None:
            closure = self._closure(optimizer, control)
            given = self.optimizers.wrapper_of(optimizer) if self.settings.conventions.wraps_optimizers else optimizer
            self._own_step(self.progress.epoch, self.window.shares[-1].index, given, closure)
        elif optimizer in self._closures:
            optimizer.step(closure=self._closure(optimizer, control))
        else:
            self.optimizers.step(optimizer, self.check.overflow)

    def _closure(self, optimizer: Optimizer, control: ControlValues) -> Callable[[], Any]:
        """A closure for the update's loss. Once the weights have moved, it reruns the window with the same noise."""

        def loss_of(values: ControlValues) -> Tensor:
            return torch.as_tensor(values[LOSS], dtype=widest_float(self.window.model.device)) / values[WEIGHT]

        def recompute() -> Tensor:
            self._check_no_loss_scale()
            values = on_host(self._recompute())
            self.accumulator.rescale(self.accumulator.factor(values))
            self._clip(optimizer)
            return loss_of(values)

        return self._closures[optimizer].make(lambda: loss_of(control), recompute)

    def _check_no_loss_scale(self) -> None:
        if self.window.model.precision.scaler is not None and self._own_step is None:
            raise ConfigError("A closure optimiser cannot skip a step that overflows. Use 'bf16-mixed' or '32-true'.")

    def _recompute(self) -> ControlValues:
        with torch.enable_grad():
            self._replay(len(self.window.shares))
            return self.accumulator.reduce()

    def _replay(self, count: int) -> None:
        """Start the window again, and repeat its first `count` batches without logging or counting them twice."""
        self.window.rewind()
        self.accumulator.begin()
        with self.window.muted():
            for number in range(count):
                for micro_batch in self.window.micro_batches(number):
                    self.accumulator.backward(self.window.forward(micro_batch))
        self.window.take_passes()

"""Automatic optimisation: from a window's gradient to one step of every optimiser."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.core.rng import Key
from instep.data.share import Share
from instep.optim.gradients import Gradients
from instep.optim.optimizers import needs_closure
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .accumulator import FLAGS, IRREGULAR, LOSS, WEIGHT, Update, hook_outputs
from .finite_check import Evidence, nonfinite_error

if TYPE_CHECKING:
    from instep.runtime.session import Session


class _LateReading:
    """Values on their way from a device. Reading them one update later does not stall it."""

    def __init__(self, values: Tensor, evidence: Evidence) -> None:
        self.evidence = evidence
        self.copy = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
        self.copy.copy_(values, non_blocking=values.is_cuda)
        self.arrived = torch.Event(values.device)
        self.arrived.record(torch.accelerator.current_stream(values.device))

    def read(self) -> list[float]:
        self.arrived.synchronize()
        return self.copy.tolist()


class Automatic:
    def __init__(self, session: "Session", flags: Callable[[], list[bool]]) -> None:
        self.session, self.hooks, self.world = session, session.hooks, session.world
        self.optimizers, self.scaler = session.optimizers.all, session.precision.scaler
        self.update = Update(session.runner, session.aggregator, session.hooks, flags, self._clear)
        self.home = session.runner.devices[0]
        self.own_step = self.hooks.override("optimizer_step")
        self.own_clear = self.hooks.override("optimizer_zero_grad")
        self.own_clip = self.hooks.override("configure_gradient_clipping")
        self.closures = [self.own_step is not None or needs_closure(optimizer) for optimizer in self.optimizers]
        if any(map(needs_closure, self.optimizers)):
            session.strategy.require("closure optimisers")
            if self.scaler is not None:
                raise ConfigError(
                    "A closure optimiser cannot skip a step that overflows. Use 'bf16-mixed' or '32-true'."
                )
        self.skips = session.trainer.on_nonfinite == "skip"
        self.reads_late = self.home.type != "cpu" and not (self.scaler or self.skips or any(self.closures))
        self.late: _LateReading | None = None
        self.agreed: Sequence[float] = ()
        """The loop's flags, above 0 where any rank raised one."""

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        self.update.begin(shares, key)

    def run(self, number: int, wants_outputs: bool) -> dict[str, Any] | None:
        passes = self.update.run(number)
        return hook_outputs(passes) if wants_outputs else None

    def _clear(self) -> None:
        for optimizer in self.optimizers:
            self.hooks.call("on_before_zero_grad", optimizer)
            if self.own_clear is not None:
                self.own_clear(self.session.progress.epoch, self.update.shares[0].index, optimizer)
            elif type(optimizer).zero_grad is Optimizer.zero_grad:  # the same, without its profiling
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None
            else:
                optimizer.zero_grad()

    def finish(self) -> bool:
        """Step the optimisers and multipliers. False if all ranks drop the update."""
        update, session = self.update, self.session
        update.finish()
        self.world.heartbeat.enter(Phase.OPTIMIZER)
        loss = self._judge_late() if self.reads_late else self._judge_now()
        if loss is None:
            return False
        if session.multipliers.constraints:
            session.multipliers.observe(
                update.means, session.aggregator, "train", sum([sum(share.sizes) for share in update.shares])
            )
        for optimizer, with_closure in zip(self.optimizers, self.closures, strict=True):
            self._prepare(optimizer)
            if not with_closure:
                session.optimizers.step(optimizer)
            elif self.own_step is None:
                optimizer.step(self._closure(optimizer, loss))
            else:
                self.own_step(
                    session.progress.epoch, update.shares[-1].index, optimizer, self._closure(optimizer, loss)
                )
        session.multipliers.step()
        return True

    def _prepare(self, optimizer: Optimizer) -> None:
        trainer = self.session.trainer
        self.hooks.call("on_before_optimizer_step", optimizer)
        if self.own_clip is not None:
            self.own_clip(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        elif trainer.gradient_clip_val:
            self.session.clip(optimizer, None, None)

    def _closure(self, optimizer: Optimizer, loss: float) -> Callable[[], Any]:
        """Its first call finds the gradient ready. Later ones run the window again, with the same noise."""
        losses = [loss]

        def closure() -> Tensor:
            if not losses:
                self._recompute()
                control = self._control()
                self._whole_gradients(self._factor(control))
                self._prepare(optimizer)
                losses.append(control[LOSS] / control[WEIGHT])
            return torch.tensor(losses.pop(), dtype=torch.float64)

        return closure

    def _recompute(self) -> None:
        with torch.enable_grad():
            self.update.restart(len(self.update.shares))
            self.update.finish()

    def _control(self) -> list[float]:
        control = self.update.control
        assert control is not None
        return control.tolist() if isinstance(control, Tensor) else [float(value) for value in control]

    def _factor(self, control: Sequence[float]) -> float:
        return 1 / ((control[WEIGHT] if control[IRREGULAR] else 1.0) * self.session.precision.scale)

    def _whole_gradients(self, factor: float | Tensor) -> Gradients:
        gradients = Gradients(self.optimizers, self.world)
        if isinstance(factor, Tensor) or factor != 1:
            gradients.scale(factor)
        if not self.hooks.of("on_after_backward"):
            return gradients
        self.hooks.call("on_after_backward")
        return Gradients(self.optimizers, self.world)  # the hook may have replaced some

    def _evidence(self) -> Evidence:
        return Evidence(self.session.progress.step, self.update.shares, self.update.losses)

    def _judge_now(self) -> float | None:
        """Rescale the gradients. Returns the update's loss, or None to drop it."""
        control = self._control()
        self.agreed = control[FLAGS:]
        if not control[WEIGHT]:
            return None
        gradients = self._whole_gradients(self._factor(control))
        bad_loss, bad_gradient = not math.isfinite(control[LOSS]), bool(gradients.nonfinite(self.home))
        if self.scaler is not None and not bad_loss:
            self.scaler.update(overflow=bad_gradient)
            if bad_gradient and not self.scaler.exhausted:
                return None
        if not (bad_loss or bad_gradient):
            return control[LOSS] / control[WEIGHT]
        if not self.skips:
            raise self._error(bad_loss)
        warnings.warn(
            f"Skipping an update whose loss or gradient is not finite, at step {self.session.progress.step}.",
            stacklevel=1,
        )
        return None

    def _error(self, bad_loss: bool) -> Exception:
        evidence = self._evidence()
        local = self.world.size == 1
        if not bad_loss and not local and not self.session.strategy.alters_model:
            self.update.local_only = local = True  # the average has spread it to every rank: see whose it was
            self._recompute()
        return nonfinite_error(evidence, self.world, self.session.model, bad_loss, local)

    def _judge_late(self) -> float | None:
        """The same without waiting for the device: a non-finite update is found out one update later."""
        update, control = self.update, self.update.control
        assert control is not None
        self.catch_up()
        if not update.weight and not self._control()[WEIGHT]:
            self.agreed = [max(pair) for pair in zip_longest(self.agreed, self._control()[FLAGS:], fillvalue=0.0)]
            return None
        if isinstance(control, Tensor):
            gradients = self._whole_gradients(torch.where(control[IRREGULAR] > 0, control[WEIGHT].reciprocal(), 1.0))
            watched = control[LOSS:]
        else:
            self.agreed = control[FLAGS:]
            gradients = self._whole_gradients(self._factor(control))
            watched = control[LOSS].reshape(1)
        flag = gradients.nonfinite(watched.device)
        self.late = _LateReading(torch.cat([flag.to(watched.dtype), watched]), self._evidence())
        return math.nan  # only closures ask for it, and they never read late

    def catch_up(self) -> None:
        """Read the last update's verdict. Nothing is saved or evaluated before this."""
        late, self.late, self.agreed = self.late, None, ()
        if late is not None:
            bad_gradient, loss, *self.agreed = late.read()
            if bad_gradient or not math.isfinite(loss):
                raise nonfinite_error(late.evidence, self.world, None, not math.isfinite(loss), self.world.size == 1)

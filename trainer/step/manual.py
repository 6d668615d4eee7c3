"""Manual optimisation. The step drives the optimisers, and gradients are averaged after each backward."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.core import lightning_compat
from instep.core.precision import is_exhausted
from instep.core.rng import Key
from instep.data.share import Share
from instep.optim.gradients import Gradients
from instep.optim.optimizers import needs_closure, takes_closure
from instep.strategies import torch_compat
from instep.strategies.changes import Contents
from instep.strategies.devices import widest_float
from instep.strategies.errors import ConfigError

from .finite_check import UpdateRecord
from .interface import BatchHooks, Step, Update
from .parameter_hooks import ParameterHooks


@dataclass(kw_only=True, eq=False)
class ManualStep(Step):
    """Runs a `training_step` that calls backward and steps the optimisers itself.

    The model is not wrapped in DDP, whose reducer expects one backward after each forward. Averaging a gradient that
    is already the same on all ranks changes nothing, so users may accumulate as they like. Every rank must make the
    same calls, so one with no samples runs a dummy batch.
    """

    def __post_init__(self) -> None:
        self.model = self.window.model
        self.world = self.window.world
        self.lightning_module = self.model.module  # Lightning's optimiser wrapper looks for it here
        self._counts_calls = self.settings.conventions.counts_optimizer_calls
        self.take_optimizers()
        if any(map(needs_closure, self.optimizers.all)):
            self.model.strategy.require("closure optimisers")
        self._parameter_hooks = ParameterHooks(self.lightning_module)
        self._fraction = 1.0
        """This share's samples over those of an average share."""
        self._losses: list[tuple[Tensor, float]] = []
        self._flags: Sequence[float] | None = None
        self._unaveraged = self._in_backward = self._stepped = self._overflow = self._bad_loss = False
        self._in_probe = False
        self._strategy = self.model.strategy
        self._weighs_at_once = self._strategy.weigh_in_backward(self._weigh)
        if self.window.noise is not None:
            self.window.noise.exact.prober.around = self._standing_still

    def take_optimizers(self) -> None:
        """Route the `step` of the wrappers that `self.optimizers()` returns to `optimizer_step`."""
        self.optimizers.step_through(self, self._count_call)

    def run(self, shares: Sequence[Share], key: Key, batch_hooks: BatchHooks) -> Update:
        """Run the step, as one update however many optimisers step in it. The arguments are those of `Step.run`."""
        window, scaler = self.window, self.model.precision.scaler
        window.begin(shares, key)
        self._fraction = shares[0].size * self.world.mesh.data_size / sum(shares[0].sizes)
        self._stepped = self._overflow = False
        self._flags = None
        self._losses = []
        done, outputs = 0, None
        while done < len(shares) and batch_hooks.begin_batch(shares[done]):
            with self._watching():
                for micro_batch in window.micro_batches(done):
                    window.forward(micro_batch)
                self.average_plain_backward()
            outputs = self._take_outputs(batch_hooks.wants_outputs)
            done += 1
            if done < len(shares):
                batch_hooks.end_batch(shares[done - 1], outputs)
        if not done:
            return Update(applied=False, batches=0)
        if scaler is not None and self._losses:
            scaler.update(self._overflow)
        self.multipliers.observe(window.means, window.aggregator, "train", window.samples)
        if self._stepped and not self._overflow:
            self.multipliers.step()
        self.progress.extra_steps -= self._counts_calls  # the loop counts the batch as one step
        return Update(self._stepped, done, outputs, self._flags)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count_call(self) -> None:
        self.progress.extra_steps += self._counts_calls and not self._in_probe

    def _take_outputs(self, wanted: bool) -> dict[str, Any] | None:
        passes = self.window.take_passes()
        output = passes[0].outputs[0] if passes else None
        if not isinstance(output, Tensor | Mapping | None):
            raise ConfigError(f"`training_step` returned a {type(output).__name__}. Return a tensor, a dict or None.")
        if not wanted:
            return None
        return {"loss": output.detach()} if isinstance(output, Tensor) else dict(output or {})

    def _weigh(self, gradient: Tensor) -> Tensor:
        """Weigh a plain `loss.backward()` by this rank's share, for a strategy that reduces during the backward."""
        self._unaveraged |= not (self._in_backward or self._in_probe)
        return gradient if self._in_backward or self._fraction == 1 else gradient * self._fraction

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Notice a plain `loss.backward()`, and a step of the bare optimiser."""

        def reached(_: Tensor) -> None:
            self._unaveraged |= not self._in_backward

        def stepping(*_: Any) -> None:
            self.average_plain_backward()
            self._stepped = True

        def stepped(*_: Any) -> None:
            self._strategy.refresh(self.model.wrapped)

        with ExitStack() as stack:
            for parameter in () if self._weighs_at_once else self.model.module.parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.register_post_accumulate_grad_hook(reached).remove)
            for optimizer in self.optimizers.all:
                stack.callback(optimizer.register_step_pre_hook(stepping).remove)
                stack.callback(optimizer.register_step_post_hook(stepped).remove)
            yield

    @contextmanager
    def _standing_still(self) -> Iterator[None]:
        """For a probe of exact noise: optimisers find no gradients to step on, and schedulers are put back."""
        groups = [group for own in self.optimizers.all for group in own.param_groups]
        held = [Contents(own) for own in (*groups, *(config.scheduler for config in self.optimizers.schedulers))]
        tensors = {*self.lightning_module.parameters(), *(own for group in groups for own in group["params"])}
        before, stepped = [(own, own.grad, own.requires_grad) for own in tensors], self._stepped
        for own in tensors:
            own.grad = None
        self._in_probe = True
        try:
            yield
        finally:
            self._in_probe, self._stepped = False, stepped
            for own, gradient, requires_grad in before:
                own.requires_grad_(requires_grad).grad = gradient
            for contents in held:
                contents.restore()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """A collective, for `manual_backward`: the backward of `loss`, and then the average over the ranks.

        `args` and `kwargs` go to the module's `backward`.
        """
        if self._in_probe:
            return
        self.average_plain_backward()
        self.hooks.call("on_before_backward", loss)
        self._losses.append((loss.detach(), self._fraction))
        scale = self.model.precision.scale
        self._parameter_hooks.look()
        earlier = {own: own.grad for own in self._parameter_hooks.hooked if own.grad is not None}
        for parameter in earlier:  # their hooks must see the gradient of this backward alone
            parameter.grad = None
        held = Gradients(self.optimizers.all, self.world)
        if scale != 1:  # gradients stay unscaled between calls, so that the user can read and clip them
            held.scale(scale)
        self._strategy.before_manual_backward()
        self._in_backward = True
        with torch.autocast(self.model.precision.device_type, enabled=False), self._parameter_hooks:
            self.model.module.backward(loss * (self._fraction * scale), *args, **kwargs)
        self._in_backward = False
        self.model.keep_gradients()
        self.window.collectives.token = None
        self._average(loss.detach().sum() * self._fraction if self._fraction else loss.new_zeros(()))
        if scale != 1:
            Gradients(self.optimizers.all, self.world).scale(1 / scale)
        self._parameter_hooks.run(earlier)
        self.hooks.call("on_after_backward")

    def average_plain_backward(self) -> None:
        """A collective, if the step has called `loss.backward()` itself: average the gradients that it left."""
        if self._unaveraged and (self.world.size > 1 or self._weighs_at_once):
            if self.window.collectives.differentiable:
                raise ConfigError("After `global_mean` or a constraint, use `self.manual_backward(loss)`.")
            self._parameter_hooks.look()
            if hooked := self._parameter_hooks.hooked:
                name = next(name for name, own in self.lightning_module.named_parameters() if own is hooked[0])
                warnings.warn(
                    f"After a plain `loss.backward()`, the hook on `{name}` sees the gradient of one rank's share. "
                    "With `self.manual_backward(loss)` it sees that of the whole batch.",
                    stacklevel=1,
                )
            if not self._weighs_at_once:
                Gradients(self.optimizers.all, self.world).scale(self._fraction)
            self._average(None)
        self._unaveraged = False

    def _average(self, loss: Tensor | None) -> None:
        home = self.model.device
        control = torch.tensor([0.0, *self.own_flags()], dtype=widest_float(home)).to(home)
        control[0] = 0.0 if loss is None else loss
        known = self.model.parameters | set(self.lightning_module.parameters())
        others = self.optimizers.beyond(known) if self.world.size > 1 else []
        mean, *self._flags = self._strategy.average_manual(self.model.module, control, others).tolist()
        self._bad_loss |= not math.isfinite(mean)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Run `closure`, and step `optimizer` with `kwargs` if its gradients are finite."""
        if self._in_probe:
            torch_compat.mark_stepped(optimizer)
            return closure()
        may_skip = self.model.precision.scaler is not None or self.settings.on_nonfinite == "skip"
        passes_it_on = takes_closure(optimizer) and not (may_skip or lightning_compat.is_no_closure(closure))
        if not (passes_it_on or needs_closure(optimizer)):
            result = closure()
            stepped = optimizer.step(**kwargs) if self._check_finite(optimizer) else None
            return stepped if result is None else result

        def evaluate() -> Any:
            loss = closure()
            if not self._check_finite(optimizer):
                raise ConfigError("A closure optimiser cannot skip a step whose gradient is not finite.")
            if self.world.size == 1 or not isinstance(loss, Tensor):
                return loss
            losses = self.world.gather_shares(float(loss.detach()) * self._fraction, "an optimiser's closure")
            return torch.tensor(sum(losses) / len(losses), dtype=torch.float64)

        return optimizer.step(closure=evaluate, **kwargs)

    def _check_finite(self, optimizer: Optimizer) -> bool:
        self.average_plain_backward()
        bad_loss, self._bad_loss = self._bad_loss, False
        if not bad_loss and not Gradients([optimizer], self.world).nonfinite(self.model.device):
            self.hooks.call("on_before_optimizer_step", optimizer)
            return True
        self._overflow = True
        scaler = self.model.precision.scaler
        if bad_loss or scaler is None or is_exhausted(scaler.get_scale()):
            if self.settings.on_nonfinite == "error":
                record = UpdateRecord(self.progress.step, self.window.shares, self._losses)
                raise record.error(self.world, self.model.module, bad_loss, self.world.size == 1)
            warnings.warn(f"Skipping an optimiser step that is not finite, at step {self.progress.step}.", stacklevel=1)
        return False

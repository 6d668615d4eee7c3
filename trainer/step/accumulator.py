"""The gradient of one update: every sample's loss, weighted exactly, whichever rank and pass it is in."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from instep.core.hooks import Hooks
from instep.optim.gradients import Gradients
from instep.optim.optimizers import Optimizers
from instep.strategies import torch_compat
from instep.strategies.errors import ConfigError
from instep.strategies.gradients import average
from instep.strategies.watchdog.heartbeat import Phase

from .outputs import Pass
from .parameter_hooks import ParameterHooks
from .window import Window

ControlValues = Tensor | list[Any]
"""A few numbers that are averaged along with the gradients. One process keeps them as a list."""

WEIGHT, IRREGULAR, LOSS, FLAGS = range(4)
"""Indices into the control values.

    WEIGHT      the update's total weight, divided by its samples
    IRREGULAR   above 0 if any rank's weight differs from its count of samples; otherwise WEIGHT is 1
    LOSS        the mean loss, times WEIGHT
    FLAGS       where the loop's flags start
"""

_NO_CONTROL = torch.zeros(0)


def on_host(control: ControlValues) -> list[float]:
    """`control` as plain numbers. This waits for its device."""
    return control.tolist() if isinstance(control, Tensor) else [float(value) for value in control]


def weight_factor(control: Sequence[float]) -> float:
    """The factor that corrects the averaged gradients for the total weight in `control`."""
    return 1 / control[WEIGHT] if control[IRREGULAR] else 1.0


class GradientAccumulator:
    """Runs the backward of each pass, and has the strategy average the result over the ranks.

    A pass's loss is multiplied by `weight × data_size / samples`, where `samples` counts the whole window. So the
    average over the ranks is the gradient of the mean over all samples. If the weights add up to something else,
    because a step returned a `weight` or None, their total arrives with the gradients, and `rescale` corrects for it.

    Args:
        window: The update's batches and their forward passes.
        optimizers: Hold the parameters whose gradients are accumulated.
        hooks: For the hooks around a backward.
        own_flags: Gives this rank's flags for the loop, which are sent with the gradients.
        zero_grad: Called before an update's first backward, as in Lightning.
    """

    def __init__(
        self,
        window: Window,
        optimizers: Optimizers,
        hooks: Hooks,
        own_flags: Callable[[], Sequence[bool]],
        zero_grad: Callable[[], None],
    ) -> None:
        self.window = window
        self.model = window.model
        self.world = window.world
        self.optimizers = optimizers
        self.hooks = hooks
        self.own_flags = own_flags
        self.zero_grad = zero_grad
        self.local_only = False
        """Leave out the average, to see this rank's own gradient."""
        self.as_hooks_get: Callable[[Tensor], Tensor] = lambda loss: loss
        """Turns a batch's loss into the value that hooks get."""
        self._run_backward = hooks.override("backward") or torch_compat.backward
        self._parameter_hooks = ParameterHooks(self.model.module)
        self._noise = nullcontext if window.noise is None else window.noise.exact.in_backward
        self._on_cpu = self.model.device.type == "cpu"
        precise = any(p.dtype == torch.float64 for p in self.model.module.parameters())
        self._control_dtype = torch.float64 if precise else torch.float32
        shares = self.world.mesh.data_size
        ours_alone = not (hooks.override("backward") or hooks.override("optimizer_zero_grad"))
        may_scale = precise and self._on_cpu and ours_alone
        self._to_power_of_two = 2 ** (shares - 1).bit_length() / shares if may_scale else 1.0
        """A further factor on the loss, for float64 on the CPU. Some layers compute in float32 even then, as Llama's
        norms do. They round a gradient as one process would only if the ratio of the two is a power of two."""

    def begin(self) -> None:
        """Reset for a new update. Call it after `Window.begin`."""
        self.losses: list[tuple[Tensor, float]] = []
        """This rank's losses in the update so far, each with its weight."""
        self._per_weight = self.world.mesh.data_size / self.window.samples
        self._zeroed = False
        self._control: ControlValues | None = None

    def backward(self, result: Pass) -> None:
        """Add the gradient of the pass `result`. In the update's last pass, the average overlaps the backward."""
        window, micro_batch, collectives = self.window, result.micro_batch, self.window.collectives
        if result.is_surrogate:
            return self._backward_of_surrogate(result)
        unsafe_if_nan = collectives.differentiable and not micro_batch.dummy
        takes_part = window.schedule.agree_on_backward(result.loss, bool(result.weight), unsafe_if_nan)
        self._zero_once()
        if result.weight and result.loss is not None:
            self.losses.append((result.loss.detach(), result.weight))
            if hooks := self.hooks.of("on_before_backward"):
                self.hooks.run(hooks, self.as_hooks_get(result.loss))
        final = micro_batch.last and micro_batch.number == len(window.shares) - 1

        def run() -> None:
            self._backward(result, takes_part)
            if micro_batch.last:
                collectives.end_backward()

        # Don't overlap the average if messages follow the backward, or a rank sends its gradients in another order.
        apart = window.statistics.two_pass or window.batcher.automatic or self.local_only
        with self._parameter_hooks:
            if final and not apart and not (collectives.in_backward and collectives.some_made_no_call):
                self._synchronize(run, with_statistics=collectives.in_backward)
            else:
                run()
        if result.weight and not final:  # after the final pass, `rescale` calls it, with the whole gradient
            self.hooks.call("on_after_backward")
        result.loss = None
        return None

    def reduce(self) -> ControlValues:
        """A collective: average the gradients over the ranks, unless the last backward has done so."""
        if self._control is None:
            self._zero_once()
            with self._parameter_hooks:
                if self.window.statistics.two_pass is not None:
                    with self._noise():
                        self.window.statistics.two_pass.finish_backward()
                if not self.local_only:
                    self._synchronize(lambda: None)
        if self.world.size > 1 and not self.local_only and (others := self.optimizers.beyond(self.model.parameters)):
            average(self.world, nn.Module(), _NO_CONTROL.to(self.model.device), others)
        return [] if self._control is None else self._control

    def factor(self, control: Sequence[float]) -> float:
        """What the averaged gradients must be multiplied by, for the weights in `control` and the loss scale."""
        return weight_factor(control) / (self.model.precision.scale * self._to_power_of_two)

    def rescale(self, factor: float | Tensor) -> Gradients:
        """Multiply the averaged gradients by `factor`, which makes them those of the update's mean loss."""
        gradients = Gradients(self.optimizers.all, self.world)
        if isinstance(factor, Tensor) or factor != 1:
            gradients.scale(factor)
        if not (self._parameter_hooks.hooked or self.hooks.of("on_after_backward")):
            return gradients
        self._parameter_hooks.run()
        self.hooks.call("on_after_backward")
        return Gradients(self.optimizers.all, self.world)  # a hook may have replaced some

    def _zero_once(self) -> None:
        if not self._zeroed:
            self._zeroed = True
            self.zero_grad()

    def _backward(self, result: Pass, takes_part: bool) -> None:
        self.world.heartbeat.enter(Phase.BACKWARD)
        loss, token = result.loss, self.window.collectives.token
        if not result.weight and (takes_part or token is not None):
            self.window.statistics.check_backward_without_weight()
        if loss is None or not takes_part:
            if token is not None:
                with self._noise():
                    token.backward()  # the share's values are still part of the other ranks' statistics
            return
        if not loss.requires_grad:
            raise ConfigError(
                "The loss of `training_step` depends on no trainable parameter. Look for `.detach()`, `.item()` or "
                "`torch.no_grad()` on its way, or return None to skip the batch."
            )
        factor, scaler = result.weight * self._per_weight * self._to_power_of_two, self.model.precision.scaler
        if loss.element_size() < 4 and (factor != 1 or scaler is not None):
            loss = loss.float()
        if factor != 1:
            loss = loss * factor
        if scaler is not None:
            loss = loss * scaler.scale.to(loss.device)
        if token is not None:
            loss = loss + token.to(loss)
        with self._noise():
            self.model.strategy.run_backward(self.model.wrapped, loss, self._run_backward, counts=bool(result.weight))
        self.model.keep_gradients()

    def _backward_of_surrogate(self, result: Pass) -> None:
        loss, result.loss, model = result.loss, None, self.model
        if loss is not None:
            self.world.heartbeat.enter(Phase.BACKWARD)
            with self._parameter_hooks, self._noise():
                model.strategy.run_backward(model.wrapped, loss, torch_compat.backward, not result.micro_batch.dummy)
            model.keep_gradients()

    def _synchronize(self, backward: Callable[[], None], with_statistics: bool = False) -> None:
        model, window, device, dtype = self.model, self.window, self.model.device, self._control_dtype
        loss: Any = 0.0
        if self._on_cpu:
            loss = sum([value.item() * weight for value, weight in self.losses]) * self._per_weight
        for value, weight in () if self._on_cpu else self.losses:
            loss = loss + value.to(device, dtype).reshape(()) * (weight * self._per_weight)
        regular = window.weight == sum([share.size for share in window.shares])
        values = [window.weight * self._per_weight, not regular, loss, *self.own_flags()]
        if not self.world.has_process_group:
            model.strategy.synchronize(model.wrapped, backward, _NO_CONTROL)
            self._control = values
            return
        if isinstance(loss := values[LOSS], Tensor):  # it is on the device, and reading it would make the host wait
            values[LOSS] = 0.0
        control = torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
        if isinstance(loss, Tensor):
            control[LOSS] = loss
        synchronize = model.strategy.synchronize_with_statistics if with_statistics else model.strategy.synchronize
        self._control = synchronize(model.wrapped, backward, control)

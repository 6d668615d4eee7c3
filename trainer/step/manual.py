"""Manual optimisation. The step drives the optimisers, and gradients are averaged after each backward."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.core import lightning_compat
from instep.core.rng import Key
from instep.data.share import Share
from instep.optim.gradients import Gradients
from instep.optim.optimizers import needs_closure
from instep.strategies import gradients as averaging
from instep.strategies.errors import ConfigError

from .finite_check import Evidence, nonfinite_error
from .window import Window

if TYPE_CHECKING:
    from instep.runtime.session import Session


class Manual:
    """Every rank must make the same calls, so one with no samples runs a stand-in, of no weight.

    The model is not wrapped in DDP, whose reducer expects one backward after each forward. Averaging a
    gradient that is already the same on all ranks changes nothing, so users may accumulate as they like.
    """

    lightning_module: Any

    def __init__(self, session: "Session", flags: Callable[[], list[bool]]) -> None:
        self.session, self.world, self.flags, self.scaler = session, session.world, flags, session.precision.scaler
        self.lightning_module = session.model
        self.window = Window(session.runner, "training_step", session.aggregator)
        self.window.lockstep = True
        self.optimizers = [lightning_compat.hooked_optimizer(optimizer, self) for optimizer in session.optimizers.all]
        self.agreed: Sequence[float] = ()
        self.fraction = 1.0
        self.unaveraged = self.in_backward = self.stepped = self.overflow = self.bad_loss = False
        self.losses: list[tuple[Tensor, float]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice a plain `loss.backward()`, and a step of the bare optimiser."""

        def reached(_: Tensor) -> None:
            self.unaveraged |= not self.in_backward

        def stepping(*_: Any) -> None:
            self.average_plain_backward()
            self.stepped = True

        with ExitStack() as stack:
            for parameter in self.session.model.parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.register_post_accumulate_grad_hook(reached).remove)
            for optimizer in self.session.optimizers.all:
                stack.callback(optimizer.register_step_pre_hook(stepping).remove)
            yield

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        self.window.begin(shares, key)
        self.fraction = shares[0].size * self.world.size / sum(shares[0].sizes)
        self.stepped = self.overflow = False
        self.agreed, self.losses = (), []

    def run(self, number: int, wants_outputs: bool) -> dict[str, Any] | None:
        with self.watching():
            passes = self.window.run(number)
            self.average_plain_backward()
        output = passes[0].outputs[0] if passes else None
        if isinstance(output, Tensor):
            return {"loss": output.detach()}
        if output is not None and not isinstance(output, Mapping):
            raise ConfigError(f"`training_step` returned a {type(output).__name__}. Return a tensor, a dict or None.")
        return dict(output or {})

    def finish(self) -> bool:
        """However many optimisers stepped, that is one update."""
        session, window = self.session, self.window
        if not self.agreed:
            self.agreed = [any(column) for column in zip(*self.world.gather(self.flags()), strict=True)]
        if self.scaler is not None and self.losses:
            self.scaler.update(self.overflow)
        if session.multipliers.constraints:
            session.multipliers.observe(window.means, session.aggregator, "train", sum(window.shares[0].sizes))
            if self.stepped and not self.overflow:
                session.multipliers.step()
        return self.stepped

    def catch_up(self) -> None:
        """Nothing is read late here."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        session, collectives = self.session, self.window.collectives
        self.average_plain_backward()
        session.hooks.call("on_before_backward", loss)
        self.losses.append((loss.detach(), self.fraction))
        scale = session.precision.scale
        held = Gradients(session.optimizers.all, self.world)
        if scale != 1:  # gradients stay unscaled between calls, so that the user can read and clip them
            held.scale(scale)
        self.in_backward = True
        with torch.autocast(session.precision.device_type, enabled=False):
            session.model.backward(loss * (self.fraction * scale), *args, **kwargs)
        self.in_backward, collectives.token = False, None
        if scale != 1:
            Gradients(session.optimizers.all, self.world).scale(1 / scale)
        self._average(loss.detach().sum() * self.fraction if self.fraction else loss.new_zeros(()))
        session.hooks.call("on_after_backward")

    def average_plain_backward(self) -> None:
        if self.unaveraged and self.world.size > 1:
            if self.window.collectives.differentiable:
                raise ConfigError("After `global_mean` or a constraint, use `self.manual_backward(loss)`.")
            Gradients(self.session.optimizers.all, self.world).scale(self.fraction)
            self._average(None)
        self.unaveraged = False

    def _average(self, loss: Tensor | None) -> None:
        home = self.session.runner.devices[0]
        control = torch.tensor([0.0, *self.flags()], dtype=torch.float64).to(home)
        control[0] = 0.0 if loss is None else loss
        mean, *self.agreed = averaging.average(self.world, self.session.model, control).tolist()
        self.bad_loss |= not math.isfinite(mean)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Lightning's optimiser wrapper calls this."""
        if not needs_closure(optimizer):
            result = closure()
            if self._ready(optimizer):
                optimizer.step(**kwargs)
            return result

        def evaluate() -> Any:
            loss = closure()
            if not self._ready(optimizer):
                raise ConfigError("A closure optimiser cannot skip a step whose gradient is not finite.")
            if self.world.size == 1 or loss is None:
                return loss
            return torch.tensor(
                sum(self.world.gather(float(loss.detach()) * self.fraction)) / self.world.size, dtype=torch.float64
            )

        return optimizer.step(evaluate, **kwargs)

    def _ready(self, optimizer: Optimizer) -> bool:
        session = self.session
        self.average_plain_backward()
        bad_loss, self.bad_loss = self.bad_loss, False
        if not bad_loss and not Gradients([optimizer], self.world).nonfinite(session.runner.devices[0]):
            session.hooks.call("on_before_optimizer_step", optimizer)
            return True
        self.overflow = True
        if bad_loss or self.scaler is None or self.scaler.exhausted:
            if session.trainer.on_nonfinite == "error":
                evidence = Evidence(session.progress.step, self.window.shares, self.losses)
                raise nonfinite_error(evidence, self.world, session.model, bad_loss, self.world.size == 1)
            warnings.warn(
                f"Skipping an optimiser step that is not finite, at step {session.progress.step}.", stacklevel=1
            )
        return False

"""How a multiplier λ follows its constraint's violation g, at the rate η."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.strategies.errors import ConfigError


class Rule:
    """Subclass this for a rule of your own. Each constraint gets its own copy.

    Tensors that `update` keeps in `self.state` are saved in checkpoints.
    """

    default_init = 0.0

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def check(self, equality: bool, damping: float, init: Tensor) -> str | None:
        """Why the rule cannot serve an `equality` or inequality with this `damping` and `init`. None if it can."""
        return None

    def update(self, multiplier: Tensor, violation: Tensor, lr: float) -> None:
        """Move `multiplier` in place, for this update's `violation` at the rate `lr`. It is clamped afterwards."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints hold of the rule."""
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved `state`."""
        self.state = dict(state)


class Ascent(Rule):
    """λ ← λ + ηg, or a step of any torch optimiser, such as `torch.optim.Adam` or a partial of it."""

    def __init__(self, optimizer: Callable[..., Optimizer] | None = None) -> None:
        super().__init__()
        if optimizer is not None and not callable(optimizer):
            raise ConfigError(
                "`Ascent(optimizer=...)` takes an optimiser's class, or a partial of one: not an instance."
            )
        self.optimizer = optimizer
        self._built: tuple[Tensor, Optimizer] | None = None

    def update(self, multiplier: Tensor, violation: Tensor, lr: float) -> None:
        if self.optimizer is None:
            multiplier.add_(violation, alpha=lr)
            return
        if self._built is None or self._built[0] is not multiplier:
            state, own_rate = self.state_dict(), "lr" in getattr(self.optimizer, "keywords", {})
            self._built = multiplier, self.optimizer([multiplier], **({} if own_rate else {"lr": lr}))
            if state:
                self._built[1].load_state_dict(state)
        optimizer = self._built[1]
        multiplier.grad = violation.clone() if optimizer.defaults.get("maximize") else -violation
        optimizer.step()
        multiplier.grad = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state) if self._built is None else self._built[1].state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self._built = dict(state), None


class GECO(Rule):
    """m ← αm + (1 − α)g, from m = 0; then λ ← λ·exp(ηm). For inequalities, with λ starting above 0."""

    default_init = 1.0

    def __init__(self, alpha: float = 0.99) -> None:
        super().__init__()
        if not 0 <= alpha < 1:
            raise ConfigError(f"GECO(alpha={alpha}) must be from 0 up to, but not including, 1.")
        self.alpha = alpha

    def check(self, equality: bool, damping: float, init: Tensor) -> str | None:
        if equality:
            return "`geco` keeps its multiplier positive, so it cannot hold an equality. Use rule='ascent' or 'pi'."
        if damping:
            return "`geco` takes no damping. Remove it, or use rule='ascent' or 'pi'."
        return None if init.min() > 0 else "`geco` multiplies its multiplier, so `init` must be above 0."

    def update(self, multiplier: Tensor, violation: Tensor, lr: float) -> None:
        previous = self.state.get("average", torch.zeros_like(violation)).to(violation)
        self.state["average"] = average = self.alpha * previous + (1 - self.alpha) * violation
        limits = torch.finfo(multiplier.dtype)
        multiplier.mul_((lr * average).exp()).clamp_(limits.tiny, limits.max)  # from 0 it could never return


class PI(Rule):
    """ξ ← νξ + (1 − ν)g, from ξ = 0; then λ ← λ + η(Kᵢg + Kₚ(ξ − ξ_prev))."""

    def __init__(self, kp: float = 1.0, ki: float = 1.0, nu: float = 0.0) -> None:
        super().__init__()
        if not -1 < nu < 1:
            raise ConfigError(f"PI(nu={nu}) must lie between -1 and 1.")
        self.kp, self.ki, self.nu = kp, ki, nu

    def update(self, multiplier: Tensor, violation: Tensor, lr: float) -> None:
        previous = self.state.get("average", torch.zeros_like(violation)).to(violation)
        self.state["average"] = average = self.nu * previous + (1 - self.nu) * violation
        multiplier.add_(self.ki * violation + self.kp * (average - previous), alpha=lr)


BY_NAME: dict[str, Callable[[], Rule]] = {"ascent": Ascent, "geco": GECO, "pi": PI}

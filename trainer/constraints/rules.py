"""How a multiplier λ follows its constraint's violation g, at the rate η."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.strategies.errors import ConfigError

_RATE = "constraint_lr"
"""The key under which an optimiser's group keeps the constraint's `lr`, so that a change of it is noticed."""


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

    def update_where(self, multiplier: Tensor, violation: Tensor, lr: float, present: Tensor) -> None:
        """`update` of `multiplier` for `violation` at the rate `lr`, when only the entries `present` had any weight.

        The others get a violation of 0, and are put back afterwards, as is their part of each tensor in `self.state`
        that has the multiplier's shape.
        """
        if not stays_on_device(self) and not present.any():
            return
        before = multiplier.clone()
        state = {k: v.clone() for k, v in self.state.items() if isinstance(v, Tensor) and v.shape == before.shape}
        self.update(multiplier, torch.where(present, violation, 0), lr)
        multiplier.copy_(torch.where(present, multiplier, before))
        for name, old in state.items():
            self.state[name] = torch.where(present, self.state[name], old.to(self.state[name]))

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
        self._built: Optimizer | None = None

    def update(self, multiplier: Tensor, violation: Tensor, lr: float) -> None:
        if self.optimizer is None:
            multiplier.add_(violation, alpha=lr)
            return
        self._step(multiplier, violation, lr, [True] * len(multiplier))

    def update_where(self, multiplier: Tensor, violation: Tensor, lr: float, present: Tensor) -> None:
        if self.optimizer is None or type(self).update is not Ascent.update:
            super().update_where(multiplier, violation, lr, present)
        elif any(flags := present.tolist()):
            self._step(multiplier, violation, lr, flags)

    def _step(self, multiplier: Tensor, violation: Tensor, lr: float, present: list[bool]) -> None:
        """Step the optimiser. Once an entry has been absent, each becomes a parameter with its own step count."""
        built = self._built
        parameters = [] if built is None else built.param_groups[0]["params"]
        stale = built is None or parameters[0].data_ptr() != multiplier.data_ptr()  # as after a move, or in a copy
        if built is None or stale or built.param_groups[0][_RATE] != lr or (len(parameters) == 1 and not all(present)):
            built = self._built = self._build(multiplier, lr, by_entry=not all(present))
            parameters = built.param_groups[0]["params"]
        gradients = (violation.clone() if built.defaults.get("maximize") else -violation).chunk(len(parameters))
        for parameter, gradient, counts in zip(parameters, gradients, present, strict=False):
            parameter.grad = gradient if counts else None
        built.step()
        built.zero_grad()

    def _build(self, multiplier: Tensor, lr: float, by_entry: bool) -> Optimizer:
        assert self.optimizer is not None
        state, size = self.state_dict(), len(multiplier)
        was_by_entry = bool(state) and len(state["param_groups"][0]["params"]) > 1
        parameters = list(multiplier.split(1)) if by_entry or was_by_entry else [multiplier]
        built = self.optimizer(parameters, **({} if "lr" in getattr(self.optimizer, "keywords", {}) else {"lr": lr}))
        if state:
            wanted = built.param_groups[0].get("lr")
            built.load_state_dict(_by_entry(state, size) if by_entry and not was_by_entry else state)
            if built.param_groups[0].get(_RATE, lr) != lr:
                built.param_groups[0]["lr"] = wanted
        built.param_groups[0][_RATE] = lr
        return built

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state) if self._built is None else self._built.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self._built = dict(state), None


def _by_entry(state: dict[str, Any], size: int) -> dict[str, Any]:
    """Split an optimiser's `state` for one parameter of `size` entries into that of `size` parameters."""

    def part(value: Any, entry: int) -> Any:
        return copy.deepcopy(value[entry : entry + 1].clone() if getattr(value, "shape", None) == (size,) else value)

    whole = state["state"].get(0, {})
    return {
        "state": {entry: {name: part(own, entry) for name, own in whole.items()} for entry in range(size)},
        "param_groups": [state["param_groups"][0] | {"params": list(range(size))}],
    }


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


def stays_on_device(rule: Rule) -> bool:
    """Whether `update_where` of `rule` works without the host knowing which entries are present."""
    return rule.optimizer is None if type(rule) is Ascent else type(rule) in (GECO, PI)


BY_NAME: dict[str, Callable[[], Rule]] = {"ascent": Ascent, "geco": GECO, "pi": PI}

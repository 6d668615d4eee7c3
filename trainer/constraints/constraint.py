"""A bound on a mean, as a module."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from instep.core.context import CONTEXT
from instep.core.global_mean import mean_and_weight
from instep.strategies.errors import ConfigError, suggest

from .rules import BY_NAME, Rule

_OPERATORS = ("<=", ">=", "==")
Numbers = float | Sequence[float] | Tensor


class Constraint(nn.Module):
    """Holds `mean(values) op bound`. Call it on per-sample values, or on their mean, and add the result to the loss.

    With g the violation's mean over the whole update, λ the multiplier and c the damping, the result is

        λg                              for c = 0
        λg + cg²/2                      for an equality
        (max(λ + cg, 0)² − λ²) / 2c     for an inequality

    The multiplier is a buffer, which keeps it out of `parameters()` and so out of the model's optimiser,
    weight decay and clipping. The trainer moves it by `rule` after each update.

    Args:
        op: "<=", ">=" or "==".
        bound: A number, or one for each of `size` entries.
        lr: The rate at which the multiplier moves.
        damping: c above.
        rule: "ascent", "geco", "pi", or an instance of `instep.constraints.Rule`.
        init: The multiplier's first value. By default the rule's.
        max_multiplier: A limit on the multiplier's absolute value.
        size: For a vector constraint, how many entries it has. Each gets a multiplier.
        names: One for each entry, for logs and reports. They give the `size`.
        tolerance: How far past its bound a value still counts as met. By default 5% of it, or 0.001 if it is 0.
    """

    multiplier: Tensor
    bound: Tensor
    names: tuple[str, ...] | None = None
    tolerance: float | None = None

    def __init__(
        self,
        op: str,
        bound: Numbers,
        *,
        lr: float = 1e-2,
        damping: float = 0.0,
        rule: str | Rule = "ascent",
        init: Numbers | None = None,
        max_multiplier: float | None = None,
        size: int = 1,
        names: Iterable[str] | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__()
        self.name = f"Constraint({op!r}, {bound})"
        """The name in logs and errors. When a run starts, it becomes the constraint's path in the model."""
        self._require(op in _OPERATORS, f"unknown operator. Choose from: {', '.join(_OPERATORS)}.")
        if isinstance(rule, str):
            self._require(rule.lower() in BY_NAME, f"unknown rule {rule!r}.{suggest(rule, BY_NAME)}")
            rule = BY_NAME[rule.lower()]()
        self._require(isinstance(rule, Rule), "`rule` must be a name or an instance of `instep.constraints.Rule`.")
        self._require(isinstance(size, int) and size >= 1, f"size={size!r} must be a count of at least 1.")
        if names is not None:
            self._require(isinstance(names, Iterable) and not isinstance(names, str), "`names` must be a list.")
            self.names = tuple(map(str, names))
            size = len(self.names) if size == 1 else size
            self._require(0 < size == len(self.names), f"`names` has {len(self.names)} entries, and `size` is {size}.")
            self._require(len(set(self.names)) == size, "two entries have the same name.")
        numbers = {"lr": lr, "damping": damping, "max_multiplier": max_multiplier or 0, "tolerance": tolerance or 0}
        for option, value in numbers.items():
            self._require(
                isinstance(value, int | float) and value >= 0, f"{option}={value!r} must be a number of at least 0."
            )
        self.op, self.lr, self.damping, self.max_multiplier, self.size = op, lr, damping, max_multiplier, size
        self.rule, self.tolerance = copy.deepcopy(rule), tolerance
        start = self._vector("init", rule.default_init if init is None else init)
        self._exact = {"bound": self._vector("bound", bound).tolist(), "multiplier": start.tolist()}
        self._require(op == "==" or bool(start.min() >= 0), "the multiplier of an inequality cannot start below 0.")
        self._require(max_multiplier is None or bool(start.abs().max() <= max_multiplier), "`init` is above its limit.")
        problem = rule.check(op == "==", damping, start)
        self._require(problem is None, problem or "")
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("bound", start.new_tensor(self._exact["bound"], dtype=dtype), persistent=False)
        self.register_buffer("multiplier", start.to(dtype))

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise ConfigError(f"{self.name}: {problem}")

    def _vector(self, option: str, given: Numbers) -> Tensor:
        try:
            numbers = list(given) if isinstance(given, Sequence) else given
            vector = torch.as_tensor(numbers, dtype=torch.float64, device="cpu").expand(self.size).clone()
        except (TypeError, ValueError, RuntimeError):
            vector = torch.tensor(torch.nan, device="cpu")
        self._require(
            bool(vector.isfinite().all()), f"`{option}` must be a finite number, or size={self.size} of them."
        )
        return vector

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model's device and dtype, but never below float32, and without rounding the given numbers."""
        for name, exact in self._exact.items():
            old = getattr(self, name)
            moved = fn(old)
            new = old.to(moved.device, torch.promote_types(moved.dtype, torch.float32))
            if new.dtype != old.dtype and torch.equal(old, old.new_tensor(exact)):
                new = new.new_tensor(exact)
            setattr(self, name, new)
        return self

    def forward(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """The term to add to the loss. It is a collective, like `global_mean`.

        An entry that has no weight in the whole update adds nothing.

        Args:
            values: One for each sample (and entry), or their mean.
            weights: One for each sample, or for each sample and entry, such as a group's members. With the latter,
                one value for each sample serves all entries. For a mean, one number: what it is a mean over.
        """
        size = self.size
        weights = None if weights is None else torch.as_tensor(weights)
        by_entry = weights is not None and weights.ndim == 2 and weights.shape[1] == size
        if by_entry and weights is not None and getattr(values, "shape", None) == weights.shape[:1]:
            values = values[:, None].expand(-1, size)
        self._check_shapes(values, weights)
        is_mean = size > 1 and values.ndim == 1
        value, weight = mean_and_weight(getattr(self, CONTEXT, None), values, weights, self.name, is_mean, by_entry)
        g, c = self.violation(value.reshape(size)), self.damping
        if isinstance(weight, Tensor) or weight == 0:
            present = weight != 0
            multiplier, g = self.multiplier * present, g * present if c else g
        else:
            multiplier = self.multiplier.clone()
        if not c:
            return (multiplier * g).sum()
        if self.op == "==":
            return (multiplier * g + c / 2 * g.square()).sum()
        return (((multiplier + c * g).clamp_min(0).square() - multiplier.square()) / (2 * c)).sum()

    def _check_shapes(self, values: Any, weights: Tensor | None) -> None:
        shape, size = tuple(getattr(values, "shape", ())), self.size
        fits = shape[-1:] == (size,) or (size == 1 and len(shape) < 2)
        if not isinstance(values, Tensor) or not fits or len(shape) > 2:
            wanted = "(samples,) or ()" if size == 1 else f"(samples, {size}) or ({size},)"
            got = f"shape {shape}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ConfigError(
                f"The constraint `{self.name}` got {got}, but takes a tensor of shape {wanted}. See `size`."
            )
        is_mean = len(shape) == 0 or (size > 1 and len(shape) == 1)
        if weights is not None and tuple(weights.shape) not in ((), *([(1,)] if is_mean else [shape, shape[:1]])):
            raise ConfigError(
                f"The constraint `{self.name}` got weights of shape {tuple(weights.shape)} for values of shape "
                f"{shape}. Give one for each sample, or one for each sample and each of its size={size} entries."
            )

    def labels(self, quantity: str = "") -> list[str]:
        """Each entry's name. With a `quantity` such as "value", the name that it is logged as, less the stage."""
        stem = f"{self.name}/{quantity}" if quantity else self.name
        entries = self.names or (range(self.size) if self.size > 1 else ())
        return [f"{stem}[{entry}]" for entry in entries] or [stem]

    def violation(self, value: Tensor) -> Tensor:
        """g for the mean `value`: above 0 where an inequality is broken."""
        return self.bound - value if self.op == ">=" else value - self.bound

    def step(self, violation: Tensor, present: Tensor | None = None) -> None:
        """Move the multiplier by its rule for this `violation`, within its limits: all entries, or those `present`."""
        with torch.no_grad():
            if present is None:
                self.rule.update(self.multiplier, violation.to(self.multiplier), self.lr)
            else:
                self.rule.update_where(self.multiplier, violation.to(self.multiplier), self.lr, present)
            most = self.max_multiplier
            least = 0.0 if self.op != "==" else None if most is None else -most
            if least is not None:
                self.multiplier.clamp_(least, most)

    def extra_repr(self) -> Any:
        bound = self._exact["bound"]
        return f"{self.op} {bound[0] if self.size == 1 else bound}, rule={type(self.rule).__name__}, lr={self.lr}"

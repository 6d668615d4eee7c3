"""A run's constraints: finding them, moving their multipliers, logging them, and saying how they ended."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from instep.metrics.aggregator import Aggregator
from instep.strategies.torch_compat import without_compile_prefix

from .constraint import Constraint
from .rules import GECO, PI, Ascent

_WATCH_EVERY, _WATCH_FOR = 50, 10  # updates between looks at the multipliers; looks that must all show growth
MET_WITHIN = 0.05


def find(model: nn.Module) -> dict[str, Constraint]:
    """The constraints in `model`, by the names that they are logged under."""
    found = {path: module for path, module in model.named_modules() if isinstance(module, Constraint)}
    return {without_compile_prefix(path).removeprefix("constraints."): module for path, module in found.items()}


class Multipliers:
    """Moves the multipliers of all constraints in `model`, and watches for one that grows without end."""

    def __init__(self, model: nn.Module) -> None:
        self.constraints = find(model)
        for name, constraint in self.constraints.items():
            constraint.name = name
        self.violations: dict[str, Tensor] = {}
        self.looks: dict[str, deque[tuple[float, float]]] = {
            name: deque(maxlen=_WATCH_FOR) for name in self.constraints
        }
        self.sums: dict[str, list[Tensor]] = {name: [] for name in self.constraints}

    def observe(
        self,
        means: Sequence[tuple[str, Tensor]],
        aggregator: Aggregator,
        stage: str,
        samples: int,
        overflow: Tensor | None = None,
    ) -> None:
        """Note each constraint's violation for `step`, and log it. The means are global, so all ranks log the same.

        Args:
            means: What the constraints measured in one update or evaluation batch, by name.
            aggregator: Takes the logged values.
            stage: Starts their names, such as "train".
            samples: Their weight in the epoch's mean.
            overflow: On the device: 1 if the update is dropped, which leaves them no weight.
        """
        if not self.constraints:
            return
        self.violations, entries = {}, []
        training, weight = stage == "train", None if overflow is None else (1 - overflow) * samples
        options = (False, None, training, True, "mean", True)
        for name, mean in means:
            constraint = self.constraints.get(name)
            if constraint is None:  # one of another model, such as a frozen teacher
                continue
            value = mean.to(constraint.bound).reshape(-1).clone()
            violation = constraint.violation(value)
            self.violations[name] = self.violations[name] + violation if name in self.violations else violation
            logged = {"value": value, "violation": violation}
            if training:
                logged["multiplier"] = constraint.multiplier.clone()
            for quantity, vector in logged.items():
                elements = vector.unbind() if constraint.size > 1 else (vector,)
                for label, element in zip(_labels(name, quantity, constraint.size), elements, strict=True):
                    entries.append((f"{stage}/{label}", element, weight, options))
        aggregator.record([entries], [samples])

    def can_skip(self) -> bool:
        """Whether the device can decide that `step` changes nothing: all of each rule's state is in tensors by now."""
        rules = [constraint.rule for constraint in self.constraints.values()]
        return all(
            own.optimizer is None if type(own) is Ascent else type(own) in (GECO, PI) and own.state for own in rules
        )

    def step(self, overflow: Tensor | None = None) -> None:
        """Move each multiplier whose constraint was called by the violation last observed, unless `overflow` is 1."""
        for name, violation in self.violations.items():
            constraint = self.constraints[name]
            if overflow is None:
                constraint.step(violation)
            else:
                _step_unless(constraint, violation, overflow.to(violation.device) > 0)
            if name in self.sums:
                self.sums[name].append(violation)
                if len(self.sums[name]) == _WATCH_EVERY:
                    self._watch(name)

    def _watch(self, name: str) -> None:
        constraint, looks = self.constraints[name], self.looks[name]
        violation = torch.stack(self.sums[name]).mean(0)
        self.sums[name].clear()
        worst = int(constraint.multiplier.abs().argmax())
        broken = violation[worst].abs() if constraint.op == "==" else violation[worst]
        looks.append((constraint.multiplier[worst].abs().item(), broken.item()))
        limit = constraint.max_multiplier
        growing = all(later[0] > earlier[0] or later[0] == limit for earlier, later in pairwise(looks))
        if len(looks) == _WATCH_FOR and growing and looks[-1][1] > max(0.9 * looks[len(looks) // 2][1], 1e-6):
            del self.sums[name]
            warnings.warn(
                f"The multiplier of `{name}` has kept growing, to {looks[-1][0]:.3g}, while the violation stays near "
                f"{looks[-1][1]:.3g}. The constraint may be infeasible: check its bound, its sign and its rate.",
                stacklevel=1,
            )

    def bounds(self) -> dict[str, float]:
        """Each bound, by the name under which its value is logged."""
        pairs = ((_labels(name, "value", c.size), c.bound.tolist()) for name, c in self.constraints.items())
        return {label: bound for labels, bounds in pairs for label, bound in zip(labels, bounds, strict=True)}

    def verdicts(self, metrics: Mapping[str, Tensor]) -> list[str]:
        """One line for each constraint, from its mean over the last training epoch in `metrics`."""
        lines = []
        for name, constraint in self.constraints.items():
            columns = _labels(name, "value", constraint.size), constraint.bound.tolist(), constraint.multiplier.tolist()
            for label, bound, multiplier in zip(*columns, strict=True):
                shown = label.replace("/value", "")
                if f"train/{label}" not in metrics:
                    lines.append(f"constraint {shown}: never called")
                    continue
                value = float(metrics[f"train/{label}"])
                excess = {"<=": value - bound, ">=": bound - value, "==": abs(value - bound)}[constraint.op]
                near = excess <= MET_WITHIN * abs(bound) if bound else excess <= 1e-3
                verdict = (
                    "met" if excess <= 0 else f"met to within {excess:.2g}" if near else f"NOT met, by {excess:.3g}"
                )
                lines.append(
                    f"constraint {shown} {constraint.op} {bound:.6g}: {verdict} "
                    f"(value {value:.4g}, multiplier {multiplier:.4g})"
                )
        return lines

    def state_dict(self) -> dict[str, Any]:
        """Each rule's state. The multipliers themselves are buffers of the model."""
        return {name: constraint.rule.state_dict() for name, constraint in self.constraints.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the `state` of the rules whose constraints still exist."""
        for name in state.keys() & self.constraints.keys():
            self.constraints[name].rule.load_state_dict(state[name])


def _step_unless(constraint: Constraint, violation: Tensor, dropped: Tensor) -> None:
    multiplier, state = constraint.multiplier.clone(), dict(constraint.rule.state)
    constraint.step(violation)
    constraint.multiplier.copy_(torch.where(dropped, multiplier, constraint.multiplier))
    for name, old in state.items():
        new = constraint.rule.state[name]
        constraint.rule.state[name] = torch.where(dropped, old.to(new), new)


def _labels(name: str, quantity: str, size: int) -> list[str]:
    return [f"{name}/{quantity}"] if size == 1 else [f"{name}/{quantity}[{index}]" for index in range(size)]

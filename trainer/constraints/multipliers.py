"""A run's constraints: finding them, moving their multipliers, and logging them."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from instep.core.context import Measured
from instep.metrics.aggregator import Aggregator
from instep.strategies.compile_compat import without_compile_prefix

from .constraint import Constraint
from .rules import stays_on_device

_WATCH_EVERY, _WATCH_FOR = 50, 10  # updates between looks at the multipliers; looks that must all show growth
_QUANTITIES = ("value", "violation", "multiplier")

_Observed = tuple[Tensor, Tensor | None]
"""A violation, and a mask of the entries that had any weight, or None if all had. The other entries are 0."""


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
        self.violations: dict[str, _Observed] = {}
        self.looks: dict[str, deque[tuple[float, float]]] = {
            name: deque(maxlen=_WATCH_FOR) for name in self.constraints
        }
        self.recent: dict[str, list[_Observed]] = {name: [] for name in self.constraints}
        self._names = {
            (stage, name, quantity): [f"{stage}/{label}" for label in constraint.labels(quantity)]
            for name, constraint in self.constraints.items()
            for quantity in _QUANTITIES
            for stage in ("train", "val", "test")
        }

    def observe(
        self,
        means: Sequence[Measured],
        aggregator: Aggregator,
        stage: str,
        samples: int,
        overflow: Tensor | None = None,
    ) -> None:
        """Note each constraint's violation for `step`, and log it. The means are global, so all ranks log the same.

        Args:
            means: What the constraints measured in one update or evaluation batch.
            aggregator: Takes the logged values.
            stage: The prefix of the logged names, such as "train".
            samples: The number of samples in the update or batch.
            overflow: On the device: 1 if the update is dropped, in which case the means get no weight.
        """
        if not self.constraints:
            return
        self.violations = {}
        for name, mean, weight in means:
            constraint = self.constraints.get(name)
            if constraint is None:  # one of another model, such as a frozen teacher
                continue
            value = mean.to(constraint.bound).reshape(-1).clone()
            violation = constraint.violation(value)
            own: Any = samples if weight is None else weight
            own = own if overflow is None else (1 - overflow).to(value.device) * _on(own, value.device)
            self._note(name, violation, own)
            logged = {"value": (value, own), "violation": (violation, own)}
            if stage == "train":
                logged["multiplier"] = (
                    constraint.multiplier.clone(),
                    (1 if overflow is None else 1 - overflow) * samples,
                )
            for quantity, (vector, weights) in logged.items():
                aggregator.record_means(self._names[stage, name, quantity], vector, weights)

    def _note(self, name: str, violation: Tensor, weight: Tensor | int) -> None:
        present = None
        if isinstance(weight, Tensor) and not (weight.is_cpu and weight.all()):
            if weight.is_cpu and not weight.any():
                return
            present = (weight != 0).to(violation.device).expand_as(violation)
            violation = torch.where(present, violation, 0)
        elif not isinstance(weight, Tensor) and not weight:
            return
        if name in self.violations:
            earlier, before = self.violations[name]
            violation, present = earlier + violation, None if present is None or before is None else present | before
        self.violations[name] = violation, present

    def can_skip(self) -> bool:
        """Whether `step` can skip an overflowed update on the device, without the host knowing of it."""
        return all(stays_on_device(constraint.rule) for constraint in self.constraints.values())

    def step(self) -> None:
        """Move each multiplier by the violation last observed, but for the entries that had no weight."""
        for name, observed in self.violations.items():
            self.constraints[name].step(*observed)
            if name in self.recent:
                self.recent[name].append(observed)
                if len(self.recent[name]) == _WATCH_EVERY:
                    self._watch(name)

    def _watch(self, name: str) -> None:
        constraint, looks = self.constraints[name], self.looks[name]
        recent, self.recent[name] = self.recent[name], []
        updates = sum(1 if present is None else present.int() for _, present in recent)
        violation = (torch.stack([own for own, _ in recent]).sum(0) / updates).nan_to_num()
        worst = int(constraint.multiplier.abs().argmax())
        broken = violation[worst].abs() if constraint.op == "==" else violation[worst]
        looks.append((constraint.multiplier[worst].abs().item(), broken.item()))
        limit = constraint.max_multiplier
        growing = all(later[0] > earlier[0] or later[0] == limit for earlier, later in pairwise(looks))
        if len(looks) == _WATCH_FOR and growing and looks[-1][1] > max(0.9 * looks[len(looks) // 2][1], 1e-6):
            del self.recent[name]
            warnings.warn(
                f"The multiplier of `{constraint.labels()[worst]}` has kept "
                f"growing, to {looks[-1][0]:.3g}, while the violation stays near {looks[-1][1]:.3g}. The constraint "
                "may be infeasible: check its bound, its sign and its rate.",
                stacklevel=1,
            )

    def bounds(self) -> dict[str, float]:
        """Each bound, by the name under which its value is logged."""
        pairs = ((own.labels("value"), own.bound.tolist()) for own in self.constraints.values())
        return {label: bound for labels, bounds in pairs for label, bound in zip(labels, bounds, strict=True)}

    def epoch_names(self) -> set[str]:
        """The names under which the constraints' means over a training epoch are logged."""
        return {f"{own}_epoch" for (stage, *_), names in self._names.items() if stage == "train" for own in names}

    def state_dict(self) -> dict[str, Any]:
        """Each rule's state. The multipliers themselves are buffers of the model."""
        return {name: constraint.rule.state_dict() for name, constraint in self.constraints.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the `state` of the rules whose constraints still exist."""
        for name in state.keys() & self.constraints.keys():
            self.constraints[name].rule.load_state_dict(state[name])


def _on(weight: Tensor | int, device: torch.device) -> Tensor | int:
    return weight.to(device) if isinstance(weight, Tensor) else weight

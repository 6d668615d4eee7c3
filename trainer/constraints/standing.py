"""Whether a model's constraints are met, going by what has been logged."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from instep.metrics.entries import ALL_MET

from .constraint import Constraint
from .multipliers import find

_RELATIVE_TOLERANCE, _TOLERANCE_AT_ZERO = 0.05, 1e-3
_MOST_LINES = 10
_LOADER = re.compile(r"/dataloader_idx_\d+$")


class Standing(NamedTuple):
    """One entry of a constraint, against its bound."""

    constraint: Constraint
    entry: int
    label: str
    bound: float
    stage: str
    """Where `value` is from: "train" or "val"."""
    value: float

    @property
    def excess(self) -> float:
        """How far the value is past its bound."""
        difference = self.value - self.bound
        excess = {"<=": difference, ">=": -difference, "==": abs(difference)}[self.constraint.op]
        return math.inf if math.isnan(excess) else excess

    @property
    def met(self) -> bool:
        """Whether the value meets its bound, to within the constraint's tolerance."""
        usual = _RELATIVE_TOLERANCE * abs(self.bound) or _TOLERANCE_AT_ZERO
        return self.excess <= (usual if self.constraint.tolerance is None else self.constraint.tolerance)

    def verdict(self) -> str:
        """Whether the entry is met, and by what margin, as words for the report."""
        if self.met:
            return "met" if self.excess <= 0 else f"met to within {self.excess:.2g}"
        return f"NOT met, by {self.excess:.3g}"


def standings(model: nn.Module, metrics: Mapping[str, Any], stages: Sequence[str] = ("val", "train")) -> list[Standing]:
    """The standing of each constraint entry in `model`, from the first of `stages` that `metrics` has a value for.

    For training that is an epoch's mean. Of several validation loaders, the worst counts.
    """
    found: list[Standing] = []
    constraints = find(model)
    logged: dict[str, list[Any]] = {}
    for name, value in metrics.items() if constraints else ():
        logged.setdefault(_LOADER.sub("", name), []).append(value)
    for constraint in constraints.values():
        columns = constraint.labels(), constraint.labels("value"), constraint.bound.tolist()
        for entry, (label, name, bound) in enumerate(zip(*columns, strict=True)):
            for stage in stages:
                if values := logged.get(f"{stage}/{name}_epoch") or logged.get(f"{stage}/{name}"):
                    each = [Standing(constraint, entry, label, bound, stage, float(value)) for value in values]
                    found.append(max(each, key=lambda own: own.excess))
                    break
    return found


def violation(entries: Sequence[Standing]) -> float:
    """The sum of the excesses of the unmet `entries`, each relative to its bound. 0 if all are met."""
    return sum(own.excess / (abs(own.bound) or 1.0) for own in entries if not own.met)


def worst(entries: Sequence[Standing]) -> str:
    """For a message: the one of `entries` that is furthest from being met."""
    own = max(entries, key=lambda own: violation([own]))
    data = "validation" if own.stage == "val" else "training"
    return f"`{own.label}` {own.constraint.op} {own.bound:.6g} is {own.value:.4g} on the {data} data"


def summary(model: nn.Module, metrics: Mapping[str, Any]) -> dict[str, bool | None]:
    """For summary.json: whether `metrics` show each constraint of `model` as met, each entry, and all together."""
    entries, flags = standings(model, metrics), dict[str, bool | None]()
    for name, constraint in find(model).items():
        own, labels = [own for own in entries if own.constraint is constraint], constraint.labels("met")
        flags |= {f"constraint/{labels[each.entry]}": each.met for each in own}
        flags[f"constraint/{name}/met"] = all(each.met for each in own) if own else None
    return flags | {ALL_MET: not violation(entries) if entries else None} if flags else {}


def report(model: nn.Module, metrics: Mapping[str, Any]) -> list[str]:
    """The lines on the constraints of `model` at the end of a fit, whose last values are `metrics`."""
    trained, validated = ({own.label: own for own in standings(model, metrics, [stage])} for stage in ("train", "val"))
    judged, lines = trained | validated, []
    for name, constraint in find(model).items():
        labels, multipliers = constraint.labels(), constraint.multiplier.tolist()
        if not any(label in trained for label in labels):
            lines.append(f"constraint {name}: never called in training, or never with any weight")
            continue
        if len(labels) > _MOST_LINES:
            entries = sorted((judged[own] for own in labels if own in judged), key=lambda own: -violation([own]))
            unseen = f", and {len(labels) - len(entries)} never had any weight" * (len(entries) < len(labels))
            lines.append(f"constraint {name}: {sum(own.met for own in entries)} of {len(labels)} entries met{unseen}")
            labels = [own.label for own in entries[:_MOST_LINES] if not own.met]
        for label in labels:
            if (own := trained.get(label) or validated.get(label)) is None:
                lines.append(f"constraint {label}: never had any weight")
                continue
            line = f"constraint {label} {constraint.op} {own.bound:.6g}: {own.verdict()} "
            line += f"(value {own.value:.4g}, multiplier {multipliers[own.entry]:.4g})"
            if (held_out := judged[label]) is not own:
                line += f"; in the last validation {held_out.verdict()} (value {held_out.value:.4g})"
            lines.append(line)
    return lines

"""Where two recorded runs differ."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .recorder import GRADIENT, WEIGHT, Recorder

_COARSE_TOLERANCE = 1e-5  # metrics and attributes may be computed in float32, whatever the model's precision


class Difference(NamedTuple):
    """The tensor `name`, of this `kind`, is off by the relative `size` at `step`."""

    step: int
    kind: str
    name: str
    size: float


def differences(ours: Recorder, theirs: Recorder, tolerance: float) -> Iterator[Difference]:
    """The difference of each gradient and weight, and of anything else beyond `tolerance`, in the run's order."""
    for (step, kind), expected in ours.tensors.items():
        found = theirs.tensors.get((step, kind), {})
        if kind in (GRADIENT, WEIGHT):
            if (step, kind) not in theirs.tensors:
                break
            filled = {name: own for name, own in expected.items() if own.numel() and _is_continuous(own)}
            scale = max(map(_largest, filled.values()), default=0.0)
            for name, own in filled.items():
                yield Difference(step, kind, name, _gap(own, found.get(name, torch.zeros_like(own)), scale))
        elif ours.updates == theirs.updates:
            yield from (Difference(step, kind, *own) for own in unlike(expected, found, tolerance).items())
    if ours.updates != theirs.updates:
        yield Difference(min(ours.updates, theirs.updates), "the number of updates", "", math.inf)


def unlike(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float) -> dict[str, float]:
    """The names whose values differ, each with the difference relative to its own size."""
    gaps = {}
    for name, own in expected.items():
        gaps[name] = _gap(own, found[name], max(_largest(own), 1e-6)) if name in found else math.inf
    gaps |= dict.fromkeys(found.keys() - expected.keys(), math.inf)
    return {name: gap for name, gap in gaps.items() if not gap <= max(tolerance, _COARSE_TOLERANCE)}


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _largest(tensor: Tensor) -> float:
    return float(_as_real(tensor).nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _gap(expected: Tensor, found: Tensor, scale: float) -> float:
    if expected.shape != found.shape:
        return math.inf
    expected, found = _as_real(expected), _as_real(found)
    same = (expected == found) | (expected.isnan() & found.isnan())
    return (
        0.0
        if same.all()
        else float(torch.where(same, 0, expected - found).abs().nan_to_num(math.inf).max()) / (scale or 1.0)
    )

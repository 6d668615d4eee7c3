"""Running means of a vector, such as a constraint's thousand entries, with no work for each entry in a step."""

from typing import Any

import torch
from torch import Tensor

from instep.strategies.devices import widest_float

_FOLD_AFTER = 64

Sums = list[tuple[float, float]]
"""For each entry, its weighted sum and its weight."""


class VectorTally:
    """Adds vectors up on their device. `plans` is kept for the caller: where each entry goes."""

    def __init__(self, plans: list[Any]) -> None:
        self.plans = plans
        self.stamp = 0
        """Which batch the latest vectors are from."""
        self._latest: list[tuple[Tensor, Any]] = []
        self._earlier: list[tuple[Tensor, Any]] = []
        self._folded: Tensor | int = 0

    def add(self, values: Tensor, weights: Any, stamp: int) -> None:
        """Add `values` of the batch `stamp`, with one weight or with `weights` for each."""
        if stamp != self.stamp:
            self._earlier += self._latest
            self.stamp, self._latest = stamp, []
        self._latest.append((values, weights))
        if len(self._earlier) >= _FOLD_AFTER:
            self._folded, self._earlier = self._folded + _sums(self._earlier), []

    def take(self) -> tuple[Sums, Sums]:
        """The sums of the latest batch and those of all, since the last call. This waits for the device."""
        if not self._latest:
            return [], []
        latest = _sums(self._latest)
        everything = self._folded + _sums(self._earlier) + latest if self._earlier else self._folded + latest
        self._latest, self._earlier, self._folded = [], [], 0
        return latest.T.tolist(), everything.T.tolist()


def _sums(vectors: list[tuple[Tensor, Any]]) -> Tensor:
    values = torch.stack([own for own, _ in vectors])
    values = values.to(widest_float(values.device))
    weights = torch.ones_like(values)
    for row, (_, own) in zip(weights, vectors, strict=True):
        row.mul_(own.to(row.device) if isinstance(own, Tensor) else own)
    return torch.stack([(torch.where(weights == 0, 0, values) * weights).sum(0), weights.sum(0)])

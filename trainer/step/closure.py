"""The closure that an optimiser gets under automatic optimisation, after the update's backward has already run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.strategies import torch_compat
from instep.strategies.checksums import checksum


class Closures:
    """Makes the closures of `optimizer`.

    Most optimisers call theirs before anything else, and that call finds the gradient ready. Some, such as SAM, use
    the gradient first, move the weights, and only then call it. The first update shows which kind this one is.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._moves_first: bool | None = None

    def make(self, loss: Callable[[], Tensor], recompute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A closure for one update. `loss` gives its loss, and `recompute` runs it again and gives the new one."""
        learning, self._moves_first = self._moves_first is None, bool(self._moves_first)
        marks: list[object] | None = self._marks(learning)

        def closure() -> Tensor:
            nonlocal marks
            untouched = marks is not None and not self._moves_first and marks == self._marks(learning)
            if marks is not None:
                self._moves_first = not untouched
            marks = None
            return loss() if untouched else recompute()

        return closure

    def _marks(self, by_value: bool) -> list[object]:
        """Values that change when the weights or gradients do. Only `by_value` sees a write through `.data`."""
        parameters = [own for group in self.optimizer.param_groups for own in group["params"]]
        tensors = [tensor for own in parameters for tensor in (own, own.grad)]
        marks: list[object] = [None if own is None else torch_compat.version_of(own) for own in tensors]
        with torch.no_grad():
            return marks + [int(checksum(own)) for own in parameters if by_value]

"""Exact means over an update that takes several passes (accumulation, micro-batches).

No single pass can know such a mean. So all passes are first rehearsed, without gradients and with the
same noise, to collect the sums; the real passes then replay the totals. That is exact for a loss term
that is a function of the means, because its slope is then the same in every pass. Both the sums and
the slopes are checked, so anything else is refused.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from instep.strategies.errors import ConfigError

from .collectives import SAME_CALLS, Message, StepCollectives

_WAY_OUT = (
    "That cannot be exact in several passes. "
    "Run the update in one pass (accumulate_grad_batches=1, no micro_batch_size), or rewrite the term."
)


@dataclass
class Take:
    """One pass's calls."""

    labels: list[str] = field(default_factory=list)
    vectors: list[Tensor] = field(default_factory=list)
    slopes: dict[int, Tensor] = field(default_factory=dict)
    weight: float = 0.0


def _close(a: Tensor, b: Tensor, scale: Tensor) -> bool:
    tolerance = 1e-9 if a.dtype == torch.float64 else 1e-3
    return not bool(((a - b).abs() > tolerance * torch.maximum(a.abs(), scale.abs()).max()).any())


class TwoPass:
    def __init__(self, collectives: StepCollectives) -> None:
        self.collectives = collectives
        self.rehearsed: dict[Hashable, Take] = {}
        self.replayed: list[Take] = []
        self.labels: list[str] = []
        self.totals: list[Tensor] = []
        self.weight = 0.0

    def conclude(self) -> None:
        """Add up what all passes of all ranks have collected."""
        takes = [take for take in self.rehearsed.values() if take.labels or take.weight]
        own = [(take.labels, [vector.detach().cpu().numpy() for vector in take.vectors], take.weight) for take in takes]
        everyone = [take for reply in self.collectives.round(Message("sums", content=own)) for take in reply.content]
        if len({(tuple(labels), tuple(v.shape for v in vectors)) for labels, vectors, _ in everyone}) > 1:
            raise ConfigError(f"The passes of one update made different calls. {SAME_CALLS}")
        if everyone:
            self.labels = everyone[0][0]
            self.totals = [torch.from_numpy(sum(column)) for column in zip(*(t[1] for t in everyone), strict=True)]
            self.weight = sum(weight for _, _, weight in everyone)

    def replay(self, key: Hashable, take: Take, vector: Tensor, label: str, dummy: bool) -> Tensor:
        number, earlier = len(take.labels), self.rehearsed.get(key, Take())
        if self.labels[number : number + 1] != [label] or not (dummy or number < len(earlier.vectors)):
            raise ConfigError(f"A step made other calls when it was run again. {SAME_CALLS}")
        total = self.totals[number].to(vector)
        take.labels.append(label)
        if dummy:
            return total
        if not _close(vector.detach()[:-1], earlier.vectors[number][:-1], total[:-1]):
            raise ConfigError(
                f"The values given to `{label or 'global_mean'}` changed when the pass was run again: they depend on "
                f"another `global_mean`, or on noise that does not repeat. {_WAY_OUT}"
            )
        take.vectors.append(vector)
        return _Replayed.apply(vector, total, take, number, self.weight)  # type: ignore[no-any-return,no-untyped-call]

    def finish_backward(self) -> None:
        """Check the slopes, and send them through the passes that had values but no loss to start from."""
        weighted = [take for take in self.replayed if take.weight]
        own = [{number: slope.cpu().numpy() for number, slope in take.slopes.items()} for take in weighted]
        everyone = [
            slopes for reply in self.collectives.round(Message("slopes", content=own)) for slopes in reply.content
        ]
        agreed: dict[int, Tensor] = {}
        for number in sorted({number for slopes in everyone for number in slopes}):
            zero = torch.zeros_like(self.totals[number])
            found = [torch.from_numpy(slopes[number]) if number in slopes else zero for slopes in everyone]
            agreed[number] = found[0]
            if not all(_close(slope[:-1], found[0][:-1], found[0][:-1]) for slope in found):
                raise ConfigError(
                    f"The result of `{self.labels[number] or 'global_mean'}` is mixed back into per-sample values, or "
                    f"scaled differently in different passes. {_WAY_OUT}"
                )
        for take in self.replayed:
            numbers = [n for n in agreed if not take.weight and n < len(take.vectors) and take.vectors[n].requires_grad]
            if numbers:
                vectors = [take.vectors[number] for number in numbers]
                torch.autograd.backward(vectors, [(agreed[n] * self.weight).to(take.vectors[n]) for n in numbers])


class _Replayed(torch.autograd.Function):
    """A pass's loss carries only its own weight, but its values move the mean in the loss of every pass."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, total: Tensor, take: Take, number: int, weight: float) -> Tensor:
        ctx.slopes, ctx.take, ctx.number, ctx.weight = take.slopes, weakref.ref(take), number, weight
        return total.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.slopes[ctx.number] = slope = gradients[0] / ctx.take().weight
        return slope * ctx.weight, None, None, None, None

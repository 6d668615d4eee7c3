"""Exact means over an update that takes several passes (accumulation, micro-batches).

No single pass can know such a mean. So each micro-batch is run twice, with the same noise. The first pass, without
gradients, collects the sums. The second gets their totals. That is exact for a loss term that is a function of the
means, because its slope is then the same in every micro-batch. Both the sums and the slopes are checked, so anything
else is refused. The same two passes serve `all_gather` in micro-batches: see `gather_cache.py`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from instep.constraints import multipliers
from instep.core.model_code import functions_of
from instep.strategies.distributed.host_channel import Message
from instep.strategies.errors import ConfigError
from instep.strategies.own_code import mentions

from .calls import SAME_CALLS, PassCalls, PassKey
from .collectives import StepCollectives
from .gather_cache import GatherCache

_CALLS = ("global_mean", "all_gather", "gather_objects")
_WAY_OUT = (
    "That cannot be exact in several passes. "
    "Run the update in one pass (accumulate_grad_batches=1, no micro_batch_size), or rewrite the term."
)


def names_means(model: nn.Module) -> bool:
    """Whether `model` holds a constraint, or leads to code of the user's that names a call that needs two passes."""
    functions = functions_of(model)
    return bool(multipliers.find(model)) or any(mentions(own, call) for own in functions for call in _CALLS)


@contextmanager
def without_gradients() -> Iterator[None]:
    """The context of a first pass."""
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            error.add_note(
                "To take a mean or gather over several passes, the step first runs under `torch.no_grad()`. Put the "
                "part that takes gradients of its own under `torch.enable_grad()`."
            )
        raise


def _close(a: Tensor, b: Tensor, scale: Tensor, least: float = 0.0) -> bool:
    tolerance = 1e-9 if a.dtype == torch.float64 else max(1e-3, least)
    return not bool(((a - b).abs() > tolerance * torch.maximum(a.abs(), scale.abs()).max()).any())


class TwoPass:
    """The sums of one update's first pass, which `collectives` adds up over the ranks for the second."""

    def __init__(self, collectives: StepCollectives) -> None:
        self.collectives = collectives
        self.first: dict[PassKey, PassCalls] = {}
        self.second: list[PassCalls] = []
        self.labels: list[str] = []
        self.totals: list[Tensor] = []
        self.weight = 0.0
        self.cache = GatherCache(collectives)

    def add_up(self) -> None:
        """A collective: add up the sums that the first pass collected, on all ranks."""
        passes = [calls for calls in self.first.values() if calls.labels or calls.weight]
        own = [
            (calls.labels, [vector.detach().cpu().numpy() for vector in calls.vectors], calls.weight)
            for calls in passes
        ]
        replies = self._exchange("the sums of a first pass", [own, self.cache.offer(self.first)])
        self.cache.join([rows for _, rows in replies])
        everyone = [calls for sums, _ in replies for calls in sums]
        if len({(tuple(labels), tuple(v.shape for v in vectors)) for labels, vectors, _ in everyone}) > 1:
            raise ConfigError(f"The passes of one update made different calls. {SAME_CALLS}")
        if everyone:
            self.labels = everyone[0][0]
            self.totals = [torch.from_numpy(sum(column)) for column in zip(*(t[1] for t in everyone), strict=True)]
            self.weight = sum(weight for _, _, weight in everyone)

    def total(self, key: PassKey, calls: PassCalls, vector: Tensor, label: str, dummy: bool) -> Tensor:
        """In the second pass: the whole update's sum, through which gradients flow to this pass's part.

        Args:
            key: Tells which micro-batch this is.
            calls: This pass's calls so far. The new one is added.
            vector: This pass's part of the sum.
            label: A constraint's name, or empty.
            dummy: Whether this is a dummy batch, which has no part in the sum.
        """
        number, earlier = len(calls.labels), self.first.get(key, PassCalls())
        if self.labels[number : number + 1] != [label] or not (dummy or number < len(earlier.vectors)):
            raise ConfigError(f"The step ran twice on one batch, and its calls differed. {SAME_CALLS}")
        total = self.totals[number].to(vector)
        calls.labels.append(label)
        if dummy:
            return total.clone()
        if not _close(vector.detach()[:-1], earlier.vectors[number][:-1], total[:-1]):
            raise ConfigError(
                f"The values given to `{label or 'global_mean'}` changed when the pass was run again: they depend on "
                f"another `global_mean` or on `all_gather`, or on noise that does not repeat. {_WAY_OUT}"
            )
        calls.vectors.append(vector)
        return _KnownTotal.apply(vector, total, self.backward_of(calls))  # type: ignore[no-any-return,no-untyped-call]

    def gathered(self, key: PassKey, calls: PassCalls, rows: Tensor, dummy: bool, third: bool) -> Tensor:
        """As `total`, for the `rows` that the pass `key` gives to `all_gather`, in its second or its `third` run."""
        whole, before = self.cache.look_up(key, len(calls.rows), rows, dummy)
        comparable = rows.is_floating_point() and rows.numel() and not third
        halved = torch.is_autocast_enabled(rows.device.type) or rows.element_size() < 4
        if comparable and not (rows.shape == before.shape and _close(rows.detach(), before, before, 0.05 * halved)):
            raise ConfigError(
                "The rows given to `all_gather` changed when the pass was run again: they depend on an earlier "
                f"`all_gather` or `global_mean`, or on noise that does not repeat. {_WAY_OUT}"
            )
        calls.rows.append(rows if third else rows.detach())
        return _KnownTotal.apply(rows, whole, self.cache.backward_of(key, calls, rows))  # type: ignore[no-any-return,no-untyped-call]

    def finish_backward(self) -> None:
        """A collective: check the slopes, and send them through the passes that had values but no loss."""
        weighted = [calls for calls in self.second if calls.weight]
        own = [{number: slope.cpu().numpy() for number, slope in calls.slopes.items()} for calls in weighted]
        everyone = [slopes for reply in self._exchange("the end of a second pass", own) for slopes in reply]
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
        for calls in self.second:
            numbers = [
                n for n in agreed if not calls.weight and n < len(calls.vectors) and calls.vectors[n].requires_grad
            ]
            if numbers:
                vectors = [calls.vectors[number] for number in numbers]
                torch.autograd.backward(vectors, [(agreed[n] * self.weight).to(calls.vectors[n]) for n in numbers])

    def _exchange(self, tag: str, own: list[Any]) -> list[Any]:
        replies = self.collectives.round(Message(tag, content=own))
        return [reply.content for reply in self.collectives.world.mesh.one_per_share(replies)]

    def backward_of(self, calls: PassCalls) -> Callable[[Tensor], Tensor]:
        """The backward function of the latest sum in `calls`. It also records the slope.

        A pass's loss carries only its own weight, but its values move the mean in the loss of every pass.
        """
        own, number, weight = weakref.ref(calls), len(calls.labels) - 1, self.weight

        def backward(gradient: Tensor) -> Tensor:
            calls = own()
            if calls is None or not calls.weight:  # `finish_backward` handles passes of no weight
                return torch.zeros_like(gradient)
            calls.slopes[number] = slope = gradient / calls.weight
            return slope * weight

        return backward


class _KnownTotal(torch.autograd.Function):
    """Gives `total` in place of `vector`, with `backward` for its gradient."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, total: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.run = backward
        return total.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.run(gradients[0]), None, None

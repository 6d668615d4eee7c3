"""Exact `all_gather` for a batch that is cut into micro-batches. The technique is known as gradient caching.

The first pass of `TwoPass` collects every micro-batch's rows. In the second, each gets the rows of the whole batch,
and sends a gradient back through its own. That gradient should be the sum over the losses of all passes, of which it
knows one. So it takes them to be the same loss, as they are if each scores all gathered rows against each other. The
true sum is kept as well. If it turns out otherwise, a third pass sends what is missing.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from instep.strategies.distributed.host_channel import Message
from instep.strategies.errors import ConfigError

from .calls import SAME_CALLS, PassCalls, PassKey
from .collectives import StepCollectives, as_array

_ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-5}


@dataclass
class _Gather:
    """One call of `all_gather` in one batch."""

    rows: Tensor
    spans: dict[int, slice] = field(default_factory=dict)
    """Where the rows of this rank's micro-batches are, by their position."""
    missing: Tensor | None = None
    """The gradient of `rows` that the losses have asked for, less what has been sent back."""
    largest: Tensor | None = None
    """The largest absolute value among the gradients that have been sent back."""


class GatherCache:
    """The gathered rows of one update's batches, and their gradients. The ranks meet through `collectives`."""

    def __init__(self, collectives: StepCollectives) -> None:
        self.collectives = collectives
        self.gathers: dict[int, list[_Gather]] = {}
        """Each batch's gathers, by the batch's place in the window."""
        self._weights: dict[int, float] = {}

    @staticmethod
    def offer(first: Mapping[PassKey, PassCalls]) -> list[Any]:
        """What the other ranks need of this rank's `first` passes."""
        passes = [(key, calls) for key, calls in sorted(first.items()) if calls.rows or calls.weight]
        return [(key, [as_array(own) for own in calls.rows], calls.weight) for key, calls in passes]

    def join(self, offers: Sequence[list[Any]]) -> None:
        """Put each batch's rows together, from all shares' `offers`."""
        passes: list[Any] = [(share, *own) for share, offer in enumerate(offers) for own in offer]
        for number in {key[0] for _, key, arrays, _ in passes if arrays}:
            of_batch = [own for own in passes if own[1][0] == number]
            if len({tuple(array.shape[1:] for array in arrays) for _, _, arrays, _ in of_batch}) > 1:
                raise ConfigError(
                    "The micro-batches of one batch called `all_gather` differently, or on rows of other shapes. "
                    f"{SAME_CALLS}"
                )
            self._weights[number] = sum(weight for *_, weight in of_batch)
            self.gathers[number] = []
            for column in zip(*(arrays for _, _, arrays, _ in of_batch), strict=True):
                gather, start = _Gather(torch.cat([torch.from_numpy(own) for own in column])), 0
                for (share, (_, position), *_), array in zip(of_batch, column, strict=True):
                    if share == self.collectives.world.mesh.data_rank:
                        gather.spans[position] = slice(start, start + len(array))
                    start += len(array)
                self.gathers[number].append(gather)

    def look_up(self, key: PassKey, call: int, rows: Tensor, dummy: bool) -> tuple[Tensor, Tensor]:
        """For gather number `call` of the pass `key`: the whole batch's rows, and its own `rows` in the first pass."""
        gathers = self.gathers.get(key[0], [])
        if call >= len(gathers) or not (dummy or key[1] in gathers[call].spans):
            raise ConfigError(f"The step ran twice on one batch, and its calls differed. {SAME_CALLS}")
        gather = gathers[call]
        gather.rows = gather.rows.to(rows)
        return gather.rows, rows.detach() if dummy else gather.rows[gather.spans[key[1]]]

    def backward_of(self, key: PassKey, calls: PassCalls, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """The backward function of the latest gather in `calls`, to which the pass `key` gave `rows`."""
        gather, own, shape = self.gathers[key[0]][len(calls.rows) - 1], weakref.ref(calls), rows.shape
        span, batch_weight = gather.spans.get(key[1]), self._weights[key[0]]

        def backward(gradient: Tensor) -> Tensor:
            calls = own()
            if calls is not None and not calls.ended:  # the step takes this gradient for itself
                return gradient.new_zeros(shape) if span is None else gradient[span]
            if calls is None or not calls.weight or span is None:
                return gradient.new_zeros(shape)
            if gather.missing is None or gather.largest is None:
                gather.missing = torch.zeros_like(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
                gather.largest = gather.missing.new_zeros(())
            sent = gradient[span] * (batch_weight / calls.weight)
            gather.missing.add_(gradient)[span] -= sent
            if sent.numel():
                gather.largest = torch.maximum(gather.largest, sent.abs().max().to(gather.largest))
            return sent

        return backward

    def needs_third_pass(self, number: int) -> bool:
        """A collective, after the second passes of the batch `number`: add up the gradient that its rows still lack."""
        gathers, world = self.gathers.get(number), self.collectives.world
        if not gathers:
            return False
        own = [None if each.largest is None else (each.largest.item(), each.rows.dtype) for each in gathers]
        replies = self.collectives.round(Message("the end of a batch's micro-batches", content=own))
        for gather, column in zip(gathers, zip(*(reply.content for reply in replies), strict=True), strict=True):
            if found := [each for each in column if each is not None]:
                largest, dtype = max(size for size, _ in found), found[0][1]
                wide = torch.promote_types(dtype, torch.float32)
                part = torch.zeros(gather.rows.shape, dtype=wide) if gather.missing is None else gather.missing
                total = world.sum_shares(part.to(world.device, wide).contiguous())
                tolerance = _ROUNDING.get(dtype, 2 * torch.finfo(dtype).eps) * largest
                gather.missing = None if bool((total.abs() <= tolerance).all()) else total
        return any(gather.missing is not None for gather in gathers)

    def surrogate_loss(self, key: PassKey, calls: PassCalls, dummy: bool) -> Tensor | None:
        """For the third pass `key`: a number whose gradient in the rows of its `calls` is what they still lack."""
        terms = [
            (rows * (0 if dummy else gather.missing[gather.spans[key[1]]].to(rows.device))).sum().to(gather.missing)
            for rows, gather in zip(calls.rows, self.gathers[key[0]], strict=False)
            if gather.missing is not None and rows.requires_grad
        ]
        return sum(terms[1:], terms[0]) if terms else None

"""Collectives inside a step, which turn a disagreement between ranks into an error and not a hang.

Sums use the devices' own all-reduce, so the host never reads them. Ranks check that they agree in one of two ways.

In **rounds**: before each call, every rank sends one tagged message on the host. A rank that has finished its forward
keeps answering with DONE, and adding zeros, until all have. So a rank without samples stays in step, and ranks that
disagree find out together. There are no rounds until a step first needs one: an ordinary step sends nothing.

By a **plan**: once a batch has shown its calls, the next is expected to make the same, and sends no messages. The
forward and the backward each end with one more all-reduce, which counts the ranks that did something else. Only those
read the count, after adding zeros to the calls that they missed. If it is all of them, they go back to rounds.
"""

import warnings
from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies.distributed.host_channel import Message
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .calls import DONE, FIRST_PASS, GATHER, GRADIENT, OUT_OF_MEMORY, SAME_CALLS, SUM, Call, describe, disagreement
from .plan import Plan, Planner


class RankOutOfMemory(Exception):
    """Some rank, perhaps another, ran out of memory."""


def as_array(tensor: Tensor) -> Any:
    """`tensor` for a message. Arrays pickle ten times faster."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


class StepCollectives:
    """Differentiable sums and gathers over the ranks of `world`. `on_total` gets each sum, with its label."""

    def __init__(self, world: World, on_total: Callable[[str, Tensor], None]) -> None:
        self.world = world
        self.on_total = on_total
        self._ever_used = False
        """Whether any step has made a call. From then on every batch ends with a round, or follows a plan."""
        self._planner = Planner()
        self._counting: dist.Work | None = None
        self._made = Plan([], [])
        self._finished = self._can_be_planned = False
        self.begin(expected=False)

    def begin(self, expected: bool) -> None:
        """Start a batch. `expected` makes it end with a round even if no rank calls, and must agree on all ranks."""
        if self._ever_used and self.world.size > 1:
            self._planner.note(self._made if self._finished and self._can_be_planned else None)
        self._plan = None if expected else self._planner.plan
        self._ahead = None if self._plan is None else deque(self._plan.forward)
        """The calls that the plan still has for the running forward or backward. None while there are rounds."""
        self._made = Plan([], [])
        self._can_be_planned = True
        self._exchanges = self.world.exchanges
        """What `world.exchanges` would be if nothing else sent a message during this batch."""
        self._has_rounds = self._ever_used or expected
        self._calls = 0
        self._forward_ended = self._finished = False
        self._idle = False
        """Whether this rank's forward had neither a loss nor calls. It then only adds zeros."""
        self.some_made_no_call = False
        """Whether some rank made no call in its forward, as far as this rank knows."""
        self.differentiable = False
        """Whether the backward holds calls too."""
        self.token: Tensor | None = None
        """A scalar that depends on all this rank's calls, so that a backward from it reaches them in reverse order."""

    @property
    def in_backward(self) -> bool:
        """After the forward: whether the backward is known to hold collectives."""
        return self.differentiable or self._ahead is not None

    def round(self, message: Message) -> list[Message]:
        """A collective: send `message`, and return every rank's. Raises if the ranks are not making the same call."""
        if self._ahead is not None:
            self._leave_plan(message)
        if not self._has_rounds and (absent := self.world.rendezvous("a step's first collective")):
            raise ConfigError(
                f"Rank {self.world.rank} called {describe(message)} in a step in which rank {absent[0]} did not. "
                f"{SAME_CALLS} (On the step of the very first call, this includes ranks that return None.)"
            )
        replies = self.world.exchange(message)
        self._exchanges += 1
        self._has_rounds = True
        if any(reply.tag == OUT_OF_MEMORY for reply in replies):
            raise RankOutOfMemory
        calling = [reply for reply in replies if reply.tag != DONE]
        if calling:
            self._ever_used = True
            self._can_be_planned &= calling[0].tag in (SUM, GRADIENT)
            skipping = any(reply.tag == DONE and any(reply.content) for reply in replies)
            if skipping or len({reply[:2] for reply in calling}) > 1:
                raise disagreement({f"rank {rank}": describe(reply) for rank, reply in enumerate(replies)})
        return replies

    def end_forward(self, has_loss: bool, join_first_pass: Callable[[], None] | None = None) -> None:
        """Answer the other ranks' calls until all have finished their forward.

        Args:
            has_loss: Whether this rank returned a loss. It must then have made every call that the others make.
            join_first_pass: Called if another rank starts the first of two passes.
        """
        self._idle = not (has_loss or self._calls)
        by_plan = self._end_by_plan()
        while self._has_rounds and self.world.size > 1 and not by_plan:
            replies = self.round(Message(DONE, content=(has_loss, self._calls)))
            if (tag := self._answer(replies)) == DONE:
                self.some_made_no_call = not all(reply.content[1] for reply in replies)
                break
            if tag == FIRST_PASS and join_first_pass is not None:
                join_first_pass()
        self._forward_ended = True
        self._ahead = deque(self._plan.backward) if self._plan is not None and self._plan.backward else None
        self.world.advance()

    def end_backward(self, always: bool = False) -> None:
        """Answer the calls of the others' backward, if some rank made no calls or if `always`."""
        by_plan = self._end_by_plan()
        if self.world.size > 1 and not by_plan and (always or (self.differentiable and self.some_made_no_call)):
            while self._answer(self.round(Message(DONE, content=()))) != DONE:
                pass
        self._can_be_planned &= self._exchanges == self.world.exchanges  # a rank that adds zeros would miss the others
        self._finished = True

    def call(self, tag: str, label: str, tensor: Tensor) -> Tensor:
        """A collective: the SUM or GATHER, as `tag` says, of all shares' `tensor`. `label` names it in messages."""
        if self.world.size == 1:
            self.on_total(label, tensor.detach())
            return tensor
        wanted, own = tensor.requires_grad and torch.is_grad_enabled(), None
        if tag == GATHER:
            result, differentiable, own = self._gather(tensor, wanted)
        else:
            result, differentiable = self.sum(label, tensor, wanted, tag)
        if not differentiable:
            return result
        token = None if self._forward_ended else self.token  # after the end, a checkpoint is running it again
        if token is None and not wanted:
            token = tensor.new_zeros((), dtype=torch.float32, requires_grad=True)
        joined, token = _Joined.apply(tensor, token, [result], self, own)  # type: ignore[no-untyped-call]
        if not self._forward_ended:
            self.token = token
        return joined  # type: ignore[no-any-return]

    def sum(self, label: str, part: Tensor, wants_gradient: bool, tag: str = SUM) -> tuple[Tensor, bool]:
        """`call` for a sum of `part` under `tag` and `label`, outside autograd. Says if any rank `wants_gradient`."""
        call = self._agree(Call(tag, label, tuple(part.shape), part.dtype, wants_gradient))
        self._calls += 1
        return self._all_reduce(call, part).to(part), call.differentiable

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        """A collective, in the backward of a call: the sum of all shares' `gradient`."""
        if torch.is_grad_enabled() and not self._forward_ended:  # as for a gradient penalty: it gets a backward too
            return self.call(GRADIENT, "", gradient)
        call = self._agree(Call(GRADIENT, "", tuple(gradient.shape), gradient.dtype, False))
        return self._all_reduce(call, gradient).to(gradient)

    def _gather(self, rows: Tensor, wants_gradient: bool) -> tuple[Tensor, bool, slice]:
        """Gather `rows` of any kind through the host. Returns all rows, whether they need a gradient, and our slice."""
        replies = self.round(Message(GATHER, ("", tuple(rows.shape[1:])), (as_array(rows), wants_gradient)))
        self._calls += 1
        differentiable = self._note_gather(replies)
        shares = self.world.mesh.one_per_share(replies)
        start = sum(len(reply.content[0]) for reply in shares[: self.world.mesh.data_rank] if reply.tag == GATHER)
        parts = [torch.from_numpy(reply.content[0]) for reply in shares if reply.tag == GATHER]
        return torch.cat(parts).to(rows), differentiable, slice(start, start + len(rows))

    def _note_gather(self, replies: list[Message]) -> bool:
        differentiable = any(reply.content[1] for reply in replies if reply.tag == GATHER)
        self.differentiable |= differentiable
        return differentiable

    # One all-reduce.

    def _agree(self, call: Call) -> Call:
        """`call` as all ranks will make it."""
        if self._ahead and self._ahead[0] == call:
            return self._ahead.popleft()
        return self._common(self.round(call.message()))

    def _common(self, replies: list[Message]) -> Call:
        calls = [Call(reply.tag, *reply.subject, *reply.content) for reply in replies if reply.tag != DONE]
        self._can_be_planned &= len(set(calls)) == 1
        dtype = reduce(torch.promote_types, [call.dtype for call in calls])
        return calls[0]._replace(dtype=dtype, differentiable=any(call.differentiable for call in calls))

    def _answer(self, replies: list[Message]) -> str:
        """Join the call that the other ranks' `replies` ask for, with zeros or no rows. Returns its tag."""
        tag = next((reply.tag for reply in replies if reply.tag != DONE), DONE)
        if tag in (SUM, GRADIENT):
            call = self._common(replies)
            self._note(call, self._add_zeros(call))
        elif tag == GATHER:
            self._note_gather(replies)
        return tag

    def _all_reduce(self, call: Call, part: Tensor) -> Tensor:
        own = part.detach().to(self.world.device, call.dtype, copy=True, memory_format=torch.contiguous_format)
        total = self.world.sum_shares(own)
        self._note(call, total)
        return total

    def _add_zeros(self, call: Call) -> Tensor:
        return self.world.sum_shares(torch.zeros(call.shape, dtype=call.dtype, device=self.world.device))

    def _note(self, call: Call, total: Tensor) -> None:
        self._made[self._forward_ended].append(call)
        self.differentiable |= call.differentiable
        if call.tag == SUM and not self._forward_ended:
            self.on_total(call.label, total)

    # The plan.

    def _end_by_plan(self) -> bool:
        """End the forward or the backward. False if there is no plan, or if all ranks have left it."""
        if self._ahead is None:
            return False
        if self._ahead or self._idle:
            return not self._leave_plan(Message(DONE))
        self._ahead = None
        self._count_leavers(0)
        return True

    def _count_leavers(self, own: int) -> Tensor:
        """Start a count of the ranks that have left the plan. `_finish_count` waits for it."""
        self._finish_count()
        count = torch.full((1,), own, dtype=torch.float32, device=self.world.device)
        self._counting = self.world.all_reduce_in_step(count, wait=False)
        return count

    def _finish_count(self) -> None:
        if self._counting is not None:
            with self.world.heartbeat.waiting:
                self._counting.wait()
            self._counting = None

    def _leave_plan(self, instead: Message) -> bool:
        """Send zeros for the rest of the plan. Returns whether all ranks left it. Only an idle rank may leave alone."""
        assert self._ahead is not None
        missed, self._ahead = [(call, self._add_zeros(call)) for call in self._ahead], None
        count = self._count_leavers(1)
        self._finish_count()
        with self.world.heartbeat.waiting:
            all_left = count.item() == self.world.size
        if all_left:
            missed = missed[: self._return_to_rounds(instead)]
        elif not self._idle:
            expected = describe(missed[0][0].message() if missed else Message(DONE))
            raise disagreement({f"rank {self.world.rank}": describe(instead), "another rank": expected})
        for call, total in missed if self._idle else ():
            self._note(call, total)
        return all_left

    def _return_to_rounds(self, instead: Message) -> int:
        """A collective: drop the plan. Returns how many of the planned calls the ranks with samples had made."""
        self._plan = None
        self._planner.note_miss()
        own = None if self._idle else (len(self._made[self._forward_ended]), describe(instead))
        everyone = self.world.gather(own, "a change in the calls of a step")
        self._exchanges += 1
        self.some_made_no_call = None in everyone
        busy = {rank: place for rank, place in enumerate(everyone) if place is not None}
        if len(counts := {count for count, _ in busy.values()}) > 1:
            raise disagreement({f"rank {rank}": f"{what} after {n} call(s)" for rank, (n, what) in busy.items()})
        return max(counts, default=0)


class _Joined(torch.autograd.Function):
    """Ties a collective's result to this rank's part, whose gradient is the sum over all ranks' losses."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, token: Any, result: Any, collectives: StepCollectives, own: Any) -> Any:
        ctx.collectives, ctx.own, ctx.token_device = collectives, own, None if token is None else token.device
        return result[0], part.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if ctx.own is not None and torch.is_grad_enabled():
            warnings.warn(
                "The step takes a gradient, as for a penalty, through `all_gather`. It is that of the sum of what all "
                "ranks differentiate. If that is one and the same value, divide it by `self.trainer.world_size`.",
                stacklevel=1,
            )
        total = ctx.collectives.sum_gradient(gradients[0])
        token = gradients[1].to(ctx.token_device) if ctx.token_device else None
        return total if ctx.own is None else total[ctx.own], token, None, None, None

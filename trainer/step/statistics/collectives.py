"""Collectives inside a step, which turn a disagreement between ranks into an error and not a hang.

They go in rounds, in each of which every rank sends one tagged message. A rank that has finished its forward keeps
answering with DONE until all have. So a rank without samples stays in step, and ranks that disagree find out together.
There are no rounds until a step first needs one: an ordinary step sends nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from instep.strategies.distributed.host_channel import Message
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

# The tags. Each reads as a place in the step, since an error may show it.
DONE = "the end of the step"
SUM = "`global_mean`, a constraint or synchronised BatchNorm"
GATHER = "`all_gather`"
GRADIENT = "the backward of an earlier call"
FIRST_PASS = "`global_mean` or a constraint"
OUT_OF_MEMORY = "an out-of-memory error"

SAME_CALLS = (
    "Every replica that returns a loss must make the same calls to `global_mean`, `all_gather`, constraints and "
    "synchronised BatchNorm, in the same order. Call it on all of them, with weights of zero where it should not count."
)


class RankOutOfMemory(Exception):
    """Some rank, perhaps another, ran out of memory."""


def _for_sending(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()  # these pickle ten times faster


class StepCollectives:
    """Differentiable sums and gathers over the ranks of `world`. `on_total` gets each sum, with its label."""

    def __init__(self, world: World, on_total: Callable[[str, Tensor], None]) -> None:
        self.world = world
        self.on_total = on_total
        self._ever_used = False
        """Whether any step has made a call. From then on every batch ends with a round."""
        self.begin(expected=False)

    def begin(self, expected: bool) -> None:
        """Start a batch. `expected` makes it end with a round even if no rank calls, and must agree on all ranks."""
        self._has_rounds = self._ever_used or expected
        self._calls = 0
        self._forward_ended = False
        self._some_made_no_call = False
        self.differentiable = False
        """Whether the backward holds rounds too."""
        self.token: Tensor | None = None
        """A scalar that depends on all this rank's calls, so that a backward from it reaches them in reverse order."""

    def round(self, message: Message) -> list[Message]:
        """A collective: send `message`, and return every rank's. Raises if the ranks are not making the same call."""
        if not self._has_rounds and (absent := self.world.rendezvous("a step's first collective")):
            raise ConfigError(
                f"Rank {self.world.rank} called {_describe(message)} in a step in which rank {absent[0]} did not. "
                f"{SAME_CALLS} (On the step of the very first call, this includes ranks that return None.)"
            )
        replies = self.world.exchange(message)
        self._has_rounds = True
        if any(reply.tag == OUT_OF_MEMORY for reply in replies):
            raise RankOutOfMemory
        calling = {rank: reply for rank, reply in enumerate(replies) if reply.tag != DONE}
        skipping = [rank for rank, reply in enumerate(replies) if reply.tag == DONE and any(reply.content)]
        if calling:
            self._ever_used = True
            if skipping or len({reply[:2] for reply in calling.values()}) > 1:
                told = ", ".join(f"rank {rank} called {_describe(reply)}" for rank, reply in enumerate(replies))
                raise ConfigError(f"The ranks disagree within a step: {told}. {SAME_CALLS}")
        return replies

    def end_forward(self, has_loss: bool, join_first_pass: Callable[[], None] | None = None) -> None:
        """Answer the other ranks' rounds until all have finished their forward.

        Args:
            has_loss: Whether this rank returned a loss. It must then have made every call that the others make.
            join_first_pass: Called if another rank starts the first of two passes.
        """
        while self._has_rounds and self.world.size > 1:
            replies = self.round(Message(DONE, content=(has_loss, self._calls)))
            calls = [reply for reply in replies if reply.tag != DONE]
            if not calls:
                self._some_made_no_call = not all(reply.content[1] for reply in replies)
                break
            if calls[0].tag in (SUM, GATHER):
                self._combine(calls[0], replies)
            elif calls[0].tag == FIRST_PASS and join_first_pass is not None:
                join_first_pass()
        self._forward_ended = True
        self.world.advance()

    def end_backward(self, always: bool = False) -> None:
        """Answer the rounds of the others' backward, if some rank made no calls or if `always`."""
        if self.world.size > 1 and (always or (self.differentiable and self._some_made_no_call)):
            while any(reply.tag != DONE for reply in self.round(Message(DONE, content=()))):
                pass

    def call(self, tag: str, label: str, tensor: Tensor) -> Tensor:
        """A collective: the SUM or GATHER, as `tag` says, of all shares' `tensor`. `label` names it in messages."""
        if self.world.size == 1:
            self.on_total(label, tensor.detach())
            return tensor
        wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
        shape = tuple(tensor.shape[1:] if tag == GATHER else tensor.shape)
        message = Message(tag, (label, shape), (_for_sending(tensor), wants_gradient))
        replies = self.round(message)
        result, differentiable = self._combine(message, replies)
        result = result.to(tensor)
        self._calls += 1
        if not differentiable:
            return result
        earlier = self.world.mesh.one_per_share(replies)[: self.world.mesh.data_rank]
        start = sum(len(reply.content[0]) for reply in earlier if reply.tag == GATHER)
        own = slice(start, start + len(tensor)) if tag == GATHER else slice(None)
        fresh = self.token is None or self._forward_ended  # after the end, activation checkpointing is running it again
        token = torch.zeros((), device=tensor.device, requires_grad=True) if fresh else self.token
        joined, token = _Joined.apply(tensor, token, result, self, own)  # type: ignore[no-untyped-call]
        if not self._forward_ended:
            self.token = token
        return joined  # type: ignore[no-any-return]

    def _combine(self, message: Message, replies: list[Message]) -> tuple[Tensor, bool]:
        contents = [reply.content for reply in self.world.mesh.one_per_share(replies) if reply.tag != DONE]
        parts = [torch.from_numpy(array) for array, _ in contents]
        differentiable = any(wanted for _, wanted in contents)
        self.differentiable |= differentiable
        if message.tag == GATHER:
            return torch.cat(parts), differentiable
        total = sum(parts[1:], parts[0].clone())
        if not self._forward_ended:
            self.on_total(message.subject[0], total)
        return total, differentiable

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        """A collective, in the backward of a call: the sum of all shares' `gradient`."""
        replies = self.world.mesh.one_per_share(
            self.round(Message(GRADIENT, tuple(gradient.shape), _for_sending(gradient)))
        )
        parts = [torch.from_numpy(reply.content) for reply in replies if reply.tag == GRADIENT]
        return sum(parts[1:], parts[0]).to(gradient)


class _Joined(torch.autograd.Function):
    """Every rank's loss depends on this rank's part, so its gradient is the sum of all of theirs."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, token: Tensor, result: Tensor, collectives: StepCollectives, own: slice) -> Any:
        ctx.collectives, ctx.own, ctx.token_device = collectives, own, token.device
        return result.clone(), result.new_zeros((), dtype=token.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.collectives.sum_gradient(gradients[0])[ctx.own], gradients[1].to(ctx.token_device), None, None, None


def _describe(message: Message) -> str:
    if message.tag == DONE:
        return "nothing more"
    if message.tag not in (SUM, GATHER):
        return message.tag
    label, shape = message.subject
    return f"`all_gather` on rows of shape {shape}" if message.tag == GATHER else f"`{label or 'global_mean'}`"

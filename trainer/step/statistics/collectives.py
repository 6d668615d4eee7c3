"""How ranks collectives inside a step without ever hanging.

Every message has a tag and goes to all, in rounds. A rank that has finished its forward says so, and
keeps answering with nothing until all have. So a rank without samples stays in step, and ranks that
disagree find out together. Until a step first talks, nobody says anything: an ordinary step is silent.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep.strategies.distributed.world import Overtaken, World
from instep.strategies.errors import ConfigError

DONE, OUT_OF_MEMORY, GRADIENT = "done", "out of memory", "gradient"
SUM, GATHER = "sum", "gather"

SAME_CALLS = (
    "Every replica that returns a loss must make the same calls to `global_mean`, `all_gather`, constraints and "
    "synchronised BatchNorm, in the same order. Call it on all of them, with weights of zero where it should not count."
)


class RetryInPieces(Exception):
    """Some rank ran out of memory."""


class Message(NamedTuple):
    tag: str
    subject: Any = None
    content: Any = None


def _wire(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()  # these pickle ten times faster


class StepCollectives:
    def __init__(self, world: World, on_total: Callable[[str, Tensor], None]) -> None:
        self.world, self.on_total = world, on_total
        self.habitual = False
        """Whether steps have talked before, so that every batch must end with a round."""
        self.open = False
        self.begin(expected=False)

    def begin(self, expected: bool) -> None:
        """Start a batch. `expected` must be the same on all ranks."""
        self.open = self.habitual or expected
        self.calls, self.ended, self.listeners = 0, False, False
        self.differentiable = False
        """Whether the backward holds rounds too."""
        self.token: Tensor | None = None
        """Chains this rank's calls, so that a backward from it reaches them all, in reverse order."""

    def round(self, message: Message) -> list[Message]:
        try:
            replies = [Message(*reply) for reply in self.world.exchange(tuple(message), expected=self.open)]
        except Overtaken as overtaken:
            raise ConfigError(
                f"Rank {self.world.rank} called {_describe(message)} in a step in which rank {overtaken.ranks[0]} did "
                f"not. {SAME_CALLS} (On the step of the very first call, this includes ranks that return None.)"
            ) from None
        self.open = True
        if any(reply.tag == OUT_OF_MEMORY for reply in replies):
            raise RetryInPieces
        speaking = {rank: reply for rank, reply in enumerate(replies) if reply.tag != DONE}
        silent = [rank for rank, reply in enumerate(replies) if reply.tag == DONE and any(reply.content)]
        if speaking:
            self.habitual = True
            if silent or len({reply[:2] for reply in speaking.values()}) > 1:
                told = ", ".join(f"rank {rank} called {_describe(reply)}" for rank, reply in enumerate(replies))
                raise ConfigError(f"The ranks disagree within a step: {told}. {SAME_CALLS}")
        return replies

    def end_forward(self, has_loss: bool, on_other: Callable[[], None] | None = None) -> None:
        """Listen until every rank has finished its forward. `on_other` answers a round that is not a call."""
        while self.open and self.world.size > 1:
            replies = self.round(Message(DONE, content=(has_loss, self.calls)))
            spoken = [reply for reply in replies if reply.tag != DONE]
            if not spoken:
                self.listeners = not all(reply.content[1] for reply in replies)
                break
            if spoken[0].tag in (SUM, GATHER):
                self._combine(spoken[0], replies)
            elif on_other is not None:
                on_other()
        self.ended = True
        self.world.advance()

    def end_backward(self, always: bool = False) -> None:
        """Ranks that made no calls answer the rounds of the others' backward."""
        if self.world.size > 1 and (always or (self.differentiable and self.listeners)):
            while any(reply.tag != DONE for reply in self.round(Message(DONE, content=()))):
                pass

    def call(self, tag: str, label: str, tensor: Tensor) -> Tensor:
        """The sum, or the concatenation, of all ranks' tensors. Gradients flow back to each."""
        if self.world.size == 1:
            self.on_total(label, tensor.detach())
            return tensor
        wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
        shape = tuple(tensor.shape[1:] if tag == GATHER else tensor.shape)
        message = Message(tag, (label, shape), (_wire(tensor), wants_gradient))
        replies = self.round(message)
        result, differentiable = self._combine(message, replies)
        result = result.to(tensor)
        self.calls += 1
        if not differentiable:
            return result
        start = sum(len(reply.content[0]) for reply in replies[: self.world.rank] if reply.tag == GATHER)
        own = slice(start, start + len(tensor)) if tag == GATHER else slice(None)
        fresh = self.token is None or self.ended  # after the end, activation checkpointing is running it again
        token = torch.zeros((), device=tensor.device, requires_grad=True) if fresh else self.token
        joined, token = _Joined.apply(tensor, token, result, self, own)  # type: ignore[no-untyped-call]
        if not self.ended:
            self.token = token
        return joined  # type: ignore[no-any-return]

    def _combine(self, message: Message, replies: list[Message]) -> tuple[Tensor, bool]:
        contents = [reply.content for reply in replies if reply.tag != DONE]
        parts = [torch.from_numpy(array) for array, _ in contents]
        differentiable = any(wanted for _, wanted in contents)
        self.differentiable |= differentiable
        if message.tag == GATHER:
            return torch.cat(parts), differentiable
        total = sum(parts[1:], parts[0].clone())
        if not self.ended:
            self.on_total(message.subject[0], total)
        return total, differentiable

    def sum_gradient(self, gradient: Tensor) -> Tensor:
        replies = self.round(Message(GRADIENT, tuple(gradient.shape), _wire(gradient)))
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
        return "`global_mean` or a constraint" if message.tag != GRADIENT else "the backward of an earlier call"
    label, shape = message.subject
    return f"`all_gather` on rows of shape {shape}" if message.tag == GATHER else f"`{label or 'global_mean'}`"

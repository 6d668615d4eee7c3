"""A step's sum over other samples as an operator, so that a compiled step stays one graph.

The operator runs Python, which finds its way back to the run through a ticket: a tensor that each call hands to the
next. That also keeps the compiler from reordering calls, or dropping one. CUDA graphs are cut around the operator.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Backward = Callable[[Tensor], Tensor]
"""Maps the gradient of a sum to the gradient of this pass's part of it."""

_NOT_CAPTURED = (torch.Tag.cudagraph_unsafe,)
_owners: "weakref.WeakValueDictionary[int, CompiledSums]" = weakref.WeakValueDictionary()


class CompiledSums:
    """Runs a window's calls of `compiled_sum`.

    Args:
        add_up: A method that takes a label, a part and whether that wants a gradient. It returns the sum and its
            backward, and may keep the part but not the sum.
    """

    def __init__(self, add_up: Callable[[str, Tensor, bool], tuple[Tensor, Backward]]) -> None:
        self.add_up = weakref.WeakMethod(add_up)
        self.backwards: list[Backward] = []
        self.first_ticket = torch.tensor([id(self), -1], device="cpu")
        _owners[id(self)] = self


@torch.library.custom_op("instep::sum", mutates_args=(), tags=_NOT_CAPTURED)
def compiled_sum(
    part: Tensor, token: Tensor | None, ticket: Tensor, label: str, wants_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of all samples' `part`, the next `token` as `StepCollectives` describes it, and the next `ticket`."""
    owner = _owners[ticket.tolist()[0]]
    add_up = owner.add_up()
    assert add_up is not None
    total, backward = add_up(label, part.detach().clone(), wants_gradient)  # the graph will use its memory again
    owner.backwards.append(backward)
    return total.contiguous(), _token(part), torch.tensor([id(owner), len(owner.backwards) - 1], device="cpu")


@torch.library.custom_op("instep::sum_backward", mutates_args=(), tags=_NOT_CAPTURED)
def _sum_backward(gradient: Tensor, token: Tensor, ticket: Tensor) -> tuple[Tensor, Tensor]:
    owner, number = ticket.tolist()
    return _owners[owner].backwards[number](gradient.detach().clone()).contiguous(), _token(gradient)


def _token(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.token_device = None if inputs[1] is None else inputs[1].device
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, gradient: Tensor, token: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    gradient, token = _sum_backward(gradient, token, *ctx.saved_tensors)
    return gradient, None if ctx.token_device is None else token.to(ctx.token_device), None, None, None


compiled_sum.register_fake(lambda part, token, ticket, *_: (part.new_empty(part.shape), _token(part), ticket.clone()))
_sum_backward.register_fake(lambda gradient, *_: (gradient.new_empty(gradient.shape), _token(gradient)))
compiled_sum.register_autograd(_backward, setup_context=_keep)

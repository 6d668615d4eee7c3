"""Catches torch's random functions in a step, and in the backward, where activation checkpointing repeats them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from instep.strategies import tracing_compat

from . import distributions, dropout
from .draws import OWN_GENERATOR
from .ops import noise_now

_REWRITTEN = dropout.REWRITTEN | distributions.REWRITTEN
_BACKWARDS = {own: tracing_compat.with_other_globals(own) for own in (Tensor.backward, torch.autograd.backward)}
_GRADIENTS = _BACKWARDS | {torch.autograd.grad: tracing_compat.with_other_globals(torch.autograd.grad)}
tracing_compat.show_to_modes(_REWRITTEN)


class KeyedNoise(TorchFunctionMode):
    """Swaps torch's random functions for keyed ones. Without `backward`, as in a probe, backward calls do nothing."""

    def __init__(self, backward: bool = True) -> None:
        super().__init__()
        self.backward = backward

    @tracing_compat.only_inlined
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _REWRITTEN and _is_ordinary(args[0] if args else None):
            if kwargs.get("generator") is not None and kwargs["generator"] is not torch.default_generator:
                return _from_own_generator(func, args, kwargs)
            return _REWRITTEN[func](func, *args, **{name: own for name, own in kwargs.items() if name != "generator"})
        # torch has left the mode to call this method, so calls that hold draws must enter it again.
        if not torch.compiler.is_compiling() and func in _GRADIENTS:
            with self:
                return _GRADIENTS[func](*args, **kwargs) if self.backward or func not in _BACKWARDS else None
        if func is tracing_compat.TRACED_CHECKPOINT and torch.compiler.is_compiling():
            return func(tracing_compat.in_traced_mode(args[0]), *args[1:], **kwargs)
        return func(*args, **kwargs)


def _is_ordinary(first: Any) -> bool:
    """Whether a call with this `first` argument can be keyed. Others go to torch, and a probe reports them."""
    if not torch.compiler.is_compiling() and tracing_compat.in_vmap():
        return False
    special = isinstance(first, Tensor) and (first.is_meta or first.is_nested or first.is_sparse)
    return not (special or isinstance(first, DTensor))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _from_own_generator(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with tracing_compat.without_torch_function():
        drawn = func(*args, **kwargs)
        noise_now(OWN_GENERATOR, drawn.shape, drawn.device)
    return drawn

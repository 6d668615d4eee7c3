"""Activation checkpointing: chosen submodules keep only their inputs, and run again in the backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import submodules
from .module_state import ModuleState, without_caches

Context = Callable[[], AbstractContextManager[Any]]


class _Again(ExitStack):
    """A reusable context that enters fresh `contexts` each time, since a retained graph's backward may run again."""

    def __init__(self, *contexts: Context) -> None:
        super().__init__()
        self._contexts = contexts

    def __enter__(self) -> Any:
        for make in self._contexts:
            self.enter_context(make())


def _recomputing(kind: Any, muted: Context) -> type:
    """A subclass of `kind` whose forward is checkpointed.

    With a subclass, weights keep their names, and each replica of `dp` runs its own forward.
    """

    @wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return kind.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(kind.forward, self, *args, use_reentrant=False, **kwargs)
        args, kwargs = without_caches((args, kwargs))
        run, again = partial(kind.forward, self, **kwargs), _Again(ModuleState(self).again, muted)
        return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), again))

    def reduce(self: Any, protocol: int) -> Any:
        return object.__new__, (kind,), self.__getstate__()  # a copy takes no part in the run

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), {"forward": forward, "__reduce_ex__": reduce, **names})


@contextmanager
def checkpointing(model: nn.Module, wanted: Sequence[str], muted: Context) -> Iterator[None]:
    """In this context the `wanted` submodules of `model` are checkpointed. They run again in the context `muted`."""
    chosen = submodules.outermost(submodules.named(model, wanted, "activation_checkpointing"))
    kinds = {module: type(module) for module in chosen.values()}
    subclasses = {kind: _recomputing(kind, muted) for kind in set(kinds.values())}
    for module, kind in kinds.items():
        module.__class__ = subclasses[kind]
    try:
        yield
    finally:
        for module, kind in kinds.items():
            module.__class__ = kind

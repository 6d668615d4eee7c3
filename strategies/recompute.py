"""Activation checkpointing: chosen submodules keep only their inputs, and run again in the backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import submodules, torch_compat, tree

T = TypeVar("T")
Muted = Callable[[], AbstractContextManager[Any]]

_COPIED_BYTES = 1 << 20


def without_caches(arguments: T) -> T:
    """`arguments`, with None for a key-value cache of transformers. A second run would add to it again."""

    def is_cache(value: Any) -> bool:
        return any(
            own.__name__ == "Cache" and own.__module__.startswith("transformers.") for own in type(value).__mro__
        )

    return tree.replaced(arguments, lambda _, own: None if is_cache(own) else own)


@contextmanager
def _as_before(buffers: list[tuple[dict[str, Any], str, Tensor]], dtype: torch.dtype, muted: Muted) -> Iterator[None]:
    """The context of the second run. It starts from the first one's `buffers`, and leaves no trace."""
    now, default = [table[name] for table, name, _ in buffers], torch.get_default_dtype()
    for table, name, before in buffers:
        table[name] = before.clone()
    torch.set_default_dtype(dtype)
    try:
        with muted():
            yield
    finally:
        torch.set_default_dtype(default)
        for (table, name, _), own in zip(buffers, now, strict=True):
            table[name] = own


def _recomputing(kind: Any, muted: Muted) -> type:
    """A subclass, so that weights keep their names, and each replica of `dp` runs its own forward."""

    @wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return kind.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(kind.forward, self, *args, use_reentrant=False, **kwargs)
        args, kwargs = without_caches((args, kwargs))
        tables = [torch_compat.own_buffers(own) for own in self.modules()]
        small = [(table, name) for table in tables for name, own in table.items() if _is_small(own)]
        before = [(table, name, table[name].detach().clone()) for table, name in small]
        again = _Again(partial(_as_before, before, torch.get_default_dtype(), muted))
        run = partial(kind.forward, self, **kwargs)
        return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), again))

    def reduce(self: Any, protocol: int) -> Any:
        return object.__new__, (kind,), self.__getstate__()  # a copy takes no part in the run

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), {"forward": forward, "__reduce_ex__": reduce, **names})


class _Again:
    """A context that `make` builds anew for each entry: a graph that is kept may be run several times."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __enter__(self) -> None:
        self._context = self._make()
        self._context.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._context.__exit__(*details)


def _is_small(buffer: Tensor | None) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided and buffer.nbytes <= _COPIED_BYTES


@contextmanager
def checkpointing(model: nn.Module, wanted: Sequence[str], muted: Muted) -> Iterator[dict[str, nn.Module]]:
    """In this context the `wanted` submodules of `model` are checkpointed. They run again in the context `muted`."""
    chosen = submodules.outermost(submodules.named(model, wanted, "activation_checkpointing"))
    kinds = {module: type(module) for module in chosen.values()}
    subclasses = {kind: _recomputing(kind, muted) for kind in set(kinds.values())}
    for module, kind in kinds.items():
        module.__class__ = subclasses[kind]
    try:
        yield chosen
    finally:
        for module, kind in kinds.items():
            module.__class__ = kind

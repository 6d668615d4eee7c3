"""A tensor whose values are read only when they are needed, and only as far as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from instep.strategies import tracing_compat, tree
from instep.strategies.regions import Region, everything


@dataclass
class _Source:
    """Where the values come from. A tensor and its aliases share one."""

    read: Callable[[Region], Tensor]
    kept: Tensor | None = None
    """The full tensor, cached from the first use that could modify it."""


class StoredTensor(Tensor):
    """A lazily read CPU tensor. Plain slices read just their region, and any other use reads all of it."""

    _source: _Source
    __torch_function__ = tracing_compat.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[Region], Tensor]) -> Self:
        """A lazy tensor of this `shape` and `dtype`. `read` returns a new tensor with the values of a region."""
        return cls._from(shape, dtype, _Source(read))

    @classmethod
    def _from(cls, shape: Sequence[int], dtype: torch.dtype, source: _Source) -> Self:
        tensor: Self = tracing_compat.wrapper_tensor(cls, shape, dtype)
        tensor._source = source
        return tensor

    def load(self) -> Tensor:
        """Its values, as an ordinary tensor."""
        return self._source.read(everything(self)) if self._source.kept is None else self._source.kept

    def reference(self) -> Tensor:
        """A copy that pickles without its values, for another process on this machine to read itself."""
        kept = self._source.kept
        return _Reference.of(self.shape, self.dtype, self._source.read) if kept is None else kept.clone()

    def _keep(self) -> Tensor:
        self._source.kept = self.load()
        return self._source.kept

    def __getitem__(self, index: Any) -> Tensor:
        is_box = type(index) is tuple and len(index) == self.ndim and all(type(own) is slice for own in index)
        if is_box and self._source.kept is None and all(own.step is None for own in index):
            return self._source.read(
                tuple(slice(*own.indices(n)[:2]) for own, n in zip(index, self.shape, strict=True))
            )
        return self._keep()[index]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if func is torch.ops.aten.detach.default and isinstance(first, StoredTensor):
            return first._from(first.shape, first.dtype, first._source)
        aliases = isinstance(first, StoredTensor) and (
            func.is_view or tracing_compat.written_by(func, args, kwargs or {})
        )

        def loaded(own: StoredTensor) -> Tensor:
            return own._keep() if aliases and own is first else own.load()

        args, kwargs = tree.map_where(lambda own: isinstance(own, StoredTensor), loaded, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        kept = self._source.kept
        return self.of(self.shape, self.dtype, self._source.read) if kept is None else kept.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.load().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor({tuple(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return self._keep().numpy(force=force)

    def tolist(self) -> Any:
        return self.load().tolist()


class _Reference(StoredTensor):
    """See `StoredTensor.reference`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.of, (tuple(self.shape), self.dtype, self._source.read)


def loaded(tensor: Tensor) -> Tensor:
    """The values of `tensor` if it is a StoredTensor, or else `tensor` itself."""
    return tensor.load() if isinstance(tensor, StoredTensor) else tensor

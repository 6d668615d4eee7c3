"""Patches DTensor during a run, so that ordinary code which torch silently gets wrong on a shard works or warns."""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from instep.strategies import torch_compat
from instep.strategies.own_code import at_own_line
from instep.strategies.regions import is_partial, local, region_of

_TO_PYTHON = ("item", "__float__", "__int__", "__bool__")
_WHOLE = "`with trainer.whole_model():`"


def _line() -> str:
    return at_own_line(traceback.walk_stack(sys._getframe()))


def _assign(shard: DTensor, value: Tensor) -> None:
    """The setter for `shard.data = value`, which torch would silently ignore."""
    if (value.shape, value.dtype) != (shard.shape, shard.dtype):
        raise RuntimeError("`.data` of a DTensor was given a tensor of another shape or dtype")
    if not isinstance(value, DTensor):
        local(shard).copy_(value.detach()[region_of(shard)])
    elif value.placements == shard.placements:
        local(shard).copy_(local(value))
    else:
        local(shard).copy_(local(value.redistribute(shard.device_mesh, shard.placements)))


def _to_python(name: str) -> Callable[[DTensor], Any]:
    def convert(tensor: DTensor) -> Any:
        if is_partial(tensor) and tensor.device_mesh.size() > 1 and (line := _line()):
            warnings.warn(
                f"Your code reads a number that comes from a shard{line}, such as a norm, and gets only this rank's "
                "part of it. Call `.full_tensor()` on it first, on every rank, or give the tensor to `self.log`.",
                stacklevel=1,
            )
        return getattr(Tensor, name)(tensor)

    return convert


def _reduce(tensor: DTensor, protocol: Any) -> Any:
    if sys._getframe(1).f_globals.get("__name__") == "torch.serialization" and (line := _line()):
        warnings.warn(f"`torch.save`{line} writes only this rank's shards. Save inside {_WHOLE}.", stacklevel=1)
    return Tensor.__reduce_ex__(tensor, protocol)  # type: ignore[no-untyped-call]


class Guards:
    """Patches DTensor's class until `remove` is called."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, int, str]] = []
        """The results of indexing a shard that are copies and not views, each with its version and the user's line."""

        def index(tensor: DTensor, key: Any) -> Any:
            result = Tensor.__getitem__(tensor, key)
            is_copy = local(result).untyped_storage() is not local(tensor).untyped_storage()
            if is_copy and (line := _line()):
                self._copies.append((result, torch_compat.version_of(result), line))
            return result

        self._added = {name: _to_python(name) for name in _TO_PYTHON} | {
            "data": property(Tensor.data.__get__, _assign),  # type: ignore[attr-defined]
            "__getitem__": index,
            "__reduce_ex__": _reduce,
        }
        self._before = {name: vars(DTensor)[name] for name in self._added.keys() & vars(DTensor).keys()}
        for name, value in self._added.items():
            setattr(DTensor, name, value)

    def check(self) -> None:
        """Warn if any copy that came from indexing a shard has been written to since the last call."""
        while self._copies:
            copy, version, line = self._copies.pop()
            if torch_compat.version_of(copy) != version:
                warnings.warn(
                    f"Your code writes to some rows of a shard{line}. Indexing gives a copy, so the write is lost. "
                    f"Multiply by a mask instead, or write inside {_WHOLE}.",
                    stacklevel=1,
                )

    def remove(self) -> None:
        """Leave DTensor as it was."""
        self.check()
        for name in self._added:
            setattr(DTensor, name, self._before[name]) if name in self._before else delattr(DTensor, name)

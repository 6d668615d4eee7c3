"""FSDP's two collectives for ranks on the CPU. They work in place, in buffers that are used again.

gloo's own versions copy each block twice more, into new memory. Fresh pages are slow, and glibc keeps freed ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies import torch_compat
from instep.strategies.distributed.world import World


class Buffers:
    """A pool of reusable buffers, each for one block at a time. A buffer is free when no tensor refers to it."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def take(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor of this `size` and `dtype` on `device`, in a free buffer."""
        needed = math.prod(size) * dtype.itemsize
        free = [own for own in self._storages if not torch_compat.is_in_use(own)]
        storage = max(free, key=torch.UntypedStorage.nbytes, default=None)
        if storage is None:
            self._storages.append(storage := torch.empty(needed, dtype=torch.uint8, device=device).untyped_storage())
        elif storage.nbytes() < needed:
            storage.resize_(0).resize_(needed)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, [math.prod(size)], [1]).view(tuple(size))


class Gather:
    """FSDP's `AllGather`, into `buffers`. The input lies in the output already."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The output, of this `size` and `dtype` on `device`."""
        return self._buffers.take(size, dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        rows = torch_compat.bytes_of(output_tensor).view(group.size(), -1)
        for work in [dist.broadcast(row, group=group, group_src=rank, async_op=True) for rank, row in enumerate(rows)]:
            work.wait()


class Reduce:
    """FSDP's `ReduceScatter`, from `buffers`. If its group is all of `world`, it may go through shared memory."""

    def __init__(self, buffers: Buffers, world: World) -> None:
        self._buffers, self._world = buffers, world
        self._has_input = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor of this `size` and `dtype` on `device`.

        FSDP asks first for the input, which comes from the pool, and then for the output, which it keeps.
        """
        self._has_input = not self._has_input
        return (
            self._buffers.take(size, dtype, device)
            if self._has_input
            else torch.empty(size, dtype=dtype, device=device)
        )

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if group.size() == self._world.size:
            self._world.all_reduce(input_tensor)
        else:
            dist.all_reduce(input_tensor, group=group)
        own = input_tensor.view(group.size(), -1)[group.rank()]
        torch.div(own, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)

"""An all-reduce through shared memory, for CPU ranks on one host."""

import mmap
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from instep.strategies import system

_SPIN_SECONDS = 0.002  # waking a core that has gone to sleep can take longer than a small step
SLOT_BYTES = 1 << 20
MOST_RANKS = 8  # every rank reads every slot, so beyond this gloo's ring moves less


class SharedMemoryReduce:
    """Each rank writes its slot, all meet at a barrier, and each adds up the slots in rank order.

    The barrier is a byte through a pipe. A system call orders memory on every architecture, and a rank
    that waits soon sleeps: at once, with more ranks than cores. Two sets of slots take turns: a rank can only
    return to a set after a later barrier, by which time the others have finished reading it.
    """

    def __init__(self, folder: str, rank: int, size: int) -> None:
        self.rank, self.size, self.turn = rank, size, 0
        with open(f"{folder}/slots", "r+b") as file, ExitStack() as opened:
            memory = mmap.mmap(file.fileno(), 2 * size * SLOT_BYTES)
            self.pipes = []
            for peer in range(size):
                self.pipes.append(os.open(f"{folder}/{peer}", os.O_RDWR))
                opened.callback(os.close, self.pipes[-1])
            self.close = opened.pop_all().close
        self.arrivals = select.poll()
        self.arrivals.register(self.pipes[rank], select.POLLIN)
        self.spin_seconds = _SPIN_SECONDS if size <= system.core_count() else 0.0
        self.slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, size, SLOT_BYTES)
        self.views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}

    @classmethod
    def open(cls, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> Self | None:
        """A collective, through `gather`: the reducer for `rank` of `size`. None on all if any cannot share memory."""
        if not 1 < size <= MOST_RANKS:
            return None
        allowed = os.environ.get("INSTEP_SHARED_MEMORY") != "0"
        folder = gather(_create(size) if rank == 0 and allowed else None)[0]
        if folder is None:
            return None
        try:
            reduce = cls(folder, rank, size)
        except OSError:  # another host
            reduce = None
        everywhere = all(gather(reduce is not None and allowed))
        if rank == 0:
            shutil.rmtree(folder)
        if reduce is not None and not everywhere:
            reduce.close()
        return reduce if everywhere else None

    def sum(self, tensor: Tensor) -> None:
        """A collective: sum the contiguous `tensor` over the ranks, in place."""
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        for part in (flat,) if flat.nbytes <= SLOT_BYTES else flat.split(SLOT_BYTES // flat.element_size()):
            self.turn = 1 - self.turn
            key = (self.turn, part.dtype, part.numel())
            if key not in self.views:
                self.views[key] = self.slots[self.turn].view(part.dtype)[:, : len(part)].unbind()
            slots = self.views[key]
            slots[self.rank].copy_(part)
            self._barrier()
            torch.add(slots[0], slots[1], out=part)
            for slot in slots[2:]:
                part.add_(slot)

    def _barrier(self) -> None:
        for peer, pipe in enumerate(self.pipes):
            if peer != self.rank:
                os.write(pipe, b".")
        missing, until = self.size - 1, time.perf_counter() + self.spin_seconds
        while missing:
            while time.perf_counter() < until and not self.arrivals.poll(0):
                os.sched_yield()
            missing -= len(os.read(self.pipes[self.rank], missing))


def _create(size: int) -> str | None:
    folder = None
    try:
        folder = tempfile.mkdtemp(prefix="instep-", dir=system.SHARED_MEMORY)
        with open(f"{folder}/slots", "wb") as file:
            system.reserve(file.fileno(), 2 * size * SLOT_BYTES)
        for rank in range(size):
            os.mkfifo(f"{folder}/{rank}")
    except OSError:
        if folder is not None:
            shutil.rmtree(folder)
        return None
    return folder

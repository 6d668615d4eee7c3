"""The ranks of a job, and the collectives between them."""

import pickle
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies import torch_compat
from instep.strategies.watchdog.heartbeat import Heartbeat

from .shared_memory import SharedMemoryReduce

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=20)  # the watchdog decides when a wait is a hang
_GATHERED_BYTES = 1 << 18  # up to here latency rules, and a gather has half the hops of gloo's ring reduce
_MESSAGE_BYTES = 1024  # most messages fit, and then take one collective


class Overtaken(Exception):
    """Other ranks went past the point where this one waits for them."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


class World:
    """A world of one process. `DistributedWorld` has the same methods for several."""

    rank = local_rank = node_rank = 0
    size = 1
    joined = False  # True where torchrun or SLURM started the ranks, so that each is its own caller

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        return [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def barrier(self) -> None:
        self.gather(None)

    def any(self, flag: bool) -> bool:
        return any(self.gather(bool(flag)))

    def all_reduce(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        """Sum a contiguous tensor over the ranks, in place. With `wait=False` the caller waits for the result."""
        return None

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""

    def exchange(self, value: T, expected: bool = True) -> list[T]:
        """`gather` from inside a step. If the others may not come, pass `expected=False` to get `Overtaken`."""
        return [value]

    def advance(self) -> None:
        """Pass a point at which other ranks may be waiting in `exchange` or `unanimous`. Not a collective."""

    def resynchronise(self) -> None:
        """A collective, after the ranks have abandoned a step at different points."""

    def unanimous(self) -> bool:
        """Whether every rank calls this before its next `advance`. Ranks that don't call it pay nothing."""
        return True

    def close(self) -> None:
        pass


class DistributedWorld(World):
    """The ranks of torch's default process group, which carries the gradients and nothing else in a step.

    Messages go over two gloo groups of their own, one for use inside steps and one outside. So a rank
    that is out of step cannot pair one kind of message with another, or with a gradient.
    """

    def __init__(self, heartbeat: Heartbeat, local_rank: int, node_rank: int, joined: bool) -> None:
        super().__init__(heartbeat)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.node_rank, self.joined = local_rank, node_rank, joined
        with heartbeat.waiting:
            self._outside = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
            self._inside = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._store = dist.PrefixStore(f"instep/{self.broadcast(time.time_ns())}", torch_compat.default_store())
        self._shared_memory = SharedMemoryReduce.open(self.rank, self.size, self.gather)
        self._position = 0
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_stalls, name="instep-position", daemon=True)
        self._publisher.start()

    def gather(self, value: T) -> list[T]:
        return self._gather(value, self._outside, expected=True)

    def exchange(self, value: T, expected: bool = True) -> list[T]:
        return self._gather(value, self._inside, expected)

    def _gather(self, value: T, group: Any, expected: bool) -> list[T]:
        data = cloudpickle.dumps(value)
        room = _MESSAGE_BYTES - 8
        heads = self._gather_bytes(len(data).to_bytes(8) + data[:room], _MESSAGE_BYTES, group, expected)
        sizes = [int.from_bytes(head[:8]) for head in heads]
        messages = [head[8:] for head in heads]
        if max(sizes) > room:
            rests = self._gather_bytes(data[room:], max(sizes) - room, group, expected=True)
            messages = [head + rest for head, rest in zip(messages, rests, strict=True)]
        return [value if rank == self.rank else pickle.loads(message) for rank, message in enumerate(messages)]

    def _gather_bytes(self, data: bytes, length: int, group: Any, expected: bool) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        with self.heartbeat.waiting:
            work = dist.all_gather(rows, mine, group=group, async_op=True)
            while not expected and not work.is_completed():
                if (ahead := self._ranks_ahead()) and not work.is_completed():
                    raise Overtaken(ahead)
                time.sleep(0.002)
            work.wait()
        return [row.numpy().tobytes() for row in rows]

    def all_reduce(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        with self.heartbeat.waiting:
            if self._shared_memory is not None and tensor.device.type == "cpu":
                self._shared_memory.sum(tensor)
                return None
            if wait and tensor.device.type == "cpu" and tensor.nbytes * self.size <= _GATHERED_BYTES:
                rows = [torch.empty_like(tensor) for _ in range(self.size)]
                dist.all_gather(rows, tensor)
                torch.sum(torch.stack(rows), 0, out=tensor)
                return None
            work: dist.Work | None = dist.all_reduce(tensor, async_op=not wait)
            return None if wait else work

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        with torch.no_grad(), self.heartbeat.waiting:
            for tensor in tensors:
                if tensor.numel() and tensor.layout == torch.strided and not tensor.is_meta:
                    data = tensor.detach().cpu().contiguous()
                    dist.broadcast(torch_compat.bytes_of(data), src=0, group=self._outside)
                    if self.rank and (tensor.device.type != "cpu" or not tensor.is_contiguous()):
                        tensor.copy_(data)

    def advance(self) -> None:
        self._position += 1

    def resynchronise(self) -> None:
        self._position = max(self.exchange(self._position))

    def unanimous(self) -> bool:
        key = f"vote/{self._position}"
        self._store.add(key, 1)
        with self.heartbeat.waiting:
            while self._store.add(key, 0) < self.size:
                if self._ranks_ahead():
                    return bool(self._store.add(key, 0) == self.size)
                time.sleep(0.002)
        return True

    def _ranks_ahead(self) -> list[int]:
        keys = {rank: f"position/{rank}" for rank in range(self.size)}
        return [r for r, key in keys.items() if self._store.check([key]) and int(self._store.get(key)) > self._position]

    def _publish_stalls(self) -> None:
        """Tell the others where this rank stands, but only when it stands still: steps pay nothing for it."""
        seen = published = 0
        while not self._closed.wait(0.25):
            if self._position == seen != published:
                try:
                    self._store.set(f"position/{self.rank}", str(seen))
                except RuntimeError:  # the store's host is gone, and the next collective will say so
                    return
                published = seen
            seen = self._position

    def close(self) -> None:
        self._closed.set()
        self._publisher.join()
        if self._shared_memory is not None:
            self._shared_memory.close()
        dist.destroy_process_group(self._inside)
        dist.destroy_process_group(self._outside)

"""Python objects between ranks: tagged messages, over one gloo group on the host."""

import io
import pickle
import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies import torch_compat
from instep.strategies.watchdog.heartbeat import Heartbeat

NO_TIMEOUT = timedelta(days=20)  # the watchdog decides when a wait is a hang
_MESSAGE_BYTES = 1024  # most messages fit, and then take one collective
_LENGTH_BYTES = 8


class Message(NamedTuple):
    """One rank's part of an exchange."""

    tag: str
    """What the exchange is for, in words that suit an error. Ranks that are in step send the same tag."""
    subject: Any = None
    """Further detail that must agree, such as a name or a shape."""
    content: Any = None


def _arrived(tensor: Tensor, requires_grad: bool, device: torch.device) -> Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends an accelerator's tensors by way of the host."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not (value.is_cpu or value.is_meta):
            return _arrived, (value.detach().cpu(), value.requires_grad)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Puts them on `device`."""

    device: torch.device

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_arrived, device=self.device) if found is _arrived else found


class HostChannel:
    """Sends each rank's message to all ranks. It has a group of its own, so a message never pairs with a gradient.

    An exchange cannot be called off. So a rank that is not sure that the others will come first waits in
    `rendezvous`, which can tell from their positions that they never will. A position counts a rank's exchanges
    and its calls of `advance`, and is the same on all ranks at the same point of a run.
    """

    def __init__(self, heartbeat: Heartbeat, device: torch.device) -> None:
        self.heartbeat = heartbeat
        self.device = device
        """Where tensors arrive that were on another rank's accelerator. Its device must never be opened here."""
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        with heartbeat.waiting:
            self._group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._position = 0
        opened_at = self.exchange(Message("start-up", content=time.time_ns()))[0].content
        self._store = dist.PrefixStore(f"instep/{opened_at}", torch_compat.default_store())
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_stalls, name="instep-position", daemon=True)
        self._publisher.start()

    def exchange(self, message: Message) -> list[Message]:
        """A collective: every rank's message, in rank order, whatever its tag."""
        self._position += 1
        stream = io.BytesIO()
        (cloudpickle.Pickler if self.device.type == "cpu" else _Pickler)(stream).dump(tuple(message))
        data = stream.getvalue()
        room = _MESSAGE_BYTES - _LENGTH_BYTES
        heads = self._gather_bytes(len(data).to_bytes(_LENGTH_BYTES) + data[:room], _MESSAGE_BYTES)
        longest = max(int.from_bytes(head[:_LENGTH_BYTES]) for head in heads)
        pickles = [head[_LENGTH_BYTES:] for head in heads]
        if longest > room:
            rests = self._gather_bytes(data[room:], longest - room)
            pickles = [head + rest for head, rest in zip(pickles, rests, strict=True)]
        return [message if rank == self.rank else self._load(own) for rank, own in enumerate(pickles)]

    def _load(self, data: bytes) -> Message:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.device = self.device
        return Message(*unpickler.load())

    def _gather_bytes(self, data: bytes, length: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        with self.heartbeat.waiting:
            dist.all_gather(rows, mine, group=self._group)
        return [row.numpy().tobytes() for row in rows]

    def rendezvous(self, tag: str) -> list[int]:
        """Wait until every rank has called this with `tag`, or some have gone past. Returns those that went past."""
        key = f"arrived/{self._position}/{tag}"
        self._store.add(key, 1)
        with self.heartbeat.waiting:
            while self._store.add(key, 0) < self.size:
                if ahead := self._ranks_ahead():  # they may have arrived, and gone on, since the last look
                    return [] if self._store.add(key, 0) == self.size else ahead
                time.sleep(0.002)
        return []

    def advance(self) -> None:
        """Pass a point at which other ranks may be waiting in `rendezvous`. It sends nothing."""
        self._position += 1

    def resynchronise(self) -> None:
        """A collective: agree on the position again, after the ranks have left a step at different points."""
        replies = self.exchange(Message("the retry of a step", content=self._position))
        self._position = 1 + max(reply.content for reply in replies)

    def _ranks_ahead(self) -> list[int]:
        keys = {rank: f"position/{rank}" for rank in range(self.size)}
        return [r for r, key in keys.items() if self._store.check([key]) and int(self._store.get(key)) > self._position]

    def _publish_stalls(self) -> None:
        """Publish this rank's position, but only while it stands still, so that a running step pays nothing."""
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
        """Stop the publisher, and free the group."""
        self._closed.set()
        self._publisher.join()
        dist.destroy_process_group(self._group)

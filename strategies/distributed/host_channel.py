"""Sends Python objects between ranks as tagged messages, over one gloo group on the host."""

import io
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies import torch_compat
from instep.strategies.watchdog.heartbeat import Heartbeat

from . import rank_tree

_MESSAGE_BYTES = 1024  # most messages fit, and then take one transfer
_LENGTH_BYTES = 8
_ATOMS = (type(None), bool, int, float, str)
_NOTHING = pickle.dumps(None)

Combine = Callable[[list[Any]], Any]
"""Reduces several ranks' values, in rank order, to one. An input may be its own result for consecutive ranks."""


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
    """Moves the tensors that were on the sender's accelerator to `device`."""

    device: torch.device

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_arrived, device=self.device) if found is _arrived else found


class _GlooWire:
    """A `rank_tree.Wire` over the gloo `group`. The receiver must know a length, so a first transfer tells it."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, data: bytes, peers: Sequence[int]) -> None:
        framed = bytearray((len(data).to_bytes(_LENGTH_BYTES) + data).ljust(_MESSAGE_BYTES, b"\0"))
        whole = torch.frombuffer(framed, dtype=torch.uint8)
        for part in [whole] if len(framed) == _MESSAGE_BYTES else [whole[:_MESSAGE_BYTES], whole[_MESSAGE_BYTES:]]:
            for work in [self._group.send([part], peer, 0) for peer in peers]:
                work.wait()

    def receive(self, peer: int) -> bytes:
        data = self._receive(peer, _MESSAGE_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        if end > _MESSAGE_BYTES:
            data += self._receive(peer, end - _MESSAGE_BYTES)
        return data[_LENGTH_BYTES:end]

    def _receive(self, peer: int, length: int) -> bytes:
        self._group.recv([torch.frombuffer(data := bytearray(length), dtype=torch.uint8)], peer, 0).wait()
        return bytes(data)


class HostChannel:
    """Sends each rank's message to all ranks. It has a group of its own, so a message never pairs with a gradient.

    An exchange cannot be called off. So a rank that is not sure that the others will come first waits in
    `rendezvous`, which can tell from their positions that they never will. A position counts a rank's exchanges
    and its calls of `advance`, and is the same on all ranks at the same point of a run.
    """

    def __init__(self, heartbeat: Heartbeat, device: torch.device, timeout: timedelta) -> None:
        self.heartbeat = heartbeat
        self.device = device
        """The device for tensors from another rank's accelerator. This process must never open the sender's device."""
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        with heartbeat.waiting:
            self._group = dist.new_group(backend="gloo", timeout=timeout)
        self.wire: rank_tree.Wire = _GlooWire(self._group)
        self._position = 0
        opened_at = self.exchange(Message("start-up", content=None if self.rank else time.time_ns()))[0].content
        self._store = dist.PrefixStore(f"instep/{opened_at}", torch_compat.default_store())
        self._closed = threading.Event()
        self._publisher = threading.Thread(target=self._publish_stalls, name="instep-position", daemon=True)
        self._publisher.start()

    def exchange(self, message: Message, combine: Combine | None = None, to_first: bool = False) -> list[Message]:
        """A collective: every rank's `message`, in rank order, whatever its tag.

        With `combine`, each reply holds the combined contents. With `to_first`, only rank 0 gets the contents.
        """
        self._position += 1
        own = rank_tree.Run(self._dump((message.tag, message.subject)), self._dump(message.content))
        merge = None if combine is None else lambda parts: self._dump(combine(list(map(self._load, parts))))
        with self.heartbeat.waiting:
            runs = rank_tree.exchange(self.wire, self.rank, self.size, own, merge, _NOTHING if to_first else None)
        replies: list[Message] = []
        for head, content, ranks in runs:
            tag, subject = self._load(head)
            reply = Message(tag, subject, self._load(content))
            if combine is not None or type(reply.content) in _ATOMS:
                replies += [reply] * ranks
            else:  # the receiver may change one of them
                replies += [reply, *(Message(tag, subject, self._load(content)) for _ in range(ranks - 1))]
        if combine is None:
            replies[self.rank] = message
        return replies

    def _dump(self, value: Any) -> bytes:
        stream = io.BytesIO()
        (cloudpickle.Pickler if self.device.type == "cpu" else _Pickler)(stream).dump(value)
        return stream.getvalue()

    def _load(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.device = self.device
        return unpickler.load()

    def rendezvous(self, tag: str) -> list[int]:
        """Wait until every rank has called this with `tag`, or some have skipped it. Returns the ranks that skipped."""
        key, pause = f"arrived/{self._position}/{tag}", 0.001
        self._store.add(key, 1)
        with self.heartbeat.waiting:
            while self._store.add(key, 0) < self.size:
                if self._store.add("furthest", 0) > self._position:  # it may have arrived since the last look
                    return [] if self._store.add(key, 0) == self.size else self._ranks_ahead()
                time.sleep(pause := min(1.2 * pause, 0.1))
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
                    while (furthest := self._store.add("furthest", 0)) < seen:
                        self._store.compare_set("furthest", str(furthest), str(seen))
                except RuntimeError:  # the store's host is gone, and the next collective will say so
                    return
                published = seen
            seen = self._position

    def close(self) -> None:
        """Stop the publisher, and free the group."""
        self._closed.set()
        self._publisher.join()
        dist.destroy_process_group(self._group)

"""The ranks of a job, and the two channels between them.

Tensors go over the devices' own process group: `all_reduce` and `broadcast_tensors`. Python objects go over the host
channel, with a tag: `gather`, and all that is built on it.
"""

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies import torch_compat
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Heartbeat

from .host_channel import Combine, HostChannel, Message
from .link import backend_for, check_link
from .mesh import Mesh
from .shared_memory import SharedMemoryReduce
from .usage import Usage

T = TypeVar("T")

_UNTAGGED = "a barrier, broadcast or gather"
_MOST_NAMED = 8
_GATHERED_BYTES = 1 << 18  # up to here latency rules, and a gather has half the hops of gloo's ring reduce


class World:
    """A job of one process, in which every collective returns at once. `DistributedWorld` is the job of several.

    A `tag` says what a collective is for. Ranks that meet with different tags get an error that names both.
    """

    rank = local_rank = node_rank = 0
    size = 1
    has_process_group = False
    joined = False
    """True where torchrun or SLURM started the ranks, so that each runs the user's script itself."""

    device = torch.device("cpu")
    """The device that this rank uses for collectives on tensors."""
    folder = "."
    """The run folder, on whose disk large tensors may be kept."""
    link = ""
    """The transport between the ranks, as shown to the user, such as "gloo and shared memory"."""
    timeout = timedelta.max
    """The timeout of a collective. The watchdog's limits expire first."""
    exchanges = 0
    """How many messages this rank has sent on the host."""

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        self.usage = Usage()
        self.mesh = Mesh(self.rank, self.size)

    def all_reduce(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        """A collective: sum a contiguous `tensor` over the ranks, in place.

        If `wait` is False, wait on the returned handle, unless that is None. `wait` must be the same on all ranks.
        """
        return None

    def reduces_in_background(self, tensor: Tensor) -> bool:
        """Whether an `all_reduce` of `tensor` can return before the other ranks have come."""
        return True

    def all_reduce_in_step(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        """`all_reduce` of `tensor`, with `wait`, on a separate group, so that it can overlap the gradients' average."""
        return None

    def sum_shares(self, tensor: Tensor) -> Tensor:
        """A collective, in a step: the sum of `tensor` over the shares. It may be `tensor` itself."""
        columns = self.mesh.ranks_per_share
        if columns == 1:
            self.all_reduce_in_step(tensor)
            return tensor
        table = tensor.new_zeros(columns, *tensor.shape)
        table[self.rank % columns] = tensor
        self.all_reduce_in_step(table)
        return table[self.rank % columns].clone()

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """A collective: overwrite `tensors` with rank 0's."""

    def exchange(self, message: Message, combine: Combine | None = None, to_first: bool = False) -> list[Message]:
        """A collective: `HostChannel.exchange` of `message`, with `combine` and `to_first`. Tags may differ."""
        return [message]

    def _contents(self, value: Any, tag: str, **how: Any) -> list[Any]:
        replies = self.exchange(Message(tag, content=value), **how)
        if any(reply.tag != tag for reply in replies):
            firsts = {reply.tag: rank for rank, reply in reversed(list(enumerate(replies)))}
            shown = range(self.size) if self.size <= _MOST_NAMED else sorted(firsts.values())
            places = ", ".join(f"rank {rank} is at {replies[rank].tag}" for rank in shown)
            raise ConfigError(
                f"The ranks make different collective calls: {places}. Make each collective (barrier, all_gather, "
                "save_checkpoint, a metric's compute) on every rank, in the same order."
            )
        return [reply.content for reply in replies]

    def gather(self, value: T, tag: str = _UNTAGGED) -> list[T]:
        """A collective: every rank's `value`, in rank order, on every rank. Equal values travel once."""
        return self._contents(value, tag)

    def gather_shares(self, value: T, tag: str) -> list[T]:
        """A collective: `value` from one rank of each share, in the order of the samples."""
        return self.mesh.one_per_share(self.gather(value, tag))

    def gather_to_first(self, value: T, tag: str) -> list[T]:
        """A collective: on rank 0, every rank's `value`. The others get a list of just their own."""
        everyone = self._contents(value, tag, to_first=True)
        return [value] if self.rank else everyone

    def reduce(self, value: T, combine: Callable[[list[T]], T], tag: str) -> T:
        """A collective: every rank's `value`, reduced by `combine` along a tree, so that no rank collects them all.

        `combine` must accept its own results as inputs. It is not called for a single value.
        """
        return self._contents(value, tag, combine=combine)[0]  # type: ignore[no-any-return]

    def broadcast(self, value: T, source: int = 0, tag: str = _UNTAGGED) -> T:
        """A collective: the `value` of the rank `source`."""
        return self.gather(value if self.rank == source else None, tag)[source]  # type: ignore[return-value]

    def barrier(self) -> None:
        """A collective: wait for every rank."""
        self.gather(None)

    def any(self, flag: bool, tag: str = _UNTAGGED) -> bool:
        """A collective: whether `flag` is true on any rank."""
        return any(self.gather(bool(flag), tag))

    def rendezvous(self, tag: str) -> list[int]:
        """Wait for all ranks at a point that some may skip, at no cost to those. Returns the ranks that skipped it."""
        return []

    def advance(self) -> None:
        """Pass a point at which other ranks may be waiting in `rendezvous`. It sends nothing."""

    def resynchronise(self) -> None:
        """A collective: get back in step, after the ranks have left a step at different points."""

    def close(self) -> None:
        """Free what the collectives hold."""


class DistributedWorld(World):
    """The ranks of torch's default process group. `device` is this rank's first; `timeout` limits each collective."""

    has_process_group = True

    def __init__(
        self,
        heartbeat: Heartbeat,
        device: torch.device,
        timeout: timedelta,
        local_rank: int,
        node_rank: int,
        joined: bool,
    ):
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        super().__init__(heartbeat)
        self.local_rank = local_rank
        self.node_rank = node_rank
        self.joined = joined
        self.timeout = timeout
        self.device = device
        self._group_device = torch.device("cpu") if "gloo" in dist.get_backend() else device  # NCCL takes no others
        self._channel = HostChannel(heartbeat, device, timeout)
        self._step_group: dist.ProcessGroup | None = None
        self._shared_memory = None
        if device.type == "cpu":
            self._shared_memory = SharedMemoryReduce.open(self.rank, self.size, partial(self.gather, tag="start-up"))
        self.link = backend_for(device) + " and shared memory" * (self._shared_memory is not None)
        with heartbeat.waiting:
            check_link(device)

    def all_reduce(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        return self._all_reduce(tensor, wait, None)

    def reduces_in_background(self, tensor: Tensor) -> bool:
        return self._shared_memory is None or not tensor.is_cpu

    def all_reduce_in_step(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        if self._step_group is None and self.reduces_in_background(tensor):
            with self.heartbeat.waiting:
                self._step_group = dist.new_group(timeout=self.timeout)
        return self._all_reduce(tensor, wait, self._step_group)

    def _all_reduce(self, tensor: Tensor, wait: bool, group: dist.ProcessGroup | None) -> dist.Work | None:
        self.heartbeat.count_collective()
        with self.heartbeat.waiting:
            if self._shared_memory is not None and tensor.is_cpu:
                self._shared_memory.sum(tensor)
                return None
            if wait and tensor.is_cpu and tensor.nbytes * self.size <= _GATHERED_BYTES:
                rows = [torch.empty_like(tensor) for _ in range(self.size)]
                dist.all_gather(rows, tensor, group)
                torch.sum(torch.stack(rows), 0, out=tensor)
                return None
            work: dist.Work | None = dist.all_reduce(tensor, group=group, async_op=not wait)
            return None if wait else work

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        with torch.no_grad(), self.heartbeat.waiting:
            for tensor in tensors:
                if tensor.numel() and tensor.layout == torch.strided and not tensor.is_meta:
                    data = tensor.detach().to(self._group_device).contiguous()
                    dist.broadcast(torch_compat.bytes_of(data), src=0)
                    if self.rank and (data.device != tensor.device or not tensor.is_contiguous()):
                        tensor.copy_(data)

    def exchange(self, message: Message, combine: Combine | None = None, to_first: bool = False) -> list[Message]:
        self.exchanges += 1
        return self._channel.exchange(message, combine, to_first)

    def rendezvous(self, tag: str) -> list[int]:
        return self._channel.rendezvous(tag)

    def advance(self) -> None:
        self._channel.advance()

    def resynchronise(self) -> None:
        self._channel.resynchronise()

    def close(self) -> None:
        if self._shared_memory is not None:
            self._shared_memory.close()
        if self._step_group is not None:
            dist.destroy_process_group(self._step_group)
        self._channel.close()

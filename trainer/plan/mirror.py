"""A world whose other ranks do not exist."""

import torch
import torch.distributed as dist
from torch import Tensor

from instep.strategies.distributed.host_channel import Combine, Message
from instep.strategies.distributed.world import World


class MirrorWorld(World):
    """A world on torch's fake process group, with `device` and `link`. Other ranks echo this one's messages."""

    has_process_group = True

    def __init__(self, device: torch.device, link: str) -> None:
        self.link = link
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        super().__init__()

    def all_reduce(self, tensor: Tensor, wait: bool = True) -> dist.Work | None:
        dist.all_reduce(tensor)
        return None

    all_reduce_in_step = all_reduce

    def exchange(self, message: Message, combine: Combine | None = None, to_first: bool = False) -> list[Message]:
        self.exchanges += 1
        return [message] * self.size

"""What a launch is asked to run, and what each rank is given to run it with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from instep.strategies.distributed.world import World
from instep.strategies.watchdog.clock import Limits

from .cluster import Cluster
from .signals import StopRequest

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """Which processes a job has, and their devices."""

    ranks: list[list[torch.device]]
    """The devices of each rank on this machine."""
    cluster: Cluster | None = None
    """Set where the ranks exist already."""

    @property
    def world_size(self) -> int:
        """The processes on all machines."""
        return len(self.ranks) if self.cluster is None else self.cluster.size


@dataclass(frozen=True)
class Supervision:
    """How a job is watched, and where it reports."""

    limits: Limits
    folder: str
    on_event: Callable[[Any], None]
    """Receives, in the caller, what rank 0 emits."""
    isolate: bool = False
    """Start a process even for a strategy that needs none, so that it can be started again."""


@dataclass(frozen=True)
class RankContext:
    """What a job is given in each rank."""

    world: World
    devices: list[torch.device]
    folder: str
    """The run folder, the same on all ranks."""
    emit: Callable[[Any], object]
    """Sends an event to the caller's display."""
    stop: StopRequest
    in_caller: bool
    """Whether this is the process that called the Trainer, and so works on the user's own objects."""


Job = Callable[[RankContext], T]

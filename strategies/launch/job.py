"""What a launch is asked to run, and what each rank is given to run it with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
class Belongings:
    """The user's objects in a job. What a run changes in them, at any depth, comes back to the caller."""

    roots: Mapping[str, object] = field(default_factory=dict)
    """By the names that messages use."""
    data: Sequence[str] = ()
    """The roots that hold data. One rank's data must not become that of all, so they come back only if ranks agree."""
    apart: Sequence[object] = ()
    """Objects that the roots may refer to, and whose state the job returns in its own way."""
    weights: Sequence[torch.Tensor] = ()
    """Those that the ranks will overwrite. Large ones travel on disk, where the old values cost no memory."""
    foreign: tuple[type, ...] = ()
    """Classes whose instances are not looked into."""
    quiet: Sequence[str] = ()
    """The roots that are not the user's own work. What differs between ranks in them is not worth a warning."""
    compared_elsewhere: Callable[[Any], bool] = field(default=lambda _: False)
    """Whether the job itself says so if an object differs between ranks."""


@dataclass(frozen=True)
class Supervision:
    """How a job is watched, and where it reports."""

    limits: Limits
    folder: str
    on_event: Callable[[Any], None]
    """Receives, in the caller, what rank 0 emits."""
    isolate: bool = False
    """Start a process even for a strategy that needs none, so that it can be started again."""
    belongings: Callable[[], Belongings] = Belongings
    """Called only if the job is sent to other processes."""
    stop: StopRequest = field(default_factory=StopRequest)
    """The caller's. A launch passes it on to the ranks, and notes in it what they were sent."""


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
    send_changes: Callable[[Mapping[int, object]], set[str]] = field(default=lambda _: set())
    """A collective, for the end of the job: `Sender.finish` with these stand-ins. It does nothing in the caller."""


Job = Callable[[RankContext], T]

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
    """This process's place in the job, if an external launcher started the ranks."""

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return len(self.ranks) if self.cluster is None else self.cluster.size


@dataclass(frozen=True)
class Belongings:
    """The user's objects in a job. What a run changes in them, at any depth, comes back to the caller."""

    roots: Mapping[str, object] = field(default_factory=dict)
    """The top-level objects, by the names that messages use."""
    data: Sequence[str] = ()
    """The roots that hold data. One rank's data must not become that of all, so they come back only if ranks agree."""
    apart: Sequence[object] = ()
    """Objects that the roots may refer to, and whose state the job returns in its own way."""
    weights: Sequence[torch.Tensor] = ()
    """The weights that the ranks will overwrite. Large ones travel on disk, where the old values cost no memory."""
    foreign: tuple[type, ...] = ()
    """Classes whose instances are not looked into."""
    quiet: Sequence[str] = ()
    """The roots that the user did not write. Differences between the ranks in these get no warning."""
    compared_elsewhere: Callable[[Any], bool] = field(default=lambda _: False)
    """Tells whether the job itself reports differences between the ranks in an object, so the launch need not."""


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
    """The caller's stop request. A launch passes it on to the ranks, and records in it any signal that they got."""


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
    """A collective that ends the job: `Sender.finish`, given its `substitutes`. It does nothing in the caller."""


Job = Callable[[RankContext], T]

"""The three ways to run a job: in this process, in ranks that we start, or as one of the ranks that exist."""

from typing import TypeVar

from instep.strategies import system
from instep.strategies.devices import bind, default_backend
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.sidecar import watched
from instep.strategies.watchdog.watcher import WatchTarget

from .job import Job, Layout, RankContext, Supervision
from .join import join
from .signals import in_notebook
from .supervisor import supervise

T = TypeVar("T")


def run(job: Job[T], layout: Layout, supervision: Supervision, backend: str | None, multiprocess: bool) -> list[T]:
    """`Strategy.launch`, for a strategy with this `backend` and this value of `multiprocess`."""
    if layout.cluster is not None:
        return [join(job, layout.ranks[layout.cluster.local_rank], layout.cluster, supervision, backend)]
    if multiprocess or supervision.isolate:
        if not system.CAN_START_RANKS:
            raise ConfigError(
                "instep can start ranks only on Linux. Here, use one device with strategy='single' and no "
                "max_restarts, or start the ranks with torchrun."
            )
        used = [device for rank in layout.ranks for device in rank]
        backend = backend or default_backend(used[0], shared=len(set(used)) < len(used))
        return supervise(job, layout.ranks, supervision, backend if multiprocess else None)
    world, devices = World(), layout.ranks[0]
    target = WatchTarget(supervision.folder, may_kill=not in_notebook())
    with watched(world.heartbeat, supervision.limits, target):
        bind(devices[0])
        return [job(RankContext(world, devices, supervision.folder, supervision.on_event, supervision.stop, True))]

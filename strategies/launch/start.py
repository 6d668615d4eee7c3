"""The three ways to run a job: in this process, in ranks that we start, or as one of the ranks that exist."""

import atexit
import os
import time
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from instep.strategies import system
from instep.strategies.devices import bind
from instep.strategies.distributed.host_channel import NO_TIMEOUT
from instep.strategies.distributed.link import close_group
from instep.strategies.distributed.world import DistributedWorld, World
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Heartbeat
from instep.strategies.watchdog.sidecar import WatchTarget, watched

from .cluster import Cluster
from .job import Job, Layout, RankContext, Supervision
from .signals import in_notebook
from .supervisor import supervise

T = TypeVar("T")


def run(job: Job[T], layout: Layout, supervision: Supervision, backend: str | None, multiprocess: bool) -> list[T]:
    """`Strategy.launch`, for a strategy with this `backend` and this value of `multiprocess`."""
    backend = backend or _default_backend(layout.ranks)
    if layout.cluster is not None:
        return [_join(job, layout.ranks[layout.cluster.local_rank], layout.cluster, supervision, backend)]
    if multiprocess or supervision.isolate:
        if not system.CAN_START_RANKS:
            raise ConfigError(
                "instep can start ranks only on Linux. Here, use one device with strategy='single' and no "
                "max_restarts, or start the ranks with torchrun."
            )
        return supervise(job, layout.ranks, supervision, backend if multiprocess else None)
    world, devices = World(), layout.ranks[0]
    target = WatchTarget(supervision.folder, may_kill=not in_notebook())
    with watched(world.heartbeat, supervision.limits, target):
        bind(devices[0])
        return [job(RankContext(world, devices, supervision.folder, supervision.on_event, supervision.stop, True))]


def _default_backend(ranks: Sequence[Sequence[torch.device]]) -> str:
    devices = [device for rank in ranks for device in rank]
    native = dist.Backend.default_device_backend_map.get(devices[0].type, "gloo")
    shared = len(set(devices)) < len(devices)  # NCCL refuses two ranks on one GPU
    return "gloo" if shared or not dist.is_backend_available(native) else native


def _join(job: Job[T], devices: list[torch.device], cluster: Cluster, supervision: Supervision, backend: str) -> T:
    heartbeat, limits, accelerated = Heartbeat(), supervision.limits, devices[0].type != "cpu"
    with watched(heartbeat, limits, WatchTarget(supervision.folder, cluster.rank, cluster.size)):
        bind(devices[0])
        if not dist.is_initialized():
            with heartbeat.waiting:
                _create_group(cluster, backend)
        world = DistributedWorld(heartbeat, devices[0], cluster.local_rank, cluster.node_rank, joined=True)
        folder, attempt = world.broadcast((supervision.folder, time.time_ns()), tag="start-up")
    meeting, stop = os.path.join(folder, f".watch-{attempt}"), supervision.stop
    with watched(heartbeat, limits, WatchTarget(folder, cluster.rank, cluster.size, meeting, accelerated)):
        result = job(RankContext(world, devices, folder, supervision.on_event, stop, in_caller=True))
        stop.note(max(world.gather(stop.signal, "the end of the run")))  # or the others would go on without this rank
        world.close()
    return result


def _create_group(cluster: Cluster, backend: str) -> None:
    """It stays until the process ends, for later calls and for the user's own collectives."""
    url = "env://" if cluster.address is None else "tcp://{}:{}".format(*cluster.address)
    store, _, _ = next(dist.rendezvous(url, cluster.rank, cluster.size, timeout=NO_TIMEOUT))
    store = dist.PrefixStore(_fresh_prefix(store, cluster), store)
    dist.init_process_group(backend, store=store, rank=cluster.rank, world_size=cluster.size, timeout=NO_TIMEOUT)
    atexit.register(close_group)


def _fresh_prefix(store: dist.Store, cluster: Cluster) -> str:
    """A prefix that no earlier attempt has used.

    torchrun's store outlives a restart, and the dead ranks' addresses with it. Each rank posts a token of
    its own, and trusts only a prefix that rank 0 filed under that token.
    """
    token = os.urandom(8).hex()
    if cluster.rank:
        store.set(f"instep/token/{cluster.rank}", token)
        prefix: str = store.get(f"instep/prefix/{token}").decode()
        store.add(f"instep/arrived/{prefix}", 1)
        return prefix
    while store.add(f"instep/arrived/{token}", 0) < cluster.size - 1:
        for rank in range(1, cluster.size):
            store.set(f"instep/prefix/{store.get(f'instep/token/{rank}').decode()}", token)
        time.sleep(0.02)
    return token

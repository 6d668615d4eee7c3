"""Running a job as one of the ranks that torchrun, SLURM or the user's own code has started."""

import atexit
import os
import re
import socket
import time
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from instep.strategies import torch_compat
from instep.strategies.devices import bind, default_backend, identity_of
from instep.strategies.distributed import link, network
from instep.strategies.distributed.world import DistributedWorld, World
from instep.strategies.watchdog import relay
from instep.strategies.watchdog.heartbeat import Heartbeat
from instep.strategies.watchdog.sidecar import watched
from instep.strategies.watchdog.watcher import WatchTarget

from . import roll_call
from .cluster import Cluster
from .job import Job, RankContext, Supervision

T = TypeVar("T")

_LOST = re.compile(
    r"Connection (closed|reset)|Broken pipe|No route to host|remote process exited|imed out|Failed to recv"
)


def join(
    job: Job[T], devices: list[torch.device], cluster: Cluster, supervision: Supervision, backend: str | None
) -> T:
    """Run `job` on `devices`, at this process's place in `cluster`. With no `backend`, the devices decide."""
    heartbeat, limits, stop = Heartbeat(), supervision.limits, supervision.stop
    timeout = limits.collective_timeout(on_a_cluster=True)
    with link.noting_failure():
        try:
            with watched(heartbeat, limits, WatchTarget(supervision.folder, cluster.rank, cluster.size)):
                bind(devices[0])
                with heartbeat.waiting:
                    if (known := roll_call.current()) is None:
                        _connect(cluster, devices, backend, timeout)
                    else:
                        known.wait_for_all(heartbeat, limits)
                if link.is_ours():
                    torch_compat.set_timeout(dist.group.WORLD, timeout)
                world = DistributedWorld(heartbeat, devices[0], timeout, cluster.local_rank, cluster.node_rank, True)
                folder = world.broadcast(supervision.folder, tag="start-up")
                meeting = _arrange_watchers(world)
            target = WatchTarget(folder, cluster.rank, cluster.size, meeting, accelerated=devices[0].type != "cpu")
            with watched(heartbeat, limits, target):
                result = job(RankContext(world, devices, folder, supervision.on_event, stop, in_caller=True))
                stop.note(max(world.gather(stop.signal, "the end of the run")))  # or the others would go on without it
                world.close()
        except RuntimeError as error:
            if (isinstance(error, dist.DistError) or "gloo" in str(error)) and _LOST.search(str(error)):
                error.add_note(
                    f"instep: rank {cluster.rank}, on {socket.gethostname()}, has lost its connection to another rank. "
                    "That one has failed or was killed, or the network is down. Look for the first error in the other "
                    "ranks' output. A restart with ckpt_path='last' goes on from the newest checkpoint."
                )
            raise
    return result


def _connect(cluster: Cluster, devices: Sequence[torch.device], backend: str | None, timeout: timedelta) -> None:
    """Connect the ranks. The default group stays until the process ends, for later calls and the user's collectives."""
    link.connect_on_demand(cluster.size)
    if dist.is_initialized():
        store = _fresh(torch_compat.default_store(), cluster)
        _meet(store, cluster, ())
        roll_call.begin(store)
        return
    url = "env://" if cluster.address is None else "tcp://{}:{}".format(*cluster.address)
    store, _, _ = next(dist.rendezvous(url, cluster.rank, cluster.size, timeout=timeout))
    store = _fresh(store, cluster)
    shared = _meet(store, cluster, devices)
    if backend is None and shared and cluster.rank == 0 and default_backend(devices[0], shared=False) != "gloo":
        warnings.warn(
            f"Several ranks use the same device ({shared}), so they communicate through gloo, which is slow. Start "
            "one rank for each device.",
            stacklevel=1,
        )
    backend = backend or default_backend(devices[0], bool(shared))
    dist.init_process_group(backend, store=store, rank=cluster.rank, world_size=cluster.size, timeout=timeout)
    atexit.register(link.adopt_group())
    roll_call.begin(store)


def _meet(store: dist.Store, cluster: Cluster, devices: Sequence[torch.device]) -> str | None:
    """A collective, through `store`: give gloo an address that the other machines reach, and find any shared device.

    gloo listens at the address of the host's name, which many systems give as 127.0.1.1. The route to rank 0 shows a
    better one. On rank 0's own machine it may not, so there the route to another machine does.
    """
    first_host = os.environ.get("MASTER_ADDR", "localhost") if cluster.address is None else cluster.address[0]
    address = network.address_towards(first_host)
    if not network.is_loopback(address):
        store.set("instep/an address", address)
    for device in [identity_of(own) for own in devices if own.type != "cpu"]:
        if store.add(f"instep/device/{device}", 1) > 1:
            store.set("instep/shared", device)
    if store.add("instep/met", 1) == cluster.size:
        store.set("instep/all have met", "")
    store.wait(["instep/all have met"])
    if cluster.nodes > 1 and network.INTERFACE not in os.environ and network.is_loopback(network.own_address()):
        if network.is_loopback(address) and store.check(["instep/an address"]):
            address = network.address_towards(store.get("instep/an address").decode())
        network.listen_at(address)
    return store.get("instep/shared").decode() if store.check(["instep/shared"]) else None


def _fresh(store: dist.Store, cluster: Cluster) -> dist.Store:
    """`store`, under a prefix that no earlier attempt has used.

    torchrun's store outlives a restart, and the dead ranks' addresses with it. Each rank posts a token of
    its own, and trusts only a prefix that rank 0 filed under that token.
    """
    prefix = token = os.urandom(8).hex()
    if cluster.rank:
        store.set(f"instep/token/{cluster.rank}", token)
        prefix = store.get(f"instep/prefix/{token}").decode()
        store.add(f"instep/arrived/{prefix}", 1)
    pause = 0.01
    while not cluster.rank and store.add(f"instep/arrived/{token}", 0) < cluster.size - 1:
        theirs = store.multi_get([f"instep/token/{rank}" for rank in range(1, cluster.size)])
        store.multi_set([f"instep/prefix/{own.decode()}" for own in theirs], [token] * len(theirs))  # type: ignore[attr-defined]
        time.sleep(pause := min(2 * pause, 1.0))
    return dist.PrefixStore(prefix, store)


class _Leader(NamedTuple):
    """What a machine's first rank tells the others about its watcher. Only rank 0 has a `token`."""

    node_rank: int
    host: str
    address: tuple[str, int]
    token: str


def _arrange_watchers(world: World) -> relay.Meeting:
    """A collective: connect the watchers. Each reports to its machine's first rank's, and that one to rank 0's."""
    own, listener, connection = None, None, None
    if world.local_rank == 0 or world.rank == 0:
        address = network.own_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, 0), family=family, backlog=world.size)
        token = os.urandom(16).hex() if world.rank == 0 else ""
        own = _Leader(world.node_rank, socket.gethostname(), server.getsockname()[:2], token)
        listener = server.detach()
    leaders = {rank: told for rank, told in enumerate(world.gather(own, "start-up")) if told is not None}
    parent = 0 if own else next((rank for rank, told in leaders.items() if told.node_rank == world.node_rank), 0)
    token, (address, port) = leaders[0].token, leaders[parent].address
    try:
        connection = relay.connect((address, port), token, world.rank) if world.rank else None
    except OSError as error:
        warnings.warn(
            f"The watchdog of rank {world.rank} cannot reach that of rank {parent}, at {address}, port {port} "
            f"({error}). So it cannot tell whether the others progress, and limits a wait for them by phase_timeout. "
            "Allow TCP connections between the job's machines.",
            stacklevel=1,
        )
    return relay.Meeting(token, listener, connection, parent, leaders[parent].host)

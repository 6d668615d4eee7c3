"""From the Trainer's `accelerator`, `devices`, `num_nodes` and `strategy` to a strategy and its ranks' devices."""

import warnings

import torch

from instep.strategies import registry
from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec, device_type, parse_devices, resolve_devices
from instep.strategies.errors import ConfigError
from instep.strategies.launch import cluster
from instep.strategies.launch.cluster import Cluster
from instep.strategies.launch.job import Layout


def choose(
    strategy: str | Strategy, accelerator: str, devices: DeviceSpec, nodes: int, environment: object = None
) -> tuple[Strategy, Layout]:
    """Choose the strategy and each rank's devices, or raise if the arguments contradict each other.

    `strategy`, `accelerator`, `devices`, the number of `nodes` and the cluster `environment` are the Trainer's.
    """
    kind, joined = device_type(accelerator), cluster.detect(environment, nodes)
    if isinstance(strategy, str) and strategy.lower() == "auto":
        several = (joined is not None and joined.size > 1) or len(resolve_devices(kind, devices, cpu_default=1)) > 1
        strategy = "ddp" if several else "single"
    if not isinstance(strategy, Strategy):
        strategy = registry.by_name(strategy)
    if joined is not None and not strategy.multiprocess:
        if joined.size > 1:
            warnings.warn(
                f"strategy={strategy.name} runs in one process, so each of the {joined.size} ranks works alone.",
                stacklevel=3,
            )
        joined = None
    if nodes > 1 and (joined is None or joined.nodes != nodes):
        found = "was not started by torchrun or srun" if joined is None else f"was started on {joined.nodes} node(s)"
        raise ConfigError(
            f"num_nodes={nodes}, but this job {found}. Start it with `torchrun --nnodes={nodes} ...`. To see from here "
            f"what would fit there, use `instep plan`, or `Trainer().plan(model, loader, num_nodes={nodes}, ...)`."
        )
    ranks = _own_ranks(strategy, kind, devices) if joined is None else _joined_ranks(strategy, kind, devices, joined)
    layout = Layout(ranks, joined)
    strategy.check_ranks(layout.world_size)
    return strategy, layout


def _own_ranks(strategy: Strategy, kind: str, devices: DeviceSpec) -> list[list[torch.device]]:
    found = resolve_devices(kind, devices, cpu_default=2 * strategy.devices_per_rank)
    ranks = strategy.assign(found)
    if parse_devices(devices) is not None and sum(map(len, ranks)) < len(found):
        warnings.warn(f"strategy={strategy.name} uses only the first of devices={devices!r}.", stacklevel=4)
    return ranks


def _joined_ranks(strategy: Strategy, kind: str, devices: DeviceSpec, joined: Cluster) -> list[list[torch.device]]:
    wanted, each, count = parse_devices(devices), strategy.devices_per_rank, joined.local_size
    if kind != "cpu" and torch.accelerator.device_count() == each and wanted in (None, each, each * count):
        return strategy.assign(resolve_devices(kind, each, each)) * count  # the scheduler shows each rank only its own
    ranks = strategy.assign(resolve_devices(kind, devices, cpu_default=count * each))
    if len(ranks) < count or (wanted is not None and len(ranks) != count):
        raise ConfigError(
            f"{count} ranks were started on this machine, but devices={devices!r} gives {len(ranks)} "
            "ranks their devices. Make the two agree, or use devices='auto'."
        )
    if len(ranks) > count == 1 and joined.address is not None and joined.rank == 0:
        warnings.warn(
            f"One task was started on this machine, so {len(ranks) - 1} of its {len(ranks)} devices stay idle. Start a "
            f"task for each, as with `--ntasks-per-node={len(ranks)}`.",
            stacklevel=4,
        )
    return ranks

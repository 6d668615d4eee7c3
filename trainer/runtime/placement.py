"""From the Trainer's `accelerator`, `devices`, `num_nodes` and `strategy` to a strategy and its ranks' devices."""

import warnings

from instep.strategies import registry
from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec, device_type, parse_devices, resolve_devices
from instep.strategies.errors import ConfigError
from instep.strategies.launch import cluster
from instep.strategies.launch.job import Layout


def choose(
    strategy: str | Strategy, accelerator: str, devices: DeviceSpec, nodes: int, environment: object = None
) -> tuple[Strategy, Layout]:
    """Takes the Trainer's `strategy`, `accelerator`, `devices`, number of `nodes` and cluster `environment`.

    It refuses what does not add up.
    """
    kind, joined = device_type(accelerator), cluster.detect(environment, nodes)
    if isinstance(strategy, str) and strategy.lower() == "auto":
        several = len(resolve_devices(kind, devices, cpu_default=1)) > 1 or (joined is not None and joined.size > 1)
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
        raise ConfigError(f"num_nodes={nodes}, but this job {found}. Start it with `torchrun --nnodes={nodes} ...`.")
    given = parse_devices(devices) is not None
    on_cpu = (2 if joined is None else joined.local_size) * strategy.devices_per_rank
    found_devices = resolve_devices(kind, devices, cpu_default=on_cpu)
    ranks = strategy.assign(found_devices)
    if given and sum(map(len, ranks)) < len(found_devices):
        warnings.warn(f"strategy={strategy.name} uses only the first of devices={devices!r}.", stacklevel=3)
    if joined is not None and len(ranks) == 1 and not given:
        ranks *= joined.local_size  # the scheduler shows each rank only its own devices
    if joined is not None and (len(ranks) < joined.local_size or (given and len(ranks) != joined.local_size)):
        raise ConfigError(
            f"{joined.local_size} ranks were started on this machine, but devices={devices!r} gives {len(ranks)} "
            "ranks their devices. Make the two agree, or use devices='auto'."
        )
    layout = Layout(ranks, joined)
    strategy.check_ranks(layout.world_size)
    return strategy, layout

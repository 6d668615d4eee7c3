"""Ranks that torchrun, SLURM or the user's own code has started."""

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from . import slurm


@dataclass(frozen=True)
class Cluster:
    """A process's rank and node in a job that an external launcher has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    nodes: int
    address: tuple[str, int] | None = None  # None: MASTER_ADDR and MASTER_PORT say where to meet


def detect(plugin: Any = None, nodes: int = 1) -> Cluster | None:
    """This process's place among ranks that exist already. None if it is not one of them.

    Args:
        plugin: One of Lightning's ClusterEnvironments, which is asked in place of the environment's variables. A
            LightningEnvironment only keeps SLURM's variables from being read.
        nodes: The Trainer's `num_nodes`. It is used if the launcher does not say how many ranks a machine has.
    """
    is_default = type(plugin).__name__ == "LightningEnvironment"
    if plugin is not None and not is_default and not hasattr(plugin, "auto_requeue"):
        return _of_plugin(plugin, nodes) if plugin.creates_processes_externally else None
    env, step = os.environ, None if is_default else slurm.current_step()
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    else:
        return None if step is None else _of_step(step)
    if step is not None and (step.rank, sum(step.tasks)) == (rank, size) and "LOCAL_WORLD_SIZE" not in env:
        return _of_step(step)  # a script that has taken its rank from SLURM
    local_size = int(env.get("LOCAL_WORLD_SIZE", max(size // nodes, 1)))
    local_rank = int(env.get("LOCAL_RANK", rank % local_size))
    nodes = int(env.get("GROUP_WORLD_SIZE", size // local_size))
    return Cluster(rank, size, local_rank, local_size, int(env.get("GROUP_RANK", rank // local_size)), nodes)


def _of_plugin(plugin: Any, nodes: int) -> Cluster:
    size, local_rank, node_rank = plugin.world_size(), plugin.local_rank(), plugin.node_rank()
    local_size = max(int(os.environ.get("LOCAL_WORLD_SIZE", size // nodes)), local_rank + 1)
    address = (plugin.main_address, plugin.main_port)
    return Cluster(plugin.global_rank(), size, local_rank, local_size, node_rank, size // local_size, address)


def _of_step(step: slurm.Step) -> Cluster:
    tasks = step.tasks
    return Cluster(
        step.rank, sum(tasks), step.local_rank, tasks[step.node_rank], step.node_rank, len(tasks), step.address
    )

"""Ranks that torchrun, SLURM or the user's own code has started."""

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment


@dataclass(frozen=True)
class Cluster:
    """Where a process stands in a job that something else has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    nodes: int
    address: tuple[str, int] | None = None  # None: MASTER_ADDR and MASTER_PORT say where to meet


def detect(plugin: Any = None, nodes: int = 1) -> Cluster | None:
    """This process's place among ranks that exist already. None if it is not one of them.

    A `plugin`, one of Lightning's ClusterEnvironments, says so for a job of so many `nodes`. A LightningEnvironment
    only keeps SLURM's variables from being read.
    """
    is_default = type(plugin).__name__ == "LightningEnvironment"
    if plugin is not None and not is_default and not hasattr(plugin, "auto_requeue"):
        return _of_plugin(plugin, nodes) if plugin.creates_processes_externally else None
    env = os.environ
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    elif not is_default and "SLURM_STEP_ID" in env and SLURMEnvironment.detect() and int(env["SLURM_NTASKS"]) > 1:
        return _slurm()  # inside srun; a batch script alone has no step, and starts its own ranks
    else:
        return None
    local_size = int(env.get("LOCAL_WORLD_SIZE", size))
    local_rank = int(env.get("LOCAL_RANK", rank % local_size))
    nodes = int(env.get("GROUP_WORLD_SIZE", size // local_size))
    return Cluster(rank, size, local_rank, local_size, int(env.get("GROUP_RANK", rank // local_size)), nodes)


def _of_plugin(plugin: Any, nodes: int) -> Cluster:
    size, local_rank, node_rank = plugin.world_size(), plugin.local_rank(), plugin.node_rank()
    local_size = max(int(os.environ.get("LOCAL_WORLD_SIZE", size // nodes)), local_rank + 1)
    address = (plugin.main_address, plugin.main_port)
    return Cluster(plugin.global_rank(), size, local_rank, local_size, node_rank, size // local_size, address)


def _slurm() -> Cluster:
    slurm = SLURMEnvironment(auto_requeue=False)
    size, nodes = slurm.world_size(), int(os.environ.get("SLURM_NNODES", 1))
    local_size = max(-(-size // nodes), slurm.local_rank() + 1)
    address = (slurm.main_address, slurm.main_port)
    return Cluster(slurm.global_rank(), size, slurm.local_rank(), local_size, slurm.node_rank(), nodes, address)

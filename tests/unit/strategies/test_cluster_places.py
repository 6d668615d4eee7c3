"""Where a process stands, from a scheduler's variables, and which devices it gets."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import instep
from instep.runtime import placement
from instep.strategies import ModelParallelDDP
from instep.strategies.distributed import network
from instep.strategies.launch import cluster, join

STEP = {"JOB_ID": 7, "NTASKS": 64, "NNODES": 8, "NODELIST": "gpu[01-08]", "JOB_NAME": "bash", "STEP_ID": 3}
STEP |= {"STEP_NUM_TASKS": 20, "STEP_TASKS_PER_NODE": "8(x2),4", "STEP_NODELIST": "rack[2-3]-gpu[05,07],other"}
STEP |= {"PROCID": 17, "LOCALID": 1, "NODEID": 2}


@pytest.fixture
def srun(monkeypatch):
    def set_variables(**changes):
        for name, value in (STEP | changes).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"):
        monkeypatch.delenv(name, raising=False)
    return set_variables


def with_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)


def test_a_task_goes_by_its_step_and_not_by_its_job(srun, monkeypatch):
    srun()
    found = cluster.detect()
    assert (found.rank, found.size, found.local_rank, found.local_size, found.node_rank, found.nodes) == (
        17,
        20,
        1,
        4,
        2,
        3,
    )
    assert found.address[0] == "rack2-gpu05"
    srun(STEP_ID=4)
    assert cluster.detect().address[1] != found.address[1]
    srun(STEP_NUM_TASKS=1)
    assert cluster.detect() is None
    srun()
    for name, value in {"RANK": 17, "WORLD_SIZE": 20, "MASTER_ADDR": "first"}.items():  # as many scripts set them
        monkeypatch.setenv(name, str(value))
    assert (cluster.detect().local_size, cluster.detect().address[0]) == (4, "first")
    monkeypatch.delenv("RANK")
    monkeypatch.delenv("SLURM_STEP_ID")
    assert cluster.detect() is None


@pytest.mark.parametrize("devices", ["auto", 1, 4])
def test_a_task_that_sees_one_gpu_takes_it(srun, monkeypatch, devices):
    srun()
    with_gpus(monkeypatch, 1)
    strategy, layout = placement.choose("auto", "gpu", devices, 3)
    assert (strategy.name, layout.ranks[1], layout.world_size) == ("ddp", [torch.device("cuda", 0)], 20)
    with_gpus(monkeypatch, 2)
    assert placement.choose(ModelParallelDDP(), "gpu", "auto", 1)[1].ranks[1] == [
        torch.device("cuda", n) for n in (0, 1)
    ]
    with pytest.raises(instep.ConfigError, match="4 ranks were started on this machine"):
        placement.choose("ddp", "gpu", "auto", 1)


def test_one_task_on_a_machine_of_several_gpus_is_warned(srun, monkeypatch):
    srun(STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE="1(x2)", PROCID=0, LOCALID=0, NODEID=0)
    with_gpus(monkeypatch, 8)
    with pytest.warns(UserWarning, match="7 of its 8 devices stay idle"):
        placement.choose("ddp", "gpu", "auto", 1)


@pytest.mark.parametrize(("uuids", "shared"), [("ab", False), ("aa", True)])
def test_ranks_share_a_gpu_only_if_it_is_the_same_one_whatever_its_number(monkeypatch, uuids, shared):
    left = iter(uuids)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=next(left)))
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1"})
    store = dist.HashStore()
    store.set("instep/all have met", "")  # the two ranks come one after the other
    for rank in range(2):
        found = join._meet(store, cluster.Cluster(rank, 2, rank, 2, 0, 1), [torch.device("cuda", 0)])
    assert bool(found) == shared


def test_num_nodes_counts_where_the_launcher_gives_only_ranks(monkeypatch):
    for name, value in {"RANK": 3, "WORLD_SIZE": 4, "MASTER_ADDR": "first"}.items():
        monkeypatch.setenv(name, str(value))
    found = placement.choose("ddp", "cpu", "auto", nodes=2)[1].cluster
    assert (found.local_rank, found.local_size, found.node_rank, found.nodes) == (1, 2, 1, 2)


def test_an_address_of_the_hosts_name_that_the_machine_lacks_is_passed_over(monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0)) for address in ("192.0.2.77", "127.0.0.2")]
    monkeypatch.delenv(network.INTERFACE, raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert network.own_address() == "127.0.0.2"

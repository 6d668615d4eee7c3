"""The doctor, on made-up machines and with a collective that really stalls."""

import json
import sys
from pathlib import Path

import pytest
from kit import run, write

from instep.strategies.doctor.checks import Machine
from instep.strategies.doctor.command import examine, render

LSPCI = (
    "00:01.0 PCI bridge\n\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl-\n\n"
    "00:02.0 PCI bridge\n\tACSCap:\tReqRedir+\n\tACSCtl:\tSrcValid+ TransBlk- ReqRedir- CmpltRedir- UpstreamFwd+\n"
)  # the second is as the remedy leaves it
P2P = "\tGPU0\tGPU1\tGPU2\n GPU0\tX\tOK\tCNS\n GPU1\tOK\tX\tOK\n GPU2\tCNS\tOK\tX\n\nLegend:\n  X    = Self\n"
ROUTES = "Iface\tDestination\tGateway\neth0\t00000000\t0100A8C0\ndocker0\t000011AC\t00000000\n"


def machine(gpus=2, groups=("DMA-FQ", "identity"), cpu="AuthenticAMD", **tools):
    for number, kind in enumerate(groups):
        write(f"root/sys/kernel/iommu_groups/{number}/type", kind)
    for name in ("lo", "eth0", "docker0"):
        write(f"root/sys/class/net/{name}/operstate", "up")
    write("root/proc/cpuinfo", cpu)
    write("root/proc/net/route", ROUTES)
    return Machine(gpus, Path("root"), lambda tool, *_: tools.get(tool.replace("-", "_")))


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        ({}, "warning", "iommu=pt, or else amd_iommu=off"),
        ({"cpu": "GenuineIntel"}, "warning", "intel_iommu=off"),
        ({"cpu": "flags: fpu hypervisor"}, "warning", "virtual machine, which must keep it"),
        ({"gpus": 0}, "ok", "matters only with several GPUs"),
        ({"groups": ["identity"]}, "ok", "passes addresses through"),
        ({"groups": []}, "ok", "off"),
    ],
)
def test_iommu(options, status, text):
    finding = machine(**options).iommu()
    assert finding.status == status
    assert text in finding.detail + finding.remedy


def test_acs_peer_to_peer_and_network(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert machine(lspci=LSPCI).acs().remedy.endswith("pci=disable_acs_redir=00:01.0.")
    assert (
        machine(lspci="00:01.0 bridge\n\tCapabilities: <access denied>").acs().status
        == machine().acs().status
        == "unknown"
    )
    assert machine(nvidia_smi=P2P).peer_to_peer().detail == "not offered between GPUs 0-2"
    (two := machine(nvidia_smi=P2P)).chosen = [0, 1]
    assert two.peer_to_peer().status == "ok"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert two.peer_to_peer().detail == "not offered between GPUs 0-2"
    assert machine().network().detail.startswith("docker0 is up")
    assert "NCCL_SOCKET_IFNAME=eth0" in machine().network().remedy


def test_a_collective_that_stalls_is_retried_without_peer_to_peer():
    broken = """
        import os, time, torch.distributed as dist
        from instep.strategies.doctor import probe

        def all_reduces(device, real=probe.all_reduces):
            time.sleep(600 * (dist.get_rank() == 1 and "NCCL_P2P_DISABLE" not in os.environ))
            return real(device)

        probe.all_reduces = all_reduces
        probe.main()
    """

    def host(gpus):
        own = machine()
        findings, own.gpus = own.findings(), 0
        own.findings = lambda: findings
        return own

    report = examine("cpu", "2", timeout=3, probe=[sys.executable, write("broken.py", broken)], machine=host)
    assert [test["outcome"] for test in report["tests"]] == ["stalled", "ok"]
    assert not report["ready"]
    assert all(
        text in render(report) for text in ("Peer-to-peer transfers are broken", "NCCL_P2P_DISABLE=1", "iommu=pt")
    )


def test_a_healthy_machine_as_json():
    report = json.loads(run("instep", "doctor", "--json", "--accelerator", "cpu")[0])
    assert report["ready"]
    assert all(test["outcome"] == "ok" and test["milliseconds"] > 0 for test in report["tests"])
    assert [check["check"] for check in report["checks"]] == [
        "IOMMU",
        "ACS",
        "peer to peer",
        "shared memory",
        "network",
    ]
    assert not list(Path().iterdir())

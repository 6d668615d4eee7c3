"""Checks of the machine's settings. They can only suggest a cause; the live test decides."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from instep.strategies import system

OK, WARN, UNKNOWN = "ok", "warning", "unknown"
_GIB = 1 << 30
_REDIRECTS = re.compile(r"ACSCtl:.*(ReqRedir|CmpltRedir|EgressCtrl)\+")  # what pci=disable_acs_redir clears


@dataclass(frozen=True)
class Finding:
    """The result of one check. Its `status` is ok, warning or unknown."""

    check: str
    status: str
    detail: str
    remedy: str = ""


def output_of(*command: str) -> str | None:
    """What `command` prints. None if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


class Machine:
    """Checks the settings of a machine with `gpus` GPUs. It reads under `root`, and calls tools with `run`."""

    def __init__(self, gpus: int, root: Path = Path("/"), run: Callable[..., str | None] = output_of) -> None:
        self.gpus, self.root, self.run = gpus, root.absolute(), run
        self.chosen: Collection[int] | None = None
        """The GPUs in use, by torch's indices. None for all."""
        self.virtual = " hypervisor" in self._read("proc/cpuinfo")

    def _read(self, path: str | Path) -> str:
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def findings(self) -> list[Finding]:
        """The results of all checks."""
        return [self.iommu(), self.acs(), self.peer_to_peer(), self.shared_memory(), self.network()]

    def _hazard(self, check: str, detail: str, remedy: str) -> Finding:
        """The finding for a setting that can break copies between GPUs. It is a warning only with several GPUs."""
        if self.gpus < 2:
            return Finding(check, OK, f"{detail}, which matters only with several GPUs")
        if self.virtual:
            remedy = "This is a virtual machine, which must keep it. Use NCCL_P2P_DISABLE=1, or ask the provider."
        return Finding(check, WARN, detail, remedy)

    def iommu(self) -> Finding:
        """Whether an IOMMU translates the devices' addresses, which can break peer-to-peer copies."""
        kinds = [self._read(path) for path in self.root.glob("sys/kernel/iommu_groups/*/type")]
        options = [word for word in self._read("proc/cmdline").split() if "iommu" in word]
        booted = f" (booted with {' '.join(options)})" if options else ""
        translating = sum(kind.startswith("DMA") for kind in kinds)
        if not translating:
            return Finding("IOMMU", OK, ("passes addresses through" if kinds else "off") + booted)
        off = "amd_iommu=off" if "AuthenticAMD" in self._read("proc/cpuinfo") else "intel_iommu=off"
        detail = f"translates addresses in {translating} of {len(kinds)} groups{booted}"
        return self._hazard("IOMMU", detail, f"Boot with the kernel option iommu=pt, or else {off}.")

    def acs(self) -> Finding:
        """Whether PCIe bridges redirect peer-to-peer traffic."""
        listing = self.run("lspci", "-vvv")
        if listing is None or ("ACSCtl" not in listing and "<access denied>" in listing):
            return Finding("ACS", UNKNOWN, "lspci is not installed" if listing is None else "only root can read it")
        devices = [block for block in listing.split("\n\n") if block.strip()]
        on = [own.split()[0] for own in devices if _REDIRECTS.search(own)]
        if not on:
            return Finding("ACS", OK, "off")
        remedy = f"Turn it off in the BIOS, or boot with pci=disable_acs_redir={';'.join(on)}."
        return self._hazard("ACS", f"redirects peer-to-peer traffic on {len(on)} bridge(s)", remedy)

    def peer_to_peer(self) -> Finding:
        """Whether the driver offers direct copies between the `chosen` GPUs."""
        if self.gpus < 2:
            return Finding("peer to peer", OK, "not needed with fewer than two GPUs")
        table = self.run("nvidia-smi", "topo", "-p2p", "p")
        if table is None:
            return Finding("peer to peer", UNKNOWN, "nvidia-smi gave no answer")
        rows = [line.split() for line in table.splitlines() if line.strip().startswith("GPU") and "X" in line.split()]
        wanted = range(len(rows)) if self.chosen is None else self._driver_indices(self.chosen)
        pairs = [(i, j) for i in wanted for j in wanted if i < j < len(rows)]
        lacking = [f"{i}-{j}" for i, j in pairs if rows[i][1 + j] != "OK"]
        if not lacking:
            return Finding("peer to peer", OK, "offered between all GPUs in use")
        remedy = "NCCL goes through the host there, which is slower. If jobs hang, set NCCL_P2P_DISABLE=1."
        return Finding("peer to peer", WARN, f"not offered between GPUs {', '.join(lacking)}", remedy)

    def _driver_indices(self, chosen: Collection[int]) -> list[int]:
        """Map torch's GPU indices to nvidia-smi's. torch counts only CUDA_VISIBLE_DEVICES, which may hold UUIDs."""
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        names = [visible[index] if index < len(visible) else str(index) for index in chosen]
        listing = "" if all(map(str.isdigit, names)) else self.run("nvidia-smi", "-L") or ""
        uuids = re.findall(r"^GPU (\d+):.*UUID: (\S+)\)", listing, re.MULTILINE)
        by_uuid = [int(index) for index, uuid in uuids for name in names if uuid.startswith(name)]
        return sorted({*(int(name) for name in names if name.isdigit()), *by_uuid})

    def shared_memory(self) -> Finding:
        """Whether there is enough shared and lockable memory."""
        try:
            size = shutil.disk_usage(self.root / "dev/shm").total
        except OSError:
            return Finding("shared memory", UNKNOWN, "there is no /dev/shm")
        locked = system.resource_limits()["RLIMIT_MEMLOCK"][0]()[0]
        limited = 0 <= locked < 1 << 62
        detail = (
            f"/dev/shm has {size / _GIB:.2f} GiB; locked memory: {f'{locked >> 10} KiB' if limited else 'no limit'}"
        )
        if size < _GIB or (limited and locked < _GIB // 16 and self.gpus > 1):
            return Finding("shared memory", WARN, detail, "In a container: --shm-size=1g --ulimit memlock=-1.")
        return Finding("shared memory", OK, detail)

    def network(self) -> Finding:
        """Whether an interface is up that may reach no peer. It reads the routing table, and sends nothing."""
        states = {path.parent.name: self._read(path) for path in self.root.glob("sys/class/net/*/operstate")}
        up = sorted(name for name, state in states.items() if state in ("up", "unknown") and name != "lo")
        routes = [line.split() for line in self._read("proc/net/route").splitlines()[1:]]
        leading = sorted({route[0] for route in routes if route[1:2] == ["00000000"] or route[2:3] != ["00000000"]})
        doubtful = [name for name in up if name not in leading]
        chosen = os.environ.get("NCCL_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME")
        if chosen or not doubtful or len(up) < 2:
            return Finding(
                "network", OK, f"up: {', '.join(up) or 'loopback only'}" + f"; chosen: {chosen}" * bool(chosen)
            )
        name = next((name for name in leading if name in up), up[0])
        remedy = f"For jobs on several machines, set NCCL_SOCKET_IFNAME={name} and GLOO_SOCKET_IFNAME={name}."
        return Finding(
            "network", WARN, f"{', '.join(doubtful)} is up, but has no gateway and may reach no peer", remedy
        )

"""The doctor's child processes. Only they touch a device, so a broken one cannot hang the doctor.

Each reports as lines of JSON: "begin" before a test, "end" after it.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from instep.strategies.devices import bind, device_type, resolve_devices
from instep.strategies.errors import ConfigError
from instep.strategies.system import die_with_parent

_ELEMENTS = 1 << 22  # 16 MiB, which is past the small-message paths


def _report(**content: Any) -> None:
    print(json.dumps(content), flush=True)


def inventory(accelerator: str, devices: str) -> None:
    """Report the devices that `accelerator` and `devices` choose."""
    _report(begin="looking for devices")
    try:
        kind = device_type(accelerator)
        chosen = resolve_devices(kind, devices, cpu_default=2)
    except ConfigError as error:
        _report(refused=str(error))
        return
    versions = {"torch": str(torch.__version__), "CUDA": torch.version.cuda}
    if kind == "cuda" and dist.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    names = [torch.cuda.get_device_name(device) if kind == "cuda" else kind for device in chosen]
    _report(end="looking for devices", right=True, devices=list(map(str, chosen)), names=names, versions=versions)


def _timed(name: str, test: Callable[[], bool]) -> None:
    _report(begin=name)
    right = test()  # the first run sets up connections
    start = time.perf_counter()
    right &= test()
    _report(end=name, right=right, milliseconds=round(1000 * (time.perf_counter() - start), 2))


def _pattern(device: torch.device) -> torch.Tensor:
    return (torch.arange(_ELEMENTS) % 251).float().to(device)


def _copies(source: torch.device, target: torch.device) -> bool:
    return torch.equal(_pattern(source).to(target).cpu(), _pattern(torch.device("cpu")))


def all_reduces(device: torch.device) -> bool:
    """Whether an all-reduce on `device` gives the right values."""
    ranks, values = dist.get_world_size(), _pattern(device) * (dist.get_rank() + 1)
    dist.all_reduce(values)
    return torch.equal(values.cpu(), _pattern(torch.device("cpu")) * (ranks * (ranks + 1) // 2))


def main() -> None:
    """Run the task that the command line names, and print its results as lines of JSON."""
    die_with_parent()
    task, *arguments = sys.argv[1:]
    if task == "inventory":
        return inventory(*arguments)
    devices = [torch.device(name) for name in arguments[0].split(",")]
    if task == "copies":
        pairs = [(a, b) for a in devices for b in devices if a != b] or [(torch.device("cpu"), devices[0])]
        for source, target in pairs:
            _timed(f"copy {source} to {target}", partial(_copies, source, target))
        return None
    rank, store = int(arguments[1]), dist.FileStore(arguments[2], len(devices))
    backend = "nccl" if devices[0].type == "cuda" and len(set(devices)) == len(devices) else "gloo"
    bind(devices[rank])
    dist.init_process_group(backend, store=store, rank=rank, world_size=len(devices))
    _timed(f"all-reduce of 16 MiB over {len(devices)} rank(s) with {backend}", lambda: all_reduces(devices[rank]))
    dist.destroy_process_group()
    return None


if __name__ == "__main__":
    main()

"""From the `accelerator` and `devices` arguments to torch devices."""

import os
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import tree
from .errors import ConfigError, suggest
from .system import core_count

DeviceSpec = int | str | Sequence[int]


def device_type(accelerator: str) -> str:
    """The torch device type for the Trainer's `accelerator`, such as "cuda" for "gpu"."""
    present = torch.accelerator.current_accelerator(check_available=True)
    name = str(accelerator).lower()
    if name == "cpu" or (name == "auto" and present is None):
        return "cpu"
    if present is not None and name in ("auto", "gpu", present.type):
        return present.type
    if name in ("gpu", "cuda", "mps", "xpu"):
        raise ConfigError(
            f"accelerator={accelerator!r}, but torch sees no such device on this machine. "
            "Use accelerator='cpu' or 'auto', or check the driver and the torch build with `instep doctor`."
        )
    known = ["auto", "cpu", "gpu", "cuda", *([present.type] if present else [])]
    raise ConfigError(f"Unknown accelerator {accelerator!r}.{suggest(accelerator, known)}")


def widest_float(device: torch.device) -> torch.dtype:
    """float64, unless `device` is one of Apple's GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def parse_devices(spec: DeviceSpec) -> int | list[int] | None:
    """Parse `spec`, the Trainer's `devices`, into a count, a list of indices, or None for all devices."""
    try:
        parsed: int | list[int]
        if str(spec) in ("auto", "-1"):
            return None
        if isinstance(spec, str):
            listed = "," in spec or "[" in spec
            parsed = [int(part) for part in spec.strip("[] ").split(",") if part.strip()] if listed else int(spec)
        else:
            parsed = spec if isinstance(spec, int) else [int(index) for index in spec]
        if parsed > 0 if isinstance(parsed, int) else min(parsed) >= 0:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"devices={spec!r} is not valid. Give a count of at least 1, a list such as [1, 5], or 'auto'.")


def resolve_devices(kind: str, spec: DeviceSpec, cpu_default: int) -> list[torch.device]:
    """This machine's devices for the job. On the CPU a device is a process or a thread."""
    wanted = parse_devices(spec)
    if kind == "cpu":
        count = cpu_default if wanted is None else wanted if isinstance(wanted, int) else len(wanted)
        most = max(8, 2 * core_count(), cpu_default)
        if count > most:
            raise ConfigError(
                f"devices={spec!r}, but this machine has {core_count()} CPU cores and no accelerator in use. "
                f"Ask for at most {most}."
            )
        return [torch.device("cpu")] * count
    present = torch.accelerator.device_count()
    indices = list(range(wanted or present)) if not isinstance(wanted, list) else wanted
    if max(indices) >= present:
        raise ConfigError(
            f"devices={spec!r}, but this machine has {present} {kind} device(s), numbered 0 to {present - 1}. "
            f"Ask for at most {present}, or use devices='auto'."
        )
    return [torch.device(kind, index) for index in indices]


def is_host(device: torch.device) -> bool:
    """Whether `device` is the host itself. A CPU with an index is one of the fake devices of `plan`."""
    return device.type == "cpu" and device.index is None


def identity_of(device: torch.device) -> str:
    """A name for the accelerator `device` that all processes agree on. Each may see its own as number 0."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(properties(device), "uuid", None) if properties else None
    visible = [own for name, own in sorted(os.environ.items()) if name.endswith("_VISIBLE_DEVICES")]
    return f"{uuid or ' of '.join([str(device), *visible])} on {socket.gethostname()}"


def default_backend(device: torch.device, shared: bool) -> str:
    """The process group's backend for `device`. It is gloo if ranks have `shared` a device, which NCCL refuses."""
    native: str = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return "gloo" if shared or not dist.is_backend_available(native) else native


def move_between_devices(value: Any, device: torch.device) -> Any:
    """Move the tensors in `value` that are on an accelerator. Those on the host, such as an RNN's lengths, stay."""

    def move(item: Any) -> Any:
        return item if isinstance(item, Tensor) and is_host(item.device) else item.to(device)

    return tree.map_where(lambda item: isinstance(item, Tensor | PackedSequence), move, value)


def bind(device: torch.device) -> None:
    """Make `device` this thread's current device, before anything can open a context on device 0."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)

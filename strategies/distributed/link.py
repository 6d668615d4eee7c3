"""The process group between the ranks' devices: its backend, a check that it works, and its shutdown."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from instep.strategies import torch_compat
from instep.strategies.devices import bind
from instep.strategies.errors import ConfigError, HangError

_SECONDS = 45.0
_VALUES = 1 << 18  # large enough to take the same path as gradients
_SECONDS_TO_CLOSE = 10.0
_MOST_IN_FULL_MESH = 16
_failed = threading.Event()
_ours = weakref.WeakSet[Any]()


def backend_for(device: torch.device) -> str:
    """The name of the default group's backend for tensors on `device`."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return backends.get(device.type, str(dist.get_backend()))


def check_link(device: torch.device) -> None:
    """A collective, which all ranks must reach together: one all-reduce on `device`, waited for with a time limit."""
    seconds, size, result = _time_limit(), dist.get_world_size(), Future[bool]()

    def reduce() -> None:
        try:
            bind(device)
            values = torch.ones(1 if device.type == "cpu" else _VALUES, dtype=torch.float32, device=device)
            dist.all_reduce(values)
            result.set_result(bool((values == size).all()))
        except BaseException as error:
            result.set_exception(error)

    where = f"The first all-reduce between the ranks, through {backend_for(device)} on {device},"
    advice = "That points to the machine or the network, and not to your code. Run `instep doctor`."
    threading.Thread(target=reduce, name="instep-link", daemon=True).start()  # nothing can interrupt it
    try:
        is_right = result.result(seconds)
    except TimeoutError:
        slow = "If connecting is only slow, set INSTEP_CONNECT_TIMEOUT to more seconds."
        raise HangError(f"{where} did not finish in {seconds:g} s. {advice} {slow}") from None
    except RuntimeError as error:
        error.add_note(f"{where} failed. {advice}")
        raise
    if not is_right:
        raise RuntimeError(f"{where} gave wrong values. {advice}")


def _time_limit() -> float:
    given = os.environ.get("INSTEP_CONNECT_TIMEOUT") or _SECONDS
    try:
        if 0 < (seconds := float(given)) <= threading.TIMEOUT_MAX:
            return seconds
    except ValueError:
        pass
    raise ConfigError(f"INSTEP_CONNECT_TIMEOUT={given} is not valid. Give a number of seconds, such as 300.")


def barrier_on(device: torch.device) -> None:
    """A barrier for use between runs, where there is no World. Without the rank's `device`, NCCL would guess one."""
    dist.barrier(device_ids=[device.index] if backend_for(device) == "nccl" else None)


def connect_on_demand(ranks: int) -> None:
    """With many `ranks`, have gloo connect each pair on first use. Otherwise each group opens a socket per rank."""
    if ranks > _MOST_IN_FULL_MESH:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def adopt_group() -> Callable[[], None]:
    """Record that instep made the default group. Returns a function that closes it, to be called at exit."""
    _ours.add(dist.group.WORLD)
    ending = threading.Event()
    closer = threading.Thread(target=_close_group, args=[ending], daemon=True)
    closer.start()  # some releases of Python start no thread once the process is ending

    def close() -> None:
        ending.set()
        closer.join(_SECONDS_TO_CLOSE)

    return close


def is_ours() -> bool:
    """Whether the default group was made by us, and not by the user."""
    return dist.group.WORLD in _ours


@contextmanager
def noting_failure() -> Iterator[None]:
    """Records whether a run failed. If so, other ranks may be in collectives that this one will never join."""
    _failed.set()
    yield
    _failed.clear()


def _close_group(ending: threading.Event) -> None:
    """Close the default group once `ending` is set. After an error, abort it: destroying waits for the other ranks."""
    ending.wait()
    if dist.is_initialized() and is_ours():
        failed = _failed.is_set() or hasattr(sys, "last_value")
        torch_compat.abort_groups() if failed else dist.destroy_process_group()

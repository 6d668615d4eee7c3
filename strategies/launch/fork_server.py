"""A clean process that has imported torch and Lightning but run nothing, from which ranks are forked.

Forking the caller is unsafe once it has run a threaded torch op or touched a GPU, and starting each rank
afresh costs many seconds of imports. This module itself must not import torch.
"""

import atexit
import gc
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from instep.strategies import system

from .output import fill_standard_descriptors
from .signals import STOP_SIGNALS

NUMBER = struct.Struct("q")
"""An integer on the wire. On a rank's lifeline socket the server sends two: the pid, then the exit code."""

_PRELOAD = ("resource", "torch", "torch._dynamo.backends.distributed", "instep.trainer", "instep.strategies.ddp")
_READ_AT_IMPORT = (
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "TORCH", "PYTORCH", "CUDA", "HIP_", "ROCR_"),
    *("LD_", "PYTHON", "FSSPEC_"),
)
_SET_BY_IMPORTS = (
    "KMP_DUPLICATE_LIB_OK",
    "KMP_INIT_AT_FORK",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_MODULE_LOADING",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)
_UNUSED_LIFETIME = 120.0


def _settings() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_IMPORT) and k not in _SET_BY_IMPORTS}


def import_path() -> list[str]:
    """The entries of `sys.path` that imports use. They ignore any other, such as a `Path`."""
    return [os.fsdecode(os.fsencode(entry)) for entry in sys.path if isinstance(entry, str) and "\0" not in entry]


class _Client:
    """The caller's handle on its fork server."""

    def __init__(self) -> None:
        self.preload: tuple[str, ...] = _PRELOAD
        """The modules that a new server imports, so that no rank has to."""
        self.lock = threading.RLock()
        self.process: subprocess.Popen[bytes] | None = None
        self.used = False

    def start(self) -> None:
        """Start the server, unless a usable one is running. Returns at once; the server imports in the background."""
        with self.lock:
            if self.process and self.owner == os.getpid():
                stale = not self.used and time.monotonic() - self.started > _UNUSED_LIFETIME - 10
                if self.process.poll() is None and not self.is_outdated() and not stale:
                    return
                self.stop()
            fill_standard_descriptors()
            self.requests, theirs = socket.socketpair()
            # The working folder stays off the path, so that a user's own files cannot shadow what is preloaded.
            path = [entry for entry in import_path() if entry]
            arguments = f"{theirs.fileno()}, {self.preload!r}"
            code = f"import sys; sys.path += sys.argv[1:]; from {__name__} import serve; serve({arguments})"
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code, *path],
                    pass_fds=[theirs.fileno()],
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self.owner: int = os.getpid()
            self.settings: dict[str, str] = _settings()
            self.started: float = time.monotonic()
            self.used = False

    def is_outdated(self) -> bool:
        """Whether an environment variable that torch reads at import has changed since the server started."""
        return self.settings != _settings()

    def fork(self, descriptors: Sequence[int]) -> socket.socket:
        """Fork a rank that gets `descriptors`. Shutting down the returned lifeline socket kills it and its children."""
        lifeline, theirs = socket.socketpair()
        with self.lock, theirs:
            self.start()
            self.used = True
            socket.send_fds(self.requests, [b"."], [theirs.fileno(), *descriptors])
        return lifeline

    def stop_if_unused(self) -> None:
        if not self.used:
            self.stop()

    def stop(self) -> None:
        with self.lock:
            if self.process is not None and self.owner == os.getpid():
                self.requests.close()
                self.process.kill()
                self.process.wait()
            self.process = None


server = _Client()
atexit.register(server.stop)


def warm_up() -> None:
    """Start the server before the caller's own slow imports, in case ranks are needed. Left unused, it exits."""
    is_rank = "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    is_worker = "--multiprocessing-fork" in sys.orig_argv  # a spawned worker imports the user's script again
    imported = "instep.trainer" in sys.modules  # nothing is left to overlap, and a fit may need the cores
    if system.CAN_START_RANKS and not (is_rank or is_worker or imported) and os.environ.get("INSTEP_PRELOAD") != "0":
        server.start()


def serve(descriptor: int, preload: Sequence[str]) -> None:
    """The server's main loop: import `preload`, then fork a rank for each request on the socket `descriptor`."""
    caller, requests = os.getppid(), socket.socket(fileno=descriptor)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.disable()
    for name in (*preload, f"{__package__}.rank"):
        if os.getppid() != caller:
            os._exit(0)
        importlib.import_module(name)
    importlib.import_module(f"{__package__}.imported.survey").pristine.take()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # each rank would unregister all of torch's operators on its way out
    gc.freeze()  # the collector would otherwise touch, and so copy, every preloaded object in every rank
    gc.enable()
    ranks: dict[socket.socket, int] = {}
    killed: set[socket.socket] = set()
    leave_at = time.monotonic() + _UNUSED_LIFETIME
    while os.getppid() == caller and time.monotonic() < leave_at:
        readable = wait([requests, *ranks.keys() - killed], 0.01 if ranks else 0.5)
        if requests in readable:
            message, descriptors, _, _ = socket.recv_fds(requests, 1, 16)
            if not message:
                break
            leave_at, lifeline = float("inf"), socket.socket(fileno=descriptors[0])
            ranks[lifeline] = _fork(descriptors[1:], [requests, lifeline, *ranks])
            _send(lifeline, ranks[lifeline])
        for lifeline, pid in list(ranks.items()):
            if lifeline in readable:
                _kill(pid)
                killed.add(lifeline)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                _send(lifeline, os.waitstatus_to_exitcode(status))
                lifeline.close()
                killed.discard(lifeline)
                del ranks[lifeline]
    for pid in ranks.values():
        _kill(pid)
    os._exit(0)


def _fork(descriptors: list[int], not_theirs: list[socket.socket]) -> int:
    pid = os.fork()
    if pid:
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        os.setsid()  # a terminal's Ctrl-C then reaches the caller alone, and one signal ends a rank's children
        system.die_with_parent()
        for connection in not_theirs:
            connection.close()
        sys.modules[f"{__package__}.rank"].main(*descriptors)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _kill(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def _send(lifeline: socket.socket, number: int) -> None:
    with suppress(OSError):
        lifeline.sendall(NUMBER.pack(number))

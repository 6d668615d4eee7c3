"""The system calls that only Linux has, or that Windows lacks, with their fallbacks.

A run in the caller's own process needs none of them. This module imports only the standard library.
"""

import ctypes
import errno
import faulthandler
import mmap
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

IS_LINUX = sys.platform == "linux"
IS_POSIX = sys.platform != "win32"

CAN_START_RANKS = IS_LINUX and hasattr(os, "fork")
CAN_WATCH = IS_POSIX and hasattr(select, "poll") and hasattr(faulthandler, "register") and hasattr(signal, "SIGUSR2")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SHARED_MEMORY = "/dev/shm"

HANG_UP_SIGNAL: int = getattr(signal, "SIGHUP", 1)
USER_SIGNAL: int = getattr(signal, "SIGUSR1", 10)
DUMP_SIGNAL: int = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", 0)
"""The signal that asks a process for its stack. SIGUSR1 is left to SLURM's users."""
END_SIGNAL: int = DUMP_SIGNAL + 1 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGALRM", 0)
"""The signal that tells a watched process that it has hung."""

_PR_SET_PDEATHSIG = 1
_M_MMAP_THRESHOLD = -3
_SIOCGIFADDR = 0x8915


def core_count() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Files.


def scratch_file() -> IO[bytes]:
    """An unnamed file in memory. Unlike /dev/shm it has no size limit of its own."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("instep"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def path_of(descriptor: int) -> str:
    """A path that opens the file of `descriptor` again, even one that has no name, and even in another process."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def temporary_file() -> tuple[IO[bytes], str]:
    """A temporary file on disk, and its path. On Linux it is unlinked, so a killed process leaves nothing behind."""
    file = tempfile.TemporaryFile() if IS_LINUX else tempfile.NamedTemporaryFile()  # noqa: SIM115
    return file, path_of(file.fileno()) if IS_LINUX else file.name


def drop_pages(address: int, length: int) -> None:
    """Release the pages of `length` bytes at `address`. They must be mapped from a file that has their contents."""
    start, end = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE, (address + length) // mmap.PAGESIZE * mmap.PAGESIZE
    if IS_LINUX and start < end:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def reserve(descriptor: int, size: int) -> None:
    """Allocate `size` bytes for the file `descriptor`. A full disk is then an OSError now, and not a SIGBUS later."""
    if not hasattr(os, "posix_fallocate"):
        raise OSError(errno.ENOSYS, "this system cannot reserve space")
    os.posix_fallocate(descriptor, 0, size)


def lock(descriptor: int, shared: bool = False) -> None:
    """Lock the file `descriptor`, for this process alone or `shared`. BlockingIOError if another holds it."""
    if not IS_POSIX:
        raise OSError(errno.ENOSYS, "not supported on Windows")
    import fcntl

    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def always_append(descriptor: int) -> None:
    """Have each write to `descriptor` go to the file's end, so that it overwrites nothing of another process."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND)


def resource_limits() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """For each limit, such as "RLIMIT_NOFILE", the functions that read and set its soft and hard value."""
    if not IS_POSIX:
        return {}
    import resource

    limits = {name: getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    return {name: (partial(resource.getrlimit, own), partial(resource.setrlimit, own)) for name, own in limits.items()}


def same_memory(first: int, second: int, length: int) -> bool:
    """Whether `length` bytes are equal at the addresses `first` and `second`."""
    return not _libc().memcmp(ctypes.c_void_p(first), ctypes.c_void_p(second), ctypes.c_size_t(length))


def return_freed_memory() -> None:
    """Make glibc return large freed blocks to the system. Otherwise they stay as holes that later blocks don't fit."""
    if IS_LINUX and hasattr(_libc(), "mallopt"):
        _libc().mallopt(_M_MMAP_THRESHOLD, 1 << 20)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


# The network.


def interfaces() -> dict[str, str]:
    """The IPv4 address of each network interface that has one. Empty on another system."""
    found: dict[str, str] = {}
    if IS_LINUX:
        import fcntl

        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    found[name] = socket.inet_ntoa(
                        fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]
                    )
    return found


# Processes.


def after_fork(function: Callable[[], None]) -> None:
    """Call `function` in every child that is forked from now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that forked it ends."""
    if IS_LINUX:
        parent = os.getppid()
        _libc().prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def end_only_on_parents_sigterm() -> None:
    """Ignore SIGTERM from anyone but the parent."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    if IS_LINUX:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait, daemon=True).start()


def signal_thread(pid: int, thread: int, number: int) -> None:
    """Send the signal `number` to one `thread` of `pid`. A plain `kill` may reach one of gloo's, which has no stack."""
    if not (IS_LINUX and hasattr(_libc(), "tgkill")) or _libc().tgkill(pid, thread, number) != 0:
        os.kill(pid, number)


def process_status(pid: int | None) -> dict[str, str]:
    """What Linux says of the process `pid`, such as its "State". Empty if it is gone, or on another system."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def children_of(pid: int) -> list[int]:
    """The processes that `pid` has started."""
    processes = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [child for child in processes if process_status(child).get("PPid") == str(pid)]


def signal_name(number: int) -> str:
    """The name of the signal with this `number`, such as "SIGKILL". Most real-time signals have none."""
    return next((own.name for own in signal.Signals if own == number), f"signal {number}")

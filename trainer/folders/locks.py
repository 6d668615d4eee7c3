"""One writer for a folder. The lock is the kernel's, so it ends with its process, however that ends."""

import os
import socket
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from instep.strategies import system

from .atomic import FilePath

_held: set[int] = set()


class Busy(Exception):
    """A live process holds the lock. The message says which."""


@contextmanager
def locked(path: Path, patience: float = 0.1) -> Iterator[None]:
    """Hold the lock file `path`. Raises Busy if another holder has not let go within `patience` seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        _acquire(descriptor, path, time.monotonic() + patience)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int, path: Path, deadline: float) -> None:
    while True:
        try:
            return system.lock(descriptor)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise Busy(path.read_text() or "another process") from None
            time.sleep(0.02)
        except OSError as error:
            problem = f"{path} cannot be locked ({error.strerror}), so nothing keeps a second run out of its folder."
            return warnings.warn(problem, stacklevel=1)


def is_locked(path: Path) -> bool:
    """Whether a live process holds the lock file `path`."""
    with suppress(OSError), open(path, "rb") as file:
        try:
            system.lock(file.fileno(), shared=True)
        except BlockingIOError:
            return True
    return False


def _let_go() -> None:
    """Close the inherited locks in a forked child, which would otherwise keep them after its parent has ended."""
    while _held:
        os.close(_held.pop())


system.after_fork(_let_go)


def why_unwritable(folder: FilePath) -> str | None:
    """Try to write in `folder`, or where it would be made. Returns the system's reason if that fails."""
    path = Path(folder).absolute()
    try:
        with tempfile.TemporaryFile(dir=next(own for own in (path, *path.parents) if os.path.lexists(own))) as file:
            os.write(file.fileno(), b".")
    except OSError as error:
        return error.strerror
    return None

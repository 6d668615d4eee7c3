"""Keeps a run going when its output has nowhere to go: a closed pipe, a terminal that hung up, a closed stream."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_NO_READER = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)

_lock = threading.Lock()
_listeners: list[Callable[[str], None] | None] = []
"""An entry for each open `guarded_output`."""
_guards = ExitStack()


def fill_standard_descriptors() -> None:
    """Open those of the descriptors 0 to 2 that are closed. Otherwise the next file would take the place of one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def guarded_output(before_write: Callable[[str], None] | None = None) -> Iterator[None]:
    """In this context, output that has no reader is dropped without an error. `before_write` sees each text first."""
    with _lock:
        if not _listeners:
            fill_standard_descriptors()
            _guard("stdout")
            _guard("stderr")
        _listeners.append(before_write)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(before_write)
            if not _listeners:
                _guards.close()


def _guard(name: str) -> None:
    """Make `sys.<name>` survive a lost reader. It is patched, not replaced, since logging handlers hold on to it."""
    stream = getattr(sys, name)
    if stream is None or getattr(stream, "closed", False):
        _guards.callback(setattr, sys, name, stream)
        stream = _guards.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        setattr(sys, name, stream)
    attributes = getattr(stream, "__dict__", {})
    for method in ("write", "flush"):
        if method not in attributes and hasattr(stream, method):  # stdout and stderr may be one object
            attributes[method] = _tolerant(stream, getattr(stream, method))
            _guards.callback(attributes.pop, method, None)


def _tolerant(stream: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*text: str) -> Any:
        for listener in filter(None, _listeners if text else ()):
            listener(*text)
        try:
            return method(*text)
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            with suppress(OSError, AttributeError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            return sum(map(len, text))

    return call

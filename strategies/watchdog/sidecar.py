"""Watches a rank that has no supervisor: the caller's own process, or one that torchrun or SLURM started.

The watcher is a small process of its own (`watcher.py`), so it works while the rank holds the GIL.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO

from instep.strategies import system
from instep.strategies.errors import HangError

from .clock import Limits
from .heartbeat import Heartbeat, dump_stacks_on_request
from .watcher import WatchTarget

# The watcher's script. It imports only this package, by path, and the standard library, so no user file can shadow one.
_START = f"""
import sys, types
for name in ("instep", "instep.strategies"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = sys.argv[2:]
from {__package__}.watcher import main
main()
"""

_wakeup_descriptors: set[int] = set()


@contextmanager
def watched(heartbeat: Heartbeat, limits: Limits, target: WatchTarget) -> Iterator[None]:
    """Watch this thread until the context ends. A hang raises HangError in it, if Python gets to run."""
    if not system.CAN_WATCH:
        warnings.warn("The watchdog does not run on this system, so nothing reports or ends a hang.", stacklevel=1)
        yield
        return
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main:  # the process has other work, which must go on
        target = replace(target, may_kill=False, thread=threading.get_native_id())
    with ExitStack() as stack:
        board, verdict = (stack.enter_context(tempfile.TemporaryFile("a+b")).fileno() for _ in range(2))
        heartbeat.share(board)
        files = [board, dump_stacks_on_request(), verdict]
        signals = os.pipe()  # we keep its reading end too, so that a write cannot fail once the watcher is gone
        for descriptor in signals:
            stack.callback(os.close, descriptor)
        arguments = {"pid": os.getpid(), "limits": asdict(limits), "target": asdict(target), "files": files}
        command = [sys.executable, "-I", "-S", "-c", _START, json.dumps(arguments), Path(__file__).parents[1]]
        sockets = [] if target.meeting is None else target.meeting.descriptors
        watcher = stack.enter_context(
            subprocess.Popen(command, stdin=signals[0], stdout=subprocess.PIPE, pass_fds=files + sockets)  # type: ignore[arg-type]
        )
        for descriptor in sockets:  # so that the other watchers notice when this one ends
            os.close(descriptor)
        assert watcher.stdout is not None
        if in_main:
            _raise_on_signal(verdict, stack)
            if target.may_kill:
                _copy_signals_to(signals[1], stack)
        else:
            _raise_from_helper(watcher.stdout, verdict, stack)
        stack.callback(watcher.kill)
        yield
        if watcher.poll() is not None:
            warnings.warn(f"The watchdog ended before the run, with status {watcher.returncode}.", stacklevel=1)


def _read(verdict: int) -> str:
    return os.pread(verdict, 1 << 20, 0).decode()


def _raise_on_signal(verdict: int, stack: ExitStack) -> None:
    def end(*_: object) -> None:
        raise HangError(_read(verdict))

    previous = signal.signal(system.END_SIGNAL, end)
    stack.callback(signal.signal, system.END_SIGNAL, previous or signal.SIG_IGN)


def _raise_from_helper(line: IO[bytes], verdict: int, stack: ExitStack) -> None:
    """Raise HangError in this thread once `line` has data. A helper injects it: only the main thread gets signals."""
    thread = ctypes.c_ulong(threading.get_ident())

    def initialise(error: HangError, *arguments: object) -> None:
        HangError.__init__(error, *(arguments or [_read(verdict)]))

    def wait() -> None:
        if line.read(1):
            error = type("HangError", (HangError,), {"__init__": initialise, "__module__": HangError.__module__})
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))

    helper = threading.Thread(target=wait, name="instep-watchdog", daemon=True)
    helper.start()
    stack.callback(helper.join)


def _copy_signals_to(descriptor: int, stack: ExitStack) -> None:
    """Have Python's C handler write each signal's number to `descriptor`, which works even while the GIL is held."""
    os.set_blocking(descriptor, False)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False))
    _wakeup_descriptors.add(descriptor)
    stack.callback(_wakeup_descriptors.discard, descriptor)


def _keep_signals_to_yourself() -> None:
    """In a forked child, stop passing signals to the watcher. A Ctrl-C reaches it too, and would count twice."""
    if _wakeup_descriptors:
        signal.set_wakeup_fd(-1)


system.after_fork(_keep_signals_to_yourself)

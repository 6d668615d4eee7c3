"""The rank's side of the watchdog: a heartbeat in shared memory, and stack dumps on request."""

import faulthandler
import mmap
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from time import perf_counter

from instep.strategies.system import DUMP_SIGNAL


class Phase(IntEnum):
    """What a rank is doing. `hang_timeout` limits the phases before HOOKS, and `phase_timeout` the rest."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    LOGGING = 4
    HOOKS = 5
    STARTUP = 6
    COMPILING = 7
    CHECKPOINT = 8


PHASE_NAMES = (
    "loading a batch",
    "the forward pass",
    "the backward pass",
    "the optimiser step",
    "logging",
    "a hook",
    "start-up",
    "compiling",
    "a checkpoint",
)
BEAT, PHASE, STEP, WAITING, ON_DEVICE, SENT, UNWATCHED, STOP = range(8)
BOARD_BYTES = 64
RESPONSIVE = "Python still handles signals here.\n"
"""Written after a stack dump if the process's main thread is not stuck in C code."""

_stacks: int | None = None
_stacks_lock = threading.Lock()


def open_board(descriptor: int = -1) -> memoryview:
    """The numbers that a watcher reads, mapped from the file `descriptor` or else from private memory."""
    if descriptor >= 0:
        os.ftruncate(descriptor, BOARD_BYTES)
    return memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")


class Heartbeat:
    """Says which phase the rank is in, and adds up the seconds spent in each."""

    def __init__(self) -> None:
        self.board = open_board()
        self.phase: int = Phase.STARTUP
        self.since = perf_counter()
        self.seconds = [0.0] * len(PHASE_NAMES)
        self.waiting = _Waiting(self)
        self.waiting_for_device = _WaitingForDevice(self)
        self.enter(Phase.STARTUP)

    def share(self, descriptor: int) -> None:
        """Beat in the file `descriptor` from now on, where a watcher can see it."""
        self.board = open_board(descriptor)
        self.enter(self.phase)

    def enter(self, phase: int) -> int:
        """Beat, and switch to `phase`. Returns the phase that ends."""
        now, previous, board = perf_counter(), self.phase, self.board
        self.seconds[previous] += now - self.since
        self.phase, self.since = phase, now
        board[PHASE] = phase
        board[BEAT] += 1
        return previous

    def at_step(self, step: int) -> None:
        """Set the step that a report names for this rank."""
        self.board[STEP] = step

    def count_collective(self) -> None:
        """Count a collective queued on this rank's device. NCCL returns at once, even if no other rank joins."""
        self.board[SENT] += 1

    @contextmanager
    def during(self, phase: int) -> Iterator[None]:
        """Be in `phase` for this context."""
        previous = self.enter(phase)
        try:
            yield
        finally:
            self.enter(previous)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """A context in which no time limit runs."""
        self.board[UNWATCHED] += 1
        try:
            yield
        finally:
            self.board[UNWATCHED] -= 1
            self.enter(self.phase)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Heartbeat, ()


class _Waiting:
    """The context of a wait for other ranks. Its time counts towards no phase."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat, self.seconds, self.since = heartbeat, 0.0, 0.0

    def __enter__(self) -> None:
        if not self.heartbeat.board[WAITING]:
            self.since = perf_counter()
        self.heartbeat.board[WAITING] += 1

    def __exit__(self, *error: object) -> None:
        heartbeat = self.heartbeat
        heartbeat.board[WAITING] -= 1
        heartbeat.board[BEAT] += 1
        if not heartbeat.board[WAITING]:
            waited = perf_counter() - self.since
            self.seconds += waited
            heartbeat.seconds[heartbeat.phase] -= waited


class _WaitingForDevice:
    """The context of a read from the device, which may itself be waiting for other ranks."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat

    def __enter__(self) -> None:
        self.heartbeat.board[ON_DEVICE] += 1

    def __exit__(self, *error: object) -> None:
        self.heartbeat.board[ON_DEVICE] -= 1


def dump_stacks_on_request(descriptor: int | None = None) -> int:
    """Answer DUMP_SIGNAL with a stack, even while the GIL is held. Returns the file that the stacks go to.

    That is `descriptor`, or a new one. It lasts as long as the process and serves all its runs, so that no request can
    find the process without a handler, which would kill it. Forked loader workers inherit it.
    """
    global _stacks
    with _stacks_lock:
        is_first, in_main = _stacks is None, threading.current_thread() is threading.main_thread()
        if _stacks is None and descriptor is None:
            with tempfile.TemporaryFile("a+b") as file:
                descriptor = os.dup(file.fileno())
        _stacks = descriptor if _stacks is None else _stacks
        assert _stacks is not None
        if in_main and signal.getsignal(DUMP_SIGNAL) is not _dump_replicas:
            faulthandler.unregister(DUMP_SIGNAL)
            signal.signal(DUMP_SIGNAL, _dump_replicas)
            faulthandler.register(DUMP_SIGNAL, _stacks, all_threads=False, chain=True)
        elif is_first:
            faulthandler.register(DUMP_SIGNAL, _stacks, all_threads=False)
        return _stacks


def _dump_replicas(*_: object) -> None:
    """Write the replica threads' stacks, if Python can still run.

    faulthandler dumps only one thread, since walking the others can crash a busy process.
    """
    frames, text = sys._current_frames(), RESPONSIVE
    for thread in threading.enumerate():
        if thread.name.startswith("instep-replica") and thread.ident in frames:
            stack = reversed(traceback.extract_stack(frames[thread.ident]))
            text += f"Thread {thread.name}:\n"
            text += "".join(f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in stack)
    assert _stacks is not None
    os.write(_stacks, text.encode("ascii", "backslashreplace"))

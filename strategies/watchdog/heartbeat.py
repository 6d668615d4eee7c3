"""The rank's side of the watchdog: a heartbeat in shared memory, and stack dumps on request."""

import faulthandler
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from time import perf_counter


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
BEAT, PHASE, STEP, WAITING, UNWATCHED = range(5)
BOARD_BYTES = 64
DUMP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2  # SLURM users own SIGUSR1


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


@contextmanager
def dumping_stacks(descriptor: int) -> Iterator[None]:
    """Answer DUMP_SIGNAL with a stack, even while the GIL is held. Forked loader workers inherit this.

    faulthandler dumps one thread only, because walking the others can crash a busy process. Replica
    threads are added from Python, when it gets to run.
    """

    def dump_replicas(*_: object) -> None:
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread.name.startswith("instep-replica") and thread.ident in frames:
                stack = reversed(traceback.extract_stack(frames[thread.ident]))
                lines = [f'  File "{frame.filename}", line {frame.lineno} in {frame.name}\n' for frame in stack]
                os.write(descriptor, f"Thread {thread.name}:\n{''.join(lines)}".encode())

    in_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(DUMP_SIGNAL, dump_replicas) if in_main else None
    faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=False, chain=in_main)
    try:
        yield
    finally:
        faulthandler.unregister(DUMP_SIGNAL)
        if in_main:
            signal.signal(DUMP_SIGNAL, previous or signal.SIG_IGN)

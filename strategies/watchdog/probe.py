"""Looking at a rank from outside: its heartbeat, its process, and its stacks."""

import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from instep.strategies.system import DUMP_SIGNAL, children_of, process_status, signal_thread

from . import heartbeat
from .heartbeat import Phase

_ESCAPED = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")  # how faulthandler writes all but ASCII


class Contact(IntEnum):
    """Whether a rank's own watcher is in reach."""

    HEARD = 0
    SILENT = 1
    ENDED = 2


@dataclass
class RankStatus:
    """What a watcher saw of one rank at one moment."""

    rank: int
    beat: int = 0
    phase: int = Phase.STARTUP
    step: int = 0
    waiting: bool = False
    unwatched: bool = False
    stopped: bool = False
    stack: str | None = None  # only once the time is up
    on_device: bool = False  # it waits for its own device
    sent: int = 0  # how many collectives it has queued on its device
    host: str = ""
    contact: int = Contact.HEARD


class Probe:
    """Looks at the process `pid` of `rank`, through the files of its heartbeat (`board`) and its `stacks`."""

    def __init__(self, rank: int, board: int, stacks: int, pid: int | None = None) -> None:
        self.rank, self.board, self.stacks, self.pid = rank, heartbeat.open_board(board), stacks, pid
        self.thread: int | None = None
        """The thread that does the rank's work, if that is not the main one."""

    @property
    def step(self) -> int:
        """The step that the rank is at."""
        return self.board[heartbeat.STEP]

    def look(self) -> RankStatus:
        """The rank's status now. It does not disturb the rank."""
        board, status = self.board, process_status(self.pid)
        return RankStatus(
            self.rank,
            board[heartbeat.BEAT],
            board[heartbeat.PHASE] if board[heartbeat.BEAT] else Phase.STARTUP,
            self.step,
            bool(board[heartbeat.WAITING] or board[heartbeat.ON_DEVICE]),
            bool(board[heartbeat.UNWATCHED]) or status.get("State", "").startswith("t"),  # "t": held by a debugger
            status.get("State", "").startswith("T"),
            on_device=bool(board[heartbeat.ON_DEVICE]),
            sent=board[heartbeat.SENT],
        )

    def examine(self) -> RankStatus:
        """`look`, plus the stacks. Call it only once the time is up, since its signal cuts sleeps in C short."""
        seen = self.look()
        seen.stack = ""
        if self.pid is not None and seen.beat:
            seen.stack = self._dump(self.pid, self.thread)
            if seen.phase in (Phase.DATA, Phase.STARTUP):
                for child in children_of(self.pid):
                    if child != os.getpid() and _handles_dump(child) and (stack := self._dump(child)):
                        seen.stack += f"Loader worker, process {child}:\n{stack}"
        return seen

    def _dump(self, pid: int, thread: int | None = None) -> str:
        start = size = os.fstat(self.stacks).st_size
        with suppress(ProcessLookupError):
            signal_thread(pid, thread or pid, DUMP_SIGNAL)
            if process_status(pid).get("State", "").startswith("T"):
                os.kill(pid, signal.SIGCONT)  # a stopped process handles no signal
        for _ in range(20):
            time.sleep(0.05)
            previous, size = size, os.fstat(self.stacks).st_size
            if size == previous > start:
                break
        text = os.pread(self.stacks, size - start, start).decode(errors="replace")
        return _ESCAPED.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


def _handles_dump(pid: int) -> bool:
    """Whether `pid` has a handler for DUMP_SIGNAL. The signal would kill a process that has none."""
    return bool(int(process_status(pid).get("SigCgt", "0"), 16) >> (DUMP_SIGNAL - 1) & 1)

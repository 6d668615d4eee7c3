"""Watches a rank that has no supervisor: the caller's own process, or one that torchrun or SLURM started.

The watcher is a small process of its own, so it works while the rank holds the GIL. Watchers of one job
see each other's ranks through files in the run folder.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from instep.strategies.errors import HangError

from . import report
from .clock import Limits, StallClock
from .heartbeat import DUMP_SIGNAL, Heartbeat, dumping_stacks
from .probe import Probe, RankStatus, signal_main_thread

_END_SIGNAL = DUMP_SIGNAL + 1 if hasattr(signal, "SIGRTMIN") else signal.SIGALRM
_TICK = 0.25


@dataclass(frozen=True)
class WatchTarget:
    """The rank that a sidecar watches, and where it reports."""

    folder: str
    rank: int = 0
    ranks: int = 1
    meeting: str | None = None  # the folder through which the job's watchers meet
    accelerated: bool = False
    may_kill: bool = True


@contextmanager
def watched(heartbeat: Heartbeat, limits: Limits, target: WatchTarget) -> Iterator[None]:
    """Watch this process until the context ends. A hang raises HangError in it, if Python gets to run."""
    with ExitStack() as stack:
        board, stacks, verdict = (stack.enter_context(tempfile.TemporaryFile("a+b")).fileno() for _ in range(3))
        heartbeat.share(board)
        stack.enter_context(dumping_stacks(stacks))
        arguments = {"limits": asdict(limits), "target": asdict(target), "files": [board, stacks, verdict]}
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import main; main()"
        watcher = subprocess.Popen(
            [sys.executable, "-I", "-c", code, json.dumps(arguments), str(os.getpid())],
            stdin=subprocess.PIPE,
            pass_fds=(board, stacks, verdict),
        )
        assert watcher.stdin is not None
        stack.callback(watcher.stdin.close)
        if threading.current_thread() is threading.main_thread():

            def end(*_: object) -> None:
                raise HangError(os.pread(verdict, 1 << 20, 0).decode())

            stack.callback(signal.signal, _END_SIGNAL, signal.signal(_END_SIGNAL, end))
            if target.may_kill:  # Python's C handler writes each signal's number here, GIL or no GIL
                os.set_blocking(watcher.stdin.fileno(), False)
                previous = signal.set_wakeup_fd(watcher.stdin.fileno(), warn_on_full_buffer=False)
                stack.callback(signal.set_wakeup_fd, previous)
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        yield
        if target.meeting is not None:
            watcher.kill()
            watcher.wait()
            with suppress(OSError):
                Path(target.meeting, f"{target.rank}.json").unlink(missing_ok=True)
                os.rmdir(target.meeting)


def main() -> None:
    """The watcher's process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    arguments = json.loads(sys.argv[1])
    _Watcher(
        int(sys.argv[2]), Limits(**arguments["limits"]), WatchTarget(**arguments["target"]), *arguments["files"]
    ).run()


class _Watcher:
    """Looks at one rank four times a second, and reports or ends it when the job hangs."""

    def __init__(self, pid: int, limits: Limits, target: WatchTarget, board: int, stacks: int, verdict: int) -> None:
        self.pid, self.target, self.verdict = pid, target, verdict
        self.probe = Probe(target.rank, board, stacks, pid)
        self.clock = StallClock(limits, target.ranks)
        self.interrupts = 0
        self.reported: int | None = None

    def run(self) -> None:
        previous = RankStatus(self.target.rank)
        while self._pause(_TICK):
            own = self.probe.look()
            self._publish(own)
            seen = self._everyone(own) if own.beat == previous.beat else [own]
            previous = own
            self.clock.tick(seen)
            if self.clock.notice_due() and not own.waiting:
                print(report.notice(seen, self.clock), file=sys.stderr, flush=True)
            if (self.clock.expired or any(rank.stack is not None for rank in seen)) and self.reported != own.beat:
                self._conclude()

    def _pause(self, seconds: float) -> bool:
        """False once the watched process is gone. Kills it if two Ctrl-Cs have not ended it."""
        if select.select([sys.stdin], [], [], seconds)[0]:
            signals = os.read(sys.stdin.fileno(), 256)
            if not signals:
                return False
            self.interrupts += signals.count(signal.SIGINT)
            if self.interrupts >= 2:
                self._kill_after(1.0)
        return os.getppid() == self.pid

    def _conclude(self) -> None:
        own = self.probe.examine()
        self._publish(own)
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and any(rank.stack is None for rank in self._everyone(own)):
            time.sleep(0.1)
        seen = self._everyone(own)
        if report.in_debugger(seen):
            self.clock.restart()
            time.sleep(1)  # until the other watchers have read this one's stack
            return
        self.reported = own.beat
        text = report.diagnose(seen, self.clock, self.target.folder, self.target.accelerated)
        print(f"instep: {text}", file=sys.stderr, flush=True)
        if self.clock.limits.fatal:
            os.write(self.verdict, text.encode())
            time.sleep(1 if self.target.meeting else 0)  # torchrun ends the others as soon as one rank ends
            signal_main_thread(self.pid, _END_SIGNAL)
            if self.target.may_kill:
                self._kill_after(5.0)

    def _kill_after(self, seconds: float) -> None:
        time.sleep(seconds)  # a process that does leave `watched` ends this one first
        if os.getppid() == self.pid:
            os.kill(self.pid, signal.SIGKILL)

    def _publish(self, own: RankStatus) -> None:
        if self.target.meeting is not None:
            path = Path(self.target.meeting, f"{own.rank}.json")
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_suffix(".new").write_text(json.dumps(asdict(own)))
                path.with_suffix(".new").replace(path)

    def _everyone(self, own: RankStatus) -> list[RankStatus]:
        seen = {own.rank: own}
        for path in Path(self.target.meeting).glob("*.json") if self.target.meeting else ():
            with suppress(OSError, ValueError):
                seen.setdefault(int(path.stem), RankStatus(**json.loads(path.read_text())))
        return [seen[rank] for rank in sorted(seen)]

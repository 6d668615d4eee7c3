"""Watches a rank that has no supervisor: the caller's own process, or one that torchrun or SLURM started.

The watcher is a small process of its own, so it works while the rank holds the GIL. Watchers of one job
see each other's ranks through files in the run folder.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

from instep.strategies import system
from instep.strategies.errors import HangError

from . import report
from .clock import Limits, StallClock
from .heartbeat import RESPONSIVE, Heartbeat, dump_stacks_on_request
from .probe import Probe, RankStatus

_TICK = 0.25
# It imports this package by its place, and else only the standard library, so no file of the user's can get in its way.
_START = f"""
import sys, types
for name in ("instep", "instep.strategies"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = sys.argv[2:]
from {__name__} import main
main()
"""

_wakeup_descriptors: set[int] = set()


@dataclass(frozen=True)
class WatchTarget:
    """The rank that a sidecar watches, and where it reports."""

    folder: str
    rank: int = 0
    ranks: int = 1
    meeting: str | None = None  # the folder through which the job's watchers meet
    accelerated: bool = False
    may_kill: bool = True
    thread: int | None = None  # that of the run, if it is not the main thread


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
        watcher = stack.enter_context(
            subprocess.Popen(command, stdin=signals[0], stdout=subprocess.PIPE, pass_fds=files)  # type: ignore[arg-type]
        )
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
        if target.meeting is not None:
            watcher.kill()
            watcher.wait()
            with suppress(OSError):
                Path(target.meeting, f"{target.rank}.json").unlink(missing_ok=True)
                os.rmdir(target.meeting)


def _read(verdict: int) -> str:
    return os.pread(verdict, 1 << 20, 0).decode()


def _raise_on_signal(verdict: int, stack: ExitStack) -> None:
    def end(*_: object) -> None:
        raise HangError(_read(verdict))

    previous = signal.signal(system.END_SIGNAL, end)
    stack.callback(signal.signal, system.END_SIGNAL, previous or signal.SIG_IGN)


def _raise_from_helper(line: IO[bytes], verdict: int, stack: ExitStack) -> None:
    """Only the main thread handles signals. Another can be handed an exception's class, once `line` says so."""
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
    """Python's C handler writes each signal's number to `descriptor`, GIL or no GIL."""
    os.set_blocking(descriptor, False)
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False))
    _wakeup_descriptors.add(descriptor)
    stack.callback(_wakeup_descriptors.discard, descriptor)


def _keep_signals_to_yourself() -> None:
    """In a forked child. A terminal's Ctrl-C reaches it too, and would count as the user's second."""
    if _wakeup_descriptors:
        signal.set_wakeup_fd(-1)


system.after_fork(_keep_signals_to_yourself)


def main() -> None:
    """The watcher's process."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    given = json.loads(sys.argv[1])
    _Watcher(given["pid"], Limits(**given["limits"]), WatchTarget(**given["target"]), *given["files"]).run()


def _say(text: str) -> None:
    with suppress(OSError):  # nobody may be reading
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


class _Watcher:
    """Looks at one rank four times a second, and reports or ends it when the job hangs."""

    def __init__(self, pid: int, limits: Limits, target: WatchTarget, board: int, stacks: int, verdict: int) -> None:
        self.pid, self.target, self.verdict = pid, target, verdict
        self.probe = Probe(target.rank, board, stacks, pid)
        self.probe.thread = target.thread
        self.clock = StallClock(limits, target.ranks)
        self.signals = select.poll()
        self.signals.register(sys.stdin, select.POLLIN)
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
            if self.clock.notice_due() and (not own.waiting or (own.on_device and all(r.waiting for r in seen))):
                _say(report.notice(seen, self.clock))
            if (self.clock.expired or any(rank.stack is not None for rank in seen)) and self.reported != own.beat:
                self._conclude()

    def _pause(self, seconds: float) -> bool:
        """False once the watched process is gone. Kills it if it cannot answer a second Ctrl-C."""
        if self.signals.poll(1000 * seconds):
            signals = os.read(sys.stdin.fileno(), 256)
            if not signals:
                return False
            self.interrupts += signals.count(signal.SIGINT)
            if self.interrupts >= 2:
                self.interrupts = 1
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
        _say(f"instep: {text}")
        if self.clock.limits.fatal:
            os.write(self.verdict, text.encode(errors="backslashreplace"))
            time.sleep(1 if self.target.meeting else 0)  # torchrun ends the others as soon as one rank ends
            if self.target.thread is None:
                system.signal_thread(self.pid, self.pid, system.END_SIGNAL)
            else:
                os.write(1, b"!")
            if self.target.may_kill:
                self._kill_after(5.0)

    def _kill_after(self, seconds: float) -> None:
        """A lone process in which Python runs has had its exception, and may be cleaning up or in a debugger."""
        time.sleep(seconds)  # a process that does leave `watched` ends this one first
        spared = self.target.ranks == 1 and RESPONSIVE in (self.probe.examine().stack or "")
        if os.getppid() == self.pid and not spared:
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

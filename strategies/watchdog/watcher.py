"""The process that watches one rank from outside. `sidecar.py` starts it.

Rank 0's watcher decides whether the job hangs, as does one that has lost its parent. The others pass on what they see.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass, replace

from instep.strategies import system

from . import report
from .clock import Limits, StallClock
from .heartbeat import RESPONSIVE
from .probe import Contact, Probe, RankStatus
from .relay import Meeting, Order, Relay

_TICK = 0.25
_SECONDS_FOR_STACKS = 5.0


@dataclass(frozen=True)
class WatchTarget:
    """The rank that a watcher looks at, and where it reports."""

    folder: str
    rank: int = 0
    ranks: int = 1
    meeting: Meeting | None = None
    accelerated: bool = False
    may_kill: bool = True
    thread: int | None = None  # the thread of the run, if it is not the main thread


def main() -> None:
    """The watcher's process."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    given = json.loads(sys.argv[1])
    target, (board, stacks, verdict) = WatchTarget(**given["target"]), given["files"]
    if meeting := given["target"]["meeting"]:
        target = replace(target, meeting=Meeting(**meeting))
    probe = Probe(target.rank, board, stacks, given["pid"])
    _OfParent(probe, Limits(**given["limits"]), target, verdict).run()


def _say(text: str) -> None:
    report.within_seconds(os.write, 2, f"{text}\n".encode(errors="backslashreplace"))


class Watcher:
    """Looks through `probe` four times a second, and reports when the job of `target` has stood still for `limits`."""

    def __init__(self, probe: Probe, limits: Limits, target: WatchTarget) -> None:
        self.probe, self.target, self.relay = probe, target, Relay(target.meeting)
        self.probe.thread = target.thread
        self.clock = StallClock(limits, target.ranks)
        self.host = socket.gethostname() if target.meeting else ""
        self._examined: RankStatus | None = None
        self._reported: int | None = None

    def run(self) -> None:
        """Watch until `pause` returns False."""
        while self.pause(_TICK):
            if (order := self.relay.hear_parent()) is None:
                self._check_progress()
            else:
                self._follow(order)

    def pause(self, seconds: float) -> bool:
        """Wait for so many `seconds`. False once the rank is gone."""
        raise NotImplementedError

    def end(self, verdict: str) -> None:
        """End the rank, because of the hang that `verdict` describes."""
        raise NotImplementedError

    def _pass_on(self, order: Order) -> list[RankStatus]:
        """Give `order` to the children, and report upwards. Returns this rank and those below it."""
        self.relay.tell_children(order)
        self._examined = (self._examined or self.probe.examine()) if order.examine else None
        seen = [replace(self._examined or self.probe.look(), host=self.host), *self.relay.hear_children()]
        self.relay.tell_parent(seen)
        return seen

    def _follow(self, order: Order) -> None:
        seen = self._pass_on(replace(order, examine=False) if order.verdict else order)
        self.clock.restart()
        if order.verdict and self._reported is None:
            self._reported = seen[0].beat
            if self.relay.leads_a_machine:  # each machine's output may go to a file of its own
                _say(f"instep: {report.headline(order.verdict)}")
            self.end(order.verdict)

    def _everyone(self, examine: bool = False) -> list[RankStatus]:
        seen = self._pass_on(Order(self.clock.phase, self.probe.step, examine=examine))
        return sorted([*seen, *self.relay.lost_parent()], key=lambda own: own.rank)

    def _check_progress(self) -> None:
        seen = self._everyone()
        self.clock.tick(seen)
        if self.clock.notice_due():
            _say(report.notice(seen, self.clock))
        if self.clock.expired and self._reported != (beats := sum(own.beat for own in seen)):
            self._conclude(beats)

    def _conclude(self, beats: int) -> None:
        seen, deadline = self._everyone(examine=True), time.monotonic() + _SECONDS_FOR_STACKS
        while time.monotonic() < deadline and any(own.stack is None and own.contact == Contact.HEARD for own in seen):
            time.sleep(0.1)
            seen = self._everyone(examine=True)
        if report.in_debugger(seen):
            self.clock.restart()
            return
        self._reported = beats
        text = report.diagnose(seen, self.clock, self.target.folder, self.target.accelerated)
        _say(f"instep: {text}")
        if self.clock.limits.fatal:
            self.relay.tell_children(Order(verdict=text))
            self.end(text)


class _OfParent(Watcher):
    """Watches this process's parent, which reads the report of a hang from the file `verdict`."""

    def __init__(self, probe: Probe, limits: Limits, target: WatchTarget, verdict: int) -> None:
        super().__init__(probe, limits, target)
        assert probe.pid is not None
        self._pid, self._verdict, self._interrupts = probe.pid, verdict, 0
        self._signals = select.poll()
        self._signals.register(sys.stdin, select.POLLIN)

    def pause(self, seconds: float) -> bool:
        """Wait for `seconds`, and kill a parent that cannot answer a second Ctrl-C. False once it is gone."""
        if self._signals.poll(1000 * seconds):
            signals = os.read(sys.stdin.fileno(), 256)
            if not signals:
                return False
            self._interrupts += signals.count(signal.SIGINT)
            if self._interrupts >= 2:
                self._interrupts = 1
                self._kill_after(1.0)
        return os.getppid() == self._pid

    def end(self, verdict: str) -> None:
        os.write(self._verdict, verdict.encode(errors="backslashreplace"))
        time.sleep(1 if self.target.meeting else 0)  # torchrun ends the others as soon as one rank ends
        if self.target.thread is None:
            system.signal_thread(self._pid, self._pid, system.END_SIGNAL)
        else:
            os.write(1, b"!")
        if self.target.may_kill:
            self._kill_after(5.0)

    def _kill_after(self, seconds: float) -> None:
        """Kill the parent after `seconds`, unless it is the only rank and Python still runs in it.

        Such a process has had its exception, and may be cleaning up or in a debugger.
        """
        time.sleep(seconds)  # a process that does leave `watched` ends this one first
        spared = self.target.ranks == 1 and RESPONSIVE in (self.probe.examine().stack or "")
        if os.getppid() == self._pid and not spared:
            os.kill(self._pid, signal.SIGKILL)

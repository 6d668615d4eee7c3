"""The caller's side of a launch: it stays outside the group, relays output, and watches the ranks."""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from instep.strategies.errors import HangError, RankDiedError
from instep.strategies.system import scratch_file
from instep.strategies.watchdog import report
from instep.strategies.watchdog.clock import StallClock

from .fork_server import server
from .inherit import ProcessSettings, warn_of_edits
from .job import Job, Supervision
from .rank import RankSpec
from .rank_handle import RankHandle
from .shipment import Shipment
from .transport import Payload
from .way_back import receive

T = TypeVar("T")

_TICK = 0.1


def supervise(job: Job[T], devices: list[list[torch.device]], supervision: Supervision, backend: str | None) -> list[T]:
    """Run `job` in a new rank for each entry of `devices`. With no `backend` they form no group."""
    server.start()
    with ExitStack() as stack:
        bulk, store = (stack.enter_context(scratch_file()).fileno() for _ in range(2))

        def fork_ranks() -> _Supervisor:
            supervisor = _Supervisor(supervision, accelerated=devices[0][0].type != "cpu")
            stack.callback(supervisor.end_all)
            for number in range(len(devices)):
                supervisor.add(RankHandle(number, bulk, store))
            return supervisor

        supervisor = fork_ranks()  # they start up while the job is packed
        shipment = Shipment(job, supervision.belongings(), bulk, supervision.folder)
        warn_of_edits(shipment.classes)
        # Packing runs the user's `__getstate__`, which may change the environment, as that of WandbLogger does.
        settings = ProcessSettings(len(devices), devices[0][0].type)
        if server.is_outdated():
            supervisor = fork_ranks()  # the old ranks end with the old server
        supervision.stop.on_first = _announce_stop
        for rank, own in zip(supervisor.ranks, devices, strict=True):
            spec = RankSpec(
                rank=rank.number,
                size=len(devices),
                devices=own,
                backend=backend,
                timeout=supervision.limits.collective_timeout(on_a_cluster=False),
                folder=supervision.folder,
                stop_signals=supervision.stop.caught,
                job=shipment.payload,
                on_terminal=rank.number == 0 and getattr(sys.stdout, "isatty", bool)(),
            )
            rank.begin(settings, spec)
        return supervisor.run(shipment)


def _announce_stop(number: int) -> None:
    if number == signal.SIGINT:
        with suppress(OSError):
            os.write(2, b"instep: stopping at the next step boundary. Press Ctrl-C again to end it now.\n")


class _Supervisor:
    """Reads from all ranks until they have finished, one has failed, or the watchdog's time is up."""

    def __init__(self, supervision: Supervision, accelerated: bool) -> None:
        self.supervision, self.accelerated = supervision, accelerated
        self.ranks: list[RankHandle] = []
        self.readers: dict[int, Callable[[], bool]] = {}
        self.warned: set[object] = set()

    def add(self, rank: RankHandle) -> None:
        self.ranks.append(rank)
        self.readers |= {relay.descriptor: relay.read for relay in rank.relays}
        self.readers[rank.messages.fileno()] = lambda: self._read_messages(rank)
        self.readers[rank.lifeline.fileno()] = rank.read_lifeline

    def run(self, shipment: Shipment) -> list[Any]:
        clock, ticked = StallClock(self.supervision.limits, len(self.ranks)), 0.0
        while not all(rank.ended and rank.result for rank in self.ranks):
            self._share_stop()
            self._read(_TICK)
            if self._failed():
                deadline = time.monotonic() + 0.15  # messages that are under way may tell another story
                while time.monotonic() < deadline:
                    self._read(0.02)
                if self._failed():
                    raise self._failure(shipment)
            if time.monotonic() - ticked >= _TICK:
                ticked = time.monotonic()
                self._watch(clock)
        first = self.ranks[0]
        if first.changes is not None:
            receive(first.changes, first.result_bulk, shipment.objects, shipment.graph, shipment.belongings)
        return [rank.unpack(rank.result, shipment) for rank in self.ranks]

    def _share_stop(self) -> None:
        """Spread a stop signal among the caller and all ranks, so that it counts even if the rank that got it ends."""
        stop = self.supervision.stop
        for rank in self.ranks:
            stop.note(rank.stop.signal)
            rank.stop.note(stop.signal)

    def _read(self, seconds: float) -> bool:
        poll = select.poll()
        for descriptor in self.readers:
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(1000 * seconds))
        for descriptor in [descriptor for descriptor in self.readers if descriptor in ready]:
            if not self.readers[descriptor]():
                del self.readers[descriptor]
        if not ready:
            for rank in self.ranks:
                for relay in rank.relays:
                    relay.flush()
        return bool(ready)

    def _read_messages(self, rank: RankHandle) -> bool:
        messages = rank.read_messages()
        for kind, content in messages or ():
            if kind == "event":
                self.supervision.on_event(content)
            elif kind == "log":
                content.log()
            elif kind == "warning":
                if content not in self.warned:
                    self.warned.add(content)
                    content.warn(rank.number)
            elif kind == "files":
                rank.hold(content)
            else:
                if isinstance(content, Payload):
                    content.files = [rank.opened[path] for path in content.files]
                setattr(rank, kind, content)
        return messages is not None

    def _failed(self) -> bool:
        return any(rank.error or (rank.ended and rank.result is None) for rank in self.ranks)

    def _failure(self, shipment: Shipment) -> BaseException:
        """The error to raise for a failed job. A rank's death comes first, since it causes the other ranks' errors."""
        for rank in self.ranks:
            if rank.ended and rank.error is None and (rank.result is None or rank.exit_code):
                return RankDiedError(rank.describe_exit())
        rank = next(rank for rank in self.ranks if rank.error)
        assert rank.error is not None
        error: BaseException = rank.unpack(rank.error[0], shipment)
        error.add_note(f"Raised in rank {rank.number}:\n{rank.error[1].rstrip()}")
        return error

    def _watch(self, clock: StallClock) -> None:
        seen = [rank.probe.look() for rank in self.ranks if not rank.ended]
        if not seen:
            return
        clock.tick(seen)
        if clock.notice_due():
            print(report.notice(seen, clock), file=sys.stderr, flush=True)
        if clock.expired:
            seen = [rank.probe.examine() for rank in self.ranks if not rank.ended]
            if not report.in_debugger(seen):
                raise HangError(report.diagnose(seen, clock, self.supervision.folder, self.accelerated))
            clock.restart()

    def end_all(self) -> None:
        self._share_stop()
        for rank in self.ranks:
            self.readers.pop(rank.messages.fileno(), None)  # follow-on errors are not shown
            with suppress(OSError):
                rank.lifeline.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + 5
        while any(not rank.ended and rank.probe.pid for rank in self.ranks) and time.monotonic() < deadline:
            self._read(0.02)
        while self._read(0) and time.monotonic() < deadline:
            pass
        for rank in self.ranks:
            rank.close()

"""The caller's side of a launch: it stays outside the group, relays output, and watches the ranks."""

import codecs
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from instep.strategies.errors import OUT_OF_MEMORY, SEE_PLAN, HangError, RankDiedError
from instep.strategies.system import path_of, scratch_file, signal_name
from instep.strategies.watchdog import report
from instep.strategies.watchdog.clock import StallClock
from instep.strategies.watchdog.heartbeat import STOP
from instep.strategies.watchdog.probe import Probe

from .fork_server import NUMBER, server
from .inherit import ProcessSettings, warn_of_edits
from .job import Job, Supervision
from .rank import RankSpec
from .shipment import Shipment
from .signals import StopRequest
from .transport import Payload, Unpacker
from .way_back import receive

T = TypeVar("T")

_TICK = 0.1
_NO_MORE = object()


def supervise(job: Job[T], devices: list[list[torch.device]], supervision: Supervision, backend: str | None) -> list[T]:
    """Run `job` in a new rank for each entry of `devices`. With no `backend` they form no group."""
    server.start()
    with ExitStack() as stack:
        bulk, store = (stack.enter_context(scratch_file()).fileno() for _ in range(2))
        settings = ProcessSettings(len(devices), devices[0][0].type)
        supervisor = _Supervisor(supervision, accelerated=devices[0][0].type != "cpu")
        stack.callback(supervisor.end_all)
        for number in range(len(devices)):  # they start up while the job is packed
            supervisor.add(_Rank(number, settings, bulk, store))
        shipment = Shipment(job, supervision.belongings(), bulk, supervision.folder)
        warn_of_edits(shipment.classes)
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
            rank.send(spec)
        return supervisor.run(shipment)


def _announce_stop(number: int) -> None:
    if number == signal.SIGINT:
        with suppress(OSError):
            os.write(2, b"instep: stopping at the next step boundary. Press Ctrl-C again to end it now.\n")


class _Relay:
    """Copies one of a rank's streams to ours, so that it also shows in a notebook. Lines stay whole."""

    def __init__(self, stream: str, rank: int) -> None:
        self.descriptor, self.theirs = os.pipe()
        self.stream, self.prefix, self.partial = stream, f"[rank {rank}] " if rank else "", ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.at_start = True

    def read(self) -> bool:
        data = os.read(self.descriptor, 1 << 16)
        text = self.partial + self.decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1  # a progress bar ends no line
        self.partial = text[end:]
        self._write(text[:end])
        return bool(data)

    def flush(self) -> None:
        self._write(self.partial)  # such as a debugger's prompt
        self.partial = ""

    def _write(self, text: str) -> None:
        for line in text.splitlines(keepends=True):
            print(self.prefix * self.at_start + line, end="", file=getattr(sys, self.stream), flush=True)
            self.at_start = line.endswith("\n")


class _Rank:
    """The supervisor's end of one rank: its files and pipes, and what it has reported."""

    def __init__(self, number: int, settings: ProcessSettings, job_bulk: int, store: int) -> None:
        self.number = number
        self.files = [scratch_file(), tempfile.TemporaryFile("a+b"), scratch_file()]  # noqa: SIM115
        board, stacks, self.result_bulk = (file.fileno() for file in self.files)
        self.probe = Probe(number, board, stacks)
        self.stop = StopRequest(self.probe.board[STOP:])
        self.relays = [_Relay(stream, number) for stream in ("stdout", "stderr")]
        self.messages, theirs = Pipe()
        outputs = [relay.theirs for relay in self.relays]
        with theirs:
            self.lifeline = server.fork([theirs.fileno(), *outputs, board, stacks, job_bulk, self.result_bulk, store])
        for descriptor in outputs:
            os.close(descriptor)
        self.outbox: SimpleQueue[object] = SimpleQueue()
        self.send(settings)
        self.sender = threading.Thread(target=self._empty_outbox, daemon=True)
        self.sender.start()
        self.received = bytearray()
        self.opened: dict[str, str] = {}
        """For each of the rank's files that its results refer to, the supervisor's own path to that file."""
        self.result: Payload | None = None
        self.changes: Payload | None = None
        self.error: tuple[Payload, str] | None = None
        self.ended = False
        self.exit_code: int | None = None

    def send(self, message: object) -> None:
        """Send `message` from a thread, because the rank may not exist yet."""
        self.outbox.put(message)

    def _empty_outbox(self) -> None:
        with suppress(OSError):
            while (message := self.outbox.get()) is not _NO_MORE:
                self.messages.send(message)

    def hold(self, paths: list[str]) -> None:
        """Open the rank's files at `paths`, and tell it so."""
        for path in set(paths):
            self.files.append(open(path, "rb"))  # noqa: SIM115
            self.opened[path] = path_of(self.files[-1].fileno())
        self.send(None)

    def read_messages(self) -> list[tuple[str, Any]] | None:
        """The complete messages so far, or None at EOF. It never waits for the rest of one: the rank may be stuck."""
        try:
            data = os.read(self.messages.fileno(), 1 << 20)
        except OSError:
            data = b""
        self.received += data
        received, whole = self.received, []
        while len(received) >= NUMBER.size and len(received) >= (end := NUMBER.size + NUMBER.unpack_from(received)[0]):
            whole.append(pickle.loads(received[NUMBER.size : end]))
            del received[:end]
        return whole if data else None

    def read_lifeline(self) -> bool:
        try:
            data = self.lifeline.recv(NUMBER.size, socket.MSG_WAITALL)
        except OSError:
            data = b""
        if data and self.probe.pid is None:
            self.probe.pid = NUMBER.unpack(data)[0]
        else:
            self.ended, self.exit_code = True, NUMBER.unpack(data)[0] if data else None
        return not self.ended

    def unpack(self, payload: Payload | None, shipment: Shipment) -> Any:
        """The value in a `payload` that the rank has sent in answer to `shipment`."""
        assert payload is not None
        return Unpacker(payload, self.result_bulk, shipment.local_classes).load()

    def describe_exit(self) -> str:
        step, code = self.probe.look().step, self.exit_code
        if code is None:
            return f"The process that starts the ranks ended, and rank {self.number} with it. See the output above."
        if code >= 0:
            return f"Rank {self.number} exited with status {code} at step {step}, without an exception."
        hint = (OUT_OF_MEMORY + SEE_PLAN) * (code == -signal.SIGKILL)
        return f"Rank {self.number} was killed by {signal_name(-code)} at step {step}.{hint}"

    def close(self) -> None:
        for relay in self.relays:
            relay.flush()
            os.close(relay.descriptor)
        self.send(_NO_MORE)
        self.sender.join(1)
        self.lifeline.close()
        self.messages.close()
        for file in self.files:
            file.close()


class _Supervisor:
    """Reads from all ranks until they have finished, one has failed, or the watchdog's time is up."""

    def __init__(self, supervision: Supervision, accelerated: bool) -> None:
        self.supervision, self.accelerated = supervision, accelerated
        self.ranks: list[_Rank] = []
        self.readers: dict[int, Callable[[], bool]] = {}
        self.warned: set[object] = set()

    def add(self, rank: _Rank) -> None:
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

    def _read_messages(self, rank: _Rank) -> bool:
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

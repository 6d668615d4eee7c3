"""In the caller: the pipes, files and reports of one rank that instep has started."""

import codecs
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from instep.strategies.errors import OUT_OF_MEMORY, SEE_PLAN
from instep.strategies.system import path_of, scratch_file, signal_name
from instep.strategies.watchdog.heartbeat import STOP
from instep.strategies.watchdog.probe import Probe

from .fork_server import NUMBER, server
from .inherit import ProcessSettings
from .rank import RankSpec
from .shipment import Shipment
from .signals import StopRequest
from .transport import Payload, Unpacker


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


class RankHandle:
    """The supervisor's end of one rank: its files and pipes, and what it has reported.

    Args:
        number: The rank, which the constructor asks the fork server for.
        job_bulk: The descriptor of the file that is to hold the job's large data.
        store: The descriptor of the file through which the ranks find each other.
    """

    def __init__(self, number: int, job_bulk: int, store: int) -> None:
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
        self.sender: threading.Thread | None = None
        self.received = bytearray()
        self.opened: dict[str, str] = {}
        """For each of the rank's files that its results refer to, the supervisor's own path to that file."""
        self.result: Payload | None = None
        self.changes: Payload | None = None
        self.error: tuple[Payload, str] | None = None
        self.ended = False
        self.exit_code: int | None = None

    def begin(self, settings: ProcessSettings, spec: RankSpec) -> None:
        """Send the rank its `settings` and `spec`. A thread does that, because the rank may not exist yet."""
        sender = threading.Thread(target=self._send, args=[settings, spec], daemon=True)
        sender.start()
        self.sender = sender

    def _send(self, *messages: object) -> None:
        with suppress(OSError):
            for message in messages:
                self.messages.send(message)

    def hold(self, paths: list[str]) -> None:
        """Open the rank's files at `paths`, and tell it so."""
        for path in set(paths):
            self.files.append(open(path, "rb"))  # noqa: SIM115
            self.opened[path] = path_of(self.files[-1].fileno())
        self._send(None)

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
        if self.sender is not None:
            self.sender.join(1)
        self.lifeline.close()
        self.messages.close()
        for file in self.files:
            file.close()

"""How a job's watchers hear of each other: in a tree of TCP connections, and never through a file system.

A rank's watcher reports to that of its machine's first rank, and that one to rank 0's. A watcher never waits.
"""

import json
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from .heartbeat import Phase
from .probe import Contact, RankStatus

SILENCE = 2.0
"""After so many seconds without a message, a watcher counts as out of reach."""
_BACKLOG_BYTES = 1 << 16
_GREETING_BYTES = 256
_SECONDS_TO_CONNECT = 10.0


@dataclass(frozen=True)
class Meeting:
    """A watcher's place in the tree of connections."""

    token: str
    """A secret that only the job's ranks know. A connection that does not begin with it is closed."""
    listener: int | None = None
    """The descriptor of a listening socket, if this watcher has children."""
    connection: int | None = None
    """The descriptor of the connection to the `parent`, if there is one."""
    parent: int = 0
    parent_host: str = ""
    """The name of the `parent`'s machine. It is known from the start, since contact may be lost before any order."""

    @property
    def descriptors(self) -> list[int]:
        """The socket descriptors that this watcher has."""
        return [own for own in (self.listener, self.connection) if own is not None]


def connect(address: tuple[str, int], token: str, rank: int) -> int:
    """Connect to the watcher at `address`, and send it the `token` and this `rank`. Returns the descriptor.

    The rank makes it, and not its watcher, so that the parent knows of it even if it fails at once.
    """
    connection = socket.create_connection(address, _SECONDS_TO_CONNECT)
    status = RankStatus(rank, host=socket.gethostname())
    connection.sendall(_encoded(token) + _encoded([list(vars(status).values())]))
    return connection.detach()


def _encoded(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


@dataclass(frozen=True)
class Order:
    """What a watcher tells its children, several times a second."""

    phase: int = Phase.STARTUP
    """The phase that decides the job's time limit. Children need it, and the sender's `step`, if they lose contact."""
    step: int = 0
    examine: bool = False
    """Whether to send stacks."""
    verdict: str | None = None
    """The report of a hang, with which the job ends."""


class _Line:
    """A connection that carries one JSON value on each line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._unsent, self._heard = connection, bytearray(), time.monotonic()
        self.unread = bytearray()
        self._ending: Contact | None = None

    @property
    def contact(self) -> Contact:
        return self._ending or (Contact.SILENT if time.monotonic() - self._heard > SILENCE else Contact.HEARD)

    @property
    def is_open(self) -> bool:
        return self._ending is None

    def send(self, value: object, may_drop: bool = True) -> None:
        if self.is_open and not (may_drop and len(self._unsent) > _BACKLOG_BYTES):
            self._unsent += _encoded(value)
        with suppress(OSError):  # `receive` finds out why
            del self._unsent[: self._connection.send(self._unsent)]

    def receive(self) -> list[bytes]:
        """The lines that have fully arrived."""
        try:
            while self.is_open and (data := self._connection.recv(1 << 16)):
                self.unread += data
                self._heard = time.monotonic()
            self.close(Contact.ENDED)
        except BlockingIOError:
            pass
        except OSError as error:
            self.close(Contact.ENDED if isinstance(error, ConnectionResetError) else Contact.SILENT)
        *whole, self.unread = self.unread.split(b"\n")
        return list(map(bytes, whole))

    def close(self, ending: Contact) -> None:
        self._ending = self._ending or ending
        self._connection.close()


class Relay:
    """One watcher's connections, as `meeting` describes them. With None it has none."""

    def __init__(self, meeting: Meeting | None) -> None:
        self._meeting = meeting
        self._listener: socket.socket | None = None
        self._parent: _Line | None = None
        self._strangers: list[_Line] = []
        self._children: dict[_Line, list[RankStatus]] = {}
        self._order = Order()
        if meeting is not None and meeting.listener is not None:
            self._listener = socket.socket(fileno=meeting.listener)
            self._listener.setblocking(False)
        if meeting is not None and meeting.connection is not None:
            self._parent = _Line(socket.socket(fileno=meeting.connection))

    @property
    def leads_a_machine(self) -> bool:
        """Whether this watches a machine's first rank. Host names cannot tell: containers may all have the same."""
        return self._listener is not None

    def hear_parent(self) -> Order | None:
        """The parent's latest order, while it is in reach. None means that this watcher must judge for itself."""
        if self._parent is None:
            return None
        for line in self._parent.receive():
            self._order = Order(*json.loads(line))
        return self._order if self._parent.contact is Contact.HEARD or self._order.verdict else None

    def lost_parent(self) -> list[RankStatus]:
        """A status that stands for the rest of the job, as last heard."""
        if self._meeting is None or self._parent is None:
            return []
        meeting, last, contact = self._meeting, self._order, self._parent.contact
        return [RankStatus(meeting.parent, 1, last.phase, last.step, host=meeting.parent_host, contact=contact)]

    def hear_children(self) -> list[RankStatus]:
        """The ranks below this one. Those that have fallen silent stay as they were last seen."""
        self._admit()
        seen = []
        for child, known in self._children.items():
            known = self._take(child, child.receive()) or known
            if (contact := child.contact) is not Contact.HEARD:  # only the first is known to have ended
                known = [replace(own, contact=Contact.SILENT if at else contact) for at, own in enumerate(known)]
            seen += known
        return seen

    def _take(self, child: _Line, lines: Sequence[bytes]) -> list[RankStatus]:
        if lines:
            self._children[child] = [RankStatus(*own) for own in json.loads(lines[-1])]
        return self._children[child]

    def _admit(self) -> None:
        with suppress(OSError):
            while self._listener is not None:
                self._strangers.append(_Line(self._listener.accept()[0]))
        for stranger in self._strangers:
            lines = stranger.receive()
            if lines and self._meeting is not None and lines[0] == _encoded(self._meeting.token).strip():
                self._children[stranger] = []
                self._take(stranger, lines[1:])
            elif lines or len(stranger.unread) > _GREETING_BYTES:
                stranger.close(Contact.ENDED)
        self._strangers = [own for own in self._strangers if own.is_open and own not in self._children]

    def tell_parent(self, seen: Sequence[RankStatus]) -> None:
        """Report this rank, and then those below it, as they were `seen`."""
        if self._parent is not None:
            self._parent.send([list(vars(own).values()) for own in seen])

    def tell_children(self, order: Order) -> None:
        """Pass on `order`."""
        fields = list(vars(order).values())
        for child in self._children:
            child.send(fields, may_drop=order.verdict is None)

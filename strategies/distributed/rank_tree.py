"""The ranks as a tree. A message goes up to rank 0 and its answer comes down, so a rank talks to few others."""

import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

FAN_OUT = 8


class Wire(Protocol):
    """Carries bytes between two ranks, in order."""

    def send(self, data: bytes, peers: Sequence[int]) -> None:
        """Send `data` to each of `peers`."""

    def receive(self, peer: int) -> bytes:
        """The next data from `peer`."""


class Run(NamedTuple):
    """A message that `ranks` consecutive ranks all sent. Most messages are equal on all ranks, and so travel once."""

    head: bytes
    content: bytes
    ranks: int = 1


def family(rank: int, size: int) -> tuple[int | None, list[int]]:
    """The parent and the children of `rank`, among `size` ranks. Each subtree is a range that starts at its root."""
    children: list[int] = []
    stride = 1
    while stride < size:
        if offset := rank % (stride * FAN_OUT):
            return rank - offset, children
        children += range(rank + stride, min(rank + stride * FAN_OUT, size), stride)
        stride *= FAN_OUT
    return None, children


def exchange(
    wire: Wire,
    rank: int,
    size: int,
    own: Run,
    combine: Callable[[list[bytes]], bytes] | None = None,
    nothing: bytes | None = None,
) -> list[Run]:
    """A collective: what all ranks have sent, in their order.

    Args:
        wire: The connection to the other ranks.
        rank: This process's rank.
        size: The number of ranks.
        own: This rank's message.
        combine: Merges several contents into one. It is used on the way up, as long as all heads are the same.
        nothing: If given, only rank 0 gets the contents. The other ranks get this in place of each.
    """
    parent, children = family(rank, size)
    runs = [own, *(run for child in children for run in _loaded(wire.receive(child)))]
    if combine is not None and children and all(run.head == own.head for run in runs):
        runs = [Run(own.head, combine([run.content for run in runs]), sum(run.ranks for run in runs))]
    if parent is None:
        wire.send(_dumped(runs if nothing is None else [run._replace(content=nothing) for run in runs]), children)
        return runs
    wire.send(_dumped(runs), [parent])
    wire.send(answer := wire.receive(parent), children)
    return _loaded(answer)


def _dumped(runs: Sequence[Run]) -> bytes:
    known: dict[bytes, bytes] = {}  # pickle writes an object once, however often it occurs
    merged: list[tuple[bytes, bytes, int]] = []
    for head, content, ranks in runs:
        if merged and merged[-1][:2] == (head, content):
            ranks += merged.pop()[2]
        merged.append((known.setdefault(head, head), known.setdefault(content, content), ranks))
    return pickle.dumps(merged)


def _loaded(data: bytes) -> list[Run]:
    return [Run(*own) for own in pickle.loads(data)]

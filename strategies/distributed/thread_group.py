"""How the replica threads of one process meet and take turns during a step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


class Abandoned(Exception):
    """Another replica failed while this one waited for it."""


class _ThreadPlace(threading.local):
    """A thread's group and its index in it. Outside a replica's thread there is no group."""

    group: "ThreadGroup | None" = None
    index = 0


this_thread = _ThreadPlace()


class ThreadGroup:
    """The `size` replica threads of one step. It lets them combine values, and run in a fixed order."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._changed = threading.Condition()
        self._finished: set[int] = set()
        self._offers: dict[int, Any] = {}
        self._answers: dict[int, Any] = {}
        self._in_turns: set[int] = set()
        self._keeping: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._failed = False

    @contextmanager
    def member(self, index: int) -> Iterator[None]:
        """The thread `index` runs its step in this context. If it fails, those that wait for it raise `Abandoned`."""
        this_thread.group, this_thread.index = self, index
        try:
            yield
        except BaseException:
            self._failed = True
            raise
        finally:
            this_thread.group, this_thread.index = None, 0
            with self._changed:
                self._finished.add(index)
                self._changed.notify_all()

    def take_turn(self, index: int, keeping: Callable[[], AbstractContextManager[Any]] | None = None) -> None:
        """From now on, the thread `index` runs only while all lower ones have finished or wait in `meet`.

        `keeping` makes a context around each `meet`, which can restore what the other threads change meanwhile.
        """
        with self._changed:
            self._keeping = keeping or self._keeping
            self._in_turns.add(index)
            self._wait(lambda: all(lower in self._finished or lower in self._offers for lower in range(index)))

    def meet(self, index: int, offer: Any, combine: Callable[[dict[int, Any]], dict[int, Any]]) -> Any:
        """Wait for the threads that are still running, and combine a value with theirs.

        Args:
            index: The calling thread's index.
            offer: Its value.
            combine: Called by one of the threads with all offers by index. Returns each thread's result.
        """
        with self._keeping():
            return self._meet(index, offer, combine)

    def _meet(self, index: int, offer: Any, combine: Callable[[dict[int, Any]], dict[int, Any]]) -> Any:
        with self._changed:
            self._offers[index] = offer
            self._changed.notify_all()
            self._wait(lambda: index in self._answers or len(self._offers) + len(self._finished) == self.size)
            if index not in self._answers:
                try:
                    self._answers = combine(dict(sorted(self._offers.items())))
                except BaseException:
                    self._failed = True
                    raise
                finally:
                    self._changed.notify_all()
                self._offers = {}
            answer = self._answers.pop(index)
        if index in self._in_turns:
            self.take_turn(index)
        return answer

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failed or ready())
        if self._failed:
            raise Abandoned

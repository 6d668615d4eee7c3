"""Stop signals: the first asks for a stop at the next step boundary, and a second Ctrl-C interrupts at once."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from instep.strategies import system

ALWAYS_CAUGHT = (signal.SIGINT, signal.SIGTERM)
STOP_SIGNALS = (*ALWAYS_CAUGHT, system.HANG_UP_SIGNAL, system.USER_SIGNAL)
"""The signals that ask for a stop. SIGHUP and SIGUSR1 do so only where they would otherwise end the process."""
_OF_THIS_SYSTEM = [number for number in STOP_SIGNALS if number in signal.valid_signals()]


class StopRequest:
    """Records a stop signal for the loop to read. With a `slot` of shared memory, other processes see it too."""

    def __init__(self, slot: Any = None) -> None:
        self._slot = [0] if slot is None else slot
        self._owner = os.getpid()
        self.caught: list[int] = []
        """The signals that this object handles."""
        self.on_first: Callable[[int], None] | None = None
        """Called with the first signal's number, from within its handler."""
        self.insistable = False
        """Whether a Ctrl-C after the first signal raises KeyboardInterrupt."""

    @property
    def signal(self) -> int:
        """The first stop signal that arrived, or 0."""
        return int(self._slot[0])

    def note(self, number: int) -> None:
        """Ask for a stop because of the signal `number`, unless that is 0 or one was asked for before."""
        if number and not self._slot[0]:
            self._slot[0] = number

    def catch(self, numbers: Iterable[int]) -> dict[int, Any]:
        """Handle the signals `numbers` from now on. Returns the handlers that they had."""
        previous = {number: signal.signal(number, self.handle) for number in numbers}
        self.caught += previous
        return previous

    def handle(self, number: int, frame: object) -> None:
        """The handler of the signal `number`. It has no use for `frame`."""
        if os.getpid() != self._owner:  # a forked child inherits this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif not self.signal:
            self.note(number)
            if self.on_first is not None:
                self.on_first(number)
        elif number == signal.SIGINT and self.insistable:
            raise KeyboardInterrupt


def _has_default_action(number: int) -> bool:
    """Whether the signal has no handler. `signal.getsignal` misses those set in C, as by `faulthandler.register`."""
    return not ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)


@contextmanager
def catching_stops() -> Iterator[StopRequest]:
    """A context that records stop signals. Off the main thread, or nested in another such context, it catches none."""
    request = StopRequest()
    request.insistable = True
    outer = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    nested = isinstance(outer, StopRequest) and outer._owner == os.getpid()  # that run must get to save
    free = threading.current_thread() is threading.main_thread() and not nested
    wanted = [own for own in _OF_THIS_SYSTEM if own in ALWAYS_CAUGHT or _has_default_action(own)]
    previous = request.catch(wanted if free else ())
    try:
        yield request
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) == request.handle:  # otherwise a hook has set its own
                signal.signal(number, handler or signal.SIG_DFL)


def obey_parent_only() -> None:
    """Make a loader worker ignore stop signals, except its parent's SIGTERM, and die with its parent.

    A terminal or a scheduler signals every process, but the rank still needs its batch.
    """
    signal.set_wakeup_fd(-1)
    for number in _OF_THIS_SYSTEM:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    system.die_with_parent()
    system.end_only_on_parents_sigterm()


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")

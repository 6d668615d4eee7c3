"""SIGTERM and Ctrl-C: the first asks for a stop at the next step boundary, a second Ctrl-C insists."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


class StopRequest:
    """Where a signal handler leaves its note for the loop."""

    signal = 0
    """The first stop signal that arrived, or 0."""


@contextmanager
def catching_stops(insistable: bool = True, on_first: Callable[[int], None] | None = None) -> Iterator[StopRequest]:
    """Note SIGTERM and Ctrl-C, and tell `on_first` of the first. If `insistable`, a second Ctrl-C raises."""
    request, owner = StopRequest(), os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a forked child inherits this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
        elif not request.signal:
            request.signal = number
            if on_first is not None:
                on_first(number)
        elif number == signal.SIGINT and insistable:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS if in_main}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that forked it ends."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def obey_parent_only() -> None:
    """For a loader worker. A terminal or a scheduler signals every process, but the rank still needs its batch."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def wait() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                pass
            os._exit(0)

        threading.Thread(target=wait, daemon=True).start()


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")

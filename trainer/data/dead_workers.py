"""Tells the death of a loader worker from other errors."""

import re
import signal
import traceback
from multiprocessing.connection import wait

from instep.strategies import torch_compat
from instep.strategies.system import signal_name


def explain_death(error: BaseException) -> str | None:
    """If `error` comes from the death of a loader worker, how it died, as in "was killed by SIGKILL"."""
    try:
        status = _reported(error) or _of_workers(error)
    except RuntimeError as report:  # from torch's handler of SIGCHLD
        status = _reported(report)
    if status is None:
        return "ended without an exception" if _is_report(error) else None
    if status > 0:
        return f"exited with status {status}"
    return f"was killed by {signal_name(-status)}" + " (/dev/shm may be too small)" * (-status == signal.SIGBUS)


def _is_report(error: BaseException | None) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader worker (pid")


def _reported(error: BaseException) -> int | None:
    """The exit status that torch's message names, which is negative for a signal."""
    text = " ".join(str(own) for own in (error, error.__cause__) if _is_report(own))
    status = re.search(r"exit code (\d+)", text)
    killers = [-number for number in signal.Signals if f"killed by signal: {signal.strsignal(number)}." in text]
    return killers[0] if killers else int(status[1]) if status else None


def _of_workers(error: BaseException) -> int | None:
    """The exit status of a dead worker, read from its process.

    A worker that dies while it hands over a batch gives a broken connection, and no message from torch.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (_is_report(error) or any(frame.f_code.co_name == "rebuild_storage_fd" for frame in frames)):
        return None
    workers = {own for frame in frames for own in torch_compat.workers_of(frame.f_locals.get("self"))}
    ended = wait([own.sentinel for own in workers], timeout=1)
    for worker in (own for own in workers if own.sentinel in ended):
        worker.join(1)
    return next(filter(None, (own.exitcode for own in workers)), None)

"""The life of a rank that we started, from the fork to its result."""

import atexit
import faulthandler
import logging
import logging.handlers
import os
import pickle
import random
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from ..devices import bind
from ..watchdog.pulse import Pulse, dumping_stacks
from ..world import NO_TIMEOUT, DistributedWorld, World
from .job import Site
from .signals import catching_stops
from .transport import Packer, Parcel, Unpacker


@dataclass
class Orders:
    rank: int
    size: int
    devices: list[torch.device]
    backend: str | None
    store: str
    folder: str
    job: Parcel


class _Line:
    """The rank's messages to the supervisor. Loader workers inherit it, and must not write to it."""

    def __init__(self, descriptor: int) -> None:
        self.connection, self.lock, self.owner = Connection(descriptor), threading.RLock(), os.getpid()

    def send(self, kind: str, content: object) -> bool:
        if os.getpid() != self.owner:
            return False
        with self.lock:
            self.connection.send((kind, content))
        return True

    def put_nowait(self, record: logging.LogRecord) -> None:
        if not self.send("log", record):
            print(record.getMessage(), file=sys.stderr)

    def show_warning(self, message: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        known = category if category.__module__ == "builtins" else UserWarning
        if not self.send("warning", (str(message), known, file, line)):
            sys.stderr.write(warnings.formatwarning(message, category, file, line))


def main(messages: int, out: int, err: int, board: int, stacks: int, job_bulk: int, result_bulk: int) -> None:
    for descriptor, target in ((out, 1), (err, 2)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    line, pulse = _Line(messages), Pulse()
    classes: list[type] = []
    with dumping_stacks(stacks), catching_stops(insistable=False) as stop:
        pulse.share(board)
        try:
            line.connection.recv().apply()  # first, since the orders may name a device type that this registers
            orders: Orders = line.connection.recv()
            _take_over(orders, line)
            bind(orders.devices[0])
            job, classes = Unpacker(orders.job, job_bulk, devices=orders.devices).unpack()
            world = _connect(orders, pulse)
            result = job(Site(world, orders.devices, orders.folder, lambda e: line.send("event", e), stop, False))
            line.send("result", Packer(result_bulk, classes).pack(result))
            world.barrier()  # a rank that left early would reset the others' connections
        except BaseException as error:
            trace = "".join(traceback.format_exception(error))
            _flush()
            line.send("error", (Packer(result_bulk, classes).pack(_portable(error)), trace))
            threading.Event().wait()  # staying keeps the others from failing too; the supervisor ends us all
        with suppress(Exception):
            atexit._run_exitfuncs()
        _flush()
        os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _take_over(orders: Orders, line: _Line) -> None:
    os.environ.update(RANK=str(orders.rank), LOCAL_RANK=str(orders.rank), WORLD_SIZE=str(orders.size))
    random.seed()
    np.random.seed()
    warnings.showwarning = line.show_warning  # type: ignore[assignment]
    logging.getLogger().handlers = [logging.handlers.QueueHandler(line)]  # type: ignore[arg-type]


def _connect(orders: Orders, pulse: Pulse) -> World:
    if orders.backend is None:
        return World(pulse)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    with pulse.waiting:
        store = dist.FileStore(orders.store, orders.size)
        store.set_timeout(NO_TIMEOUT)
        dist.init_process_group(
            orders.backend, store=store, rank=orders.rank, world_size=orders.size, timeout=NO_TIMEOUT
        )
    return DistributedWorld(pulse, orders.rank, node_rank=0, joined=False)


class _Remade:
    """Pickles as an exception whose constructor does not take its own `args`."""

    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self.error, self.attributes = error, attributes

    def __reduce__(self) -> Any:
        return _remake, (type(self.error), self.error.args, self.attributes)


def _remake(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _portable(error: BaseException) -> object:
    """The first form of the exception that arrives with its type and text intact."""
    for form in (error, _Remade(error, vars(error)), _Remade(error, {})):
        with suppress(Exception):
            if str(pickle.loads(cloudpickle.dumps(form))) == str(error):
                return form
    return RuntimeError(f"{type(error).__name__}: {error}")

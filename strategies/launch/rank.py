"""The main function of a rank that instep started, from the fork to its result."""

import atexit
import faulthandler
import importlib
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
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from instep.strategies import system
from instep.strategies.devices import bind
from instep.strategies.distributed.link import connect_on_demand
from instep.strategies.distributed.world import DistributedWorld, World
from instep.strategies.watchdog.heartbeat import STOP, Heartbeat, dump_stacks_on_request

from .fork_server import NUMBER
from .forwarding import RankRecord, RankWarning
from .job import RankContext
from .shipment import unpack
from .signals import ALWAYS_CAUGHT, StopRequest
from .transport import Packer, Payload, Unpacker


@dataclass
class RankSpec:
    """What the supervisor sends a new rank: its place, its devices and the job."""

    rank: int
    size: int
    devices: list[torch.device]
    backend: str | None
    timeout: timedelta
    """The timeout of a collective."""
    folder: str
    stop_signals: list[int]
    """The signals that the caller treats as a request to stop. The rank ignores the other stop signals."""
    job: Payload
    on_terminal: bool
    """Whether the rank's stdout reaches a terminal unchanged. Progress bars check `isatty`."""


class _SupervisorPipe:
    """The rank's messages to the supervisor. Loader workers inherit it, and must not write to it."""

    def __init__(self, descriptor: int) -> None:
        self.connection, self.lock, self.owner = Connection(descriptor), threading.RLock(), os.getpid()
        self._file = open(descriptor, "wb", closefd=False)  # noqa: SIM115

    def send(self, kind: str, content: object) -> bool:
        if os.getpid() != self.owner:
            return False
        data = pickle.dumps((kind, content))
        with self.lock:
            self._file.writelines([NUMBER.pack(len(data)), data])
            self._file.flush()
        return True

    def put_nowait(self, record: logging.LogRecord) -> None:
        if not self.send("log", RankRecord.of(record)):
            print(record.getMessage(), file=sys.stderr)

    def show_warning(self, message: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        if not self.send("warning", RankWarning.of(message, category, file, line)):
            sys.stderr.write(warnings.formatwarning(message, category, file, line))


def main(
    messages: int, out: int, err: int, board: int, stacks: int, job_bulk: int, result_bulk: int, store: int
) -> None:
    """Run one rank, and end the process. The arguments are file descriptors from the supervisor."""
    for descriptor, target in ((out, 1), (err, 2)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    line, heartbeat = _SupervisorPipe(messages), Heartbeat()
    classes: list[type] = []
    dump_stacks_on_request(stacks)
    heartbeat.share(board)
    stop = StopRequest(heartbeat.board[STOP:])
    stop.catch(ALWAYS_CAUGHT)
    try:
        importlib.invalidate_caches()  # files may have been written since the server's imports
        settings = line.connection.recv()
        settings.apply()  # first, since the spec may name a device type that this registers
        spec: RankSpec = line.connection.recv()
        stop.catch(spec.stop_signals)
        _take_over(spec, line)
        bind(spec.devices[0])
        job, classes, sender = unpack(Unpacker(spec.job, job_bulk, devices=spec.devices))
        settings.apply_numeric()
        world = _connect(spec, heartbeat, store)
        emit, send_changes = partial(line.send, "event"), partial(sender.finish, world, result_bulk)
        result = job(RankContext(world, spec.devices, spec.folder, emit, stop, False, send_changes))
        payloads = {"changes": sender.payload, "result": Packer(result_bulk, classes).pack(result)}
        if paths := [path for own in payloads.values() if own is not None for path in own.files]:
            line.send("files", paths)
            line.connection.recv()  # the caller has opened them, so they outlive this process
        for kind, payload in payloads.items():
            line.send(kind, payload)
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


def _take_over(spec: RankSpec, line: _SupervisorPipe) -> None:
    os.environ.update(RANK=str(spec.rank), LOCAL_RANK=str(spec.rank), WORLD_SIZE=str(spec.size))
    if spec.on_terminal:
        vars(sys.stdout)["isatty"] = lambda: True
    random.seed()
    np.random.seed()
    warnings.showwarning = line.show_warning  # type: ignore[assignment]
    logging.getLogger().handlers = [logging.handlers.QueueHandler(line)]  # type: ignore[arg-type]


def _connect(spec: RankSpec, heartbeat: Heartbeat, store_file: int) -> World:
    if spec.backend is None:
        return World(heartbeat)
    os.environ.update(GLOO_SOCKET_IFNAME=system.LOOPBACK, NCCL_SOCKET_IFNAME=system.LOOPBACK)
    connect_on_demand(spec.size)
    with heartbeat.waiting:
        store = dist.FileStore(system.path_of(store_file), spec.size)  # unnamed, so that no kill leaves it behind
        store.set_timeout(spec.timeout)
        dist.init_process_group(spec.backend, store=store, rank=spec.rank, world_size=spec.size, timeout=spec.timeout)
    return DistributedWorld(heartbeat, spec.devices[0], spec.timeout, spec.rank, node_rank=0, joined=False)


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

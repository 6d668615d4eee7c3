"""Carries a job to the ranks and results back: objects by cloudpickle, their bulk data through a mapped file."""

import ctypes
import io
import linecache
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from instep.strategies import torch_compat, tree
from instep.strategies.errors import ConfigError

MAPPED_BYTES = 1 << 20  # smaller storages are copied, which also leaves them resizable


def scratch_file() -> IO[bytes]:
    """An unnamed file in memory. Unlike /dev/shm it has no size limit of its own."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("instep"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


@dataclass
class Payload:
    """A pickled value, whose large buffers lie at these places in a shared file."""

    data: bytes
    buffers: list[tuple[int, int]]
    devices: list[torch.device] = field(default_factory=list)
    """The accelerator devices that tensors came from."""


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a value, with its tensors and arrays in the file `bulk`. `shared` objects exist on both sides already."""

    def __init__(self, bulk: int, shared: Sequence[object] = ()) -> None:
        self.stream, self.bulk, self.end = io.BytesIO(), bulk, os.fstat(bulk).st_size
        self.shared = {id(value): index for index, value in enumerate(shared)}
        self.classes: list[type] = []
        self.buffers: list[tuple[int, int]] = []
        self.storages: dict[tuple[int, int], tuple[object, tuple[int, int]]] = {}
        self.devices: set[torch.device] = set()
        super().__init__(self.stream, protocol=5, buffer_callback=self._store_buffer)

    def pack(self, value: object) -> Payload:
        """Pickle `value`, and after it the classes that travelled by value."""
        self.dump(value)
        self.dump(self.local_classes)
        return Payload(self.stream.getvalue(), self.buffers, sorted(self.devices, key=str))

    @property
    def local_classes(self) -> list[type]:
        """Classes that travel by value. Sending them back by value would rebind the caller's own methods."""
        return [kind for kind in self.classes if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__]

    def _store_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.buffers.append(self._store(buffer.raw()))

    def _store(self, data: memoryview) -> tuple[int, int]:
        start, written = -(-self.end // 64) * 64, 0
        while written < len(data):
            written += os.pwrite(self.bulk, data[written:], start + written)
        self.end = start + written
        return start, written

    def persistent_id(self, value: object) -> object:
        if id(value) in self.shared:
            return "shared", self.shared[id(value)]
        found = torch_compat.storage_of(value)
        if found is None or found[0].device.type != "cpu":
            return None
        storage, dtype = found
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self.storages:
            self.storages[key] = storage, self._store(_bytes_of(storage))
        return "storage", self.storages[key][1], dtype

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes.append(value)
        elif isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which tracebacks and hang reports need. A cell's text is in no file.
            source = () if os.path.exists(value.co_filename) else linecache.cache.get(value.co_filename, ())
            return _code, (marshal.dumps(value), source if len(source) > 1 else None)
        elif isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return _module_by_name, (value.__name__,)  # such as torch.backends.cudnn
        elif type(value) is Tensor and value.device.type not in ("cpu", "meta"):
            self.devices.add(value.device)
            return _to_device, (value.detach().cpu(), value.device, value.requires_grad)
        elif type(value) is Tensor and value.grad_fn is not None:
            return Tensor.detach, (value.detach(),)
        elif isinstance(value, np.ndarray) and (reopen := _reopen_memmap(value)):
            return reopen
        return super().reducer_override(value)


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Without `Tensor.numpy`, which would make the caller's storage unresizable."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _code(data: bytes, source: Any) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def _module_by_name(name: str) -> object:
    __import__(name)
    return sys.modules[name]


def _reopen_memmap(array: np.ndarray[Any, Any]) -> Any:
    """A view of a mapped file travels as its name, because its contents may not fit in memory."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not root.filename or root.mode == "c" or not os.path.exists(root.filename):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _view_file, (
        root.filename,
        "r" if root.mode == "r" else "r+",
        array.shape,
        array.dtype,
        offset,
        array.strides,
    )


def _view_file(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), offset, strides)


def _to_device(tensor: Tensor, device: torch.device, requires_grad: bool) -> Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


class Unpacker(pickle.Unpickler):
    """Large arrays are mapped copy-on-write: all ranks share one copy, and a write stays in its rank."""

    def __init__(
        self, payload: Payload, bulk: int, shared: Sequence[object] = (), devices: Sequence[torch.device] = ()
    ):
        size = os.fstat(bulk).st_size
        self.memory = memoryview(mmap.mmap(bulk, size, access=mmap.ACCESS_COPY) if size else bytearray())
        self.shared = shared
        self.storages: dict[tuple[int, int], torch.UntypedStorage] = {}
        self.moves = {old: devices[index % len(devices)] for index, old in enumerate(payload.devices) if devices}
        super().__init__(io.BytesIO(payload.data), buffers=[self._view(*span) for span in payload.buffers])

    def unpack(self) -> tuple[Any, list[type]]:
        """The value, and the classes that travelled by value."""
        return self.load(), self.load()

    def _view(self, start: int, size: int) -> memoryview | bytearray:
        view = self.memory[start : start + size]
        return view if size >= MAPPED_BYTES else bytearray(view)

    def persistent_load(self, key: Any) -> object:
        if key[0] == "shared":
            return self.shared[key[1]]
        _, span, dtype = key
        if span not in self.storages or not span[1]:
            data = torch.frombuffer(self._view(*span), dtype=torch.uint8) if span[1] else torch.empty(0)
            self.storages[span] = (data if span[1] >= MAPPED_BYTES else data.clone()).untyped_storage()
        return torch_compat.typed_storage(self.storages[span], dtype)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_to_device"):  # the sender's devices become the receiver's, in order
            return lambda tensor, device, grad: _to_device(tensor, self.moves.get(device, torch.device("cpu")), grad)
        return super().find_class(module, name)


def explain(value: object, error: Exception) -> ConfigError:
    """Name the innermost attribute of `value` that cannot be pickled."""
    path, seen = "", {id(value)}
    with scratch_file() as bulk:
        while True:
            for step, part in _parts(value):
                if id(part) not in seen and not _packs(part, bulk.fileno(), list(seen)):
                    path, value = path + step, part
                    seen.add(id(part))
                    break
            else:
                break
    return ConfigError(
        f"`{path.lstrip('.') or 'The job'}` ({type(value).__name__}) cannot be sent to the ranks: {error}. "
        "Create it in the `setup` hook, which runs in each rank, or leave it out in `__getstate__`."
    )


def _packs(value: object, bulk: int, ancestors: list[int]) -> bool:
    os.ftruncate(bulk, 0)
    packer = Packer(bulk)
    packer.shared = dict.fromkeys(ancestors, 0)
    try:
        packer.dump(value)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterable[tuple[str, object]]:
    """What `value` refers to, each with the text that leads there from `value`."""
    if isinstance(value, Mapping | list | tuple):
        return [(f"[{key!r}]", item) for key, item in (tree.children(value) or {}).items()]
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        used = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        return [(f" -> {name}", item) for name, item in (used | {n: c.cell_contents for n, c in cells}).items()]
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        attributes = {**torch_compat.own_children(value), **attributes}
    if not isinstance(value, type):
        attributes["__class__"] = type(value)
    return [(f".{name}", item) for name, item in attributes.items()]

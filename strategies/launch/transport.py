"""Carries a job to the ranks and results back: objects by cloudpickle, their bulk data through a mapped file."""

import ctypes
import io
import mmap
import os
import pickle
import types
import zlib
from abc import ABCMeta
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from instep.strategies import mapped, torch_compat, tree
from instep.strategies.errors import ConfigError
from instep.strategies.object_graph import ATOMS, attributes_of

from . import reducers

MAPPED_BYTES = 1 << 20  # smaller storages are copied, which also leaves them resizable
OR_TORCHRUN = (
    "or start the script with torchrun or `instep run --nproc N`, which run all of it in each rank and send nothing."
)


@dataclass
class Payload:
    """A pickled value, whose large buffers lie at these places in a shared file."""

    data: bytes
    buffers: list[tuple[int, int]]
    devices: list[torch.device] = field(default_factory=list)
    """The accelerator devices that tensors came from."""
    files: list[str] = field(default_factory=list)
    """The paths of other mapped files, which already held some of the tensors."""


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values, with their tensors and arrays in the file `bulk`.

    Args:
        bulk: A file descriptor. With None, only checksums of the bulk data are kept.
        shared: Objects that exist on both sides already. They travel as their indices in this list.
        substitutes: Substitutes to send, by the `id` of the object that each stands for.
    """

    def __init__(
        self, bulk: int | None, shared: Sequence[object] = (), substitutes: Mapping[int, object] | None = None
    ) -> None:
        self.stream, self.bulk, self.end = io.BytesIO(), bulk, 0 if bulk is None else os.fstat(bulk).st_size
        self.shared = {id(value): index for index, value in enumerate(shared)}
        self.substitutes = substitutes or {}
        self.watched: Container[int] = ()
        self.packed: set[int] = set()
        """The `id`s in `watched` whose objects have been pickled."""
        self.classes: list[type] = []
        self.buffers: list[tuple[int, int]] = []
        self.storages: dict[tuple[int, int], tuple[object, tuple[int, int]]] = {}
        self.files: list[mapped.MappedFile] = []
        """The mapped files that pickled tensors lie in. They must stay open until the payload has been loaded."""
        self.copies: Mapping[tuple[int, int], torch.Tensor] = {}
        """Copies in mapped files that are sent instead of the originals, by each original's address and size."""
        self.devices: set[torch.device] = set()
        super().__init__(self.stream, protocol=5, buffer_callback=self._store_buffer)

    def pack(self, value: object) -> Payload:
        """Pickle `value`, after any that `dump` has pickled. Objects that they have in common stay one object."""
        self.dump(value)
        return Payload(
            self.stream.getvalue(), self.buffers, sorted(self.devices, key=str), [own.path for own in self.files]
        )

    def branch(self) -> "Packer":
        """A Packer for a value that can be loaded, or fail to, by itself. It has the same `shared` objects and data."""
        other = Packer(self.bulk)
        other.shared, other.storages, other.classes = self.shared, self.storages, self.classes
        other.globals_ref, other.watched = self.globals_ref, self.watched
        other.files, other.copies = self.files, self.copies
        return other

    @property
    def local_classes(self) -> list[type]:
        """Classes that travel by value. Sending them back by value would rebind the caller's own methods."""
        return [kind for kind in self.classes if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__]

    def _store_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.buffers.append(self.store(buffer.raw()))

    def store(self, data: memoryview) -> tuple[int, int]:
        """Put `data` into the bulk file. Returns where it starts, and its length."""
        if self.bulk is None:
            return zlib.crc32(data), len(data)
        start, written = -(-self.end // 64) * 64, 0
        while written < len(data):
            written += os.pwrite(self.bulk, data[written:], start + written)
        self.end = start + written
        return start, written

    def persistent_id(self, value: object) -> object:
        if type(value) in ATOMS:
            return None
        if (key := id(self.substitutes.get(id(value), value))) in self.shared:
            return "shared", self.shared[key]
        if key in self.watched:
            self.packed.add(key)
        found = torch_compat.storage_of(value)
        if found is None or found[0].device.type != "cpu":
            return None
        storage, dtype = found
        place = (storage.data_ptr(), storage.nbytes())
        address = self.copies[place].data_ptr() if place in self.copies else place[0]
        if self.bulk is not None and (file := mapped.file_at(address)) is not None:
            self.files += [file] * (file not in self.files)
            return "mapped", (address - file.address, place[1]), dtype, self.files.index(file)
        if place not in self.storages:
            self.storages[place] = storage, self.store(bytes_at(*place))
        return "storage", self.storages[place][1], dtype, storage.is_shared()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.substitutes:
            return _same, (self.substitutes[id(value)],)
        if issubclass(type(value), type):
            self.classes.append(value)
        reduced = reducers.reducer(value)
        if reduced is not None and reduced[0] is reducers.to_device:
            self.devices.add(value.device)
        reduced = super().reducer_override(value) if reduced is None else reduced
        is_concrete = issubclass(type(value), ABCMeta) and not value.__abstractmethods__
        if is_concrete and reduced is not NotImplemented and len(reduced) > 2:
            return reducers.concrete_class, reduced[:2], *reduced[2:]
        return reduced

    def checksum(self, value: object) -> int:
        """The checksum of the pickle of `value`. Call it only once, and on a Packer with no bulk file."""
        payload = self.pack(value)
        return zlib.crc32(repr(payload.buffers).encode(), zlib.crc32(payload.data))


def _same(value: object) -> object:
    return value


def bytes_at(address: int, length: int) -> memoryview:
    """`length` bytes of memory from `address`. `Tensor.numpy` would make the caller's storage unresizable."""
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


def checksum_of(value: object) -> int | None:
    """A checksum that is equal for values that pickle alike. None if `value` cannot be pickled."""
    try:
        return Packer(None).checksum(value)
    except Exception:
        return None


class Unpacker(pickle.Unpickler):
    """Loads the values of a payload in turn. Large arrays are mapped copy-on-write, so all ranks share one copy.

    Args:
        payload: From a `Packer`.
        bulk: The file that it wrote to.
        shared: This side's list of the objects that both sides have.
        devices: The receiving rank's devices. They take the place of the sender's, in order.
        parent: For a payload from `Packer.branch`, the Unpacker that loaded the main Packer's payload.
    """

    def __init__(
        self,
        payload: Payload,
        bulk: int,
        shared: Sequence[object] = (),
        devices: Sequence[torch.device] = (),
        parent: "Unpacker | None" = None,
    ):
        size = os.fstat(bulk).st_size
        maps = (memoryview(mmap.mmap(bulk, size, access=mmap.ACCESS_COPY) if size else bytearray(1)) for _ in range(2))
        self.memory: memoryview
        self.unwritten: memoryview
        self.memory, self.unwritten = maps if parent is None else (parent.memory, parent.unwritten)
        self.bulk, self.devices = bulk, devices
        self.shared, self.paths = shared, payload.files
        self.files: dict[str, list[mapped.MappedFile]] = {} if parent is None else parent.files
        """The mapped files, by path. A rank maps each twice: one map takes its writes, and one keeps what was sent."""
        self.storages: dict[tuple[Any, ...], torch.UntypedStorage] = {} if parent is None else parent.storages
        self.moves = {old: devices[index % len(devices)] for index, old in enumerate(payload.devices) if devices}
        super().__init__(io.BytesIO(payload.data), buffers=[self._view(*span) for span in payload.buffers])

    def original_of(self, address: int, length: int) -> int | None:
        """If the `length` bytes at `address` are mapped from the file, where to find them as they were sent."""
        for written, sent in (own for own in self.files.values() if len(own) > 1):
            if written.address <= address <= written.address + len(written) - length:
                return sent.address + address - written.address
        start, unwritten = (ctypes.addressof(ctypes.c_char.from_buffer(own)) for own in (self.memory, self.unwritten))
        return unwritten + address - start if start <= address <= start + len(self.memory) - length else None

    def _view(self, start: int, size: int) -> memoryview | bytearray:
        view = self.memory[start : start + size]
        return view if size >= MAPPED_BYTES else bytearray(view)

    def persistent_load(self, key: Any) -> object:
        if key[0] == "shared":
            if self.shared[key[1]] is None:
                raise pickle.UnpicklingError("it holds an object that could not be loaded")
            return self.shared[key[1]]
        if key[0] == "mapped":
            return torch_compat.typed_storage(self._in_file(self.paths[key[3]], *key[1]), key[2])
        _, span, dtype, in_shared_memory = key
        if span not in self.storages or not span[1]:
            data = torch.frombuffer(self._view(*span), dtype=torch.uint8) if span[1] else torch.empty(0)
            self.storages[span] = (data if span[1] >= MAPPED_BYTES else data.clone()).untyped_storage()
            if in_shared_memory and self.devices:  # each has a copy, which it shares with its loader workers
                self.storages[span] = self.storages[span].clone().share_memory_()
        return torch_compat.typed_storage(self.storages[span], dtype)

    def _in_file(self, path: str, start: int, size: int) -> torch.UntypedStorage:
        if path not in self.files:
            in_rank = bool(self.devices)
            self.files[path] = [mapped.MappedFile(path, private=in_rank) for _ in range(1 + in_rank)]
        if (path, start) not in self.storages:
            self.storages[path, start] = self.files[path][0].bytes_at(start, size).untyped_storage()
        return self.storages[path, start]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (reducers.__name__, "to_device"):  # the sender's devices become the receiver's, in order
            host = torch.device("cpu")
            return lambda tensor, device, grad: reducers.to_device(tensor, self.moves.get(device, host), grad)
        return super().find_class(module, name)


def explain(value: object, error: Exception) -> ConfigError:
    """Name the innermost attribute of `value` that cannot be pickled."""
    path, seen = "", {id(value)}
    while True:
        for step, part in _parts(value):
            if id(part) not in seen and not _packs(part, list(seen)):
                path, value = path + step, part
                seen.add(id(part))
                break
        else:
            break
    return ConfigError(
        f"`{path.lstrip('.') or 'The job'}` ({type(value).__name__}) cannot be sent to the ranks: {error}. "
        f"Create it in the `setup` hook, which runs in each rank, leave it out in `__getstate__`, {OR_TORCHRUN}"
    )


def _packs(value: object, ancestors: list[int]) -> bool:
    packer = Packer(None)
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
        return [(f" -> {name}", item) for name, item in attributes_of(value).items()]
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        attributes = {**torch_compat.own_children(value), **attributes}
    if not isinstance(value, type):
        attributes["__class__"] = type(value)
    return [(f".{name}", item) for name, item in attributes.items()]

"""Counts the memory of fake tensors, by device and by purpose, and the bytes that a rank sends."""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from instep.strategies import regions

from . import fake_compat

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, COMMUNICATION = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "buffers",
)
_MARK = "_instep_block"


@dataclass(frozen=True)
class Memory:
    """The bytes on one device at one moment, by purpose."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    buffers: int = 0
    """Communication buffers, including FSDP's gathered weights."""

    @property
    def total(self) -> int:
        """Their sum."""
        return sum(getattr(self, own.name) for own in fields(self))


@dataclass(eq=False, slots=True)
class Block:
    """What is known of the storage of a fake tensor."""

    device: int | None
    """The index of the device. None is the host, which is not counted."""
    purpose: str
    size: int = 0
    values: torch.UntypedStorage | None = None
    """The real values, if known. See `values.py`, also for `is_exact` and `guess`."""
    is_exact: bool = False
    guess: bool | None = None


def block_of(tensor: Tensor) -> Block | None:
    """The block of the fake `tensor`, if a ledger has seen it."""
    return vars(tensor.untyped_storage()).get(_MARK)


class Ledger:
    """Notes each change in the size of a block. Its purpose may show only later, so peaks are worked out afterwards."""

    def __init__(self) -> None:
        self.sent = 0.0
        """The bytes that have left this rank's devices."""
        self._live: set[Block] = set()
        self._changes: list[tuple[Block, int]] = []

    def add(self, tensor: Tensor, purpose: str) -> None:
        """Count the fake `tensor` for `purpose`, if it is new, and follow its size."""
        storage = tensor.untyped_storage()
        if (block := vars(storage).get(_MARK)) is None:
            block = vars(storage)[_MARK] = Block(tensor.device.index, purpose)
            self._live.add(block)
            weakref.finalize(storage, self._free, block).atexit = False
        self._resize(block, storage.nbytes())

    def follow(self, storage: torch.UntypedStorage) -> None:
        """Note that `storage` has been resized."""
        if (block := vars(storage).get(_MARK)) is not None:
            block.values = None
            self._resize(block, storage.nbytes())

    def _resize(self, block: Block, size: int) -> None:
        if size != block.size and block in self._live:
            self._changes.append((block, size - block.size))
            block.size = size

    def _free(self, block: Block) -> None:
        self._resize(block, 0)
        self._live.discard(block)
        block.values = None

    def label(self, tensors: Iterable[object], purpose: str) -> None:
        """Count the fake ones among `tensors` under `purpose`, from their allocation on."""
        for own in [regions.local(own) for own in tensors if isinstance(own, Tensor)]:
            if fake_compat.is_fake(own) and (block := block_of(own)) is not None:
                block.purpose = purpose

    def live(self) -> int:
        """The bytes on all devices now."""
        return sum(block.size for block in list(self._live) if block.device is not None)

    def restart(self) -> None:
        """Forget the peaks so far."""
        self._changes = [(block, block.size) for block in list(self._live)]

    def peak(self, together: bool = False) -> Memory:
        """The peak of the fullest device since `restart`. With `together`, this rank's devices count as one."""
        changes = [(0 if together else own.device, own, size) for own, size in self._changes if own.device is not None]
        now, most, fullest, end = Counter[int | None](), 0, None, 0
        for number, (device, _, size) in enumerate(changes):
            now[device] += size
            if now[device] > most:
                most, fullest, end = now[device], device, number + 1
        parts = Counter[str]()
        for device, block, size in changes[:end]:
            parts[block.purpose] += size * (device == fullest)
        return Memory(**parts)

"""Reading one iterable of batches, from its start or from a saved state."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from instep.core.rng import Key, seed_generators, seed_host
from instep.strategies import torch_compat
from instep.strategies.changes import Change, Contents, Removed
from instep.strategies.object_graph import attributes_of

from .batches import count_rows
from .collate import CountingCollate
from .fetch import ByValue, WorkerStart
from .order import set_epoch
from .share import Rows

_NUMBERS = (type(None), bool, int, float)


@dataclass(slots=True)
class Item:
    """A batch as a stream gave it, its size if that can be told, and the stream's state after it."""

    batch: Any
    rows: Rows | None
    state: Any = None


@dataclass(frozen=True)
class Entry:
    """How to reach a batch in mid-pass. By default the stream is read from its start, dropping earlier batches."""

    state: Any = None
    """A `state_dict` to load into the stream before reading."""
    jumps: bool = False
    """Whether `state` leads to the wanted batch, and not to the start of the pass."""
    attributes: dict[str, Any] | None = None
    """`Stream.numbers`, in the run that saved `state`."""


def _number(value: Any) -> Any:
    return value if type(value) in _NUMBERS or value is Removed else "other"


class _Counted(CountingCollate):
    """The counting collate for a stream's loader. A batch with no rows left goes to the step as it is, on all ranks."""

    def __call__(self, samples: Any) -> tuple[Any, int]:
        batch, rows = super().__call__(samples)
        return batch, rows or len(samples)

    def __reduce__(self) -> Any:
        return _Counted, (ByValue(self.collate),)


class Stream:
    """One iterable, read under seeds that depend on the key and the batch's number alone."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.counted = loader, False
        self.leftovers: dict[str, tuple[Any, Any]] = {}
        """The old and new values of the attributes that only `load_state_dict` sets, such as a starting offset."""
        self.stateful = loader if hasattr(loader, "load_state_dict") else None
        if type(loader).__iter__ is DataLoader.__iter__:
            self.loader = loader = copy.copy(loader)
            loader.worker_init_fn = WorkerStart(loader.worker_init_fn)
            self.counted = loader.batch_sampler is not None and not hasattr(loader.dataset, "__getitems__")
            if self.counted:
                loader.collate_fn = _Counted(loader.collate_fn)
            if isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "load_state_dict"):
                self.stateful = None if loader.num_workers else loader.dataset  # workers hold copies of their own
            spawns = loader.multiprocessing_context and loader.multiprocessing_context.get_start_method() != "fork"
            self.dataset = loader.dataset
            if spawns and isinstance(loader.dataset, IterableDataset):
                vars(loader)["dataset"] = ByValue(loader.dataset)

    def items(self, key: Key, epoch: int, start: int, beat: Callable[[], object], entry: Entry) -> Iterator[Item]:
        """Yield `epoch` under `key` from batch `start`, reached by `entry`. Each skipped batch calls `beat`."""
        loader = self.loader
        seed_host(key)
        seed_generators(loader, key)
        for owner in (loader, getattr(loader, "batch_sampler", None), getattr(self, "dataset", None)):
            set_epoch(owner, epoch)
        if isinstance(loader, DataLoader):
            torch_compat.forget_workers(loader)  # persistent workers would carry their generators over
        if entry.state is not None:
            self._load(entry)
        batches, end = iter(loader), object()
        for index in count(start if entry.jumps else 0):
            seed_host((*key, index))
            batch: Any = next(batches, end)
            if batch is end:
                return
            if index >= start:
                batch, rows = batch if self.counted else (batch, count_rows(batch))
                yield Item(batch, None if rows is None else (rows,), self.state())
            else:
                beat()

    def _load(self, entry: Entry) -> None:
        assert self.stateful is not None
        before = Contents(self.stateful)
        self.stateful.load_state_dict(copy.deepcopy(entry.state))
        for name, value in before.change_to(Contents(self.stateful)).parts.items():
            old = before.attributes.get(str(name), Removed)
            never_changed = entry.attributes is not None and entry.attributes.get(str(name), Removed) == _number(old)
            if isinstance(name, str) and never_changed and _number(old) != "other":
                self.leftovers[name] = old, value

    def _unchanged_leftovers(self) -> dict[str, Any]:
        now = attributes_of(self.stateful)
        return {name: old for name, (old, loaded) in self.leftovers.items() if now.get(name, Removed) is loaded}

    def tidy(self) -> None:
        """After a pass: take back the `leftovers`, or each later pass would start from the loaded state too."""
        if self.leftovers:
            Change(self.stateful, dict(self._unchanged_leftovers().items())).apply()
            self.leftovers = {}

    def numbers(self) -> dict[str, Any]:
        """The stream's attributes, without the effect of `leftovers`. Values that are not numbers become "other"."""
        values = attributes_of(self.stateful) | self._unchanged_leftovers()
        return {name: _number(value) for name, value in values.items() if value is not Removed}

    def state(self) -> Any:
        """A copy of the stream's `state_dict`, if it has one."""
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

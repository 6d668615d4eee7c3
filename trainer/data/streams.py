"""Iterable data sets, and any other iterable of batches."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from instep.core.rng import Key, seed_generators, seed_host
from instep.strategies import torch_compat
from instep.strategies.errors import ConfigError

from .batches import Splitter, count_rows, digest
from .collate import CountingCollate
from .fetch import ByValue, WorkerStart
from .indexed import longest_cycle
from .merge import Merger
from .order import length_of, set_epoch
from .share import Rows, Share, Sharing, cut

_NEXT_BATCH = "the next batch of a stream"


@dataclass(slots=True)
class _Item:
    """A batch as a stream gave it, its size if that can be told, and the stream's state after it."""

    batch: Any
    rows: Rows | None
    state: Any = None


class _Counted(CountingCollate):
    """For a stream's loader. A batch that is left with no rows goes to the step as it is, on every rank."""

    def __call__(self, samples: Any) -> tuple[Any, int]:
        batch, rows = super().__call__(samples)
        return batch, rows or len(samples)

    def __reduce__(self) -> Any:
        return _Counted, (ByValue(self.collate),)


class _Stream:
    """One iterable, read under seeds that depend on the key and the batch's number alone."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.counted = loader, False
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

    def items(self, key: Key, epoch: int, start: int = 0, state: Any = None) -> Iterator[_Item]:
        """The batches of `epoch` from `start`, which it reaches through `state` if it can, and else by replay."""
        loader = self.loader
        seed_host(key)
        seed_generators(loader, key)
        for owner in (loader, getattr(loader, "batch_sampler", None), getattr(self, "dataset", None)):
            set_epoch(owner, epoch)
        if isinstance(loader, DataLoader):
            torch_compat.forget_workers(loader)  # persistent workers would carry their generators over
        jumps = state is not None and self.stateful is not None
        if jumps and self.stateful is not None:
            self.stateful.load_state_dict(copy.deepcopy(state))
        batches, end = iter(loader), object()
        for index in count(start if jumps else 0):
            seed_host((*key, index))
            batch: Any = next(batches, end)
            if batch is end:
                return
            if index >= start:
                batch, rows = batch if self.counted else (batch, count_rows(batch))
                yield _Item(batch, None if rows is None else (rows,), self.state())

    def state(self) -> Any:
        """A copy of the stream's `state_dict`, if it has one."""
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())


class StreamSource:
    """The source for any other iterable. Its next batch is unknown, so the ranks swap a small message about each.

    Args:
        loaders: Read side by side.
        join: Makes one batch of a batch from each loader.
        key: Seeds the order and the augmentation.
        sharing: How the batches are dealt out.
        own: True if each rank reads a stream of its own. Otherwise all read the same batches and take their shares.
    """

    def __init__(
        self, loaders: list[Any], join: Callable[[list[Any]], Any], key: Key, sharing: Sharing, own: bool
    ) -> None:
        self.loaders = loaders
        self.streams: list[_Stream] = []
        self.join, self.sharing, self.world, self.own = join, sharing, sharing.world, own
        self.mesh = sharing.world.mesh
        self.key = (*key, self.mesh.data_rank) if own else (*key, 0)
        self.group = sharing.replicas if own and not sharing.whole else 1
        self._others_length: list[int | None] = []
        self.splits, self.splitter = not own, Splitter()
        self._peeked: Iterator[_Item] | None = None
        self._read = 0
        """A digest of all batches so far."""

    @property
    def length(self) -> int | None:
        return _longest([_longest([length_of(own) for own in self.loaders], self.group), *self._others_length])

    @property
    def batch_size(self) -> int | None:
        size = getattr(self.loaders[0], "batch_size", None)
        return size * (self.mesh.data_size * self.group if self.own else 1) if isinstance(size, int) else None

    def can_start_again(self) -> bool:
        held = [getattr(loader, "dataset", loader) for loader in self.loaders]
        return not any(isinstance(own, Iterator) or hasattr(own, "load_state_dict") for own in (*held, *self.loaders))

    def agree_on_length(self) -> None:
        if self.own:
            self._others_length = []
            lengths = self.world.gather(self.length, "the opening of a loader")
            self._others_length = lengths[: self.world.rank] + lengths[self.world.rank + 1 :]

    def _items(self, key: Key, epoch: int, start: int, state: Any) -> Iterator[_Item]:
        if self._peeked is not None:
            items, self._peeked = self._peeked, None
            return items
        start *= self.group
        self.streams = [_Stream(loader) for loader in self.loaders]  # a hook may have changed a collate function
        if len(self.streams) == 1:
            items = self.streams[0].items(key, epoch, start, state)
        else:
            items = islice(map(self._combine, longest_cycle(self._passes(key, epoch))), start, None)
        return items if self.group == 1 else map(_concatenate, iter(lambda: list(islice(items, self.group)), []))

    def _passes(self, key: Key, epoch: int) -> list[Callable[[int], Iterator[_Item]]]:
        def passes(number: int) -> Callable[[int], Iterator[_Item]]:
            return lambda cycle: self.streams[number].items((*key, number, cycle), epoch)

        return [passes(number) for number in range(len(self.streams))]

    def _combine(self, items: list[_Item]) -> _Item:
        rows = tuple(item.rows[0] for item in items if item.rows)
        return _Item(self.join([item.batch for item in items]), rows if len(rows) == len(items) else None)

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        state: Any = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        self.agree_on_length()
        key = self.sharing.seeder.data_key(self.key, epoch, start > 0, self.world)
        items = islice(self._items(key, epoch, start, state), None if limit is None else max(limit - start, 0))
        item, dummy = next(items, None), None
        for index in count(start):
            following = None if item is None else next(items, None)
            if item is not None and following is None and item.state is not None:
                item.state = self.streams[0].state()  # where the next epoch will find it
            if self.own and self.sharing.whole:
                if item is None:
                    return
                index = index * self.mesh.data_size + self.mesh.data_rank
                share = self._whole(item, index, following is None)
            elif self.own:
                dummy = item or dummy
                share, dummy = self._own_share(item, dummy, index, following is None)
            else:
                share = self._common_share(item, index, following is None)
            if share is None:
                return
            if wanted is None or wanted(index):
                yield share
            if share.last:
                return
            item = following

    def _whole(self, item: _Item, index: int, last: bool) -> Share | None:
        rows = item.rows or (1,)
        return Share(item.batch, rows, rows[:1], rows[0], index, last, stream_state=item.state)

    def _own_share(self, item: _Item | None, dummy: _Item | None, index: int, last: bool) -> tuple[Share | None, Any]:
        size = 0 if item is None else (item.rows or (1,))[0]
        ragged = item is not None and item.rows is not None and len(item.rows) > 1 and item.rows
        everyone = self.world.gather_shares((size, last, dummy is None, ragged), _NEXT_BATCH)
        sizes, lasts, lacking, rows = zip(*everyone, strict=True)
        if not any(sizes):
            return None, None
        if len({tuple(n / own[0] for n in own) for own in rows if own}) > 1:
            raise ConfigError(
                f"The ranks' training streams gave batches in different proportions ({[r for r in rows if r]}), "
                "so no one weight is right for all the terms of the loss. Use split_batches=True, or drop_last=True."
            )
        if any(lacking):
            lender = next(share for share, samples in enumerate(sizes) if samples)
            lent = self.world.gather_shares(item if self.mesh.data_rank == lender else None, _NEXT_BATCH)
            dummy = dummy or lent[lender]
        assert dummy is not None
        state = None if item is None else item.state
        return Share(dummy.batch, dummy.rows or (1,), sizes, size, index, all(lasts), None, state), dummy

    def _common_share(self, item: _Item | None, index: int, last: bool) -> Share | None:
        ranks = self.mesh.data_size
        if self.world.size > 1:
            self._read = hash((self._read, digest(item.batch), item.rows or (), last)) if item else 0
            if not self.sharing.whole or index == 0:  # predicting ranks must not wait for each other's batches
                self.confirm()
        if item is None or ranks == 1 or self.sharing.whole:
            return None if item is None else self._whole(item, index, last)
        if item.rows is None:
            raise ConfigError(
                f"The stream's batches ({type(item.batch).__name__}) hold no tensor, array or list whose length gives "
                "their size, so they cannot be split. Batch them with a DataLoader, or set split_batches=False."
            )
        borders = cut(item.rows, ranks)
        sizes = [stop - begin for begin, stop in pairwise(borders[0])]
        size = sizes[self.mesh.data_rank]
        batch, rows = self.splitter.take(item.batch, item.rows, borders, self.mesh.data_rank if size else 0)
        return Share(batch, rows, sizes, size, index, last, stream_state=item.state)

    def confirm(self) -> None:
        if not self.own and len(set(self.world.gather(self._read, _NEXT_BATCH))) > 1:
            raise ConfigError(
                "The ranks read different data from the same stream. With split_batches=True each takes its share "
                "of one common batch. If the stream already gives each rank its own data, set split_batches=False; "
                "otherwise make it repeatable under the global seeds."
            )

    def fingerprint(self) -> str:
        items = self._items((*self.key, 0), 0, 0, None)
        opening = list(islice(items, 2))
        self._peeked = chain(opening, items)  # a generator cannot be started again
        digests = self.world.gather_shares(digest([item.batch for item in opening], most=None), _NEXT_BATCH)
        return f"stream-{self.length}-" + "-".join(f"{value:08x}" for value in digests[: None if self.own else 1])

    def close(self) -> None:
        self.streams = []


def _longest(lengths: list[int | None], group: int = 1) -> int | None:
    """The steps that the longest stream lasts, at `group` batches a step. None if any length is unknown."""
    known = [length for length in lengths if length is not None]
    return -(-max(known) // group) if len(known) == len(lengths) else None


def _concatenate(items: list[_Item]) -> _Item:
    """The batches of a process's replicas, as one."""
    rows = [item.rows or (1,) for item in items]
    batch = Merger().merge([item.batch for item in items], [own[0] for own in rows], path="batch")
    return replace(items[-1], batch=batch, rows=tuple(map(sum, zip(*rows, strict=True))))

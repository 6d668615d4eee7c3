"""Iterable data sets, and any other iterable of batches."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, pairwise
from typing import Any

from instep.core.rng import Key
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .batches import Splitter, digest
from .bookmark import Bookmark, Place
from .carried import Carried
from .combine import LONGEST, combined_length, side_by_side
from .fingerprint import fingerprint
from .held import has_buffer, undo_point
from .merge import Merger
from .order import length_of
from .share import Share, Sharing, cut
from .stream_reader import Entry, Item, Stream

_NEXT_BATCH = "the next batch of a stream"
_FROM_THE_START = Entry()


class StreamSource:
    """The source for any other iterable. Its next batch is unknown, so the ranks swap a small message about each.

    Args:
        loaders: The loaders to read side by side.
        join: Makes one batch of a batch from each loader.
        key: Seeds the order and the augmentation.
        sharing: How the batches are dealt out.
        own: True if each rank reads a stream of its own. Otherwise all read the same batches and take their shares.
        mode: What happens when one loader ends. See `side_by_side`.
    """

    def __init__(
        self, loaders: list[Any], join: Callable[[list[Any]], Any], key: Key, sharing: Sharing, own: bool, mode: str
    ) -> None:
        self.mode = mode
        self.loaders = loaders
        self.streams: list[Stream] = []
        self.join, self.sharing, self.world, self.own = join, sharing, sharing.world, own
        self.mesh = sharing.world.mesh
        self.key = (*key, self.mesh.data_rank) if own else (*key, 0)
        self.group = sharing.replicas if own and not sharing.whole else 1
        self._others_length: list[int | None] = []
        self.splits, self.splitter = not own, Splitter()
        self._peeked: Iterator[Item] | None = None
        self._first_state: Any = None
        """The stream's state at the start of this pass. None unless an earlier pass has left one."""
        self._latest_state: Any = None
        self._carried: Carried | None = None
        self._read = 0
        """A digest of all batches so far."""

    @property
    def length(self) -> int | None:
        own = combined_length([length_of(loader) for loader in self.loaders], self.mode)
        return combined_length([own and -(-own // self.group), *self._others_length], LONGEST)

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

    def _items(self, key: Key, epoch: int, start: int, entry: Entry = _FROM_THE_START) -> Iterator[Item]:
        if self._peeked is not None:
            items, self._peeked = self._peeked, None
            return items
        start *= self.group
        self._open()
        beat = partial(self.world.heartbeat.enter, Phase.STARTUP)  # a long replay is no hang
        if len(self.streams) == 1:
            items = self.streams[0].items(key, epoch, start, beat, entry)
            items = (replace(item, batch=self.join([item.batch])) for item in items)
        else:

            def passes(number: int) -> Callable[[int], Iterator[Item]]:
                return lambda cycle: self.streams[number].items((*key, number, cycle), epoch, 0, beat, entry)

            together = side_by_side([passes(number) for number in range(len(self.streams))], self.mode)
            items = map(self._combine, together)
            for _ in islice(items, start):
                beat()
        return items if self.group == 1 else map(_concatenate, iter(lambda: list(islice(items, self.group)), []))

    def _open(self) -> None:
        self.close()
        self.streams = [Stream(loader) for loader in self.loaders]  # a hook may have changed a collate function

    def _stateful(self) -> Any:
        return self.streams[0].stateful if len(self.streams) == 1 else None

    # Resuming.

    def _resumed(self, key: Key, epoch: int, start: int, place: Place) -> Iterator[Item]:
        """The pass from `start`, for a run that left off at `place`."""
        self._open()
        mark, state = place.state() or {}, None if self._stateful() is None else place.stream
        self._carried = Carried(self.loaders, saved=None if self._stateful() is None else self.loaders[0])
        self._carried.check(mark, at_border=not start)
        if "batch" not in mark:
            if state is not None and start:
                warnings.warn(
                    "This checkpoint does not say which batch was due next, so the stream's `state_dict` is trusted. "
                    "If it leaves out a shuffle buffer, the samples that were in it are missed in this epoch.",
                    stacklevel=1,
                )
            return self._items(key, epoch, start, Entry(state, jumps=state is not None))
        self._first_state = mark["first_state"] if start else state
        if start and not mark["exhausted"]:
            return self._seek(key, epoch, start, mark)
        if self._stateful() is not None:  # end the saved pass as it ended then, since the next may depend on that
            earlier = key if start else (*self.key, mark["epoch"])
            if mark["exhausted"]:
                quickest = max(self._entries(mark), key=lambda own: own.jumps)
                for _ in self._items(earlier, mark["epoch"], mark["index"], quickest):
                    self.world.heartbeat.enter(Phase.STARTUP)
            else:
                self._seek(earlier, mark["epoch"], mark["index"], mark)
        return iter(()) if start and mark["index"] < start else self._items(key, epoch, start)

    def _entries(self, mark: Bookmark) -> list[Entry]:
        """The ways to the batch of `mark`, in the order in which to try them."""
        jump, from_first = (Entry(mark[name], name == "state", mark["attributes"]) for name in ("state", "first_state"))
        usable = [own for own in (jump, from_first) if own.state is not None and self._stateful() is not None]
        doubtful = has_buffer(self.loaders[0])  # a jump may give the right batch and still lose the shuffle buffer
        return sorted([_FROM_THE_START, *usable], key=lambda own: own.jumps == doubtful)

    def _seek(self, key: Key, epoch: int, start: int, mark: Bookmark) -> Iterator[Item]:
        """The pass from `start`. It tries each `Entry` until one gives the batch that `mark` recorded."""
        entries = self._entries(mark)
        undo = undo_point(self._stateful())
        for number, entry in enumerate(entries + entries[:1] * (len(entries) > 1)):  # if none fits, use the first
            if number:
                self.close()
                undo()
            items = self._items(key, epoch, start, entry)
            opening = list(islice(items, 1))
            if mark["index"] == start and opening and fingerprint(opening[0].batch) == mark["batch"]:
                break
        else:
            tried = "neither its `state_dict` nor a replay leads" if len(entries) > 1 else "a replay does not lead"
            warnings.warn(
                f"The resume is not exact. In the training stream, {tried} to the batch that was due, number "
                f"{mark['index']} of epoch {epoch}, so samples may be repeated or missed. The data, the number of "
                "workers or of per-rank streams has changed, or the stream is not repeatable under the global seeds.",
                stacklevel=1,
            )
        return chain(opening, items)

    def _bookmark(self, epoch: int, index: int, item: Item, state: Any, first_state: Any, exhausted: bool) -> Bookmark:
        return {
            "epoch": epoch,
            "index": index,
            "batch": fingerprint(item.batch),
            "state": state,
            "first_state": first_state,
            "exhausted": exhausted,
            "carried": {} if self._carried is None else self._carried.changed(),
            "attributes": None if self._stateful() is None else self.streams[0].numbers(),
        }

    # A pass.

    def _combine(self, items: list[Item | None]) -> Item:
        rows = tuple(item.rows[0] for item in items if item and item.rows)
        known = len(rows) == len(items) - items.count(None)
        return Item(self.join([item and item.batch for item in items]), rows if known else None)

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        place: Place | None = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        self.agree_on_length()
        key = self.sharing.seeder.data_key(self.key, epoch, start > 0, self.world)
        self._first_state = self._latest_state
        items = self._items(key, epoch, start) if place is None else self._resumed(key, epoch, start, place)
        items = islice(items, None if limit is None else max(limit - start, 0))
        item, dummy = next(items, None), None
        before, bookmark = (place.stream, place.bookmark) if start and place else (None, None)
        for index in count(start):
            following = None if item is None else next(items, None)
            if item is not None and following is not None:
                bookmark = partial(self._bookmark, epoch, index + 1, following, item.state, self._first_state, False)
                before = item.state
            elif item is not None:
                bookmark = partial(self._bookmark, epoch, index, item, before, self._first_state, index + 1 != limit)
                item.state = self._latest_state = item.state and self.streams[0].state()  # as the next pass finds it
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
            share.bookmark = bookmark
            if wanted is None or wanted(index):
                yield share
            if share.last:
                return
            item = following

    def _whole(self, item: Item, index: int, last: bool) -> Share | None:
        rows = item.rows or (1,)
        return Share(item.batch, rows, rows[:1], rows[0], index, last, stream_state=item.state)

    def _own_share(self, item: Item | None, dummy: Item | None, index: int, last: bool) -> tuple[Share | None, Any]:
        size = 0 if item is None else (item.rows or (1,))[0]
        ragged = item is not None and item.rows is not None and len(item.rows) > 1 and item.rows
        everyone = self.world.gather_shares((size, last, dummy is None, ragged), _NEXT_BATCH)
        sizes, lasts, lacking, rows = zip(*everyone, strict=True)
        if not any(sizes):
            return None, None
        if len({tuple(n / own[0] for n in own) for own in rows if own}) > 1:
            raise ConfigError(
                f"The ranks' training streams gave batches in different proportions ({[r for r in rows if r]}), "
                "so one weight per rank cannot suit every loss term. Use split_batches=True, or drop_last=True."
            )
        if any(lacking):
            lender = next(share for share, samples in enumerate(sizes) if samples)
            lent = self.world.gather_shares(item if self.mesh.data_rank == lender else None, _NEXT_BATCH)
            dummy = dummy or lent[lender]
        assert dummy is not None
        state = None if item is None else item.state
        return Share(dummy.batch, dummy.rows or (1,), sizes, size, index, all(lasts), None, state), dummy

    def _common_share(self, item: Item | None, index: int, last: bool) -> Share | None:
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
        items = self._items((*self.key, 0), 0, 0)
        opening = list(islice(items, 2))
        self._peeked = chain(opening, items)  # a generator cannot be started again
        digests = self.world.gather_shares(digest([item.batch for item in opening], most=None), _NEXT_BATCH)
        return f"stream-{self.length}-" + "-".join(f"{value:08x}" for value in digests[: None if self.own else 1])

    def close(self) -> None:
        for stream in self.streams:
            stream.tidy()
        self.streams = []


def _concatenate(items: list[Item]) -> Item:
    """Join the batches of a process's replicas into one."""
    rows = [item.rows or (1,) for item in items]
    batch = Merger().merge([item.batch for item in items], [own[0] for own in rows], path="batch")
    return replace(items[-1], batch=batch, rows=tuple(map(sum, zip(*rows, strict=True))))

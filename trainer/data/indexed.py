"""Map-style loaders: every rank derives the same global batches, and loads only its own share."""

import pickle
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import DataLoader, Subset

from instep.core.rng import Key

from .agreement import check_same_data
from .batches import digest
from .bookmark import Bookmark, Place
from .carried import Carried
from .collate import CountingCollate
from .combine import CYCLE, combined_length, side_by_side
from .fetch import FAILED, Loaded, Reader, Readers, WorkerStart, unchanged
from .fingerprint import fingerprint
from .order import Draw, Order, length_of
from .share import Share, Sharing, bounds, cut

_Planned = tuple[Share, list[Draw]]
"""A share whose `batch` is still the draws to load, and the draws of the whole global batch."""


def _in_whole(dataset: Any, indices: Any) -> Any:
    """The `indices` of `dataset`, mapped through any `Subset`s to the underlying data set."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [str(dataset.indices[index]) for index in indices]
    return indices


class _Requests:
    """The sampler of the workers' loader. It can be refilled, so that persistent workers serve every epoch."""

    draws: Iterator[list[Draw]] = iter(())

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.draws


class IndexedSource:
    """The source for map-style DataLoaders. It knows each batch's indices in advance, and loads only its own.

    Args:
        loaders: The loaders to read side by side.
        join: Makes one batch of a batch from each loader.
        key: Seeds the order and the augmentation.
        sharing: How the batches are dealt out.
        mode: What happens when one loader ends. See `side_by_side`.
    """

    _carried: Carried | None = None

    def __init__(
        self,
        loaders: list[DataLoader[Any]],
        join: Callable[[list[Any]], Any],
        key: Key,
        sharing: Sharing,
        mode: str = CYCLE,
    ) -> None:
        self.mode = mode
        self.join, self.key, self.sharing, self.first = join, key, sharing, loaders[0]
        mesh = sharing.world.mesh
        self.data_rank, self.data_size = (0, 1) if sharing.whole else (mesh.data_rank, mesh.data_size)
        replicas = 1 if sharing.whole else sharing.replicas
        spreads = sharing.conventions.shards_samplers
        self.orders = [Order(loader, not sharing.split, self.data_size, replicas, spreads) for loader in loaders]
        self.splits = self.orders[0].group == 1
        self.loaders = loaders
        self.collates = [CountingCollate(loader.collate_fn, self.data_size > 1) for loader in loaders]
        self.readers = Readers([], shares=self.data_size > 1)
        self._look_at_loaders()
        self.requests = _Requests()
        self.workers: DataLoader[Any] | None = None
        lead = max(loaders, key=lambda loader: loader.num_workers)
        pin = sharing.pin and lead.pin_memory
        if pin or (lead.num_workers and not all(reader.gathers for reader in self.readers.readers)):
            self.workers = DataLoader(
                self.readers,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self.requests,
                collate_fn=unchanged,
                num_workers=lead.num_workers,
                pin_memory=pin,
                timeout=lead.timeout,
                worker_init_fn=WorkerStart(lead.worker_init_fn, lead.dataset),
                multiprocessing_context=lead.multiprocessing_context,
                prefetch_factor=lead.prefetch_factor,
                persistent_workers=lead.persistent_workers,
            )

    @property
    def length(self) -> int | None:
        return combined_length([order.length for order in self.orders], self.mode)

    @property
    def batch_size(self) -> int | None:
        return self.orders[0].batch_size

    def can_start_again(self) -> bool:
        return True

    def _look_at_loaders(self) -> None:
        """Rebuild the readers, since a hook may have changed a data set, a transform or a collate function."""
        self.readers.readers = []
        for number, loader in enumerate(self.loaders):
            if self.collates[number].collate is not loader.collate_fn:
                self.collates[number] = CountingCollate(loader.collate_fn, self.data_size > 1)
            held = self.sharing.find_generators(loader.dataset, loader.collate_fn)
            self.readers.readers.append(Reader(loader, self.collates[number], held))

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        place: Place | None = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        self._look_at_loaders()
        key = self.sharing.seeder.data_key(self.key, epoch, start > 0, self.sharing.world)
        if place is not None:
            self._carried = Carried(self.loaders)
            self._carried.check(place.state() or {}, at_border=not start)
        planned = self._plan(self._draws(key, epoch), start, limit, wanted)
        if start and place is not None:
            self._check_place(place.state() or {}, epoch)
        if self.workers is None:
            for share, draws in planned:
                yield self._filled(share, draws, self.readers[share.batch])
            return
        waiting: deque[_Planned] = deque()

        def requests() -> Iterator[list[Draw]]:
            for share, draws in planned:
                waiting.append((share, draws))
                yield share.batch

        self.requests.draws = requests()
        for loaded in self.workers:
            yield self._filled(*waiting.popleft(), loaded)

    def _draws(self, key: Key, epoch: int) -> Iterator[list[Draw]]:
        def passes(number: int) -> Callable[[int], Iterator[Draw]]:
            return lambda cycle: self.orders[number].draws((*key, number, cycle), epoch, number)

        if len(self.orders) == 1:
            return ([draw] for draw in passes(0)(0))
        together = side_by_side([passes(number) for number in range(len(self.orders))], self.mode)
        return ([draw for draw in draws if draw is not None] for draws in together)

    def _plan(
        self, batches: Iterator[list[Draw]], start: int, limit: int | None, wanted: Callable[[int], bool] | None
    ) -> Iterator[_Planned]:
        batches = islice(batches, limit)
        opening = list(islice(batches, 8))
        first = zip(self.loaders, opening[0] if opening else (), strict=False)
        order = fingerprint([_in_whole(loader.dataset, draw.indices) for loader, draw in first])
        self._bookmark = partial(self._mark, [length_of(loader.dataset) for loader in self.loaders], order)
        if self.sharing.world.size > 1:  # now, while all ranks are at the same point
            check_same_data(self.sharing.world, self.loaders, self.readers.readers, opening, self.length)
        numbered = zip(count(), pairwise(chain(opening, batches, [None])))
        return (
            (self._share(draws, index, following is None), draws)
            for index, (draws, following) in islice(numbered, start, None)
            if draws is not None and (wanted is None or wanted(index))
        )

    def _mark(self, sizes: list[int | None], order: int) -> Bookmark:
        return {"sizes": sizes, "order": order, "carried": {} if self._carried is None else self._carried.changed()}

    def _check_place(self, saved: Bookmark, epoch: int) -> None:
        now: Bookmark = self._bookmark()
        if saved.get("sizes", now["sizes"]) != now["sizes"]:
            then, here = (" and ".join(map(str, own["sizes"])) for own in (saved, now))
            cause = f"The training data had {then} samples when the run stopped, and now has {here}"
        elif saved.get("order", now["order"]) != now["order"]:
            cause = "The training loader's sampler or `Subset` draws other samples than when the run stopped"
        else:
            return
        warnings.warn(
            f"{cause}. So the resume is not exact: the rest of epoch {epoch} may repeat some samples and miss others. "
            "To avoid that, finish the epoch with the data and the sampler as they were.",
            stacklevel=1,
        )

    def _filled(self, share: Share, draws: list[Draw], loaded: Sequence[Loaded]) -> Share:
        """Put the `loaded` batches into `share`, and correct its sizes if a collate function changed the rows."""
        readers = self.readers.readers
        if self.data_size > 1 and not all(reader.keeps_rows for reader in readers):
            loaded = self._agree_on_rows(share, draws, loaded)
        elif self.data_size == 1 and loaded[0][1] not in (0, share.size):
            share.size, share.sizes = loaded[0][1], [loaded[0][1]]
        share.bookmark = self._bookmark
        share.copies = partial(readers[0].copies, share.batch[0]) if len(readers) == 1 else None
        batches = [batch for batch, _ in loaded]
        if len(batches) < len(readers):  # some loaders have ended
            found = {draw.loader: batch for draw, batch in zip(draws, batches, strict=True)}
            batches = [found.get(number) for number in range(len(readers))]
        share.batch = self.join(batches)
        share.rows = tuple([rows or planned for (_, rows), planned in zip(loaded, share.rows, strict=True)])
        return share

    def _agree_on_rows(self, share: Share, draws: list[Draw], loaded: Sequence[Loaded]) -> Sequence[Loaded]:
        """A collective: exchange row counts. A rank that is left with no rows loads the whole batch as its dummy."""
        rows = tuple([rows for _, rows in loaded])
        everyone = self.sharing.world.gather_shares(rows if share.size else (0,) * len(rows), "the next batch's size")
        sizes = [own[0] if min(own) > 0 else 0 for own in everyone]
        if min(rows) <= 0:
            readers = [self.readers.readers[draw.loader] for draw in draws]
            whole = [reader.read(draw) for reader, draw in zip(readers, draws, strict=True)]
            if FAILED in rows and share.size and whole[0][1] != sum(sizes):  # not for lack of samples: let it raise
                for reader, draw in zip(readers, share.batch, strict=True):
                    reader.read(draw)
            loaded = whole
        lost = any(max(own) > 0 >= min(own) for own in everyone)
        if lost or len({tuple(n / own[0] for n in own) for own in everyone if min(own) > 0}) > 1:
            warnings.warn(
                "The collate functions of the training loaders left the ranks with rows in different proportions, so "
                "one weight per rank cannot suit every loss term. Take each term's mean with `self.global_mean`.",
                stacklevel=1,
            )
        if any(sizes):  # if no rank has rows, each keeps what one process would get, such as None
            share.sizes, share.size = sizes, sizes[self.data_rank]
        return loaded

    def _share(self, draws: list[Draw], index: int, last: bool) -> Share:
        if self.data_size == 1:
            rows = tuple([len(draw.indices) for draw in draws])
            return Share(draws, rows, rows[:1], rows[0], index, last, draws[0].indices)
        given = draws[0].borders if len(draws) == 1 else None
        borders = [given] if given else cut(tuple(len(draw.indices) for draw in draws), self.data_size)
        sizes = [stop - begin for begin, stop in pairwise(borders[0])]
        part = self.data_rank if sizes[self.data_rank] else 0
        own = [
            Draw(draw.indices[edges[part] : edges[part + 1]], draw.key, draw.position + edges[part], draw.loader)
            for draw, edges in zip(draws, borders, strict=True)
        ]
        rows = tuple(len(draw.indices) for draw in own)
        return Share(own, rows, sizes, sizes[self.data_rank], index, last, own[0].indices[: sizes[self.data_rank]])

    def agree_on_length(self) -> None:
        """Nothing to do: every rank has derived the same length."""

    def confirm(self) -> None:
        """Nothing to do: the ranks have compared their draws already."""

    def fingerprint(self) -> str:
        reader = self.readers.readers[0]
        batches = [draws[0] for draws in islice(self._draws((*self.key, 0), 0), self.length or 16)]
        spread = [batches[index] for index in sorted(set(bounds(len(batches) - 1, 8)))]
        contents = [reader.dataset.tensors] if reader.gathers else [reader.read(draw)[0] for draw in spread]
        order = zlib.crc32(pickle.dumps([repr(draw.indices) for draw in batches], protocol=4))
        return f"{length_of(self.first.dataset)}-{order:08x}-{digest(contents, most=None):08x}"

    def close(self) -> None:
        self.workers = None

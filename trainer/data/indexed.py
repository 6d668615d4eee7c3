"""Map-style loaders: every rank derives the same global batches, and loads only its own share."""

import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, pairwise
from typing import Any

from torch.utils.data import DataLoader

from instep.core.rng import Key
from instep.strategies.errors import ConfigError

from .batches import digest
from .fetch import Reader, Readers, WorkerStart, unchanged
from .order import Draw, Order, length_of
from .share import Share, Sharing, bounds, cut


def longest_cycle(passes: Sequence[Callable[[int], Iterator[Any]]]) -> Iterator[list[Any]]:
    """An item from each pass until the longest ends. The shorter ones start again, as in Lightning."""
    iterators, cycles, end = [start(0) for start in passes], [0] * len(passes), object()
    while True:
        items = [next(iterator, end) for iterator in iterators]
        ended = [index for index, item in enumerate(items) if item is end]
        if all(cycles[index] or index in ended for index in range(len(passes))):
            return
        for index in ended:
            cycles[index] += 1
            iterators[index] = passes[index](cycles[index])
            items[index] = next(iterators[index], end)
            if items[index] is end:
                raise ConfigError(f"Training loader {index} gives no batches when started again. Use a DataLoader.")
        yield items


class _Requests:
    """The sampler of the workers' loader. It can be refilled, so that persistent workers serve every epoch."""

    draws: Iterator[list[Draw]] = iter(())

    def __iter__(self) -> Iterator[list[Draw]]:
        return self.draws


class IndexedSource:
    """The source for map-style DataLoaders. It knows each batch's indices in advance, and loads only its own.

    Args:
        loaders: Read side by side.
        join: Makes one batch of a batch from each loader.
        key: Seeds the order and the augmentation.
        sharing: How the batches are dealt out.
    """

    def __init__(
        self, loaders: list[DataLoader[Any]], join: Callable[[list[Any]], Any], key: Key, sharing: Sharing
    ) -> None:
        self.join, self.key, self.sharing, self.first = join, key, sharing, loaders[0]
        mesh = sharing.world.mesh
        self.data_rank, self.data_size = (0, 1) if sharing.whole else (mesh.data_rank, mesh.data_size)
        replicas = 1 if sharing.whole else sharing.replicas
        self.orders = [Order(loader, not sharing.split, self.data_size, replicas) for loader in loaders]
        lengths = [order.length for order in self.orders if order.length is not None]
        self.length = max(lengths) if len(lengths) == len(loaders) else None
        self.batch_size = self.orders[0].batch_size
        self.splits = self.orders[0].group == 1
        self.readers = Readers([Reader(loader) for loader in loaders])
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

    def shares(
        self,
        epoch: int,
        start: int = 0,
        limit: int | None = None,
        state: Any = None,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[Share]:
        planned = self._plan(epoch, start, limit, wanted)
        if self.workers is None:
            for share in planned:
                share.batch = self.join(self.readers[share.batch])
                yield share
            return
        waiting: deque[Share] = deque()

        def requests() -> Iterator[list[Draw]]:
            for share in planned:
                waiting.append(share)
                yield share.batch

        self.requests.draws = requests()
        for batches in self.workers:
            share = waiting.popleft()
            share.batch = self.join(batches)
            yield share

    def _draws(self, epoch: int) -> Iterator[list[Draw]]:
        def passes(number: int) -> Callable[[int], Iterator[Draw]]:
            return lambda cycle: self.orders[number].draws((*self.key, epoch, number, cycle), epoch)

        if len(self.orders) == 1:
            return ([draw] for draw in passes(0)(0))
        return longest_cycle([passes(number) for number in range(len(self.orders))])

    def _plan(self, epoch: int, start: int, limit: int | None, wanted: Callable[[int], bool] | None) -> Iterator[Share]:
        """Shares that hold, in place of a batch, the draws to load."""
        batches = islice(self._draws(epoch), limit)
        opening = list(islice(batches, 8))
        self._compare(opening)  # now, while all ranks are at the same point
        numbered = zip(count(), pairwise(chain(opening, batches, [None])))
        return (
            self._share(draws, index, following is None)
            for index, (draws, following) in islice(numbered, start, None)
            if draws is not None and (wanted is None or wanted(index))
        )

    def _compare(self, opening: list[list[Draw]]) -> None:
        if self.sharing.world.size > 1:
            checksum = zlib.crc32(repr([draw.indices for draws in opening for draw in draws]).encode())
            if len(set(self.sharing.world.gather((checksum, self.length), "the start of a pass over the data"))) > 1:
                raise ConfigError(
                    "The ranks drew different batches from the loader's sampler. Let it draw from the global "
                    "generators of torch, numpy or random, or from a generator that it holds as an attribute. "
                    "If each rank is meant to have its own loader, set use_distributed_sampler=False."
                )

    def _share(self, draws: list[Draw], index: int, last: bool) -> Share:
        if self.data_size == 1:
            rows = tuple([len(draw.indices) for draw in draws])
            return Share(draws, rows, rows[:1], rows[0], index, last, draws[0].indices)
        given = draws[0].borders if len(draws) == 1 else None
        borders = [given] if given else cut(tuple(len(draw.indices) for draw in draws), self.data_size)
        sizes = [stop - begin for begin, stop in pairwise(borders[0])]
        part = self.data_rank if sizes[self.data_rank] else 0
        own = [
            Draw(draw.indices[edges[part] : edges[part + 1]], draw.key, draw.position + edges[part])
            for draw, edges in zip(draws, borders, strict=True)
        ]
        rows = tuple(len(draw.indices) for draw in own)
        return Share(own, rows, sizes, sizes[self.data_rank], index, last, own[0].indices[: sizes[self.data_rank]])

    def agree_on_length(self) -> None:
        """Every rank has derived the same length."""

    def confirm(self) -> None:
        """The ranks have compared their draws already."""

    def fingerprint(self) -> str:
        reader = self.readers.readers[0]
        batches = [draws[0] for draws in islice(self._draws(0), self.length or 16)]
        spread = [batches[index] for index in sorted(set(bounds(len(batches) - 1, 8)))]
        contents = [reader.dataset.tensors] if reader.gathers else [reader.read(draw) for draw in spread]
        order = zlib.crc32(pickle.dumps([repr(draw.indices) for draw in batches], protocol=4))
        return f"{length_of(self.first.dataset)}-{order:08x}-{digest(contents, most=None):08x}"

    def close(self) -> None:
        self.workers = None

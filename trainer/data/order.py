"""The global batches of a map-style loader, which every rank derives for itself."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice
from types import SimpleNamespace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from instep.core import generators
from instep.core.rng import Key, seed_generators, seed_host

from .shuffles import batches_of

CHUNK = 256  # batches drawn under one seed; drawing lazily suits huge and endless samplers


@dataclass(slots=True)
class Draw:
    """The indices that a sampler drew for one batch, and what seeds their augmentation."""

    indices: list[Any]
    key: Key
    position: int
    """The position of its first sample in the epoch."""
    loader: int = 0
    """The index of its loader, among those that are read side by side."""
    borders: list[int] | None = None
    """Where each rank's share starts. Set only when each replica takes a whole batch of the loader."""


def length_of(value: Any) -> int | None:
    """`len(value)`, or None if it has no length."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def distributed_sampler(sampler: Any) -> DistributedSampler[Any] | None:
    """The DistributedSampler that `sampler` is or wraps, if any."""
    while sampler is not None and not isinstance(sampler, DistributedSampler):
        sampler = getattr(sampler, "sampler", None)
    return sampler


def rebound(sampler: Any, rank: int, ranks: int) -> Any:
    """A copy of a sampler, or of a chain of them, whose DistributedSampler belongs to this rank."""
    sampler = copy.copy(sampler)
    if isinstance(sampler, DistributedSampler):
        size = len(sampler.dataset)  # type: ignore[arg-type]
        sampler.rank, sampler.num_replicas = rank, ranks
        sampler.num_samples = size // ranks if sampler.drop_last else -(-size // ranks)
        sampler.total_size = sampler.num_samples * ranks
    else:
        sampler.sampler = rebound(sampler.sampler, rank, ranks)
    return sampler


def set_epoch(sampler: Any, epoch: int) -> None:
    """Call `set_epoch` on `sampler` and on the samplers that it wraps."""
    while sampler is not None:
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
        sampler = getattr(sampler, "sampler", None)


class Order:
    """Runs a `loader`'s sampler. With `per_replica`, `ranks × replicas` of its batches make one global batch.

    With `spreads`, samples are dealt to the replicas round-robin. A custom batch sampler's batches stay whole.
    """

    def __init__(
        self, loader: DataLoader[Any], per_replica: bool, ranks: int, replicas: int, spreads: bool = False
    ) -> None:
        self.loader = loader
        self.spreads = spreads and type(loader.batch_sampler).__iter__ is BatchSampler.__iter__  # type: ignore[union-attr]
        self.distributed = distributed_sampler(loader.batch_sampler) is not None
        self.group, self.replicas = ranks * replicas if per_replica or self.distributed else 1, replicas
        self.drop_last = self.group > 1 and bool(getattr(loader.batch_sampler, "drop_last", False))

    @property
    def sampler(self) -> Any:
        """The loader's batch sampler. A DistributedSampler in it is set to one replica, so that it does not pad."""
        return rebound(self.loader.batch_sampler, 0, 1) if self.distributed else self.loader.batch_sampler

    @property
    def length(self) -> int | None:
        """The number of global batches in an epoch, if the sampler has a length."""
        own = length_of(self.sampler)
        return None if own is None else own // self.group if self.drop_last else -(-own // self.group)

    @property
    def batch_size(self) -> int | None:
        """The size of a full global batch, if the sampler has a batch size."""
        size = getattr(self.loader.batch_sampler, "batch_size", None)
        return size * self.group if isinstance(size, int) else None

    def draws(self, key: Key, epoch: int, number: int = 0) -> Iterator[Draw]:
        """The global batches of `epoch`, for the loader with this `number`. They depend on `key` alone."""
        batches, position = self._batches(key, epoch), 0
        while group := list(islice(batches, self.group)):
            if self.drop_last and len(group) < self.group:
                return
            if self.group == 1:
                draw = Draw(group[0], key, position, number)
            elif self.spreads:
                drawn = [index for batch in group for index in batch]
                in_turn = [index for replica in range(self.group) for index in drawn[replica :: self.group]]
                draw = Draw(in_turn, key, position, number)
            else:
                sizes = [len(batch) for batch in group] + [0] * (self.group - len(group))
                borders = list(accumulate(sizes, initial=0))[:: self.replicas]
                draw = Draw([index for batch in group for index in batch], key, position, number, borders)
            position += len(draw.indices)
            yield draw

    def _batches(self, key: Key, epoch: int) -> Iterator[list[Any]]:
        seed_host((*key, "order"))
        sampler = self.sampler
        own = seed_generators(SimpleNamespace(sampler=sampler), key)
        set_epoch(sampler, epoch)
        batches = batches_of(sampler)
        for chunk in count():
            seed_host((*key, "order", chunk))
            drawn = [batch.tolist() if hasattr(batch, "tolist") else list(batch) for batch in islice(batches, CHUNK)]
            states = [generators.state_of(generator) for generator in own if len(drawn) == CHUNK]
            yield from filter(None, drawn)
            if len(drawn) < CHUNK:
                return
            for generator, state in zip(own, states, strict=True):  # the data set may hold the same one
                generators.set_state(generator, state)

"""torch's samplers, in torch's order, without its list of all indices. That list takes over 40 bytes a sample."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

_LISTED = 1 << 14


def _items(indices: Tensor) -> Iterator[int]:
    for start in range(0, len(indices), _LISTED):
        yield from indices[start : start + _LISTED].tolist()


def _permutation(count: int, generator: torch.Generator | None) -> Tensor:
    return torch.randperm(count, generator=generator, dtype=torch.int32 if count < 1 << 31 else torch.int64)


def _random(sampler: Any) -> Iterator[int]:
    count, generator = len(sampler.data_source), sampler.generator
    if sampler.replacement or not count:
        yield from sampler
        return
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_().item()))
    for done in range(0, sampler.num_samples, count):
        yield from _items(_permutation(count, generator)[: sampler.num_samples - done])


def _subset(sampler: Any) -> Iterator[int]:
    for position in _items(_permutation(len(sampler.indices), sampler.generator)):
        yield sampler.indices[position]


def _weighted(sampler: Any) -> Iterator[int]:
    yield from _items(
        torch.multinomial(sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator)
    )


def _distributed(sampler: Any) -> Iterator[int]:
    count = len(sampler.dataset)
    if sampler.num_replicas != 1:
        return chain(sampler)
    if not sampler.shuffle:
        return iter(range(count))
    return _items(_permutation(count, torch.Generator().manual_seed(sampler.seed + sampler.epoch)))


_COMPACT: dict[Any, Callable[[Any], Iterator[int]]] = {
    RandomSampler.__iter__: _random,
    SubsetRandomSampler.__iter__: _subset,
    WeightedRandomSampler.__iter__: _weighted,
    DistributedSampler.__iter__: _distributed,
}


def batches_of(batch_sampler: Any) -> Iterator[Any]:
    """`iter(batch_sampler)`. If both it and its sampler draw as torch's own do, a shuffle takes 4 bytes a sample."""
    stock = getattr(type(batch_sampler), "__iter__", None) is BatchSampler.__iter__
    if stock and (compact := _COMPACT.get(getattr(type(batch_sampler.sampler), "__iter__", None))):
        batch_sampler = copy.copy(batch_sampler)
        batch_sampler.sampler = compact(batch_sampler.sampler)
    batches: Iterator[Any] = iter(batch_sampler)
    return batches

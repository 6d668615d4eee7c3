"""Loading a share's samples, each under its own seed, in this process or in loader workers."""

import copy
import pickle
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from instep.core import generators
from instep.core.rng import next_draws
from instep.strategies.launch.signals import obey_parent_only

from .collate import CountingCollate
from .order import Draw
from .sample_seeds import SampleSeeds

Loaded = tuple[Any, int]
"""A collated batch, and its count of rows."""

FAILED = -1
"""The row count of a share whose collate function raised, perhaps because it had filtered out every sample."""


class Reader:
    """Loads and collates given samples of a data set.

    Args:
        loader: The loader whose current data set is read.
        collate: Wraps the loader's collate function.
        held: The generators that the data set and the collate function hold, from `HeldGenerators.find`.
    """

    def __init__(self, loader: DataLoader[Any], collate: CountingCollate, held: Sequence[tuple[Any, int]]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = collate
        self.held = held
        self.subsets: list[Subset[Any]] = []
        while type(self.dataset) is Subset:
            self.subsets.append(self.dataset)
            self.dataset = self.dataset.dataset
        many = hasattr(self.dataset, "__getitems__")
        self.keeps_rows = collate.collate is default_collate and not many
        """Whether a batch is sure to have a row for each index."""
        plain = type(self.dataset).__getitem__ is TensorDataset.__getitem__ and self.keeps_rows
        self.gathers = plain and all(type(t) is Tensor and t.layout == torch.strided for t in self.dataset.tensors)
        """Whether the data set is a plain TensorDataset, so that a batch takes one `index_select` for each tensor."""

    def read(self, draw: Draw, is_share: bool = False) -> Loaded:
        """Load and collate `draw`, seeding each sample by its position. If it `is_share`, the count may be FAILED."""
        indices = self._in_whole(draw.indices)
        if self.gathers:
            with suppress(IndexError, TypeError, RuntimeError):  # other kinds of index are left to the data set
                rows = torch.frombuffer(array("q", indices), dtype=torch.int64)
                return [_rows_of(own, rows) for own in self.dataset.tensors], len(indices)
        samples = self._samples(indices, draw)
        try:
            batch, count = self.collate(samples)
        except Exception:
            if is_share and not self.keeps_rows:
                return None, FAILED
            raise
        return batch, len(indices) if count is None else count

    def copies(self, draw: Draw, order: Sequence[int]) -> Any:
        """A batch that copies the first sample of `draw` for each 0 in `order`, and the last sample for each 1."""
        samples = self._samples(self._in_whole([draw.indices[0], draw.indices[-1]]), draw)
        return self.collate.collate([copy.deepcopy(samples[own]) for own in order])

    def _in_whole(self, indices: list[Any]) -> list[Any]:
        for subset in self.subsets:
            indices = [subset.indices[index] for index in indices]
        return indices

    def _samples(self, indices: list[Any], draw: Draw) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        if many is None:
            return self._seeds.load(self.dataset.__getitem__, indices, draw.key, draw.position)
        self._seeds.seed(draw.key, draw.position)
        untouched = self._generators_now()
        self._seeds.seed(draw.key, draw.position)
        samples = many(indices)
        if self._generators_now() == untouched or not isinstance(samples, list) or len(samples) != len(indices):
            return samples  # otherwise it augments, and each sample needs its own seed
        return self._seeds.load(lambda index: many([index])[0], indices, draw.key, draw.position)

    @cached_property
    def _seeds(self) -> SampleSeeds:
        return SampleSeeds(self.dataset, self.held)

    def _generators_now(self) -> object:
        return next_draws(), [generators.state_of(generator) for generator, _ in self.held]


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device, non_blocking=not tensor.is_mps))


class ByValue:
    """Pickles as the object that it holds, even one defined in a notebook: spawned workers need that."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return pickle.loads, (cloudpickle.dumps(self.value),)


class Readers:
    """The workers' data set. Its index is one draw for each of `readers`: a whole batch, or a share with `shares`."""

    def __init__(self, readers: list[Reader], shares: bool) -> None:
        self.readers = readers
        self.shares = shares

    def __getitem__(self, draws: Sequence[Draw]) -> list[Loaded]:
        return [self.readers[draw.loader].read(draw, self.shares) for draw in draws]

    def __reduce__(self) -> Any:
        return Readers, (ByValue(self.readers), self.shares)


class WorkerStart:
    """A `worker_init_fn` that ties the worker to its rank, and then calls `theirs`, the user's own."""

    def __init__(self, theirs: Callable[[int], None] | None, dataset: Any = None) -> None:
        self.theirs, self.dataset = theirs, dataset

    def __call__(self, worker: int) -> None:
        obey_parent_only()
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, Readers):  # the user's code expects its own data set here
            object.__setattr__(
                info, "dataset", info.dataset.readers[0].dataset if self.dataset is None else self.dataset
            )
        if self.theirs is not None:
            self.theirs(worker)

    def __reduce__(self) -> Any:
        return WorkerStart, (ByValue(self.theirs),)


def unchanged(batch: Any) -> Any:
    """A `collate_fn` for batches that are collated already."""
    return batch

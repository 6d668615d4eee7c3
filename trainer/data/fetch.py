"""Loading a share's samples, each under its own seed, in this process or in loader workers."""

import pickle
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from instep.core.rng import next_draws, position_seeder
from instep.strategies.launch.signals import obey_parent_only

from .order import Draw


class Reader:
    """Loads and collates given samples of a `loader`'s data set."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.subsets: list[Sequence[int]] = []
        while type(self.dataset) is Subset:
            self.subsets.append(self.dataset.indices)
            self.dataset = self.dataset.dataset
        plain = type(self.dataset).__getitem__ is TensorDataset.__getitem__ and self.collate is default_collate
        dense = plain and all(type(t) is Tensor and t.layout == torch.strided for t in self.dataset.tensors)
        self.gathers = dense and not hasattr(self.dataset, "__getitems__")
        """Whether a batch is one gather from each of a few tensors."""

    def read(self, draw: Draw) -> Any:
        """The collated batch of `draw`. Each sample is read under a seed of its position in the epoch."""
        indices = draw.indices
        for subset in self.subsets:
            indices = [subset[index] for index in indices]
        if self.gathers:
            with suppress(IndexError, TypeError, RuntimeError):  # the data set says what other indices mean
                rows = torch.frombuffer(array("q", indices), dtype=torch.int64)
                return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self.dataset.tensors]
        many, seed = getattr(self.dataset, "__getitems__", None), position_seeder(draw.key)
        if many is not None:
            seed(draw.position)
            untouched = next_draws()
            seed(draw.position)
            samples = many(indices)
            if next_draws() == untouched or not isinstance(samples, list) or len(samples) != len(indices):
                return self.collate(samples)  # otherwise it augments, and each sample needs its own seed
        samples = []
        for position, index in enumerate(indices, draw.position):
            seed(position)
            samples.append(self.dataset[index] if many is None else many([index])[0])
        return self.collate(samples)


class ByValue:
    """Pickles as the object that it holds, even one defined in a notebook: spawned workers need that."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return pickle.loads, (cloudpickle.dumps(self.value),)


class Readers:
    """A data set for workers, whose index is a draw from each loader."""

    def __init__(self, readers: list[Reader]) -> None:
        self.readers = readers

    def __getitem__(self, draws: Sequence[Draw]) -> list[Any]:
        return [reader.read(draw) for reader, draw in zip(self.readers, draws, strict=True)]

    def __reduce__(self) -> Any:
        return Readers, (ByValue(self.readers),)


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

"""State that a sampler or a stream carries from epoch to epoch, and that no checkpoint holds.

Between two epochs there is no batch to check a resume against. So a bookmark names the attributes that the run has
changed, and the resume warns if their values differ from the saved ones.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from instep.core import generators
from instep.strategies.object_graph import attributes_of

from .batches import SCALARS, digest
from .bookmark import Bookmark

_SAMPLED = 64


class Carried:
    """Tracks which attributes of the training `loaders` change. It skips the loader `saved`, which is checkpointed."""

    def __init__(self, loaders: Sequence[Any], saved: object = None) -> None:
        self._owners = [own for loader in loaders if loader is not saved for own in _owners(loader)]
        self._first = self._now()
        self._earlier: set[str] = set()

    def _now(self) -> dict[str, int]:
        values = {}
        for owner in self._owners:
            kind = type(owner).__name__
            if isinstance(owner, Iterator):
                values[kind] = id(owner)  # an iterator's position cannot be read, so only the same object matches
            for name, value in attributes_of(owner).items():
                is_set_by_us = "epoch" in name and hasattr(owner, "set_epoch")
                is_seeded = generators.is_generator(value) and not isinstance(owner, IterableDataset)
                if not (is_set_by_us or is_seeded) and (checksum := _checksum(value)) is not None:
                    values[f"{kind}.{name}"] = hash((values.get(f"{kind}.{name}", 0), checksum))
        return values

    def changed(self) -> dict[str, int]:
        """A checksum of each attribute that the run has changed, by name."""
        now = self._now().items()
        return {key: own for key, own in now if "." not in key or key in self._earlier or self._first.get(key) != own}

    def check(self, saved: Bookmark, at_border: bool) -> None:
        """Warn if state that the bookmark `saved` names was lost, when resuming `at_border` of two epochs.

        In mid-epoch there is no warning, since the next batch is checked instead.
        """
        self._earlier = set(saved.get("carried", ()))
        lost = [f"`{key}`" for key, own in saved.get("carried", {}).items() if self._first.get(key) != own]
        if lost and at_border:
            warnings.warn(
                f"The resume may not be exact: {', '.join(lost[:4])} changed while the training data was read, and no "
                "checkpoint holds that. It matters if the next epoch depends on it. Derive each epoch from "
                "`set_epoch` and the global generators, or use one stream with `state_dict` and `load_state_dict`.",
                stacklevel=1,
            )


def _owners(loader: Any) -> list[Any]:
    """The samplers and streams of `loader` that may carry state between epochs. torch's own carry none."""
    parts = [loader]
    if isinstance(loader, DataLoader):
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        stream = [loader.dataset] if isinstance(loader.dataset, IterableDataset) else []
        parts = [sampler, loader.batch_sampler, *stream]
    return [own for own in parts if not type(own).__module__.startswith("torch.") and hasattr(own, "__iter__")]


def _checksum(value: Any) -> int | None:
    if generators.is_generator(value):
        return digest(repr(generators.state_of(value)))
    if isinstance(value, list):
        some = value[:: 1 + len(value) // _SAMPLED]
        return digest([len(value), *(own for own in some if isinstance(own, (*SCALARS, tuple, Tensor)))], most=4)
    return digest(value, most=_SAMPLED) if isinstance(value, (*SCALARS, Tensor, np.ndarray)) else None

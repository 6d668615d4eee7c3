"""The batches of a trial: real ones from the user's loaders, as fake tensors on the host."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from instep.data.distribute import DistributedLoader
from instep.data.share import Share
from instep.runtime.build import Parts
from instep.strategies import tree

from . import fake_compat
from .fake_devices import FakeDevices
from .sizes import bytes_in

_LOOKED_AT = 8


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided


class Batches:
    """Takes a trial's batches from the loaders of `parts`, as fakes on `devices`. It adds to `notes` and `doubts`."""

    def __init__(self, parts: Parts, devices: FakeDevices, notes: list[str], doubts: list[str]) -> None:
        self.parts, self.devices, self.notes, self.doubts = parts, devices, notes, doubts

    def largest(self, stage: str) -> list[Share]:
        """For each loader of `stage`, the largest of its first few shares. Empty unless all have one."""
        with fake_compat.without_modes():
            looked_at = [list(self._first_few(own)) for own in self.parts.loaders.open(stage)]
        return [self._largest_of(shares, stage) for shares in looked_at] if all(looked_at) else []

    def _first_few(self, loader: DistributedLoader) -> Iterator[Share]:
        with closing(loader.source.shares(0, limit=loader.limit)) as source:  # type: ignore[type-var]
            yield from islice(source, _LOOKED_AT)

    def _largest_of(self, shares: list[Share], stage: str) -> Share:
        if len({bytes_in(own.batch) // max(own.rows[0], 1) for own in shares}) > 1:
            self.doubts.append(
                f"The {stage} batches differ in size. The figures are for the largest of the first {len(shares)}, and "
                "a later one may need more."
            )
        share = max(shares, key=lambda own: bytes_in(own.batch))
        if 0 in share.sizes and stage == "train":
            self.notes.append(f"A batch has only {sum(share.sizes)} samples, so some replicas would get none.")
        fake = partial(self.devices.like, device=torch.device("cpu"), with_values=True)
        return replace(share, batch=tree.map_where(_is_dense, fake, share.batch))

    def in_epoch(self, stage: str) -> int | None:
        """How many batches the longest loader of `stage` gives, if that is known."""
        most = max(own.length for own in self.parts.loaders.open(stage))
        return None if most == math.inf else int(most)

    def resized(self, share: Share, samples: int) -> Share:
        """`share`, cut or repeated to so many `samples`."""
        batch, rows = self.parts.batcher.transfer.splitter.repeated(share.batch, share.rows, samples)
        return Share(batch, rows, [rows[0]] * len(share.sizes), rows[0], share.index, last=False)

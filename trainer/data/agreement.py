"""Checks, before each pass, that all ranks have the same data sets and draw the same global batches."""

import zlib
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .batches import digest
from .fetch import Reader
from .held import outline
from .order import Draw, length_of

_TAG = "the start of a pass over the data"
_OWN_LOADERS = "If each rank is meant to have its own loader, set use_distributed_sampler=False."
_READ_SAMPLES = 4


def check_same_data(
    world: World,
    loaders: Sequence[DataLoader[Any]],
    readers: Sequence[Reader],
    opening: Sequence[Sequence[Draw]],
    length: int | None,
) -> None:
    """A collective: raise ConfigError if the ranks' data sets or sampled indices differ.

    Args:
        world: The ranks.
        loaders: The loaders that are read side by side.
        readers: One reader for each loader.
        opening: The draws of the first few batches.
        length: The number of batches in the pass.
    """
    order = zlib.crc32(repr([draw.indices for draws in opening for draw in draws]).encode())
    own = [(length_of(loader.dataset), outline(loader.dataset)) for loader in loaders]
    orders, outlines = zip(*world.gather(((order, length), own), _TAG), strict=True)
    for number, column in enumerate(zip(*outlines, strict=True)):
        sizes = [size for size, _ in column]
        if len(set(sizes)) > 1:
            raise _other_data(loaders[number], f"their lengths are {sizes}")
    if len(set(orders)) > 1:
        raise ConfigError(
            "The ranks drew different batches from the loader's sampler. Let it draw from the global "
            f"generators of torch, numpy or random, or from a generator that it holds as an attribute. {_OWN_LOADERS}"
        )
    for number, column in enumerate(zip(*outlines, strict=True)):
        if len(set(column)) > 1:  # the checksums may differ harmlessly, as by a temporary path: compare samples
            chosen = [draw for own in opening for draw in own if draw.loader == number]
            draws = [Draw(own.indices[:_READ_SAMPLES], own.key, own.position) for own in chosen]
            first, second = (digest([readers[number].read(draw, True) for draw in draws]) for _ in range(2))
            samples, repeatable = zip(*world.gather((first, first == second), _TAG), strict=True)
            if all(repeatable) and len(set(samples)) > 1:
                raise _other_data(loaders[number], "the same indices give different samples")


def _other_data(loader: DataLoader[Any], evidence: str) -> ConfigError:
    return ConfigError(
        f"The ranks have different data sets ({type(loader.dataset).__name__}): {evidence}. A split or shuffle without "
        "a seed does this, and so does a folder that is listed in no fixed order. Seed it, or sort the files. "
        + _OWN_LOADERS
    )

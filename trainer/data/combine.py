"""Reading several loaders side by side, in the modes of Lightning's CombinedLoader."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.strategies.errors import ConfigError

CYCLE, SHORTEST, LONGEST, IN_TURN = "max_size_cycle", "min_size", "max_size", "sequential"


def side_by_side(passes: Sequence[Callable[[int], Iterator[Any]]], mode: str) -> Iterator[list[Any]]:
    """Yield lists with one item from each of `passes`: functions that start an iterator, given the cycle's number.

    When one has ended, `mode` decides: `CYCLE` starts it again, `LONGEST` puts None in its place, `SHORTEST` ends.
    """
    iterators, cycles, end = [start(0) for start in passes], [0] * len(passes), object()
    while True:
        items = [next(iterator, end) for iterator in iterators]
        ended = [index for index, item in enumerate(items) if item is end]
        if (ended and mode == SHORTEST) or all(cycles[index] or index in ended for index in range(len(passes))):
            return
        for index in ended:
            cycles[index] += 1
            iterators[index] = iter(()) if mode == LONGEST else passes[index](cycles[index])
            items[index] = next(iterators[index], None)
            if items[index] is None and mode == CYCLE:
                raise ConfigError(f"Loader {index} gives no batches when started again. Use a DataLoader.")
        yield items


def combined_length(lengths: Sequence[int | None], mode: str) -> int | None:
    """The number of batches when loaders of these `lengths` are combined in `mode`. None if any length is unknown."""
    known = [length for length in lengths if length is not None]
    return (min if mode == SHORTEST else max)(known) if len(known) == len(lengths) else None

"""The keys of a window's noise, and its samples' places. Neither depends on ranks, micro-batches or accumulation."""

from collections.abc import Sequence
from itertools import accumulate

from instep.core import rng
from instep.core.rng import Key
from instep.core.seeder import Seeder
from instep.core.settings import Settings
from instep.data.share import Rows, Share
from instep.step.micro_batches import MicroBatch

from .draws import Place
from .exact import ExactNoise


def wide_key(key: Key) -> int:
    """64 bits that depend on `key`."""
    return rng.seed_of((*key, "high")) << 32 | rng.seed_of((*key, "low"))


def place_in_batch(seeder: Seeder, key: Key, share: Share, first: int, rows: Rows) -> Place:
    """In prediction: the `Place` of the `rows` from `first` on in `share`, a whole batch, under `key` of `seeder`."""
    own = seeder.key(("noise", *key, share.index), share.index)
    return Place(wide_key(own), wide_key((*own, "shared")), first, rows, range(share.size))


class WindowNoise:
    """Gives each forward pass of one loader's windows its `Place` for `exact`, with keys from `seeder`.

    In training, where `settings` is given, a sample's place is its position in the update. In an evaluation it is its
    position in the data, so the size of the batches does not matter.
    """

    def __init__(self, exact: ExactNoise, seeder: Seeder, settings: Settings | None = None) -> None:
        self.exact = exact
        self.seeder = seeder
        self.settings = settings
        self._borders = [0]

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        """Start the window of `shares`, whose passes' keys start with `key`."""
        self.exact.begin_update()
        self._shares, self._key = shares, key
        self._made: tuple[int, int] | None = None
        self._before = 0 if self.settings else self._borders[-1]
        self._borders = list(accumulate((sum(share.sizes) for share in shares), initial=self._before))

    def place_of(self, part: MicroBatch, counts: bool) -> Place:
        """The `Place` of one replica's `part` of a pass, whose result `counts` or is thrown away."""
        batch = range(*self._borders[part.number : part.number + 2])
        return Place(*self._keys(), self._before + part.start, part.rows, batch, counts)

    def end_batch(self) -> None:
        """Reseed after a batch's passes, so that hooks and optimisers draw the same numbers on all ranks."""
        rng.seed_all((self._keys()[1], "after the step"), self.seeder.devices)

    def _keys(self) -> tuple[int, int]:
        """The window's `Place.key` and `Place.shared_key`. They are made on first use, since a hook may set a seed."""
        if self._made is None:
            index = self._shares[0].index
            update = () if self.settings is None else (index // self.settings.accumulate_grad_batches,)
            key = self.seeder.key(("noise", *self._key, *update), index)
            self._made = wide_key(key), wide_key((*key, "shared", *(update or (index,))))
        return self._made

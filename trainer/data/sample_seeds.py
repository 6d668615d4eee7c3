"""Every sample is loaded under a seed of its own, but only the generators that its data set draws from are seeded.

Seeding three generators costs more than loading a small sample, and most data sets use one or none.
"""

import random
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.core.generators import is_generator, is_global
from instep.core.rng import Key, position_seeds, seed_host_with
from instep.strategies.object_graph import attributes_of
from instep.strategies.own_code import is_own, names_in

from .held import graph_of, seed_held

_WATCHED_SAMPLES = 32
_STATE_READS = {"fork_rng", "isolate_rng", "initial_seed", "get_rng_state", "get_state", "getstate"}
_TORCH_DRAWS = re.compile(r"rand(?!om$)|normal_?$|uniform_$|bernoulli|multinomial|poisson|dropout|^r?sample$")


class _Global(NamedTuple):
    """A global generator: `seed` seeds it, and `sign` draws a number that reveals its state."""

    seed: Callable[[int], object]
    sign: Callable[[], object]

    def sign_after(self, seed: int) -> object:
        """Seed the generator with `seed`, and return its first draw."""
        self.seed(seed)
        return self.sign()


_TORCH, _NUMPY, _PYTHON = _PLACES = range(3)
_GLOBALS = (
    _Global(torch.default_generator.manual_seed, lambda: torch.rand(1, dtype=torch.float64, device="cpu").item()),
    _Global(np.random.seed, np.random.random),
    _Global(random.seed, random.random),
)


class SampleSeeds:
    """Loads samples of `dataset` as if all generators, and those `held` by it, were seeded before each.

    A generator goes unseeded only if the user's code for the data set does not name it, and the first samples have not
    used it. If a later batch does, that batch is loaded again with seeds, as all that follow are.
    """

    def __init__(self, dataset: Any, held: Sequence[tuple[Any, int]]) -> None:
        self._name = type(dataset).__name__
        self._held = held
        self._dataset = dataset
        objects = graph_of(dataset, None, code=True).objects
        self._generators = list(filter(is_generator, objects))
        self._used = set(_PLACES) if any(map(_reads_state, {*map(type, objects)})) else _named_by(objects)
        """The indices in `_GLOBALS` of the generators that the data set is known to draw from."""
        self._to_watch = _WATCHED_SAMPLES
        self._untouched: dict[int, object] = {}
        """For each other generator, its first draw after seeding with 0. A different draw shows that it was used."""

    def seed(self, key: Key, position: int) -> None:
        """Seed every generator for the sample at `position` under `key`."""
        seed_host_with(position_seeds(key, position, 1)[0])
        seed_held(self._held, key, position)

    def load(self, get: Callable[[Any], Any], indices: Sequence[Any], key: Key, first: int) -> list[Any]:
        """`get(index)` for each of `indices`, whose positions under `key` start at `first`.

        The last sample always gets every seed, since the collate function goes on from its state.
        """
        samples = self._all_but_last(get, indices[:-1], key, first) if len(indices) > 1 else []
        self.seed(key, first + len(samples))
        samples.append(get(indices[-1]))
        return samples

    def _all_but_last(self, get: Callable[[Any], Any], indices: Sequence[Any], key: Key, first: int) -> list[Any]:
        unused = [place for place in _PLACES if place not in self._used]
        if self._to_watch > 0:
            self._to_watch -= len(indices)
            samples = self._watched(get, indices, key, first)
            if self._to_watch <= 0:
                self._warn_of_new_generators()
            return samples
        for place in unused:
            if place not in self._untouched:
                self._untouched[place] = _GLOBALS[place].sign_after(0)
            _GLOBALS[place].seed(0)
        samples = self._seeding(get, indices, key, first) if self._used or self._held else [get(i) for i in indices]
        drawn = {place for place in unused if _GLOBALS[place].sign() != self._untouched[place]}
        if not drawn:
            return samples
        samples = self._watched(get, indices, key, first)
        if not drawn <= self._used:
            warnings.warn(
                f"`{self._name}` drew a random number for the first time, for one of the samples {list(indices)}, and "
                "not when they were loaded again under their seeds. If it keeps what it drew, as a cache does, those "
                "samples depend on the number of ranks. Draw from a generator that the data set holds.",
                stacklevel=1,
            )
        self._used |= drawn
        return samples

    def _warn_of_new_generators(self) -> None:
        graph, known = graph_of(self._dataset, None, code=True), set(map(id, self._generators))
        for own in graph.objects:
            if is_generator(own) and id(own) not in known and not is_global(own):
                return warnings.warn(
                    f"`{self._name}` made the generator `{graph.path_of(own)}` while it loaded a sample, so instep "
                    "cannot seed it. Unless your code seeds it for each sample, its draws depend on the ranks and "
                    "workers. Make it in `__init__`.",
                    stacklevel=1,
                )

    def _seeding(self, get: Callable[[Any], Any], indices: Sequence[Any], key: Key, first: int) -> list[Any]:
        """Load the samples, seeding only the generators that are known to be used."""
        samples: list[Any] = []
        used, held = [(_GLOBALS[place].seed, place) for place in self._used], self._held
        for index, seeds in zip(indices, position_seeds(key, first, len(indices)), strict=True):
            for seed, place in used:
                seed(seeds[place])
            if held:
                seed_held(held, key, first + len(samples))
            samples.append(get(index))
        return samples

    def _watched(self, get: Callable[[Any], Any], indices: Sequence[Any], key: Key, first: int) -> list[Any]:
        """Load the samples, seeding every generator, and note which ones each sample uses."""
        samples = []
        for position, index in enumerate(indices, first):
            self.seed(key, position)
            samples.append(get(index))
            pairs = zip(_GLOBALS, position_seeds(key, position, 1)[0], strict=True)
            self._used |= {place for place, (own, seed) in enumerate(pairs) if own.sign() != own.sign_after(seed)}
        return samples


@cache
def _reads_state(kind: type) -> bool:
    """Whether a method of `kind` may use a generator and leave no sign of it, as under `fork_rng`."""
    methods = [own for base in kind.__mro__ for own in vars(base).values() if type(own) is FunctionType]
    return any(not _STATE_READS.isdisjoint(names_in(own.__code__)) for own in methods)


def _named_by(objects: Iterable[Any]) -> set[int]:
    """The indices in `_GLOBALS` of the generators that the user's functions in `objects` name outside `__init__`."""
    places = set()
    for function in objects:
        if type(function) is FunctionType and is_own(function) and function.__name__ != "__init__":
            names, variables = names_in(function.__code__), attributes_of(function)
            if not _STATE_READS.isdisjoint(names):
                return set(_PLACES)
            if any(map(_TORCH_DRAWS.search, names)):
                places.add(_TORCH)
            for place, module in ((_NUMPY, np.random), (_PYTHON, random)):
                homes = (module, _owner(module.random))
                if any(value is home or _owner(value) is home for value in variables.values() for home in homes):
                    places.add(place)
            if "random" in names and "random" not in variables:  # an attribute, or an import in the function
                through_numpy = any(value is np for value in variables.values())
                places |= {_NUMPY} if through_numpy else {_NUMPY, _PYTHON}
    return places


def _owner(value: Any) -> Any:
    """The object of a bound method, such as `choice` after `from random import choice`."""
    return getattr(value, "__self__", None) if callable(value) else None

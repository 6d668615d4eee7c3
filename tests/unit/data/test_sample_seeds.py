"""Generators that a data set leaves alone are not seeded for each sample, and that changes no sample."""

import random

import numpy as np
import pytest
import torch

from instep.core.rng import position_seeds, seed_host_with
from instep.data.sample_seeds import SampleSeeds

DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}


class Drawing:
    """From the sample `first` on it draws, through a function that its own code does not name."""

    def __init__(self, names, first):
        self.draws, self.first = [DRAWS[name] for name in names], first

    def __getitem__(self, index):
        return [draw() for draw in self.draws if index >= self.first and index % 3 == 0]


@pytest.mark.parametrize("first", [0, 31, 100, 127])
@pytest.mark.parametrize("names", [[], ["torch"], ["numpy"], ["python"], list(DRAWS)])
def test_samples_and_the_collate_function_draw_as_if_all_were_seeded(names, first):
    data, key = Drawing(names, first), (5, "train")
    seeds = SampleSeeds(data, [])
    for start in range(0, 192, 16):
        indices = range(start, start + 16)
        expected = [seed_host_with(own) or data[i] for i, own in enumerate(position_seeds(key, start, 16), start)]
        afterwards = [draw() for draw in DRAWS.values()]
        assert seeds.load(data.__getitem__, indices, key, start) == expected
        assert [draw() for draw in DRAWS.values()] == afterwards


def test_a_cache_that_starts_to_draw_late_gets_a_warning():
    class Caching(Drawing):
        cache = {}  # noqa: RUF012

        def __getitem__(self, index):
            if index not in self.cache:
                self.cache[index] = super().__getitem__(index)
            return self.cache[index]

    seeds = SampleSeeds(data := Caching(["numpy"], 64), [])
    seeds.load(data.__getitem__, range(64), (0,), 0)
    with pytest.warns(UserWarning, match="`Caching` drew a random number for the first time"):
        seeds.load(data.__getitem__, range(64, 80), (0,), 64)


def test_a_draw_that_leaves_no_sign_is_seeded_too():
    class Forking:
        def __getitem__(self, index):
            with torch.random.fork_rng(devices=[]):
                return DRAWS["torch"]()

    seeds = SampleSeeds(data := Forking(), [])
    seeds.load(data.__getitem__, range(64), (0,), 0)
    expected = [seed_host_with(own) or data[0] for own in position_seeds((0,), 64, 8)]
    assert seeds.load(data.__getitem__, range(8), (0,), 64) == expected


def test_a_generator_that_is_made_on_first_use_gets_a_warning():
    class Lazy:
        def __getitem__(self, index):
            self.rng = getattr(self, "rng", None) or np.random.default_rng(0)
            return self.rng.random()

    with pytest.warns(UserWarning, match="`Lazy` made the generator `dataset.rng`"):
        SampleSeeds(data := Lazy(), []).load(data.__getitem__, range(64), (0,), 0)

"""Every rank derives the same global batches, and nothing is padded, dropped or repeated."""

import copy
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Augmented, BySGD, Regression, assert_matches_plain, assert_same, loader, pairs, plain, trainer
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, WeightedRandomSampler

import instep
from instep.core.seeder import Seeder
from instep.data.indexed import IndexedSource
from instep.data.share import Sharing, cut
from instep.strategies.distributed.mesh import Mesh
from instep.strategies.distributed.world import World


class Recording(BySGD):
    """Keeps the global batches that it saw."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(self.all_gather(batch))
        return self.loss(batch)


class Buckets:
    """Batches of random sizes, from Python's generator and one of its own."""

    def __init__(self, count):
        self.count, self.rng = count, np.random.default_rng()

    def __iter__(self):
        order = self.rng.permutation(self.count).tolist()
        while order:
            size = random.randint(1, 9)
            yield order[:size]
            order = order[size:]


LOADERS = {
    "shuffled": lambda: loader(31, 7, shuffle=True),
    "own generator": lambda: loader(31, 7, shuffle=True, generator=torch.Generator()),
    "weighted": lambda: loader(31, 7, sampler=WeightedRandomSampler(torch.arange(1.0, 32), 40)),
    "batch sampler": lambda: DataLoader(pairs(31), batch_sampler=Buckets(31)),
    "workers": lambda: DataLoader(Augmented(31), 7, shuffle=True, num_workers=2, persistent_workers=True),
    "subset": lambda: DataLoader(Subset(Augmented(40), range(5, 36)), 7, shuffle=True),
}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_last_batch_of_one_sample_gives_plain_weights(ranks):
    assert_matches_plain(Regression(), trainer(ranks, max_epochs=2), loader(97, 12), epochs=2)


@pytest.mark.parametrize("kind", LOADERS)
def test_any_sampler_gives_plain_weights_at_one_two_and_three_ranks(kind):
    start, first = Recording(), None
    for ranks in (1, 2, 3):
        model = copy.deepcopy(start)
        trainer(ranks, max_epochs=2).fit(model, LOADERS[kind]())
        first = first or model.seen
        torch.testing.assert_close(model.seen, first, rtol=0, atol=0)
        assert_same(model, plain(start, first))
    targets = torch.cat([batch[1] for batch in first]).view(2, -1)
    assert not torch.equal(*targets), "each epoch has its own order"
    if kind != "weighted":
        assert [len(epoch.unique()) for epoch in targets] == [31, 31] == [len(epoch) for epoch in targets]


def test_augmentation_depends_on_seed_epoch_and_position_alone():
    def seen(seed=0, **options):
        model = Recording()
        trainer(max_epochs=2, seed=seed).fit(model, DataLoader(Augmented(12), **options))
        return torch.cat([batch[0] for batch in model.seen])

    expected = seen(batch_size=5)
    assert torch.equal(seen(batch_size=3, num_workers=2), expected)
    assert len(expected.unique()) == expected.numel()
    assert not torch.equal(seen(seed=1, batch_size=5), expected)


def test_a_batched_getter_that_augments_is_seeded_per_sample():
    class Batched(Augmented):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    models = [Recording(), Recording()]
    for model, data, ranks in zip(models, (Augmented(9), Batched(9)), (1, 2), strict=True):
        trainer(ranks).fit(model, DataLoader(data, 5))
    torch.testing.assert_close(models[0].seen, models[1].seen, rtol=0, atol=0)


def test_noise_in_the_step_repeats_at_one_world_size_and_differs_between_ranks():
    class Noisy(Recording):
        def training_step(self, batch, batch_idx):
            self.seen += self.all_gather(torch.rand(1)).tolist()
            return self.loss(batch)

    for strategy in ("ddp", "dp"):
        first, second = Noisy(), Noisy()
        for model in (first, second):
            trainer(strategy).fit(model, loader(8, 4))
        assert first.seen == second.seen
        assert len(set(first.seen)) == 4


def test_the_default_seed_is_drawn_from_torchs_generator_which_is_otherwise_left_alone():
    def order(seed):
        model = Recording()
        torch.manual_seed(seed)
        trainer(seed=None).fit(model, loader(9, 9, shuffle=True))
        return model.seen[0][1], torch.rand(())

    assert torch.equal(order(3)[0], order(3)[0])
    assert not torch.equal(order(3)[0], order(4)[0])
    after_one_draw = torch.Generator().manual_seed(3)
    torch.randint(1 << 31, (), generator=after_one_draw)
    assert order(3)[1] == torch.rand((), generator=after_one_draw)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.integers(1, 60), st.integers(1, 17), st.integers(1, 7), st.booleans(), st.booleans(), st.integers(0, 3))
def test_shares_are_contiguous_even_and_add_up_to_the_global_batches(count, batch, ranks, shuffle, split, start):
    def shares(rank, size, batch, split):
        world = World()
        world.mesh = Mesh(rank, size)
        data = DataLoader(TensorDataset(torch.arange(count)), batch, shuffle=shuffle)
        source = IndexedSource(
            [data], lambda own: own[0], (0,), Sharing(world, Seeder(0, 0, []), lambda *_: [], split=split)
        )
        return list(source.shares(epoch=1, start=start))

    whole = shares(0, 1, batch * (1 if split else ranks), True)
    assert [share.last for share in whole] == [False] * (len(whole) - 1) + [True] * bool(whole)
    for expected, *parts in zip(whole, *(shares(rank, ranks, batch, split) for rank in range(ranks)), strict=True):
        assert torch.equal(torch.cat([part.batch[0][: part.size] for part in parts]), expected.batch[0])
        sizes = [part.size for part in parts]
        assert all(list(part.sizes) == sizes for part in parts)
        assert max(sizes) - min(sizes) <= 1 if split else max(sizes) <= batch
    if not shuffle and whole:
        assert (
            torch.cat([share.batch[0] for share in whole]).tolist() == list(range(count))[-sum(s.size for s in whole) :]
        )


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 6))
def test_each_part_takes_the_same_fraction_of_every_loader(rows, parts):
    borders = cut(tuple(rows), parts)
    assert [own[-1] for own in borders] == rows
    for own, count in zip(borders, rows, strict=True):
        assert [(b - a) * rows[0] for a, b in pairwise(own)] == [(b - a) * count for a, b in pairwise(borders[0])]


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_a_per_replica_batch_makes_a_larger_global_one(strategy):
    expected = plain(model := BySGD(), loader(29, 12))
    for data, options in [
        (loader(29, 4), {"split_batches": False}),
        (loader(29, 4, sampler=DistributedSampler(pairs(29), num_replicas=8, rank=5, shuffle=False)), {}),
    ]:
        trainer(strategy, 3, **options).fit(trained := copy.deepcopy(model), data)
        assert_same(trained, expected)


def test_without_the_distributed_sampler_each_rank_keeps_its_own_loader():
    class Own(BySGD):
        def train_dataloader(self):
            return DataLoader(Subset(pairs(12), range(8) if self.global_rank == 0 else range(8, 12)), 4)

    data, model = pairs(12), Own()
    expected = plain(model, [data[[0, 1, 2, 3, 8, 9, 10, 11]], data[4:8]])
    trainer(2, use_distributed_sampler=False).fit(model)
    assert_same(model, expected)


@pytest.mark.parametrize("strategy", ["single", "ddp", "dp"])
def test_several_training_loaders_cycle_and_stay_exact(strategy):
    class Two(BySGD):
        def loss(self, batch):
            return super().loss(batch["a"]) + 3 * super().loss(batch["b"][0])

    first, second = loader(29, 6), loader(8, 4)
    batches = [{"a": a, "b": [b]} for a, b in zip(first, list(second) * 3, strict=False)]
    assert_matches_plain(Two(), trainer(strategy, 3), {"a": first, "b": [second]}, batches)


def test_a_sampler_that_ranks_cannot_agree_on_is_refused():
    class Entropy:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(29).tolist())

    with pytest.raises(instep.ConfigError, match="drew different batches"):
        trainer(2).fit(Regression(), loader(sampler=Entropy()))


def test_workers_see_the_users_data_set_even_when_spawned():
    class Local(Augmented):
        offset = 0

        def __getitem__(self, index):
            return self.data[index][0] + self.offset, self.data[index][1]

    def start(worker):
        torch.utils.data.get_worker_info().dataset.offset = 1

    x, y = pairs(8).tensors
    data = DataLoader(Local(8), 8, num_workers=1, worker_init_fn=start, multiprocessing_context="spawn")
    assert_matches_plain(BySGD(), trainer(), data, [(x + 1, y)])

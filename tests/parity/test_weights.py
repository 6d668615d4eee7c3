"""A share counts by its samples, or by what it declares, across ranks, replicas, micro-batches and windows."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from kit import STRATEGIES, BySGD, Regression, assert_matches_plain, assert_same, loader, note, notes, pairs, trainer
from models import Normed, Tokens, with_tokens
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.strategies.distributed.shared_memory import SharedMemoryReduce

ALL = [*STRATEGIES, "fsdp_blocks"]


@pytest.mark.parametrize("strategy", ALL)
def test_a_short_accumulation_window_counts_by_its_samples(strategy):
    own = trainer(strategy, accumulate_grad_batches=4, max_epochs=2, gradient_clip_val=0.3)
    assert_matches_plain(BySGD(), own, loader(44, 8), loader(44, 32), epochs=2, clip=0.3)
    assert own.global_step == 4


@pytest.mark.parametrize("strategy", ALL)
def test_tokens_weigh_across_replicas_and_micro_batches_and_a_masked_share_adds_zeros(strategy):
    data = with_tokens([1, 9, 3, 7, 0, 0, 4, 2, 5], 4)
    assert_matches_plain(Tokens(), trainer(strategy, micro_batch_size=1), data)
    assert_matches_plain(Tokens(), trainer(strategy), data)


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp"])
def test_none_gives_a_share_no_weight_and_from_all_drops_the_update(strategy):
    class Skipping(BySGD):
        def training_step(self, batch, batch_idx):
            return None if batch[2][0] in (6, 8, 10) else self.loss(batch)

    x, y = pairs(16).tensors
    own, batches = trainer(strategy), [(x[a:b], y[a:b]) for a, b in [(0, 4), (4, 6), (12, 16)]]
    assert_matches_plain(Skipping(), own, DataLoader(TensorDataset(x, y, torch.arange(16)), 4), batches)
    assert own.global_step == 3


def test_none_on_one_rank_under_fsdp_blocks_is_refused_and_does_not_hang():
    class Skipping(BySGD):
        def training_step(self, batch, batch_idx):
            loss = None if self.early and self.global_rank else self.loss(batch)
            return None if self.global_rank else loss

    for Skipping.early in (True, False):
        with pytest.raises(instep.ConfigError, match=r"FSDP\(blocks="):
            trainer("fsdp_blocks").fit(Skipping(), loader())


def test_random_sizes_world_sizes_accumulation_and_micro_batches_give_plain_weights():
    rng = random.Random(5)
    for _ in range(24):
        count, batch, accumulate = rng.randint(1, 40), rng.randint(1, 11), rng.randint(1, 4)
        strategy, replicas = rng.choice(["dp", "dp", "ddp", "single"]), rng.randint(2, 3)
        micro = rng.choice([None, 1, 2, 3])
        print(count, batch, accumulate, strategy, replicas, micro)
        own = trainer(strategy, replicas, accumulate_grad_batches=accumulate, micro_batch_size=micro)
        assert_matches_plain(BySGD(), own, loader(count, batch), loader(count, batch * accumulate))


@pytest.mark.parametrize("strategy", ["dp", "ddp", "compiled_ddp", "fsdp"])
def test_parameters_unused_on_some_steps_or_ranks_work_as_in_a_plain_loop(strategy):
    class Branching(Regression):
        def __init__(self):
            super().__init__()
            self.rare, self.never = nn.Linear(4, 1).double(), nn.Linear(1, 1).double()
            self.scale = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

        def forward(self, x):
            chosen = x[:, :1] > 1.2
            return self.scale * self.net(x) + (self.rare(x) * chosen if chosen.any() else 0)

    data = loader(40, 4)
    assert {bool((batch[0][:, 0] > 1.2).any()) for batch in data} == {True, False}
    assert_matches_plain(Branching(), trainer(strategy), data)


def test_parameters_that_thaw_during_a_fit_stay_equal_on_all_ranks():
    class Thawing(BySGD):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    models = [Thawing()]
    models[0].net[0].requires_grad_(False)
    models.append(copy.deepcopy(models[0]))
    for ranks, model in enumerate(models, 1):
        trainer(ranks, max_epochs=2).fit(model, loader())
    assert_same(*models)


def test_sparse_gradients_stay_sparse():
    class Table(Regression):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding(20, 1, sparse=True).double()

        def forward(self, x):
            return self.net((x[:, 0].abs() * 5).long())

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.parameters(), lr=0.1)

    assert_matches_plain(Table(), trainer(2), loader())


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_an_ordinary_step_has_one_collective(shared_memory, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", shared_memory)

    class Counting(Regression):
        def on_train_start(self):
            def counted(owner, name):
                function = getattr(owner, name)
                setattr(owner, name, lambda *a, **k: (note("calls", (self.global_step, name)), function(*a, **k))[1])

            if self.global_rank == 0:
                self.register_buffer("statistic", torch.zeros(1), persistent=False)
                counted(SharedMemoryReduce, "sum")
                for name in ("all_reduce", "all_gather", "broadcast", "barrier", "_broadcast_coalesced"):
                    counted(dist, name)

    assert_matches_plain(Counting(), trainer(2, enable_checkpointing=True), loader(80, 8))
    assert [step for step, _ in notes("calls") if 2 <= step <= 9] == list(range(2, 10))


def test_gradients_of_several_buckets_are_averaged(monkeypatch):
    class Wide(BySGD):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1)).double()

    for shared_memory in ("1", "0"):
        monkeypatch.setenv("INSTEP_SHARED_MEMORY", shared_memory)
        assert_matches_plain(Wide(), trainer(3, gradient_clip_val=1.0), loader(15, 7), clip=1.0)


class Tight(BySGD):
    """Runs out of memory above `room` samples: on the last rank only, and from the second batch on."""

    room, in_backward = 2, False

    def __init__(self):
        super().__init__()
        self.counted = 0

    def training_step(self, batch, batch_idx):
        def overflow(*_):
            raise torch.OutOfMemoryError("out of memory")

        self.counted += len(batch[0])
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        loss = self.loss(batch)
        if batch_idx and len(batch[0]) > self.room and self.global_rank == self.trainer.world_size - 1:
            loss.register_hook(overflow) if self.in_backward else overflow()
        return loss


@pytest.mark.parametrize(("strategy", "in_backward"), [("single", False), ("dp", True), ("ddp", False), ("ddp", True)])
def test_auto_micro_batches_halve_and_count_nothing_twice(strategy, in_backward):
    model, own = Tight(), trainer(strategy, micro_batch_size="auto", accumulate_grad_batches=2)
    model.in_backward = in_backward
    with pytest.warns(UserWarning, match="micro-batches of 2"):
        assert_matches_plain(model, own, loader(64, 16), loader(64, 32))
    assert own.callback_metrics["samples"] == 64
    assert model.counted == (64 if strategy == "single" else 32)


def test_one_sample_that_does_not_fit_gets_the_arithmetic_and_the_ways_out():
    model = Tight()
    model.room = 0
    with pytest.warns(UserWarning), pytest.raises(torch.OutOfMemoryError, match=r"global batch 8 = 2 .* × 4.*fsdp"):
        trainer(2, micro_batch_size="auto").fit(model, loader(16, 8))
    with pytest.raises(instep.ConfigError, match="a pass holds collectives"):
        trainer("fsdp", micro_batch_size="auto").fit(model, loader())


@pytest.mark.parametrize("strategy", ALL[1:])
def test_synchronised_batch_norm_is_exact_for_uneven_and_empty_shares(strategy):
    replicas = 3 if strategy in ("dp", "ddp", "fsdp_blocks") else 2
    assert_matches_plain(Normed(), trainer(strategy, replicas, sync_batchnorm=True), loader(16, 7))


def test_batch_norm_with_micro_batches_warns_or_is_refused():
    with pytest.warns(UserWarning, match=r"BatchNorm \(`net.1`\)"):
        trainer(micro_batch_size=4).fit(Normed(), loader(16, 8))
    with pytest.raises(instep.ConfigError, match="cannot be exact"):
        trainer(micro_batch_size=4, sync_batchnorm=True).fit(Normed(), loader(16, 8))


class WithActivation(nn.BatchNorm1d):
    def forward(self, x, scale=1.0):
        return super().forward(x).tanh() * scale


class Functional(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        trained = nn.functional.batch_norm(x, *statistics, self.weight, self.bias, self.training, momentum=0.3)
        return trained + nn.functional.batch_norm(x, torch.zeros_like(x[0]), torch.ones_like(x[0])).sin()


class WithoutBuffers(nn.Module):
    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, training=True)


def squared(self, x):
    return nn.BatchNorm1d.forward(self, x).square()


class OwnNorms(BySGD):
    def __init__(self):
        super().__init__()
        self.first = WithActivation(4, momentum=None).double()
        self.net = nn.Sequential(nn.Linear(4, 6), Functional(6), nn.BatchNorm1d(6), nn.Linear(6, 1)).double()
        self.net.insert(3, WithoutBuffers())
        self.net[2].forward = partial(squared, self.net[2])

    def forward(self, x):
        return self.net(self.first(x, scale=2.0))


@pytest.mark.filterwarnings("error:.*sync_batchnorm")
@pytest.mark.parametrize("strategy", ["dp", "ddp", "compiled_ddp"])
def test_synchronised_batch_norm_keeps_a_layers_own_forward(strategy):
    assert_matches_plain(model := OwnNorms(), trainer(strategy, sync_batchnorm=True), loader(21, 7))
    assert model.net[2].forward.func is squared


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) * self.weight + self.bias


class Ghost(nn.BatchNorm1d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm1d.forward(self, own) for own in x.split(2)])


@pytest.mark.parametrize(("kind", "said"), [(ByHand, "cannot reach `ByHand`"), (Ghost, "`Ghost` normalises parts")])
def test_batch_norm_that_cannot_be_synchronised_exactly_is_named(kind, said):
    model = Normed()
    model.net[1] = kind(6)
    with pytest.warns(UserWarning, match=said):
        trainer("dp", sync_batchnorm=True).fit(model, loader(8, 8))

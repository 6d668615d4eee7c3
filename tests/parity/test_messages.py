"""What a step sends between ranks, and that ranks which stop agreeing get an error."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from kit import BySGD, assert_matches_plain, assert_same, loader, note, notes, pairs, trainer
from lightning.pytorch import Callback
from models import Bounded, Deep, Normed, by_hand
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from instep.strategies import DDP


class Listening(Callback):
    """Notes each step's collectives in order: on the host channel, inside the step, and for the gradients."""

    def on_train_start(self, trainer, module):
        world, self.sent = trainer.strategy.world, []

        def listen(name, kind):
            def call(*arguments, **options):
                self.sent.append("overlapped" if kind == "gradients" and options.get("wait") is False else kind)
                return theirs(*arguments, **options)

            theirs = getattr(world, name)
            setattr(world, name, call)

        for name, kind in {"exchange": "host", "all_reduce_in_step": "step", "all_reduce": "gradients"}.items():
            listen(name, kind)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 4 and trainer.global_rank == 0:
            note("sent", self.sent)
        self.sent.clear()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (BySGD, {"gradients": 1}),
        (Bounded, {"gradients": 1, "step": 2 * 2 + 2}),  # each sum there and back, and a count after each way
        (Normed, {"gradients": 1, "step": 2 + 2}),
    ],
)
def test_a_step_sends_nothing_on_the_host(model, expected):
    trainer(2, callbacks=Listening(), sync_batchnorm=True).fit(model(), loader(48, 8))
    assert Counter(notes("sent")[0]) == expected


def test_gradients_are_under_way_while_the_backward_sends_its_sums(monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    trainer().fit(expected := copy.deepcopy(model := Deep()), loader(48, 8))
    trainer(DDP(bucket_cap_mb=1), callbacks=Listening(), sync_batchnorm=True).fit(model, loader(48, 8))
    assert_same(model, expected)
    (sent,) = notes("sent")
    assert sent[:4] == ["step"] * 3 + ["overlapped"]
    assert sent[-2:] == ["step", "gradients"]


def test_the_control_values_keep_no_bucket_alive():
    class Looking(DDP):
        def synchronize(self, wrapped, backward, control):
            control = super().synchronize(wrapped, backward, control)
            note("bytes", control.untyped_storage().nbytes())
            return control

    trainer(Looking(), sync_batchnorm=True).fit(Deep(), loader(16, 8))
    assert max(notes("bytes")) < 1000


class Changing(BySGD):
    """Which means it takes, and how, changes from step to step. In some steps the last share returns nothing."""

    MEANS = (1, 1, 1, 2, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1)

    def term(self, batch, step, mean):
        output, term = self(batch[0])[:, 0], 0.0
        for power in range(self.MEANS[step]):
            term = term + mean(output ** (power + 1)).square()
        return (output - batch[1][:, 0]).square().mean() + term

    def training_step(self, batch, batch_idx):
        absent = batch_idx in self.absences and self.global_rank == self.trainer.world_size - 1
        return None if absent else self.term(batch, batch_idx, self.global_mean)

    def on_before_backward(self, loss):
        if self.global_step == 2 and not self.absences:  # a backward that the earlier steps did not have
            torch.autograd.grad(loss, self.net[0].weight, retain_graph=True)


@pytest.mark.parametrize("shared_memory", ["1", "0"])
@pytest.mark.parametrize("absences", [(), (2, 3, 6, 7, 15, 16)])
def test_all_ranks_may_change_their_calls_and_one_may_sit_out(absences, shared_memory, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", shared_memory)
    model, data = Changing(), loader(6 * len(Changing.MEANS), 6)
    model.absences, expected = absences, copy.deepcopy(model)
    optimizer = expected.configure_optimizers()
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        expected.term([column[: 4 if step in absences else 6] for column in batch], step, torch.mean).backward()
        optimizer.step()
    trainer(3).fit(model, data)
    assert_same(model, expected)


def test_a_rank_that_sits_out_still_moves_its_multipliers():
    class Absent(Bounded):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (2, 3) and self.global_rank else super().training_step(batch, batch_idx)

    rows = [range(8 * step, 8 * step + (4 if step in (2, 3) else 8)) for step in range(5)]
    expected = by_hand(model := Absent(), [pairs(40)[list(own)] for own in rows])
    trainer(2).fit(model, loader(40, 8))
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("calls", "told"),
    [
        ((1, 0), "rank 1 called nothing more, another rank called `global_mean`"),
        ((1, 2), "rank 1 called `global_mean`, another rank called nothing more"),
        ((0, 2), r"rank 0 called nothing more after 0 call\(s\), rank 1 called `global_mean` after 1"),
        ((2, 3), "rank 0 called nothing more, rank 1 called `global_mean`"),
    ],
)
def test_ranks_that_stop_agreeing_get_an_error_and_no_hang(calls, told, monkeypatch):
    class Drifting(BySGD):
        def training_step(self, batch, batch_idx):
            count = calls[self.global_rank] if batch_idx == 3 else 1
            return self.loss(batch) + sum(self.global_mean(self.errors(batch)) for _ in range(count))

    monkeypatch.setenv("INSTEP_SHARED_MEMORY", str(calls[0] % 2))
    with pytest.raises(instep.ConfigError, match=f"{told}.*must make the same calls"):
        trainer(2, hang_timeout=20).fit(Drifting(), loader(40, 8))


@pytest.mark.parametrize("reentrant", [False, True])
def test_batch_norm_in_a_checkpoint_that_is_switched_on_later(reentrant):
    class Saving(Normed):
        def forward(self, x):
            if self.saves:
                return self.net[3](checkpoint(self.net[1:3], self.net[0](x), use_reentrant=reentrant))
            return self.net(x)

        def on_train_batch_start(self, batch, batch_idx):
            self.saves = batch_idx >= 2

    trainer().fit(expected := copy.deepcopy(model := Saving()), loader(56, 8))
    trainer(2, sync_batchnorm=True).fit(model, loader(56, 8))
    assert_same(model, expected)


def test_synchronised_batch_norm_with_no_momentum_no_weights_and_a_second_derivative():
    class Penalised(BySGD):
        def __init__(self):
            super().__init__()
            layers = nn.BatchNorm1d(6, momentum=None), nn.Tanh(), nn.BatchNorm1d(6, affine=False)
            self.net = nn.Sequential(nn.Linear(4, 6), *layers, nn.Linear(6, 1)).double()

        def loss(self, batch):
            hidden = self.net[:4](batch[0].clone().requires_grad_())
            (slope,) = torch.autograd.grad(hidden.sin().sum(), self.net[0].weight, create_graph=True)
            return (self.net[4](hidden) - batch[1]).square().mean() + 0.01 * slope.square().sum()

    # Under accumulation one device takes the synchronised path too.
    data = list(loader(16, 8))
    expected = copy.deepcopy(model := Penalised())
    (sum(map(expected.loss, data)) / 2).backward()
    expected.configure_optimizers().step()
    trainer(sync_batchnorm=True, accumulate_grad_batches=2).fit(model, data)
    assert_same(model, expected)


@pytest.mark.parametrize("strategy", ["ddp", "model_parallel_ddp", "fsdp"])
def test_the_backends_own_all_reduce_gives_a_plain_loops_numbers(strategy, monkeypatch, capsys):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    with warnings.catch_warnings(action="error"):
        assert_matches_plain(Normed(), trainer(strategy, sync_batchnorm=True), loader(30, 7))
    assert "| backend gloo\n" in capsys.readouterr().out


class Penalty(Normed):
    def loss(self, batch, mean=lambda values: values.mean(0)):
        x = batch[0].clone().requires_grad_()
        output = self(x)
        (slope,) = torch.autograd.grad((output - mean(output)).sin().sum(), x, create_graph=True)
        return (output - batch[1]).square().mean() + slope.square().sum(1).mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch, self.global_mean)


@pytest.mark.parametrize(("strategy", "replicas"), [("ddp", 3), ("fsdp", 2)])
def test_a_gradient_penalty_through_batch_norm_and_a_mean(strategy, replicas):
    assert_matches_plain(Penalty(), trainer(strategy, replicas, sync_batchnorm=True), loader(30, 7))


def test_dp_says_that_it_cannot_do_that():
    with pytest.warns(UserWarning, match="takes a gradient, as for a penalty.*use strategy=ddp"):
        trainer("dp", sync_batchnorm=True).fit(Penalty(), loader(14, 7))

"""`verify` passes what is exact, and finds the cause of what is not."""

import copy
import time

import numpy as np
import pytest
import torch
from kit import Regression, assert_same, loader, trainer
from lightning import Callback
from models import Normed, Tokens, with_tokens
from torch import nn
from torch.utils.data import default_collate

import instep


class Dropping(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout(0.5))


class Summing(Regression):
    def loss(self, batch):
        return self.errors(batch).sum()


class Undeclared(Tokens):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def mixup(samples):
    x, y = default_collate(samples)
    return (x + x.flip(0)) / 2, y


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (Normed, loader(32, 8), "BatchNorm (`net.1`) sees only its replica's share. Set sync_batchnorm=True"),
        (Summing, loader(32, 8), "a sum over samples"),
        (Undeclared, with_tokens([1, 9, 3, 2], 4), "not a mean over samples"),
        (Regression, loader(collate_fn=mixup), "`collate_fn` or a transfer hook mixes samples"),
    ],
)
def test_each_cause_is_found(model, data, cause, capsys):
    verdict = trainer(2).verify(model(), data)
    assert not verdict
    assert (verdict.step, verdict.tensor, len(verdict.causes)) == (0, "the gradient of `net.0.weight`", 1)
    assert cause in verdict.causes[0]
    assert "verdict: DIFFERENT, first at step 0" in capsys.readouterr().out


def test_dropout_is_named_and_looked_past(capsys):
    verdict = trainer(2).verify(Dropping(), loader())
    assert verdict.but_for_noise and not verdict
    assert (verdict.step, verdict.tensor, len(verdict.causes)) == (0, "the gradient of `net.0.weight`", 1)
    assert "dropout (`net.1`)" in verdict.causes[0]
    assert "verdict: the same, but for noise" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", [{"strategy": "single"}, {"strategy": "fsdp"}, {"strategy": "dp", "split_batches": False}]
)
def test_an_exact_model_passes_and_is_left_untouched(options):
    before = copy.deepcopy(model := Regression())
    verdict = trainer(**options).verify(model, loader(shuffle=True))
    assert verdict
    assert "2 replicas" in verdict.compared
    assert verdict.largest < 1e-12
    assert_same(model, before, tolerance=0)


@pytest.mark.parametrize("experiment", ["digits", "split_birnn", "detector"])
def test_the_bundled_experiments_pass(experiment):
    config = instep.compose(
        [f"experiment={experiment}", "strategy=ddp", "trainer.devices=3", "trainer.accelerator=cpu"]
    )
    assert instep.run(config, "verify").result


class Forgetful(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}


def test_what_the_ranks_lose_is_seen_and_not_blamed_on_the_loss():
    model = Regression()
    model.net[2] = Forgetful(6, 1)
    model.net[2].scale = 0.1
    verdict = trainer(2).verify(model, loader())
    assert not verdict
    assert len(verdict.causes) == 1
    assert "`model.net.2.scale` reached the rank with another value" in verdict.causes[0]


class Rooting(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("rmse", self.errors(batch).mean().sqrt())


class Seeing(Regression):
    seen = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += len(batch[0])


@pytest.mark.parametrize(
    ("model", "where"), [(Rooting, "the validation metric `rmse`"), (Seeing, "what the run leaves in `model.seen`")]
)
def test_metrics_and_the_returned_state_are_compared(model, where):
    verdict = trainer(2).verify(model(), loader(32, 8), val_dataloaders=loader(16, 8), steps=2)
    assert (bool(verdict), verdict.step, verdict.tensor) == (False, 2, where)
    assert "the weights agree" in verdict.causes[0]


def test_a_run_that_does_not_repeat_is_not_blamed_on_the_strategy():
    class Unseeded(Regression):
        def loss(self, batch):
            return super().loss(batch) * np.random.default_rng().random()

    assert "two runs on one device differ too" in trainer("dp").verify(Unseeded(), loader()).causes[0]


def test_the_users_objects_are_left_as_they_were():
    class Timing(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.ended = time.time()
            module.history.append(trainer.global_step)
            module.average.lerp_(module.net[0].bias.detach().float(), 0.5)

    model = Regression().float()
    model.net[2] = nn.LazyLinear(1)
    model.history, model.average = [], torch.zeros(6)
    weight, before, callback = model.net[0].weight, model.net[0].weight.detach().clone(), Timing()
    assert trainer(2, callbacks=callback).verify(model, loader(), val_dataloaders=loader())
    assert model.net[0].weight is weight
    assert (weight.dtype, weight.grad, model.history, vars(callback)) == (torch.float32, None, [], {})
    assert torch.equal(weight, before)
    assert not model.average.any()
    assert model.net[2].has_uninitialized_params()
    assert model.float()(torch.ones(1, 4)).shape == (1, 1)


def test_complex_weights_are_compared():
    class Turning(instep.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, dtype=torch.complex128))

        def training_step(self, batch, batch_idx):
            return (batch[0] * self.weight - 1j).abs().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    verdict = trainer("dp").verify(Turning(), loader(32, 8))
    assert not verdict and "the gradient of `weight`" in str(verdict)


@pytest.mark.filterwarnings("error:None of max_epochs")
def test_it_needs_no_limit_on_the_fit():
    assert trainer("dp", max_epochs=None).verify(Regression(), loader())

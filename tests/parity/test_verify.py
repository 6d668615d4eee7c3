"""`verify` passes what is exact, and finds the cause of what is not."""

import copy

import pytest
from kit import Regression, assert_same, loader, trainer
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
        (Dropping, loader(), "dropout (`net.1`)"),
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

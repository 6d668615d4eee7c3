"""Nothing that outlives a step is left in a CUDA graph's memory. A test backend shows that without a GPU."""

import copy

import pytest
import torch
from graph_backend import OPTIONS
from kit import BySGD, assert_same, loader, pairs, plain, trainer
from models import GAN, Hoarding

from instep.strategies import DDP, FSDP, Strategy
from instep.testing import check_strategy


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", torch.compiler.cudagraph_mark_step_begin)


def test_the_backend_spoils_what_is_kept():
    kept = torch.compile(lambda x: x + 1, **OPTIONS)(torch.ones(2))
    torch.compiler.cudagraph_mark_step_begin()
    assert kept.isnan().all()


def test_the_parity_check_passes():
    assert check_strategy(Strategy(compile=OPTIONS)) < 1e-10


@pytest.mark.parametrize(("kind", "accumulate"), [(Strategy, 1), (DDP, 1), (DDP, 2), (FSDP, 2)])
def test_logs_metrics_means_attributes_gradients_and_predictions_outlive_their_step(kind, accumulate):
    model, results = Hoarding(), []
    for strategy in (kind(), kind(compile=OPTIONS)):
        own = trainer(strategy, devices=1 if kind is Strategy else 2, accumulate_grad_batches=accumulate)
        own.fit(trained := copy.deepcopy(model), loader(32, 8), loader(16, 8))
        results.append([trained.state_dict(), dict(own.callback_metrics)])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=1e-10)
    if accumulate == 1:
        torch.testing.assert_close(
            torch.cat(own.predict(trained, loader(32, 8))), trained(pairs(32).tensors[0]).detach()
        )


def test_a_submodule_that_the_user_has_compiled():
    expected = plain(model := BySGD(), loader(32, 16))
    model.net = torch.compile(model.net, **OPTIONS)
    own = trainer(accumulate_grad_batches=2)
    own.fit(model, loader(32, 8))
    assert_same(model.net._orig_mod, expected.net)
    torch.testing.assert_close(torch.cat(own.predict(model, loader(32, 8))), expected(pairs(32).tensors[0]).detach())


def test_manual_optimisation():
    trainer().fit(expected := copy.deepcopy(model := GAN()), loader(24, 8))
    trainer(Strategy(compile=OPTIONS), devices=1).fit(model, loader(24, 8))
    assert_same(model, expected)

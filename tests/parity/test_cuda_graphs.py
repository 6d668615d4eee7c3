"""Nothing that outlives a step is left in a CUDA graph's memory. A test backend shows that without a GPU."""

import copy
from collections import UserDict

import pytest
import torch
from graph_backend import OPTIONS
from kit import BySGD, assert_same, loader, pairs, plain, trainer
from lightning.pytorch import Callback
from models import GAN, Hoarding
from torch.utils.data import Dataset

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


def test_ring_buffers_callbacks_data_sets_and_gradients_that_hooks_keep():
    class Replay(Dataset):
        def __init__(self):
            self.items = UserDict(all=[])

    class Keeper(Callback):
        def __init__(self):
            self.kept, self.gradients = [], []

        def on_after_backward(self, trainer, module):
            self.gradients.append(module.net[0].weight.grad.detach())

    class Keeping(BySGD):
        def __init__(self):
            super().__init__()
            self.ring, self.by_class, self.replay = [torch.zeros(())] * 300, [[] for _ in range(300)], Replay()

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.ring[batch_idx] = loss.detach() + 1
            self.by_class[batch_idx].append(loss.detach() + 2)
            self.replay.items["all"].append(loss.detach() + 3)
            self.trainer.callbacks[0].kept.append(loss.detach() + 4)
            return loss

    start, results = Keeping(), []
    for strategy in (Strategy(), Strategy(compile=OPTIONS)):
        trainer(strategy, devices=1, callbacks=(keeper := Keeper())).fit(model := copy.deepcopy(start), loader(32, 8))
        results.append([model.ring, model.by_class, model.replay.items["all"], keeper.kept, keeper.gradients])
    torch.testing.assert_close(results[1], results[0])


def test_a_compiled_teacher_that_a_hook_calls():
    class Student(BySGD):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            with torch.no_grad():
                return batch[0], self.teacher(batch[0])

    model = Student()
    model.teacher = BySGD().net.requires_grad_(False)
    trainer().fit(expected := copy.deepcopy(model), loader(32, 8))
    model.teacher = torch.compile(model.teacher, **OPTIONS)
    trainer().fit(model, loader(32, 8))
    assert_same(model.net, expected.net)
    assert not model.teacher._forward_hooks

"""A process's rank is not its place in the data: ranks that work on the same share change no result."""

import copy
import signal

import pytest
import torch
from kit import BySGD, Stream, assert_matches_plain, assert_same, loader, note, notes, pairs, plain, trainer
from models import GAN, Normed
from resumable import Resumable, fit
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.core.context import CONTEXT
from instep.strategies import DDP
from instep.strategies.distributed.mesh import Mesh
from instep.testing import check_strategy


class InPairs(DDP):
    """Two ranks take each share, as the two halves of a tensor-parallel model would."""

    def build_mesh(self):
        return Mesh(self.world.rank, self.world.size, ranks_per_share=2)


def test_the_parity_check_passes():
    assert check_strategy(InPairs(), devices=4) < 1e-10


def test_noise_logs_and_a_resume_are_those_of_as_many_ranks_as_there_are_shares():
    whole = fit(expected := Resumable(), "ddp", "whole", 2)
    model = Resumable()
    model.signal_at = 3, 3, signal.SIGTERM
    with pytest.raises(SystemExit):
        fit(model, InPairs(), "parts", 4)
    resumed = fit(model := Resumable(), InPairs(), "parts", 4, ckpt_path="last")
    assert_same(model, expected)
    for name, series in whole.history.items():
        assert resumed.history[name].values == pytest.approx(series.values, abs=1e-6)


def test_streams_gathers_batch_norm_manual_steps_and_prediction_folders():
    class Gathering(Normed):
        def loss(self, batch, gather=lambda rows, **_: rows):
            own = self(batch[0])
            return (own * gather(own, sync_grads=True).T).logsumexp(1).mean()

        def training_step(self, batch, batch_idx):
            return self.loss(batch, self.all_gather)

    own = trainer(InPairs(), 4, sync_batchnorm=True)
    assert_matches_plain(model := Gathering(), own, DataLoader(Stream(pairs(16)), 7))
    own.predict(model, loader(), output_dir="out")
    torch.testing.assert_close(list(instep.load_predictions("out")), [model.eval()(x).detach() for x, _ in loader()])
    trainer().fit(expected := copy.deepcopy(model := GAN()), loader())
    (own := trainer(InPairs(), 4)).fit(model, loader())
    assert_same(model, expected)
    assert own.callback_metrics["samples"] == 29


@pytest.mark.parametrize(("strategy", "replicas"), [("single", 1), ("dp", 2), ("ddp", 3)])
def test_a_micro_batch_knows_its_rows_in_the_update(strategy, replicas):
    class Looking(BySGD):
        def training_step(self, batch, batch_idx):
            places = [index - 14 * self.global_step for index in batch[2].tolist()]
            note("rows", places in map(list, getattr(self, CONTEXT).rows))
            return self.loss(batch)

    data, model = TensorDataset(*pairs(29).tensors, torch.arange(29)), Looking()
    expected = plain(model, DataLoader(data, 14))
    trainer(strategy, replicas, accumulate_grad_batches=2, micro_batch_size=2).fit(model, DataLoader(data, 7))
    assert_same(model, expected)
    assert len(notes("rows")) > 14
    assert all(notes("rows"))

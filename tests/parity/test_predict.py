"""Prediction gives what one process would, in memory or in a folder."""

import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import STRATEGIES, Regression, Stream, loader, note, notes, pairs, trainer
from torch.utils.data import DataLoader

import instep


class Identity(instep.Module):
    def forward(self, batch):
        return batch


@dataclass
class Found:
    rows: torch.Tensor
    names: list


class Structured(Regression):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        output = self(batch[0])
        return {
            "found": Found(output[output > 0], [f"batch {batch_idx}"]),
            "square": (output @ output.T).numpy(),
            "n": len(output),
        }


def assert_equal(actual, expected):
    assert len(actual) == len(expected)
    for own, theirs in zip(actual, expected, strict=True):
        assert (type(own["found"]), own["found"].names, own["n"]) == (Found, theirs["found"].names, theirs["n"])
        torch.testing.assert_close(own["found"].rows, theirs["found"].rows)
        np.testing.assert_allclose(own["square"], theirs["square"], strict=True)


def by_hand(model, data):
    with torch.no_grad():
        return [model.predict_step(batch, index) for index, batch in enumerate(data)]


@pytest.mark.parametrize("batch", [1, 4, 11])
def test_the_identity_comes_back_once_each_and_in_order(batch):
    outputs = trainer(3).predict(Identity(), DataLoader(torch.arange(11), batch))
    assert [own.tolist() for own in outputs] == [own.tolist() for own in torch.arange(11).split(batch)]


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
def test_any_structure_comes_back_as_it_is_for_each_loader(strategy):
    model, loaders, own = Structured(), [loader(15, 7), loader(3, 7)], trainer(strategy)
    assert own.predict(model, loaders, output_dir="out") is None
    for outputs in (own.predict(model, loaders), instep.load_predictions("out")):
        for found, data in zip(outputs, loaders, strict=True):
            assert_equal(found, by_hand(model, data))


def test_micro_batches_are_merged_again():
    model = Regression()
    torch.testing.assert_close(
        trainer("dp", micro_batch_size=2).predict(model, loader()), [model(x).detach() for x, _ in loader()]
    )


class Killed(Structured):
    dies = False

    def setup(self, stage):
        instep.checkpoints.predictions.SHARD_BATCHES = 2

    def on_predict_batch_start(self, batch, batch_idx):
        if self.dies and batch_idx == 11:
            os.kill(os.getpid(), signal.SIGKILL)
        note("batches", batch_idx)


@pytest.mark.parametrize("stream", [False, True])
def test_a_killed_job_goes_on_at_another_world_size(stream):
    model, data = Killed(), DataLoader(Stream(pairs(40)), 2) if stream else loader(40, 2)
    model.dies = True
    with pytest.raises(instep.RankDiedError):
        trainer(2).predict(model, data, output_dir="out")
    with pytest.raises(instep.ConfigError, match="unfinished"):
        instep.load_predictions("out")
    done = {index for path in Path("out/loader0").glob("*.json") for index in json.loads(path.read_text())}
    assert {1, 3, 5, 7} <= done
    os.remove("batches.notes")
    model.dies = False
    trainer(3).predict(model, data, output_dir="out")
    assert sorted(notes("batches")) == sorted(set(range(20)) - done)
    assert_equal(instep.load_predictions("out"), by_hand(model, data))


def test_a_folder_of_another_model_other_data_or_other_files_is_refused():
    model, other = Structured(), pairs(29)
    other.tensors[0][17, 2] += 1
    trainer().predict(model, loader(), output_dir="out")
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for arguments, folder, message in [
        ((Structured(), loader()), "out", "another model's weights"),
        ((model, DataLoader(other, 7)), "out", "other data"),
        ((model, loader(29, 8)), "out", "other data or batches"),
        ((model, loader()), "mine", "holds other files"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            trainer().predict(*arguments, output_dir=folder)
    assert_equal(instep.load_predictions("out")[-2:], by_hand(model, loader())[-2:])


def test_a_damaged_shard_is_named_and_can_be_made_again():
    trainer(2).predict(model := Structured(), loader(), output_dir="out")
    os.truncate(shard := "out/loader0/0000000001.pt", 200)
    outputs = instep.load_predictions("out")
    assert outputs[0]["n"] == 7  # nothing is read before it is needed
    with pytest.raises(instep.ConfigError, match=r"0000000001.pt is damaged"):
        outputs[1]
    os.remove(shard)
    with pytest.raises(instep.ConfigError, match="holds 3 of its 5 batches"):
        instep.load_predictions("out")
    trainer().predict(model, loader(), output_dir="out")
    assert_equal(instep.load_predictions("out"), by_hand(model, loader()))

"""A folder of predictions is reused only where that gives what a new prediction would."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from kit import RELEASED, Regression, Stream, loader, notes, trainer
from released_programs import Scaled
from torch.utils.data import DataLoader

import instep


@pytest.fixture(autouse=True)
def shard_size_is_put_back(monkeypatch):
    monkeypatch.setattr("instep.checkpoints.predictions.SHARD_BATCHES", 4)


def values(folder="out"):
    return torch.cat([own["value"] for own in instep.load_predictions(folder)]).tolist()


@pytest.mark.parametrize(("strategy", "wrap"), [("single", list), ("single", Stream), ("ddp", list)])
def test_one_edited_sample_is_found_and_overwrite_replaces_the_folder(strategy, wrap):
    data = list(range(200))
    trainer(strategy).predict(Scaled(), DataLoader(wrap(data), 2), output_dir="out")
    data[147] = -1
    with pytest.raises(instep.ConfigError, match=r"inputs of batch 73 differ. Pass overwrite=True"):
        trainer(strategy).predict(Scaled(), DataLoader(wrap(data), 2), output_dir="out")
    assert values() == list(range(200))
    trainer(strategy).predict(Scaled(), DataLoader(wrap(data[:190]), 2), output_dir="out", overwrite=True)
    assert values() == data[:190]


def test_other_code_is_found_by_one_recomputed_batch_and_a_time_is_not_taken_for_it():
    data = DataLoader(range(40), 2)
    trainer().predict(Scaled(), data, output_dir="out")
    os.remove("predicted.notes")
    with pytest.warns(UserWarning, match="`output.time` differs each time it is predicted"):
        trainer().predict(Scaled(), data, output_dir="out")
    assert set(notes("predicted")) == {0}
    with pytest.raises(instep.ConfigError, match=r"other code or settings: `output.value`.*overwrite=True"):
        trainer().predict(Scaled(2), DataLoader(range(40), 2), output_dir="out")


def test_under_other_hyperparameters_every_batch_is_checked():
    class Above(Regression):
        def __init__(self, threshold, unused=0):
            torch.manual_seed(0)
            super().__init__()
            self.save_hyperparameters()

        def predict_step(self, batch):
            return batch > self.hparams.threshold

    for model in (Above(30), Above(30, unused=1)):
        trainer().predict(model, DataLoader(range(40), 2), output_dir="out")
    with pytest.raises(instep.ConfigError, match="batch 14 differs from the saved one"):
        trainer().predict(Above(28), DataLoader(range(40), 2), output_dir="out")


def test_a_refused_job_leaves_nothing_in_an_unfinished_folder():
    data = DataLoader(range(1, 81), 2)
    with pytest.raises(instep.RankDiedError):
        trainer(2).predict(Scaled(dies_at=21), data, output_dir="out")
    with pytest.raises(instep.ConfigError, match="other code or settings"):
        trainer(3).predict(Scaled(2), data, output_dir="out")
    trainer().predict(Scaled(), data, output_dir="out")
    assert values() == list(range(1, 81))


def test_a_stream_that_has_become_shorter_is_refused():
    trainer().predict(Scaled(), DataLoader(Stream(range(40)), 2), output_dir="out")
    with pytest.raises(instep.ConfigError, match="holds 20 batches, and the data has 15"):
        trainer().predict(Scaled(), DataLoader(Stream(range(30)), 2), output_dir="out")


def test_inputs_of_any_kind_are_checked():
    class Words(Regression):
        def predict_step(self, batch):
            return len(batch)

    model = Words()
    for number, (one, other) in enumerate([("cat", "cap"), (Path("a"), Path("b")), ({1, 2}, {1, 3}), (Box(1), Box(2))]):
        for _ in range(2):
            trainer().predict(model, DataLoader([one] * 6, 2, collate_fn=list), output_dir=str(number))
        with pytest.raises(instep.ConfigError, match="inputs of batch 2 differ"):
            trainer().predict(model, DataLoader([one] * 5 + [other], 2, collate_fn=list), output_dir=str(number))


class Box:
    def __init__(self, value):
        self.value = torch.tensor(value)


def test_overwrite_never_deletes_other_files():
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    with pytest.raises(instep.ConfigError, match="holds other files"):
        trainer().predict(Regression(), loader(), output_dir="mine", overwrite=True)
    assert os.listdir("mine") == ["notes.txt"]


def test_an_unfinished_folder_of_version_1_is_finished_with_a_warning():
    shutil.copytree(RELEASED / "predictions-1-unfinished", "out")
    assert json.loads(Path("out/manifest.json").read_text())["version"] == 1
    with pytest.warns(UserWarning, match="without a record of their inputs"):
        trainer().predict(Scaled(), DataLoader(range(40), 2), output_dir="out")
    assert values() == list(range(40))
    assert set(notes("predicted")) == {0, *range(8, 20)}

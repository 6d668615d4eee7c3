"""What a run changed in the ranks is in the caller's own objects afterwards, or is named."""

import os
import threading

import lightning
import pytest
import torch
from kit import Regression, assert_same, loader, note, notes, pairs, trainer
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, PearsonCorrCoef

from instep.strategies.launch import way_back

pytestmark = pytest.mark.filterwarnings("error:.*ranks.*")


class Tally:
    def __init__(self):
        self.epochs = []


class Watcher(lightning.Callback):
    def __init__(self, tally):
        self.tally = tally
        self.metrics = {"mean": MeanMetric(), "all": CatMetric()}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for metric in self.metrics.values():
            metric.update(batch[1].flatten())

    def on_train_epoch_end(self, trainer, module):
        self.tally.epochs.append(trainer.current_epoch)


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.rows = pairs(24)
        self.mean = self.rows.tensors[0].mean()

    def train_dataloader(self):
        return DataLoader(self.rows, 6)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_objects_are_updated_in_place_and_metrics_count_each_sample_once(strategy):
    model, data = Regression(), Data()
    model.tally = tally = Tally()
    watcher, epochs, weight = Watcher(tally), tally.epochs, model.net[0].weight
    before, own = weight.detach().clone(), trainer(strategy, callbacks=watcher)
    own.fit(model, data)
    own.max_epochs = 2
    own.fit(model, data)
    assert model.tally is watcher.tally is tally
    assert tally.epochs is epochs
    assert epochs == [0, 1]
    assert model.net[0].weight is weight
    assert not torch.equal(weight, before)
    assert data.mean == pairs(24).tensors[0].mean()
    targets = pairs(24).tensors[1].flatten().float()
    torch.testing.assert_close(watcher.metrics["mean"].compute(), targets.mean())
    torch.testing.assert_close(watcher.metrics["all"].compute().sort().values, targets.repeat(2).sort().values)


def test_values_that_differ_between_ranks_get_one_warning():
    class Keeper(Regression):
        def test_step(self, batch, batch_idx):
            self.kept += batch.tolist()
            self.net.latest = batch

    model = Keeper()
    model.kept = []
    with pytest.warns(UserWarning, match="ranks") as caught:
        trainer(2).test(model, DataLoader(torch.arange(12), 4), verbose=False)
    (text,) = [str(own.message) for own in caught if "ranks" in str(own.message)]
    assert all(word in text for word in ("`model.kept`", "`model.net.latest`", "gather_objects"))
    assert model.kept == [0, 1, 4, 5, 8, 9]


def test_what_cannot_come_back_is_named_and_the_rest_does():
    class Locking(Regression):
        def on_train_end(self):
            self.lock, self.finished = threading.Lock(), True

    with pytest.warns(UserWarning, match=r"cannot come back.*`model\.lock`"):
        trainer(2).fit(model := Locking(), loader())
    assert model.finished


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_bulk_data_that_did_not_change_does_not_travel(strategy, monkeypatch):
    def measuring(payload, bulk, *rest):
        note("bytes", len(payload.data) + os.fstat(bulk).st_size)
        way_back.receive(payload, bulk, *rest)

    monkeypatch.setattr("instep.strategies.launch.supervisor.receive", measuring)
    model = Regression()
    model.table, model.texts = torch.rand(1 << 20), [str(number) for number in range(100_000)]
    model.frozen = torch.nn.Embedding(1 << 17, 4).double().requires_grad_(False)
    trainer(strategy).fit(model, DataLoader(pairs(1 << 17), 1 << 16))
    assert notes("bytes")[0] < 100_000


def test_an_error_in_validation_leaves_each_mode_as_it_was():
    class Typo(Regression):
        def validation_step(self, batch, batch_idx):
            raise KeyError("typo")

    model = Typo()
    model.net[0].eval()
    with pytest.raises(KeyError):
        trainer().fit(model, loader(), loader())
    assert [own.training for own in (model, *model.net)] == [True, False, True, True]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_second_fit_goes_on_with_the_models_metrics_and_its_own_optimiser(strategy):
    class Going(Regression):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()
            self.rows, self.pearson = CatMetric(), PearsonCorrCoef()
            self.own = torch.optim.Adam(self.parameters())

        def configure_optimizers(self):
            return self.own

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.rows.update(batch[1].flatten())
            self.pearson.update(batch[0][:, 0].float(), batch[1].flatten().float())

    model, expected = Going(), Going()
    for _ in range(2):
        trainer(strategy).fit(model, loader(24, 6))
        trainer().fit(expected, loader(24, 6))
    assert_same(model, expected)
    torch.testing.assert_close(model.own.state_dict()["state"], expected.own.state_dict()["state"])
    assert len(model.rows.compute()) == 48
    torch.testing.assert_close(model.pearson.compute(), expected.pearson.compute())


def test_a_change_within_many_records_comes_back():
    class Marking(Regression):
        def on_train_end(self):
            self.records[1500]["tags"].append("hard")
            self.by_name["7"]["seen"] = True

    model = Marking()
    model.records = records = [{"id": number, "tags": []} for number in range(2000)]
    model.by_name = {str(number): {"image": torch.zeros(1)} for number in range(2000)}
    model.untouched = untouched = [{"id": number} for number in range(2000)]
    first = untouched[0]
    trainer(2).fit(model, loader())
    assert (records[1500]["tags"], model.by_name["7"]["seen"], len(records)) == (["hard"], True, 2000)
    assert untouched[0] is first


def test_what_getstate_leaves_out_does_not_keep_the_rest_behind():
    class Client:
        connection, calls = None, 0

        def __getstate__(self):
            return vars(self) | {"connection": None}

    class Calling(Regression):
        def on_train_end(self):
            self.client.connection, self.client.calls = threading.Lock(), 1

    model = Calling()
    model.client = Client()
    trainer(2).fit(model, loader())
    assert (model.client.connection, model.client.calls) == (None, 1)

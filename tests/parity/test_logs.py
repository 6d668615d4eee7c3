"""Logged values are reduced by name, over the ranks that logged them."""

import csv
from pathlib import Path

import pytest
import torch
import torchmetrics
from kit import Regression, loader, note, notes, pairs, plain, trainer
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

import instep


class Numbers(instep.Module):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"mean": batch.mean()})
        self.log("sum", batch.sum(), reduce_fx="sum")
        self.log("max", batch.max(), reduce_fx=torch.max)
        self.log("min", float(batch.min()), reduce_fx="min")
        self.log("odd", batch[batch % 2 == 1].mean(), batch_size=(batch % 2).sum())

    def on_validation_end(self):
        note("seen", self.trainer.callback_metrics["mean"].item())


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_the_mean_of_0_to_6_is_3_on_every_rank(strategy):
    results = trainer(strategy, 3).validate(Numbers(), DataLoader(torch.arange(7.0), 6))
    assert results == [{"mean": 3.0, "sum": 21.0, "max": 6.0, "min": 0.0, "odd": 3.0}]
    assert notes("seen") == [3.0] * (3 if strategy == "ddp" else 1)


def test_a_rank_with_no_samples_neither_hangs_nor_counts():
    results = trainer(3).validate(Numbers(), DataLoader(torch.tensor([1.0, 5.0]), 6))
    assert results == [{"mean": 3.0, "sum": 6.0, "max": 5.0, "min": 1.0, "odd": 3.0}]


@pytest.mark.parametrize("both", [False, True])
def test_names_that_differ_by_rank_are_never_mixed(both):
    class Named(Regression):
        def training_step(self, batch, batch_idx):
            values = [("a", 1.0), ("b", 100.0)][:: 1 if self.global_rank == 0 else -1]
            for name, value in values[: 2 if both else 1]:
                self.log(name, value, on_step=True, on_epoch=True)
            return self.loss(batch)

    own = trainer(2, log_every_n_steps=1)
    own.fit(Named(), loader(8, 4))
    assert {name: own.history[name].values for name in own.history} == {
        "a_step": [1, 1],
        "b_step": [100, 100],
        "a_epoch": [1],
        "b_epoch": [100],
    }


@pytest.mark.parametrize("strategy", ["single", "ddp", "dp", "fsdp_blocks"])
def test_torchmetrics_see_each_sample_once(strategy):
    class Measured(Regression):
        def __init__(self):
            super().__init__()
            self.train_mean, self.area = torchmetrics.MeanMetric(), torchmetrics.AUROC("binary")
            self.several = torchmetrics.MetricCollection(
                [torchmetrics.Recall("binary"), torchmetrics.Precision("binary")]
            )
            self.by_hand = torchmetrics.CatMetric()

        def training_step(self, batch, batch_idx):
            self.train_mean(batch[1])
            self.log("mean", self.train_mean, on_step=True, on_epoch=True)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            scores, labels = batch[0][:, 0].sigmoid(), (batch[1][:, 0] > 0).long()
            self.area.update(scores, labels)
            self.several.update(scores, labels)
            self.by_hand.update(scores)
            self.log("area", self.area)
            self.log_dict(self.several)

        def on_validation_epoch_end(self):
            self.log("count", float(self.by_hand.compute().numel()))
            self.by_hand.reset()

    own = trainer(strategy, 3, max_epochs=2, log_every_n_steps=1, num_sanity_val_steps=1)
    own.fit(Measured(), loader(15, 7), loader(11, 2))
    x, y = pairs(11).tensors
    scores, labels, functional = x[:, 0].sigmoid(), (y[:, 0] > 0).long(), torchmetrics.functional
    expected = {
        "mean_epoch": pairs(15).tensors[1].mean(),
        "area": functional.auroc(scores, labels, "binary"),
        "BinaryRecall": functional.recall(scores, labels, "binary"),
        "BinaryPrecision": functional.precision(scores, labels, "binary"),
        "count": 11,
    }
    for name, value in expected.items():
        assert own.history[name].values == pytest.approx([float(value)] * 2, abs=1e-6), name
    assert own.history["mean_step"].values == pytest.approx([y.mean().item() for _, y in loader(15, 7)] * 2, abs=1e-6)


def test_a_metric_logged_by_step_is_reset_and_one_shared_by_loaders_counts_them_all():
    class Summing(Regression):
        def __init__(self):
            super().__init__()
            self.trained, self.validated = torchmetrics.SumMetric(), torchmetrics.SumMetric()

        def on_train_batch_start(self, batch, batch_idx):
            self.trained(len(batch[0]))
            self.log("step", self.trained)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.validated(len(batch[0]))
            self.log("validated", self.validated, add_dataloader_idx=False)

        def on_train_epoch_end(self):
            self.log("trained", self.trained.compute())

    (own := trainer(2, max_epochs=2)).fit(Summing(), loader(), [loader(9), loader(5)])
    assert (own.history["trained"].values, own.history["validated"].values) == ([29, 29], [14, 14])


def test_several_validation_loaders_get_their_own_names():
    model = Regression()
    results = trainer(2).validate(model, [loader(9, 4), loader(5, 4)])
    expected = [model.loss(pairs(count).tensors).item() for count in (9, 5)]
    assert results == [{f"val/loss/dataloader_idx_{i}": pytest.approx(value)} for i, value in enumerate(expected)]


def test_metrics_csv_is_the_same_at_any_world_size_and_survives_a_later_test():
    model, tables = Regression(), []
    losses = [plain(model, list(loader())[:step]).loss(batch).item() for step, batch in enumerate(loader())]
    for ranks in (1, 2):
        own, trained = trainer(ranks, logger=True, log_every_n_steps=2, default_root_dir=str(ranks)), plain(model, [])
        own.fit(trained, loader(), loader())
        own.test(trained, loader())
        tables.append(list(csv.DictReader(Path(str(ranks), "metrics.csv").read_text().splitlines())))
    for rows in tables:
        assert [row["step"] for row in rows] == ["1", "3", "4", "4", "5"]
        assert [float(row["train/loss_step"]) for row in rows[:2]] == pytest.approx(losses[1::2])
        assert float(rows[3]["train/loss_epoch"]) == pytest.approx((7 * sum(losses[:4]) + losses[4]) / 29)
        assert float(rows[2]["val/loss"]) == pytest.approx(float(rows[4]["test/loss"]))


def test_a_callback_that_reads_metrics_after_each_batch_sees_the_global_value():
    class Reader(Callback):
        def __init__(self):
            self.values = []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.values.append(trainer.callback_metrics["train/loss"].item())

    model, readers = Regression(), [Reader(), Reader()]
    losses = [plain(model, list(loader())[:step]).loss(batch).item() for step, batch in enumerate(loader())]
    for ranks, reader in enumerate(readers, 1):
        trainer(ranks, callbacks=reader).fit(plain(model, []), loader())
        assert reader.values == pytest.approx(losses, abs=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": torch.ones(2)}, r"shape \(2,\)"),
        ({"value": "text"}, "got a str"),
        ({"value": 1.0, "reduce_fx": "median"}, "reduce_fx='median' is unknown"),
        ({"value": torchmetrics.MeanMetric()}, "not a submodule"),
    ],
)
def test_what_cannot_be_logged_is_named(arguments, message):
    class Bad(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("bad", **arguments)

    with pytest.raises(instep.ConfigError, match=message):
        trainer().validate(Bad(), loader())


def test_an_evaluations_step_values_are_written_even_if_its_first_batch_has_none():
    class Late(instep.Module):
        def validation_step(self, batch, batch_idx):
            if batch_idx % 2 and batch.max() < 14:
                self.log("mean", batch.mean(), on_step=True, on_epoch=False)

    own = trainer(2, logger=True)
    own.validate(Late(), DataLoader(torch.arange(16.0), 4))
    rows = csv.DictReader(Path("metrics.csv").read_text().splitlines())
    assert [(row["step"], float(row["mean"])) for row in rows] == [("1", 5.5), ("3", 12.5)]

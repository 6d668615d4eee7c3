"""Hooks see one share. They can gather the rest, and are told when they have not."""

import warnings

import lightning
import pytest
import torch
from kit import Regression, loader, note, notes, pairs, trainer
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import ClasswiseWrapper, MetricCollection, MetricTracker, MinMaxMetric
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassPrecision, MulticlassRecall

import instep

pytestmark = pytest.mark.filterwarnings("error:.*(rank|replica).*")


class Collector(Regression):
    def on_validation_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(batch[1])

    def on_validation_end(self):
        del self.outputs


def test_a_score_of_one_share_is_named_once():
    class Naive(Collector):
        def on_validation_epoch_end(self):
            self.log("median", torch.cat(self.outputs).median(), sync_dist=True)
            self.log("rows", len(torch.cat(self.outputs)), reduce_fx="sum")
            self.log("constant", 3.0)
            if self.trainer.is_global_zero:
                self.log("largest", torch.cat(self.outputs).max(), rank_zero_only=True)

    with pytest.warns(UserWarning, match="rank") as caught:
        trainer(2, max_epochs=2).fit(Naive(), loader(), loader())
    texts = sorted(str(own.message) for own in caught if "rank" in str(own.message))
    assert [text.split("`")[1] for text in texts] == ["largest", "median"]
    assert all(word in texts[1] for word in ("mean of per-rank scores", "all_gather", "gather_objects", "torchmetrics"))


@pytest.mark.parametrize("strategy", ["single", "dp", 3])
def test_gathers_work_in_setup_steps_and_hooks(strategy):
    class Gathering(Collector):
        def setup(self, stage):
            self.ranks = self.all_gather(self.global_rank).tolist(), self.gather_objects([f"rank {self.global_rank}"])

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            names = [f"{value:.3f}" for value in batch[1].flatten().tolist()]
            note("steps", [batch_idx, self.gather_objects(names), self.all_gather({"names": names})["names"]])

        def on_validation_epoch_end(self):
            rows = torch.cat(self.all_gather(self.outputs))  # the last batch leaves two ranks a shorter list
            self.texts = self.all_gather(["text"] * len(torch.cat(self.outputs)))
            if self.trainer.is_global_zero:
                self.log("median", rows.median())

    model, targets, ranks = Gathering(), pairs(13).tensors[1].flatten(), range(3 if strategy == 3 else 1)
    assert trainer(strategy).validate(model, loader(13, 6), verbose=False) == [{"median": targets.median().item()}]
    assert model.ranks == (list(ranks), [f"rank {rank}" for rank in ranks])
    assert model.texts == ["text"] * 13
    for index, objects, gathered in notes("steps"):
        assert objects == gathered == [f"{value:.3f}" for value in targets[6 * index : 6 * index + 6].tolist()]


def test_gather_objects_wants_a_list():
    with pytest.raises(instep.ConfigError, match=r"got a str.*\[value\]"):
        Regression().gather_objects("text")


def nested_metrics():
    recall = ClasswiseWrapper(MulticlassRecall(3, average=None))
    members = {"f1": MulticlassF1Score(3), "precision": MulticlassPrecision(3), "auc": MulticlassAUROC(3)}
    return MetricCollection(members | {"recall": recall})


@pytest.mark.parametrize("strategy", ["dp", 3])
def test_nested_metrics_are_exact(strategy):
    class Scoring(Regression):
        def __init__(self):
            super().__init__()
            self.metrics, self.extremes = nested_metrics(), MinMaxMetric(MulticlassF1Score(3))
            self.tracker = MetricTracker(MulticlassAUROC(3), maximize=True)

        def on_validation_start(self):
            self.tracker.increment()

        def validation_step(self, batch, batch_idx):
            for metric in (self.metrics, self.extremes, self.tracker):
                metric.update(*batch)

        def on_validation_epoch_end(self):
            self.log_dict(
                self.metrics.compute() | {"raw": self.extremes.compute()["raw"], "tracked": self.tracker.compute()}
            )
            self.metrics.reset(), self.extremes.reset()

    data = TensorDataset(torch.randn(25, 3, dtype=torch.float64).softmax(1), torch.randint(3, (25,)))
    expected = {name: float(value) for name, value in nested_metrics()(*data.tensors).items()}
    own = trainer(strategy, num_sanity_val_steps=2)
    own.fit(Scoring(), loader(), DataLoader(data, 6))
    expected |= {"raw": expected["f1"], "tracked": expected["auc"]}
    assert {name: float(own.callback_metrics[name]) for name in expected} == pytest.approx(expected, abs=1e-6)


class Counting(Regression):
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        return self.loss(batch)


@pytest.mark.parametrize("ranks", [1, 2])
def test_callback_metrics_are_current_in_hooks(ranks):
    class Scoring(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log("score", 7.0)

    class Reader(Counting):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 3:
                self.read = [float(self.trainer.callback_metrics["index"])]

        def on_train_epoch_end(self):
            self.read.append(float(self.trainer.callback_metrics["score"]))

    trainer(ranks, callbacks=Scoring()).fit(model := Reader(), loader())
    assert model.read == [3, 7]


def test_a_stale_read_that_could_not_be_foreseen_is_named():
    def latest(trainer):
        return float(trainer.callback_metrics["index"])

    class Reader(Counting):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx >= 2:
                self.read = latest(self.trainer)

    with pytest.warns(UserWarning, match=r"callback_metrics\['index'\]"):
        trainer(2).fit(model := Reader(), loader())
    assert model.read == 4


def test_batch_norm_on_shares_is_named():
    model = Regression()
    model.net.insert(1, torch.nn.BatchNorm1d(6))
    with pytest.warns(UserWarning, match=r"BatchNorm \(`net.1`\).*sync_batchnorm=True"):
        trainer("dp").fit(model, loader(24, 6))


def outputs_of(batch):
    x = batch[0]
    return {
        "count": len(x),
        "classes": 4,
        "mean": x.mean(0),
        "rows": x,
        "tokens": x.flatten(),
        "pair": (x.mean().item(), x.square().mean().item()),
        "means": x.mean(0).tolist(),
        "names": [f"{value:.2f}" for value in x[:, 0].tolist()],
    }


@pytest.mark.parametrize(
    ("strategy", "options"), [("dp", {}), ("single", {"micro_batch_size": 4}), ("single", {"micro_batch_size": 2})]
)
def test_outputs_are_merged_without_guessing_from_equal_sizes(strategy, options):
    class Reporting(Regression):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), **outputs_of(batch)}

        def validation_step(self, batch, batch_idx):
            return outputs_of(batch)

        def predict_step(self, batch):
            self.sizes.append(len(batch[0]))
            return outputs_of(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.on_validation_batch_end({name: own for name, own in outputs.items() if name != "loss"}, batch, 0)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            expected = outputs_of(batch)
            assert outputs.pop("names") == expected.pop("names")
            torch.testing.assert_close(outputs, expected)
            self.checked += 1

    model, own = Reporting(), trainer(strategy, **options)
    model.sizes, model.checked = [], 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        own.fit(model, loader(16, 8), loader(16, 8))
    for outputs, batch in zip(own.predict(model, loader(16, 8)), loader(16, 8), strict=True):
        model.on_validation_batch_end(outputs, batch, 0)
    assert (model.checked, sum(model.sizes)) == (6, 16)


def test_a_repeated_pass_leaves_no_side_effect():
    class Helper:
        steps = 0

    class Counting(Regression):
        def loss(self, batch):
            nonlocal calls
            calls += 1
            Helper.steps += 1
            self.counts["steps"].append(1)
            self.net.helper.seen += len(batch[0])
            self.age.data += 1
            self.draws.append(torch.rand((), generator=self.generator))
            return super().loss(batch) + self.global_mean(self(batch[0])).square().sum()

    model, calls = Counting(), 0
    model.counts, model.net.helper, model.draws = {"steps": []}, Helper(), []
    model.net.helper.seen, model.generator = 0, torch.Generator().manual_seed(1)
    model.age = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    trainer(accumulate_grad_batches=2).fit(model, loader(24, 6))
    assert (calls, Helper.steps, len(model.counts["steps"]), model.age.item(), model.net.helper.seen) == (
        4,
        4,
        4,
        4,
        24,
    )
    generator = torch.Generator().manual_seed(1)
    assert model.draws == [torch.rand((), generator=generator, dtype=torch.float64) for _ in range(4)]


def test_a_step_that_writes_to_weights_is_named_under_micro_batches():
    class Decaying(Regression):
        def loss(self, batch):
            self.net[0].bias.data.mul_(0.9)
            return super().loss(batch)

    with pytest.warns(UserWarning, match=r"changes `net.0.bias` itself.*on_train_batch_start"):
        trainer(micro_batch_size=2).fit(Decaying(), loader())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_weight_written_from_a_share_stops_the_run(strategy):
    class Following(Regression):
        def loss(self, batch):
            self.net[0].weight.data.lerp_(batch[0].mean(0), 0.1)
            return super().loss(batch)

    with pytest.raises(instep.DivergenceError, match=r"net\.0\.weight"):
        trainer(strategy).fit(Following(), loader(24, 6))


def test_a_step_counter_is_named_under_micro_batches():
    class Stepping(Regression):
        steps = 0

        def loss(self, batch):
            self.steps += 1
            return super().loss(batch)

    with pytest.warns(UserWarning, match=r"advances `model.steps`.*each micro-batch"):
        trainer(micro_batch_size=4).fit(Stepping(), loader())

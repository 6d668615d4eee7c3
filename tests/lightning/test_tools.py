"""Lightning's arguments, plugins, callbacks and Tuner, in both Trainers."""

import copy
import json
import os
import time
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from kit import Plain, Regression, Stream, assert_same, drop_in, loader, note, notes, pairs, plain, theirs, trainer
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks, loggers, plugins, strategies
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.utils.data import DataLoader

import instep
from instep.strategies import DDP, FSDP

pytestmark = [
    pytest.mark.contract,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("error:.*That callback is turned off"),
]
BOTH = [trainer, drop_in]


def fitted(own, start, *data):
    own.fit(model := copy.deepcopy(start), *data)
    return model


# Arguments.


@pytest.mark.parametrize("ranks", [1, 2])
def test_overfit_batches_trains_on_the_first_batches_of_a_shuffled_loader(ranks):
    start, own = Plain(), trainer(ranks, overfit_batches=2, max_epochs=3)
    assert_same(fitted(own, start, loader(shuffle=True), loader()), plain(start, list(loader())[:2], epochs=3))
    assert own.num_val_batches == [2]


@pytest.mark.parametrize("options", [{"min_steps": 7}, {"min_steps": 2}, {"min_steps": 3, "min_epochs": 0}])
def test_min_steps_holds_back_a_stop(options):
    def steps(make):
        stop = callbacks.LambdaCallback(on_train_batch_end=lambda own, *_: setattr(own, "should_stop", True))
        (own := make(max_epochs=5, callbacks=stop, **options)).fit(Plain(), loader())
        return own.global_step

    assert steps(trainer) == steps(drop_in) == steps(theirs)


def test_detect_anomaly_names_the_operation_in_a_rank():
    class Root(Plain):
        def training_step(self, batch, batch_idx):
            return (self.loss(batch) * 0).sqrt() * 0

    with pytest.raises(RuntimeError, match="SqrtBackward0"), warnings.catch_warnings(action="ignore"):
        trainer(2, detect_anomaly=True).fit(Root(), loader())
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (trainer, {}, 0),
        (trainer, {"inference_mode": True}, 1),
        (drop_in, {}, 1),
        (drop_in, {"inference_mode": False}, 0),
    ],
)
def test_inference_mode_holds_outside_a_fit(make, options, expected):
    class Asking(Plain):
        def validation_step(self, batch, batch_idx):
            self.log("mode", float(torch.is_inference_mode_enabled()))

    own, model = make(**options), Asking()
    assert own.validate(model, loader()) == [{"mode": expected}]
    own.fit(model, loader(), loader())
    assert own.callback_metrics["mode"] == 0


@pytest.mark.parametrize("kind", [instep.Trainer, instep.lightning.Trainer])
def test_barebones_writes_nothing(kind):
    start = Plain()
    assert_same(fitted(kind(barebones=True, max_epochs=1, accelerator="cpu"), start, loader()), plain(start, loader()))
    assert not os.listdir()


def test_a_duration_between_validations_is_agreed_by_the_ranks():
    class Slow(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(2.1 * (batch_idx == 2 and self.global_rank == 1))

        def on_validation_start(self):
            note("validated", self.global_step)

    trainer(2, val_check_interval=timedelta(seconds=2)).fit(Slow(), loader(), loader())
    assert notes("validated") == [3, 3]


@pytest.mark.parametrize("name", ["simple", "pytorch"])
def test_a_profiler_reports_on_each_rank(name):
    trainer(2, profiler=name).fit(Plain(), loader(70), loader())
    for rank in (0, 1):
        report = Path(f"fit-profile-{rank}.txt").read_text()
        assert name == "pytorch" or all(own in report for own in ("training_step", "backward", "train_dataloader_next"))
        if name == "pytorch":
            (trace,) = Path().glob(f"fit-profile-{rank}-*training_step*.json")
            assert any("aten::addmm" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def test_a_profiler_counts_each_step_and_hook_once():
    profiler, stop = pl.profilers.SimpleProfiler(), callbacks.EarlyStopping("val/loss")
    drop_in(profiler=profiler, callbacks=stop).fit(Plain(), loader(), loader(14))
    counts = {name.rpartition(".")[2]: len(times) for name, times in profiler.recorded_durations.items()}
    assert [counts[own] for own in ("training_step", "optimizer_step", "validation_step")] == [5, 5, 2]
    assert counts["on_train_epoch_end"] == 1


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_true_half_precision_gives_lightnings_weights(precision):
    start = Plain().float()
    expected = fitted(theirs(precision=precision), start, loader())
    assert_same(fitted(drop_in(precision=precision), start, loader()), expected, tolerance=0)
    assert_same(fitted(trainer(2, precision=precision), start, loader()), expected, tolerance=0.02)


# Strategies and plugins.


def test_lightnings_strategy_objects_become_ours():
    given = strategies.DDPStrategy(find_unused_parameters=True, bucket_cap_mb=3, timeout=timedelta(hours=2))
    own, start = trainer(given, accelerator=pl.accelerators.CPUAccelerator()), Plain()
    assert (type(own.strategy), own.strategy.bucket_cap_mb, own.hang_timeout) == (DDP, 3, 7200)
    assert_same(fitted(own, start, loader()), plain(start, loader()))
    own = trainer(strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}))
    assert (type(own.strategy), own.strategy.blocks) == (FSDP, ["Linear"])
    assert_same(fitted(own, start, loader()), plain(start, loader()))
    assert trainer(strategies.SingleDeviceStrategy("cpu")).world_size == 1


def test_what_a_strategy_or_a_plugin_would_do_in_its_own_way_is_named():
    class Custom(strategies.DDPStrategy):
        def configure_ddp(self):
            pass

    with pytest.warns(UserWarning, match="does not use `configure_ddp`, `ddp_comm_hook`"):
        trainer(Custom(ddp_comm_hook=print))
    with pytest.warns(UserWarning, match=r"does not use `limit_all_gathers`\.$"):
        options = {
            "cpu_offload": True,
            "activation_checkpointing_policy": {torch.nn.Linear},
            "limit_all_gathers": False,
        }
        ours = trainer(strategies.FSDPStrategy(**options)).strategy
    assert (ours.cpu_offload, ours.activation_checkpointing) == (True, ["Linear"])
    with pytest.raises(instep.ConfigError, match="The precision plugin Mine"):
        trainer(plugins=type("Mine", (plugins.Precision,), {})())
    own = instep.Trainer(plugins=[plugins.MixedPrecision("bf16-mixed", "cpu"), plugins.TorchSyncBatchNorm()])
    assert (own.precision, own.sync_batchnorm) == ("bf16-mixed", True)


class Elsewhere(plugins.TorchCheckpointIO):
    """Keeps each checkpoint under another name."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"{path}.kept")

    def load_checkpoint(self, path, map_location=None):
        return torch.load(f"{path}.kept")

    def remove_checkpoint(self, path):
        super().remove_checkpoint(f"{path}.kept")


@pytest.mark.parametrize("make", [partial(trainer, 2), drop_in])
def test_a_checkpoint_plugin_saves_loads_and_removes(make):
    saver, start = callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=3), Plain()
    fitted(
        make(plugins=Elsewhere(), callbacks=saver, enable_checkpointing=True, max_steps=7, max_epochs=2),
        start,
        loader(),
    )
    assert os.listdir("saved") == ["step=6.ckpt.kept"]
    make(plugins=Elsewhere(), max_epochs=2).fit(model := Plain(), loader(), ckpt_path="saved/step=6.ckpt")
    assert_same(model, plain(start, loader(), epochs=2))


def test_saves_in_the_background_are_whole_when_fit_returns():
    start = Plain()
    fitted(
        trainer(plugins=plugins.AsyncCheckpointIO(plugins.TorchCheckpointIO()), enable_checkpointing=True),
        start,
        loader(),
    )
    trainer(max_epochs=2).fit(model := Plain(), loader(), ckpt_path="last")
    assert_same(model, plain(start, loader(), epochs=2))


def test_the_drop_in_logs_saves_and_resumes_at_a_url(tmp_path):
    root, start = f"memory://{tmp_path.name}", Plain()
    own = drop_in(default_root_dir=root, logger=loggers.CSVLogger(root), enable_checkpointing=True)
    fitted(own, start, loader())
    drop_in(max_epochs=2).fit(model := Plain(), loader(), ckpt_path=own.checkpoint_callback.best_model_path)
    assert_same(model, plain(start, loader(), epochs=2))
    assert not os.listdir()


# Callbacks.


@pytest.mark.parametrize("make", [trainer, partial(drop_in, 2)])
@pytest.mark.parametrize(
    "kinds",
    [(callbacks.TQDMProgressBar, callbacks.ModelSummary), (callbacks.RichProgressBar, callbacks.RichModelSummary)],
)
def test_bars_and_summaries_show_the_run_in_place_of_ours(make, kinds, capfd, caplog):
    class Shown(Plain):
        def on_train_batch_end(self, *_):
            self.log("marked", 0.125, prog_bar=True)

    model = Shown()
    model.example_input_array = torch.ones(3, 4, dtype=torch.float64)
    own = make(callbacks=[kind() for kind in kinds], enable_progress_bar=True, enable_model_summary=True, logger=True)
    own.num_sanity_val_steps = 1
    with caplog.at_level("INFO"):
        own.fit(model, loader(), [loader(), loader(9)])
    own.test(model, loader())
    own.predict(model, loader())
    shown = "".join([*capfd.readouterr(), caplog.text])
    assert all(word in shown for word in ("Epoch 0", "0.125", "Testing", "[3, 4]")), shown
    assert "samples/s" not in shown
    assert ", 37 trainable" not in shown


def test_a_bar_that_fails_is_turned_off_and_the_run_goes_on():
    class Reaching(callbacks.ProgressBar):
        def on_train_batch_end(self, own, *_):
            note("tried", own.fit_loop.epoch_loop._results)

    start = Plain()
    with pytest.warns(UserWarning, match="`Reaching.on_train_batch_end` failed with AttributeError") as caught:
        assert_same(fitted(trainer(callbacks=Reaching()), start, loader()), plain(start, loader()))
    assert len(caught) == 1


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(6).double())


def test_weight_averaging_renews_batchnorms_statistics_and_resumes():
    def options():
        averaging = callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=2)
        saver = callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        return {"max_epochs": 4, "callbacks": [averaging, saver], "enable_checkpointing": True}

    start, data, given = Normed(), loader(32, 8), options()
    expected = fitted(theirs(**given), start, data)
    # Lightning means to take no step while it renews the statistics, and takes one. The average itself is right.
    given["callbacks"][0].transfer_weights(given["callbacks"][0]._average_model, expected)
    torch.optim.swa_utils.update_bn(data, expected)
    assert_same(fitted(trainer(2, sync_batchnorm=True, **options()), start, data), expected)
    assert_same(fitted(drop_in(**options()), start, data), expected)
    drop_in(**options()).fit(model := Normed(), data, ckpt_path="saved/epoch=2.ckpt")
    assert_same(model, expected)


def test_random_pruning_chooses_the_same_weights_on_all_ranks():
    start = Plain()
    models = [
        fitted(trainer(ranks, max_epochs=2, callbacks=callbacks.ModelPruning("random_unstructured")), start, loader())
        for ranks in (1, 2)
    ]
    assert_same(*models)
    assert sum(int((own == 0).sum()) for own in models[1].parameters()) == round(37 / 2) + round(19 / 2)


def test_a_prediction_writer_gets_each_sample_once_with_its_index():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, own, module, prediction, indices, *_):
            note("batches", list(zip(indices, prediction.flatten().tolist(), strict=True)))

        def write_on_epoch_end(self, own, module, predictions, indices):
            flat = [index for batch in indices[0] for index in batch]
            note("epochs", [flat, torch.cat(predictions).flatten().tolist()])

    drop_in(2, callbacks=Writer("batch_and_epoch")).predict(model := Plain(), loader(), return_predictions=False)
    expected = pytest.approx(dict(enumerate(model(pairs(29).tensors[0]).flatten().tolist())))
    assert dict(pair for batch in notes("batches") for pair in batch) == expected
    assert dict(pair for rank in notes("epochs") for pair in zip(*rank, strict=True)) == expected
    assert sum(map(len, notes("batches"))) == 29


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("factor", [1e4, float("nan")])
def test_a_spike_on_one_rank_stops_all(factor):
    class Spiking(Plain):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (factor if (batch_idx, self.global_rank) == (3, 1) else 1)

    with pytest.raises(TrainingSpikeException, match="batch 3"):
        trainer(2, callbacks=callbacks.SpikeDetection(rtol=50)).fit(Spiking(), loader())


def test_a_checkpoint_on_an_error_is_resumed_in_one_process_and_named_at_two():
    class Failing(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx < 3

    start, saver = Failing(), callbacks.OnExceptionCheckpoint(".")
    with pytest.raises(AssertionError):
        fitted(drop_in(callbacks=saver, enable_checkpointing=True), start, loader())
    with pytest.warns(UserWarning, match="last model"):
        drop_in(callbacks=saver, enable_checkpointing=True).fit(model := Plain(), loader())
    assert_same(model, plain(start, loader()))
    with pytest.warns(UserWarning, match="saves nothing after an error here"):
        own = trainer(2, callbacks=saver, enable_checkpointing=True)
    with pytest.raises(AssertionError):
        own.fit(Failing(), loader())


def test_a_spent_timer_takes_no_step_and_a_callback_may_be_added_in_a_run():
    timer = callbacks.Timer(timedelta(hours=1))
    timer.load_state_dict({"time_elapsed": {"train": 7200}})
    (own := trainer(2, callbacks=timer)).fit(Plain(), loader())
    assert own.global_step == 0

    class Late(pl.Callback):
        def on_train_batch_end(self, own, module, outputs, batch, batch_idx):
            self.log("late", batch_idx, on_epoch=True, reduce_fx="sum")

    class Adding(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.callbacks += [Late()] * (batch_idx == 2)

    (own := trainer()).fit(Adding(), loader())
    assert own.callback_metrics["late"] == 2 + 3 + 4


# The Tuner.


@pytest.mark.parametrize("make", [drop_in, partial(trainer, 2)])
def test_the_rate_finder_suggests_lightnings_rate_and_leaves_the_weights(make):
    start, data = Plain(), loader(280)
    expected = Tuner(theirs()).lr_find(
        copy.deepcopy(start), data, num_training=40, min_lr=1e-3, early_stop_threshold=None
    )
    own = make(logger=True)
    found = Tuner(own).lr_find(
        model := copy.deepcopy(start), data, num_training=40, min_lr=1e-3, early_stop_threshold=None
    )
    assert found.results == {name: pytest.approx(values) for name, values in expected.results.items()}
    assert (model.lr, own.global_step) == (pytest.approx(expected.suggestion()), 0)
    assert_same(model, start, tolerance=0)
    expected = plain(model, data)
    own.fit(model, data)
    assert_same(model, expected)
    assert not list(Path().rglob("*.ckpt"))


def test_a_rate_that_diverges_ends_the_search_and_not_the_run():
    finder = callbacks.LearningRateFinder(
        max_lr=1e200, num_training_steps=30, early_stop_threshold=None, update_attr=False
    )
    start = Plain()
    with pytest.warns(UserWarning, match="not finite"):
        model = fitted(trainer(callbacks=finder), start, loader(280))
    assert len(finder.optimal_lr.results["loss"]) == 30
    assert_same(model, plain(start, loader(280)))


class Growing(Plain):
    batch_size = 1

    def train_dataloader(self):
        return loader(200, self.batch_size)

    test_dataloader = train_dataloader

    def val_dataloader(self):
        return loader()

    def forward(self, x):
        if len(x) > 21:
            raise RuntimeError("CUDA out of memory.")
        return self.net(x)


@pytest.mark.parametrize("make", BOTH)
@pytest.mark.parametrize(("mode", "method"), [("power", "fit"), ("binsearch", "fit"), ("power", "test")])
def test_the_batch_size_finder_finds_lightnings_size(make, mode, method):
    start = Growing()
    expected = Tuner(theirs()).scale_batch_size(copy.deepcopy(start), mode=mode, method=method)
    model = copy.deepcopy(start)
    assert Tuner(make()).scale_batch_size(model, mode=mode, method=method) == expected
    assert_same(model, start, tolerance=0)
    assert_same(fitted(make(callbacks=callbacks.BatchSizeFinder()), start), plain(start, loader(200, 16)))


# Loaders.


class Mixed(Plain):
    def loss(self, batch):
        return sum(super(Mixed, self).loss(own) for own in batch.values() if own is not None)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), batch_size=len(next(filter(None, batch.values()))[0]))


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize(("ranks", "stream"), [(1, False), (2, False), (2, True)])
def test_a_combined_loader_in_each_mode(mode, ranks, stream):
    def data():
        short = DataLoader(Stream(pairs(8)) if stream else pairs(8), 4)
        return CombinedLoader({"short": short, "long": loader(30, 6)}, mode)

    start, own = Mixed(), trainer(ranks)
    assert_same(fitted(own, start, data(), data()), expected := fitted(theirs(), start, data()))
    (scores,) = theirs().validate(expected, data(), verbose=False)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(scores["val/loss"])


# Modules.


@pytest.mark.parametrize("where", [1, "dp", 2])
def test_a_module_may_override_what_we_supply(where):
    class Prefixed(Plain):
        automatic_optimization = False

        def log(self, name, *args, **kwargs):
            super().log(f"my/{name}", *args, **kwargs)

        def manual_backward(self, loss):
            pl.LightningModule.manual_backward(self, 2 * loss)

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch) / 2)
            self.optimizers().step()

    start = Prefixed()
    if where != "dp":
        assert_same(fitted(trainer(where), start, loader()), plain(start, loader()))
    expected = theirs().validate(start, loader(), verbose=False)  # which also shows that Lightning is unharmed
    assert trainer(where).validate(start, loader()) == [pytest.approx(expected[0])]
    assert list(expected[0]) == ["my/val/loss"]


@pytest.mark.filterwarnings("ignore:.*(deprecated|torch.jit)")
@pytest.mark.parametrize("make", [partial(trainer, 2), drop_in])
def test_export_summaries_and_graphs_work_around_a_fit(make):
    model = Plain()
    model.example_input_array = x = torch.ones(3, 4, dtype=torch.float64)
    make(logger=loggers.TensorBoardLogger(".", log_graph=True)).fit(model, loader())
    assert ModelSummary(model).out_sizes == [[3, 1]]
    torch.testing.assert_close(model.to_torchscript(method="trace")(x), model(x))


def test_what_lightning_lets_a_module_leave_out_or_add():
    class Sparse(Plain):
        test_step = None

        def val_dataloader(self):
            return []

        def setup(self, stage):
            note("training", self.trainer.training)
            self.logger.experiment.add_text("anything", "goes")

        def configure_optimizers(self):
            return {"optimizer": super().configure_optimizers(), "spare": 1}

    with pytest.warns(RuntimeWarning, match="'spare', which is not used"):
        (own := trainer(fast_dev_run=2, logger=True)).fit(Sparse(), loader())
    assert (own.global_step, notes("training"), os.listdir()) == (2, [True], ["training.notes"])
    without = type("Without", (Plain,), {"validation_step": None})()
    (own := trainer(max_steps=2)).fit(without, loader())
    assert set(own.logged_metrics) == {"train/loss_step", "train/loss_epoch"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_loaders_result_holds_its_own_metrics(ranks):
    class Two(Plain):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("ab"[dataloader_idx], 1.0, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            self.log("both", 2.0)

    assert trainer(ranks).validate(Two(), [loader(), loader(1)]) == [{"a": 1, "both": 2}, {"b": 1, "both": 2}]


def test_a_logger_may_be_assigned_and_hears_of_the_default_checkpoints():
    class Uploading(loggers.CSVLogger):
        def after_save_checkpoint(self, saver):
            note("saved", Path(saver.best_model_path).exists())

    own = trainer(enable_checkpointing=True, max_epochs=2)
    own.logger = Uploading(".")
    own.fit(Regression(), loader())
    assert notes("saved") == [True, True]
    assert Path(own.log_dir, "metrics.csv").exists()


@pytest.mark.parametrize("make", [drop_in, partial(trainer, 2)])
def test_a_hook_may_set_up_the_optimisers_again(make):
    class Switching(Plain):
        def on_train_epoch_start(self):
            self.lr /= 2
            self.trainer.strategy.setup_optimizers(self.trainer)

    start = Switching()
    assert_same(fitted(make(max_epochs=3), start, loader()), fitted(theirs(max_epochs=3), start, loader()))

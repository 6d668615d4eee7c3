"""Lightning's modules, callbacks, loggers and checkpoints, against Lightning's own Trainer."""

import copy
import csv
import inspect
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from kit import Regression, assert_same, loader, note, notes, plain, theirs, trainer
from lightning.pytorch import callbacks, demos, loggers
from lightning.pytorch.demos import boring_classes, transformer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import instep

pytestmark = [
    pytest.mark.contract,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


def numbers(metrics):
    return pytest.approx({name: float(value) for name, value in metrics.items()}, rel=1e-6)


def text_batches():
    tokens = torch.randint(30, (10, 7), generator=torch.Generator().manual_seed(0))
    return DataLoader(list(zip(tokens[:, :-1], tokens[:, 1:], strict=True)), 4)


class Transformer(transformer.LightningTransformer):
    def __init__(self):
        super().__init__(vocab_size=30)
        self.model = transformer.Transformer(vocab_size=30, ninp=8, nhid=8, nlayers=1, dropout=0.0)
        if pl.__version__.startswith("2.4"):  # its encoding goes by a sample's place in the batch, which couples them
            self.model.pos_encoder = torch.nn.Identity()

    def prepare_data(self):
        """Instead of a download."""

    def train_dataloader(self):
        return text_batches()


def lstm():
    class LSTM(demos.LightningLSTM):
        def __init__(self):
            super().__init__(vocab_size=30)
            self.model = demos.SimpleLSTM(vocab_size=30, ninp=8, nhid=8, nlayers=1, dropout=0.0)

        def prepare_data(self):
            """Instead of a download."""

        def train_dataloader(self):
            return DataLoader(text_batches().dataset, 5)

    return LSTM()


def with_fixed_data(kind):
    class Fixed(kind):
        def train_dataloader(self):
            return DataLoader(torch.randn(11, 32, generator=torch.Generator().manual_seed(0)), batch_size=4)

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

        def validation_step(self, batch, batch_idx):
            self.log("val", self(batch).square().mean())

    return Fixed


DEMOS = {
    "boring": with_fixed_data(boring_classes.BoringModel),
    "demo": with_fixed_data(boring_classes.DemoModel),
    "manual": with_fixed_data(boring_classes.ManualOptimBoringModel),
    "transformer": Transformer,
    **({"lstm": lstm} if hasattr(demos, "LightningLSTM") else {}),
}


@pytest.mark.parametrize("name", DEMOS)
def test_the_demo_modules_get_lightnings_weights_and_metrics(name):
    start = DEMOS[name]()
    (reference := theirs(max_epochs=2)).fit(expected := copy.deepcopy(start))
    exact = name not in ("demo", "lstm")  # one has a sum for its loss, and one carries state between batches
    for strategy in ["single", "ddp"][: 1 + exact]:
        (own := trainer(strategy, max_epochs=2)).fit(model := copy.deepcopy(start))
        assert_same(model, expected)
        assert {key: float(value) for key, value in own.callback_metrics.items()} == numbers(reference.callback_metrics)
        assert (own.global_step, own.current_epoch) == (reference.global_step, reference.current_epoch)


def test_hooks_are_called_in_lightnings_order():
    def calls(make):
        seen = []

        def recording(base, label, names):
            def wrap(name):
                def hook(self, *args, **kwargs):
                    result = getattr(base, name)(self, *args, **kwargs)
                    seen.append(f"{label}.{name}")
                    return result

                hook.__signature__ = inspect.signature(getattr(base, name))
                return hook

            return type(label, (base,), {name: wrap(name) for name in names if hasattr(base, name)})

        named = [
            name for name in dir(pl.Callback) + dir(pl.LightningModule) if name.startswith("on_") and name != "on_gpu"
        ]
        others = ["setup", "teardown", "prepare_data", "configure_model", "configure_optimizers", "backward"]
        steps = [
            "training_step",
            "validation_step",
            "test_step",
            "predict_step",
            "optimizer_step",
            "optimizer_zero_grad",
        ]
        names = [
            *named,
            *others,
            *steps,
            "configure_gradient_clipping",
            "lr_scheduler_step",
            "transfer_batch_to_device",
        ]
        model = recording(DEMOS["boring"], "module", set(names) - {"on_validation_model_zero_grad"})()
        own = make(
            max_epochs=2,
            num_sanity_val_steps=1,
            accumulate_grad_batches=2,
            callbacks=[recording(pl.Callback, "callback", names)()],
        )
        for command in (own.fit, own.validate, own.test, own.predict):
            command(model)
        return seen

    assert calls(trainer) == calls(theirs)


def test_a_module_callback_and_data_module_of_the_other_package():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regression().net

        forward, errors, loss = Regression.forward, Regression.errors, Regression.loss
        training_step, validation_step = Regression.training_step, Regression.validation_step
        configure_optimizers = Regression.configure_optimizers

    class Data(pytorch_lightning.LightningDataModule):
        train_dataloader = val_dataloader = staticmethod(loader)

    stopper = pytorch_lightning.callbacks.EarlyStopping("val/loss", min_delta=100, patience=1)
    saver = pytorch_lightning.callbacks.ModelCheckpoint(monitor="val/loss")
    expected = plain(model := Other(), loader(), epochs=2)
    logger = pytorch_lightning.loggers.CSVLogger(".")
    trainer(2, max_epochs=9, callbacks=[stopper, saver], enable_checkpointing=True, logger=logger).fit(model, Data())
    assert_same(model, expected)
    assert_same(Other.load_from_checkpoint(saver.best_model_path).double(), expected, tolerance=1e-6)
    assert "log" not in vars(model)


class Scheduled(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_stock_callbacks_and_loggers_do_what_they_do_under_lightning(ranks):
    def run(make, folder):
        chosen = [
            callbacks.EarlyStopping("val/loss", min_delta=0.05, patience=2),
            callbacks.ModelCheckpoint(folder, monitor="val/loss", save_top_k=2, save_last=True),
            callbacks.LearningRateMonitor(),
            callbacks.Timer(duration={"hours": 1}),
            callbacks.LambdaCallback(
                on_train_epoch_end=lambda own, _: own.is_global_zero and note(folder, own.current_epoch)
            ),
            *([callbacks.EMAWeightAveraging(decay=0.5)] if hasattr(callbacks, "EMAWeightAveraging") else []),
        ]
        own_loggers = [loggers.CSVLogger(folder, "csv"), loggers.TensorBoardLogger(folder, "board")]
        own = make(max_epochs=20, callbacks=chosen, logger=own_loggers, enable_checkpointing=True, log_every_n_steps=2)
        own.fit(model := copy.deepcopy(start), loader(), loader())
        rows = list(csv.DictReader(Path(folder, "csv/version_0/metrics.csv").read_text().splitlines()))
        (events,) = Path(folder).glob("board/*/events*")
        board = EventAccumulator(str(events)).Reload().Scalars("val/loss")
        files = sorted(path.name for path in Path(folder).glob("*.ckpt"))
        facts = [
            files,
            Path(chosen[1].best_model_path).name,
            chosen[0].stopped_epoch,
            notes(folder),
            [e.step for e in board],
        ]
        assert chosen[3].time_elapsed() > 0
        return model, [{name: float(text) for name, text in row.items() if text} for row in rows], facts

    start = Scheduled()
    expected, actual = run(theirs, "theirs"), run(partial(trainer, ranks), "ours")
    assert_same(actual[0], expected[0])
    assert actual[1] == [numbers(row) for row in expected[1]]
    assert actual[2] == expected[2]
    assert 0 < actual[2][2] < 19


class Tuned(Scheduled):
    backbone = property(lambda self: self.net[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2].parameters(), lr=0.03)


def test_finetuning_thaws_a_backbone_as_under_lightning():
    start, tuning = Tuned(), partial(callbacks.BackboneFinetuning, unfreeze_backbone_at_epoch=1)
    for make, model in [(theirs, expected := copy.deepcopy(start)), (partial(trainer, 2), copy.deepcopy(start))]:
        make(max_epochs=3, callbacks=[tuning()]).fit(model, loader())
    assert_same(model, expected)
    assert not torch.equal(model.net[0].weight, start.net[0].weight)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Saving(callbacks.Checkpoint):
    def on_train_epoch_end(self, own, module):
        own.save_checkpoint(Path(own.default_root_dir, f"{own.current_epoch}.ckpt"))


def halve(own, module):
    module.net[2].bias.data /= 2


WORKING = {
    "Callback": type("Halving", (callbacks.Callback,), {"on_train_epoch_end": staticmethod(halve)}),
    "LambdaCallback": lambda: callbacks.LambdaCallback(on_train_epoch_end=halve),
    "Checkpoint": Saving,
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(filename="{epoch}", monitor="val/loss", mode="max"),
    "EarlyStopping": lambda: callbacks.EarlyStopping("val/loss", min_delta=100, patience=1),
    "Timer": lambda: callbacks.Timer(timedelta(microseconds=1), interval="epoch", verbose=False),
    "LearningRateMonitor": lambda: callbacks.LearningRateMonitor(log_momentum=True),
    "BaseFinetuning": Thawing,
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1),
    "WeightAveraging": lambda: callbacks.WeightAveraging(),
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 5}),
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    "DeviceStatsMonitor": lambda: callbacks.DeviceStatsMonitor(),
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2),
}
TESTED_ELSEWHERE = {
    *("ProgressBar", "TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary", "SpikeDetection"),
    *("BatchSizeFinder", "LearningRateFinder", "BasePredictionWriter", "OnExceptionCheckpoint"),
}


@pytest.mark.parametrize("name", sorted(callbacks.__all__))
def test_every_stock_callback_works(name):
    if name not in WORKING:
        assert name in TESTED_ELSEWHERE
        assert f"callbacks.{name}" in Path(__file__).with_name("test_tools.py").read_text()
        return

    def effects(make, folder, *chosen):
        """The weights, and all else that a callback could change."""
        saves = any(isinstance(own, callbacks.Checkpoint) for own in chosen)
        options = {"logger": loggers.CSVLogger(folder), "enable_checkpointing": saves, "default_root_dir": folder}
        own = make(max_epochs=3, log_every_n_steps=5, callbacks=list(chosen), **options)
        own.fit(model := copy.deepcopy(start), loader(35), loader(35))
        saved = {path.name: torch.load(path)["global_step"] for path in Path(folder).rglob("*.ckpt")}
        (table,) = Path(folder).rglob("metrics.csv")
        return model.state_dict(), [own.global_step, saved, set(table.read_text().splitlines()[0].split(","))]

    start = Tuned() if "Finetuning" in name else Scheduled()
    weights, others = effects(theirs, "theirs", WORKING[name]())
    plain_weights, plain_others = effects(theirs, "without")
    assert others != plain_others or not all(torch.equal(weights[key], plain_weights[key]) for key in weights)
    for ranks in (1, 2):
        our_weights, our_others = effects(partial(trainer, ranks), f"ours{ranks}", WORKING[name]())
        assert_same(our_weights, weights)
        if name == "ThroughputMonitor" and ranks > 1:  # it adds the rates of all ranks together
            others[2] |= {f"{stage}/{own}_per_sec" for stage in ("train", "validate") for own in ("batches", "samples")}
        assert our_others == others


def test_a_logger_is_opened_once_and_later_calls_log_to_the_same_place():
    class Remote(loggers.Logger):
        name, version, run = "remote", 0, None

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if self.run is None:
                note("opened", 1)
                self.run = "run-1"

    own = trainer(3, logger=[Remote(), loggers.CSVLogger(".")])
    own.fit(model := Regression(), loader())
    own.test(model, loader())
    assert notes("opened") == [1]
    (table,) = Path().glob("lightning_logs/*/metrics.csv")
    assert {"train/loss_epoch", "test/loss"} <= set(table.read_text().splitlines()[0].split(","))


@pytest.mark.parametrize("options", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 7}])
def test_we_resume_lightnings_checkpoints(options):
    start, saver = Scheduled(), callbacks.ModelCheckpoint(".", **options)
    theirs(max_epochs=3).fit(expected := copy.deepcopy(start), loader(), loader())
    theirs(max_epochs=2, callbacks=[saver], enable_checkpointing=True).fit(start, loader(), loader())
    (own := trainer(2, max_epochs=3)).fit(model := Scheduled(), loader(), loader(), ckpt_path=saver.best_model_path)
    assert_same(model, expected)
    assert own.global_step == 15


@pytest.mark.parametrize("path", ["checkpoints/last.ckpt", "after.ckpt"])
def test_lightning_resumes_ours(path):
    start = Scheduled()
    theirs(max_epochs=3).fit(expected := copy.deepcopy(start), loader())
    (own := trainer(2, max_epochs=2, enable_checkpointing=True)).fit(start, loader())
    own.save_checkpoint("after.ckpt")
    (reference := theirs(max_epochs=3)).fit(model := Scheduled(), loader(), ckpt_path=path)
    assert_same(model, expected)
    assert (reference.global_step, reference.current_epoch) == (15, 3)


def test_hooks_that_we_cannot_serve_are_refused_by_name():
    class Old(Regression):
        def training_epoch_end(self, outputs):
            pass

    class Iterating(Regression):
        def training_step(self, dataloader_iter):
            pass

    for kind, message in [(Old, "Old.training_epoch_end"), (Iterating, r"training_step\(dataloader_iter\)")]:
        with pytest.raises(instep.ConfigError, match=message):
            trainer().fit(kind(), loader())

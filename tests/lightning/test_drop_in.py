"""`instep.lightning.Trainer` against Lightning's own, and what `instep.Trainer` says where it differs."""

import copy
import csv
import inspect
import os
import signal
from argparse import Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from kit import Plain, assert_same, drop_in, loader, note, notes, pairs, plain, theirs, trainer
from lightning.pytorch import callbacks, loggers, strategies
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, random_split

import instep

pytestmark = [
    pytest.mark.contract,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
TRUSTED = {"weights_only": False} if "weights_only" in inspect.signature(pl.Trainer.fit).parameters else {}


def as_under_lightning(job):
    """`job(make)` runs in a folder of its own for each Trainer. Returns the result, which must be the same."""
    results, home = [], Path.cwd()
    for make in (theirs, drop_in):
        (home / make.__name__).mkdir()
        os.chdir(home / make.__name__)
        torch.manual_seed(0)
        results.append(job(make))
    os.chdir(home)
    assert results[1] == results[0]
    return results[0]


def weights(model):
    return [round(value, 10) for own in model.parameters() for value in own.flatten().tolist()]


def test_it_is_lightnings_trainer_with_its_signatures():
    kind = instep.lightning.Trainer
    assert issubclass(kind, pl.Trainer)
    for name in ("__init__", "fit", "validate", "test", "predict"):
        assert inspect.signature(getattr(kind, name)) == inspect.signature(getattr(pl.Trainer, name))
    own = drop_in(hang_timeout=5)
    own.fit(Plain(), loader(), loader())
    for name in (name for name in dir(pl.Trainer) if name[0] != "_"):
        getattr(own, name)
    assert isinstance(own.strategy, strategies.SingleDeviceStrategy)
    assert isinstance(drop_in(2).strategy, strategies.DDPStrategy)
    assert not isinstance(drop_in(2).strategy, strategies.SingleDeviceStrategy)
    ours = instep.strategies.DDP()
    assert drop_in(2, strategy=ours).strategy is trainer(ours).strategy is ours


def test_a_subclass_may_use_common_names_for_itself():
    class Mine(instep.lightning.Trainer):
        def __init__(self, **options):
            super().__init__(**options)
            self.results, self.status, self.progress, self.history = [], "new", 0.0, {}

    (own := Mine(barebones=True, max_epochs=1)).fit(Plain(), loader())
    assert (own.global_step, own.results, own.status, own.progress, own.history) == (5, [], "new", 0.0, {})


def test_an_argument_that_lightning_refuses_too_gets_its_type_of_error():
    with pytest.raises(MisconfigurationException) as caught:
        drop_in(limit_val_batches=1.5)
    assert "fraction up to 1.0" in caught.value.__notes__[0]
    with pytest.raises(instep.ConfigError, match="Did you mean `max_epochs`"):
        drop_in(max_epoch=1)
    with pytest.raises(FileNotFoundError):
        drop_in().fit(Plain(), loader(), ckpt_path="gone.ckpt")


def test_hooks_come_in_lightnings_order_and_see_its_counters_and_metrics():
    def job(make):
        seen = []

        def hook(name, own, *_, **__):
            counters = own.current_epoch, own.global_step, own.state.stage
            seen.append((name, *counters, sorted(own.callback_metrics) if name.endswith("_end") else None))

        names = [name for name in inspect.signature(callbacks.LambdaCallback).parameters if "checkpoint" not in name]
        watcher = callbacks.LambdaCallback(**{name: partial(hook, name) for name in names})
        own, model = make(max_epochs=2, callbacks=watcher, num_sanity_val_steps=1, accumulate_grad_batches=2), Plain()
        own.fit(model, loader(21), loader(7))
        after_fit = own.callback_metrics
        own.test(model, loader(7), verbose=False)
        own.predict(model, loader(7))
        return seen, sorted(after_fit), after_fit["val/loss"].dtype

    as_under_lightning(job)


def test_folders_versions_and_default_checkpoints():
    def job(make):
        for options in ({"max_epochs": 2}, {"max_steps": 3}):
            (own := make(logger=True, enable_checkpointing=True, **options)).fit(Plain(), loader())
        files = [str(path) for path in Path().rglob("*") if "tfevents" not in path.name]
        return sorted(files), own.current_epoch, os.path.relpath(own.log_dir)

    assert "lightning_logs/version_1/checkpoints/epoch=0-step=3.ckpt" in as_under_lightning(job)[0]


def test_ranks_share_one_version_and_a_validation_before_the_fit_stays_in_its_table():
    own, model = drop_in(2, logger=loggers.CSVLogger("."), enable_checkpointing=True), Plain()
    own.validate(model, loader())
    own.fit(model, loader())
    own.test(dataloaders=loader(), ckpt_path="best")
    assert os.listdir("lightning_logs") == ["version_0"]
    assert sorted(path.name for path in Path().rglob("*.c*")) == ["epoch=0-step=3.ckpt", "metrics.csv"]
    assert {"val/loss", "test/loss"} < set(Path(own.log_dir, "metrics.csv").read_text().split("\n")[0].split(","))


class TwoOptimisers(Plain):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers()[: batch_idx % 3]:
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
        self.log("step_seen", float(self.global_step))

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 2)]


class Skipping(Plain):
    def training_step(self, batch, batch_idx):
        self.log("step_seen", float(self.global_step))
        return None if batch_idx % 2 else {"loss": self.loss(batch), "weight": "the user's own"}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


@pytest.mark.filterwarnings("ignore:.*(returned `None`|lr_scheduler.step)")
@pytest.mark.parametrize("kind", [TwoOptimisers, Skipping])
def test_steps_are_counted_logged_and_limited_as_by_lightning(kind):
    def job(make):
        own = make(max_epochs=9, max_steps=9, logger=loggers.CSVLogger("."), log_every_n_steps=2)
        own.fit(model := kind(), loader())
        return weights(model), own.global_step, own.current_epoch, Path(own.log_dir, "metrics.csv").read_text()

    as_under_lightning(job)


def test_a_resume_under_manual_optimisation_keeps_both_counts():
    start, options = TwoOptimisers(), {"max_epochs": 3, "logger": True}
    (whole := drop_in(2, **options)).fit(expected := copy.deepcopy(start), loader(70))
    (own := drop_in(2, max_steps=3, **options)).fit(start, loader(70))
    own.save_checkpoint("cut.ckpt")
    (own := drop_in(2, **options)).fit(model := TwoOptimisers(), loader(70), ckpt_path="cut.ckpt")
    assert_same(model, expected, tolerance=0)
    assert own.global_step == whole.global_step == 12


def test_a_second_fit_builds_its_optimisers_anew():
    def job(make):
        (own := make()).fit(model := Plain(), loader())
        model.lr, own.fit_loop.max_epochs = 0.2, 2
        own.fit(model, loader())
        return weights(model), own.global_step

    as_under_lightning(job)


class Splitting(Plain):
    def setup(self, stage):
        self.parts = random_split(pairs(29), [20, 9])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 5)

    def on_test_start(self):
        note("held out", self.parts[1].indices)


def test_setup_draws_as_under_lightning_and_a_checkpoint_keeps_its_split():
    def job(make):
        (own := make(enable_checkpointing=True)).fit(model := Splitting())
        return weights(model), model.parts[1].indices, own.checkpoint_callback.best_model_path.rpartition("/")[2]

    _, held_out, name = as_under_lightning(job)
    torch.manual_seed(99)
    drop_in(2).test(Splitting(), loader(), ckpt_path=f"drop_in/checkpoints/{name}")
    assert notes("held out") == [held_out] * 2


class Subclassed(DataLoader):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.parametrize("kind", ["stock", "subclass", "own batches"])
def test_a_batch_is_one_replicas_and_every_sample_counts_once(kind):
    class Counting(Plain):
        def on_train_batch_start(self, batch, batch_idx):
            note("seen", [self.global_rank, batch_idx, batch[1].flatten().tolist()])

    data = {
        "stock": DataLoader(pairs(27), 6, shuffle=True),
        "subclass": Subclassed(pairs(27), 6, shuffle=True),
        "own batches": DataLoader(pairs(27), None, sampler=BatchSampler(RandomSampler(pairs(27)), 6, False)),
    }[kind]
    (own := drop_in(2)).fit(model := Counting(), data, data)
    assert sorted(y for *_, ys in notes("seen") for y in ys) == sorted(pairs(27).tensors[1].flatten().tolist())
    last = {rank: len(ys) for rank, index, ys in notes("seen") if index == 2}
    assert (own.global_step, last) == (3, {0: 2, 1: 1} if kind == "stock" else {0: 3, 1: 0})
    assert own.callback_metrics["val/loss"].item() == pytest.approx(model.loss(pairs(27).tensors).item())


def test_a_batch_of_none_and_an_empty_validation_loader_are_skipped():
    start = Plain()
    with pytest.warns(UserWarning, match="The val loader is empty, so it is left out"):
        drop_in().fit(
            model := copy.deepcopy(start),
            Subclassed([pairs(3).tensors, None], None, collate_fn=lambda own: own),
            DataLoader([]),
        )
    assert_same(model, plain(start, [pairs(3).tensors]))


class Gathering(Plain):
    def training_step(self, batch, batch_idx):
        rows = self.all_gather(self(batch[0]), sync_grads=True)
        note("in step", list(rows.shape))
        return rows.flatten(0, 1).softmax(0).square().sum()

    def loss(self, batch):
        return self(batch[0]).softmax(0).square().sum()

    def on_train_end(self):
        rank = self.global_rank
        given = {"number": rank, "pair": torch.tensor([1, 10]), "uneven": torch.arange(rank + 1)}
        note("in hook", {name: own.tolist() for name, own in self.all_gather(given).items()})


def test_all_gather_stacks_and_uneven_shares_become_one_row():
    expected = plain(model := Gathering(), loader(11, 8))
    with pytest.warns(UserWarning, match="`all_gather` got shares of unequal length"):
        drop_in(2).fit(model, loader(11, 4))
    assert_same(model, expected)
    assert sorted(notes("in step")) == [[1, 3, 1]] * 2 + [[2, 4, 1]] * 2
    assert notes("in hook") == [{"number": [0, 1], "pair": [[1, 10], [1, 10]], "uneven": [[0, 0, 1]]}] * 2
    drop_in().fit(model, loader(4, 4))
    assert (notes("in step")[-1], notes("in hook")[-1]) == ([4, 1], {"number": 0, "pair": [1, 10], "uneven": [0]})


def test_a_plain_module_is_told_that_our_own_trainer_concatenates():
    with pytest.warns(
        UserWarning, match="`Gathering` calls `self.all_gather`, which under instep.Trainer conc"
    ) as told:
        trainer(2).fit(Gathering(), loader())
    assert len(told) == 1


class Configured(Plain):
    def __init__(self, activation=None, config=None, options=None, table=None):
        super().__init__()
        self.save_hyperparameters(logger=False)


ARGUMENTS = {
    "activation": torch.sigmoid,
    "config": OmegaConf.create({"net": {"scale": 3}}),
    "options": Namespace(width=2),
    "table": defaultdict(list, a=[1]),
}


def test_hyperparameters_are_saved_as_they_are_and_a_run_need_not_trust_them():
    start = Configured(**ARGUMENTS)
    (own := drop_in(2, enable_checkpointing=True)).fit(model := copy.deepcopy(start), loader(28))
    path = own.checkpoint_callback.best_model_path
    loaded = Configured.load_from_checkpoint(path, **TRUSTED)
    assert {name: (type(own), own) for name, own in loaded.hparams.items()} == {
        name: (type(own), own) for name, own in ARGUMENTS.items()
    }
    drop_in(2, max_epochs=2).fit(model, loader(28), ckpt_path=path)
    assert_same(model, plain(start, loader(28, 14), epochs=2))
    with pytest.warns(UserWarning, match="`hyper_parameters.activation` cannot be pickled"):
        drop_in(enable_checkpointing=True).fit(Configured(lambda x: x), loader())


class Trap:
    def __reduce__(self):
        return note, ("ran", 1)


@pytest.mark.skipif(not TRUSTED, reason="Lightning loads any object before 2.6, and so does the drop-in")
def test_reading_past_hyperparameters_runs_no_code_and_other_objects_are_refused():
    model = Configured()
    model.hparams.activation = Trap()  # as an argument it would be copied, which calls `__reduce__` too
    (own := drop_in()).fit(model, loader())
    own.save_checkpoint("harmless.ckpt")
    own.validate(model, loader(), ckpt_path="harmless.ckpt")
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra={"deep": [Trap()]})
    own.save_checkpoint("needed.ckpt")
    with pytest.raises(instep.ConfigError, match="pass weights_only=False"):
        own.validate(model, loader(), ckpt_path="needed.ckpt")
    assert not notes("ran")


@pytest.mark.parametrize(("base", "named"), [(object, ARGUMENTS), (instep.Module, ["activation"])])
def test_our_own_trainer_names_at_the_first_save_what_will_not_come_back(base, named):
    kind = Configured if base is object else type("Ours", (instep.Module, Configured), {})
    with pytest.warns(UserWarning) as told:
        trainer(enable_checkpointing=True, max_epochs=3).fit(kind(**ARGUMENTS), loader())
    assert [str(own.message).split("`")[1] for own in told] == [f"hyper_parameters.{name}" for name in named]
    if base is instep.Module:
        table = kind.load_from_checkpoint("checkpoints/last.ckpt", activation=ARGUMENTS["activation"]).hparams.table
        assert (table, table.default_factory) == (ARGUMENTS["table"], ARGUMENTS["table"].default_factory)


class Stopping(Plain):
    number = None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.number and self.global_step == 6:
            os.kill(os.getpid(), self.number)


def test_a_signal_saves_beside_the_checkpoints_and_last_resumes_exactly():
    def fit(model, **options):
        torch.manual_seed(1)
        saver = callbacks.ModelCheckpoint("saved", save_last=True)
        drop_in(max_epochs=3, callbacks=saver, enable_checkpointing=True).fit(model, loader(shuffle=True), **options)

    start = Stopping()
    fit(expected := copy.deepcopy(start))
    os.rename("saved", "unbroken")
    start.number = signal.SIGTERM
    with pytest.raises(SystemExit):
        fit(start)
    fit(model := Stopping(), ckpt_path="last")
    assert torch.load("saved/stopped.ckpt")["global_step"] == 7
    assert_same(model, expected, tolerance=0)


def test_under_slurm_it_saves_asks_for_a_requeue_and_goes_on(monkeypatch):
    (script := Path("scontrol")).write_text('#!/bin/sh\necho "$@" > asked')
    script.chmod(0o755)
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    expected = plain(start := Stopping(), loader(), epochs=3)
    start.number = signal.SIGUSR1
    with pytest.raises(SystemExit):
        drop_in(max_epochs=3).fit(start, loader())
    assert Path("asked").read_text() == "requeue 77\n"
    drop_in(max_epochs=3).fit(model := Stopping(), loader())
    assert_same(model, expected)


def test_a_trainer_counts_and_saves_before_any_run():
    own, model = drop_in(2, max_epochs=3), Plain()
    own._data_connector.attach_data(model, train_dataloaders=loader())
    assert own.estimated_stepping_batches == 9
    own.save_checkpoint("first.ckpt")
    assert_same(Plain.load_from_checkpoint("first.ckpt"), model)
    assert own._checkpoint_connector.dump_checkpoint()["state_dict"].keys() == model.state_dict().keys()


@pytest.mark.parametrize("make", [drop_in, partial(drop_in, 2), partial(trainer, 2)])
def test_what_the_script_gives_a_csv_logger_stays_before_between_and_after_calls(make):
    def job(make):
        own, model = make(logger=(logger := loggers.CSVLogger("."))), Plain()
        model.save_hyperparameters({"lr": 1})
        logger.log_hyperparams({"before": 1})
        logger.log_metrics({"saved": 1}, 0)
        logger.save()
        logger.log_metrics({"pending": 1}, 0)
        own.fit(model, loader(), loader())
        logger.log_metrics({"between": 1}, 9)
        own.test(model, loader(), verbose=False)
        logger.log_hyperparams({"after": 1})
        logger.log_metrics({"after": 1}, 9)
        logger.save()
        (table,) = Path(logger.log_dir).glob("*.csv")
        rows = [{name for name, value in row.items() if value} for row in csv.DictReader(table.read_text().split())]
        return rows, (table.parent / "hparams.yaml").read_text()

    assert job(make) == job(theirs)


def test_a_rank_sees_the_samples_loaders_and_sums_that_it_would_under_lightning():
    class Looking(Plain):
        def on_train_start(self):
            shown, number = self.trainer.train_dataloader, torch.tensor(self.global_rank + 1.0)
            self.trainer.strategy.reduce(number, reduce_op="sum")
            counts = [len(shown), len(shown.sampler), len(self.trainer.val_dataloaders), number.item()]
            note("counts", [*counts, isinstance(shown.sampler, DistributedSampler), self.trainer.num_training_batches])
            note("shown", [self.global_rank, torch.cat(list(shown)).tolist()])
            shown.collate_fn = lambda samples: -torch.stack(samples)

        def training_step(self, batch, batch_idx):
            with self.trainer.strategy.block_backward_sync():
                note("order", self.all_gather(batch).T.flatten().tolist())
            return self.net[0].bias.sum()

        def validation_step(self, batch, batch_idx):
            pass

    combined = CombinedLoader([DataLoader(range(12), 2), DataLoader(range(4), 2)], "max_size")
    drop_in(2).fit(Looking(), DataLoader(torch.arange(8), 2), combined)
    assert notes("counts") == [[2, 4, 3, 3, True, 2]] * 2
    assert dict(notes("shown")) == {0: [0, 2, 4, 6], 1: [1, 3, 5, 7]}
    assert sorted(notes("order")) == [[-4, -5, -6, -7]] * 2 + [[0, -1, -2, -3]] * 2


def test_attributes_of_the_trainer_come_back_from_the_ranks():
    class Mine(instep.lightning.Trainer):
        def __init__(self, **options):
            self.saved = []
            super().__init__(**options)
            self.epochs = 0

        def save_checkpoint(self, filepath, *args, **kwargs):
            self.saved.append(os.path.basename(filepath))
            super().save_checkpoint(filepath, *args, **kwargs)

    class Counting(Plain):
        def on_train_epoch_end(self):
            self.trainer.epochs += 1
            self.trainer.flag = "new"

    own = Mine(accelerator="cpu", devices=2, max_epochs=2, logger=False)
    saved = own.saved
    own.fit(Counting(), loader())
    assert (saved, own.epochs, own.flag) == (["epoch=0-step=3.ckpt", "epoch=1-step=6.ckpt"], 2, "new")
    assert own.saved is saved


class Centring(nn.Module):
    def forward(self, x):
        torch.distributed.all_reduce(x.detach().sum())
        return x


@pytest.mark.parametrize("make", [partial(drop_in, 2), partial(trainer, 2, split_batches=False)])
def test_a_rank_with_no_samples_takes_part_in_the_steps_own_collective(make):
    expected = plain(model := Plain(), loader(9, 4))
    model.net.append(Centring())
    with pytest.warns(
        UserWarning, match=r"`Centring.forward` calls torch.distributed itself, and the ranks have \[1, 0"
    ):
        (own := make(hang_timeout=20)).fit(model, loader(9, 2), loader(9, 2))
    assert_same(model, expected)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected.loss(pairs(9).tensors).item())


def test_an_error_in_an_uneven_last_batch_says_so():
    model = Plain()
    model.net.insert(1, nn.BatchNorm1d(6))
    with pytest.raises(ValueError, match=r"(?s)more than 1 value.*the ranks have \[2, 1\] of its samples"):
        drop_in(2).fit(model, loader(19, 4))


@pytest.mark.parametrize("sanity", [0, 1])
def test_a_hook_may_turn_validation_off_and_on_and_hooks_get_the_divided_loss(sanity):
    class Late(Plain):
        def on_train_epoch_start(self):
            self.trainer.limit_val_batches = float(self.current_epoch == 1)

        def on_validation_start(self):
            self.seen.append(("validation", self.current_epoch))

        def on_before_backward(self, loss):
            self.seen.append(round(loss.item(), 8))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(round(outputs["loss"].item(), 8))

    def job(make):
        (model := Late()).seen = []
        make(max_epochs=3, num_sanity_val_steps=sanity, accumulate_grad_batches=2).fit(model, loader(28), loader())
        return model.seen

    assert ("validation", 1) in as_under_lightning(job)


def test_a_gathered_total_that_is_summed_again_and_a_gather_with_an_empty_share_are_named():
    class Totalling(Plain):
        def test_step(self, batch, batch_idx):
            self.all_gather(batch[0])

        def on_test_epoch_end(self):
            self.log("own", self.global_rank + 1.0, reduce_fx="sum")
            self.log("total", self.all_gather(1.0).sum(), reduce_fx="sum")

    with pytest.warns(UserWarning) as told:
        drop_in(2).test(Totalling(), loader(5, 2))
    named = [str(own.message).split("`")[1] for own in told]
    assert [own for own in named if own != "srun"] == ["all_gather", "total"]  # Lightning's hint, where SLURM is

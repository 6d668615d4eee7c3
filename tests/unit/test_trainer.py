"""The Trainer's arguments, its output, and its answers to bad input."""

import copy
import os
import pickle
import pty
import re
import sys
import time

import pytest
import torch
from kit import (
    Augmented,
    BySGD,
    Plain,
    Regression,
    assert_matches_plain,
    assert_same,
    loader,
    note,
    notes,
    pairs,
    plain,
    trainer,
)
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader

import instep
from instep.callbacks import summaries


class Counting(Regression):
    def __init__(self):
        super().__init__()
        self.validations = []

    def on_validation_start(self):
        self.validations.append("sanity" if self.trainer.sanity_checking else self.global_step)


@pytest.mark.parametrize(
    ("options", "steps", "validations"),
    [
        ({"max_epochs": 2, "num_sanity_val_steps": 2}, 10, ["sanity", 5, 10]),
        ({"max_epochs": 3, "check_val_every_n_epoch": 2}, 15, [10]),
        ({"val_check_interval": 0.5}, 5, [2, 4]),
        ({"max_epochs": 2, "val_check_interval": 3, "check_val_every_n_epoch": None}, 10, [3, 6, 9]),
        ({"max_epochs": 2, "check_val_every_n_epoch": None}, 10, [5, 10]),
        ({"max_epochs": 2, "limit_train_batches": 0.4}, 4, [2, 4]),
        ({"max_epochs": None, "max_steps": 7}, 7, [5]),
        ({"limit_val_batches": 0}, 5, []),
        ({"fast_dev_run": 2}, 2, [2]),
        ({"max_epochs": 9, "max_time": {"seconds": 0}}, 1, [1]),
        ({"max_epochs": 9, "max_time": "00:00:00:00", "min_epochs": 2}, 10, [5, 10]),
        ({"accumulate_grad_batches": 2, "val_check_interval": 3}, 3, [2]),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_limits_and_validation_schedules(ranks, options, steps, validations):
    (own := trainer(ranks, **options)).fit(model := Counting(), loader(), loader(9))
    assert (own.global_step, model.validations) == (steps, validations)


@pytest.mark.parametrize(("stopping", "steps"), [([0, 1], 3), ([1], 4)])
def test_should_stop_from_all_ranks_stops_at_once_and_from_one_a_step_later(stopping, steps):
    class Stopping(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 3 and trainer.global_rank in stopping

    own = trainer(2, max_epochs=5, callbacks=Stopping())
    assert_matches_plain(Regression(), own, loader(), list(loader())[:steps])


def test_minus_one_skips_the_rest_of_the_epoch():
    class Skipping(BySGD):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    own = trainer(2, max_epochs=2, accumulate_grad_batches=2)
    assert_matches_plain(Skipping(), own, loader(), [pairs(29)[:14], pairs(29)[14:21]], epochs=2)


def test_loaders_are_reloaded_and_transfer_hooks_run():
    class Data(LightningDataModule):
        def train_dataloader(self):
            return loader([10, 11, 12][self.trainer.current_epoch])

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], 2 * batch[1]

    expected = plain(model := Regression(), [(x, 2 * y) for count in (10, 10, 12) for x, y in loader(count)])
    trainer(2, max_epochs=3, reload_dataloaders_every_n_epochs=2).fit(model, Data())
    assert_same(model, expected)


def test_hooks_run_on_a_rank_with_no_samples_and_see_the_whole_gradient():
    class Hooked(BySGD):
        def training_step(self, batch, batch_idx):
            note("last", self.trainer.is_last_batch) if self.global_rank == 0 else None
            return {"loss": self.global_mean(self.errors(batch)), "targets": batch[1]}

        def on_after_backward(self):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)

        def validation_step(self, batch, batch_idx):
            return {"targets": batch[1]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert len(self.all_gather(outputs["targets"])) == len(self.all_gather(batch[1])) == [7, 7, 1][batch_idx]

        on_validation_batch_end = on_train_batch_end

    expected = plain(model := Hooked(), loader(15, 7), clip=0.1)
    trainer(2).fit(model, loader(15, 7), loader(15, 7))
    assert_same(model, expected)
    assert notes("last") == [False, False, True]


def test_a_data_module_keeps_what_an_earlier_stage_set_up():
    class Data(LightningDataModule):
        ready = False

        def setup(self, stage):
            if stage == "fit" and not self.ready:
                self.rows, self.ready = pairs(9), True

        def train_dataloader(self):
            return DataLoader(self.rows, 4)

        test_dataloader = train_dataloader

    (own := trainer(2)).fit(model := Regression(), data := Data())
    assert own.test(model, data) == [{"test/loss": pytest.approx(model.loss(pairs(9).tensors).item())}]


def test_a_batch_size_that_is_divided_by_the_world_size_gets_a_warning():
    class Dividing(Regression):
        def train_dataloader(self):
            return loader(16, 8 // self.trainer.world_size)

    with pytest.warns(UserWarning, match=r"divided twice.*split_batches=False"):
        trainer(2).fit(Dividing())


@pytest.mark.parametrize("kind", [Regression, Plain])
def test_a_module_can_be_copied_and_pickled_during_and_after_a_run(kind):
    class Copying(Callback):
        def on_train_end(self, trainer, module):
            self.copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]

    trainer(callbacks=(callback := Copying()), sync_batchnorm=True).fit(model := kind(), loader())
    for own in (*callback.copies, copy.deepcopy(model)):
        assert_same(own, model, tolerance=0)


def test_the_output_says_what_ran_and_how_it_ended(capsys):
    trainer(2, max_epochs=2, enable_progress_bar=True, enable_model_summary=True).fit(
        Regression(), loader(128, 64), loader()
    )
    out = capsys.readouterr().out
    assert "strategy ddp on 2 × cpu | global batch 64 = 2 ranks × 32" in out
    assert "Regression: 37 parameters" in out
    assert len(re.findall(r"^epoch [12]/2, batch 2/2 .* samples/s .* left", out, re.MULTILINE)) == 2
    assert re.search(r"val/loss +\d.*\ntime .*compute.*\nrun folder: " + os.getcwd(), out, re.DOTALL)
    assert "\x1b" not in out


def test_a_terminal_gets_one_bar_that_is_redrawn(monkeypatch):
    reading, writing = pty.openpty()
    with open(writing, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        patch.setenv("TERM", "xterm")
        trainer(2, max_epochs=2, enable_progress_bar=True).fit(Regression(), loader())
    shown = os.read(reading, 1 << 16).decode()
    os.close(reading)
    assert "━" in shown
    assert shown.count("\x1b[2K") >= 2
    assert "epoch 2/2, batch 5/5" in shown


def test_the_time_report_names_a_slow_rank_and_a_starved_loader(capsys):
    class Slow(Augmented):
        def __getitem__(self, index):
            time.sleep(0.4 * torch.distributed.get_rank())
            return super().__getitem__(index)

    trainer(2).fit(Regression(), DataLoader(Slow(16), 2))
    out = capsys.readouterr().out
    assert "Rank 1 is slow, mostly in data" in out
    assert "The loader starves the model" in out
    healthy = {"data": 0.5, "compute": 9.0, "waiting for other ranks": 0.5}
    assert summaries.time_report([healthy] * 2) == ["time 10.0 s: compute 90%, data 5%, waiting for other ranks 5%"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "dpp"}, "Unknown strategy 'dpp'. Did you mean `dp`"),
        ({"max_epoch": 1}, "no argument `max_epoch`. Did you mean `max_epochs`"),
        ({"profiler": "simpel"}, "Did you mean `simple`"),
        ({"devices": 4096}, "CPU cores"),
        ({"max_time": {"hours": "2"}}, "a timedelta or"),
        ({"strategy": instep.strategies.DDP}, "DDP is a class"),
        ({"devices": 0}, "Give a count of at least 1"),
        ({"accelerator": "tpu"}, "Unknown accelerator"),
        ({"precision": "bf16-mix"}, "Did you mean"),
        ({"accumulate_grad_batches": 0}, "whole number of at least 1"),
        ({"limit_val_batches": 1.5}, "fraction up to 1.0"),
        ({"max_time": "2h"}, "DD:HH:MM:SS"),
        ({"num_nodes": 2}, "torchrun --nnodes=2"),
        ({"callbacks": [Callback]}, "no instance of lightning's Callback"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(instep.ConfigError, match=message):
        instep.Trainer(**options)


def test_bad_data_and_models_are_refused_before_any_rank_starts(monkeypatch):
    own = trainer(2)
    monkeypatch.setattr(own.strategy, "launch", None)
    for arguments, message in [
        ((Regression(), DataLoader([], 4)), "train loader is empty"),
        ((Regression(), loader(3, 4, drop_last=True)), "drops all 3 samples"),
        ((Regression(), loader(), DataLoader([])), "val loader is empty"),
        ((Regression(), pairs(4)), "Wrap it in a DataLoader"),
        ((Regression(),), "has no data"),
        ((torch.nn.Linear(1, 1), loader()), "got a Linear"),
        ((instep.Module(), loader()), "needs `Module.training_step`"),
        ((Regression(), loader(), None, None, "gone.ckpt"), "no checkpoint at"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            own.fit(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss: None, "returned no loss"),
        (lambda loss: {"cost": loss}, "dict with no loss"),
        (lambda loss: loss.item(), "returned a float"),
        (lambda loss: loss.expand(3), r"loss of shape \(3,\)"),
        (lambda loss: loss.detach(), "depends on no trainable parameter"),
        (lambda loss: {"loss": loss, "weight": -1}, "the weight -1"),
    ],
)
def test_a_step_that_returns_no_usable_loss_is_named(change, message):
    class Bad(Regression):
        def training_step(self, batch, batch_idx):
            return change(self.loss(batch))

    with pytest.raises(instep.ConfigError, match=message):
        trainer(2).fit(Bad(), loader())


def test_loaders_in_a_list_of_dicts_are_read_side_by_side():
    class Nested(BySGD):
        def loss(self, batch):
            return super().loss(batch[0]["a"]) + super().loss(batch[1]["b"])

    batches = [[{"a": own}, {"b": own}] for own in loader()]
    assert_matches_plain(Nested(), trainer(), [{"a": loader()}, {"b": loader()}], batches)

"""The Trainer as Lightning's code sees it: a read changes nothing, and a write works or raises."""

import copy
import inspect

import pytest
import torch
from kit import BySGD, Regression, Stream, assert_same, loader, note, notes, pairs, plain, trainer
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from instep.facade.facade import Facade

pytestmark = pytest.mark.contract


class Sized(Stream):
    def __len__(self):
        return len(self.data)


class OwnStreams(BySGD):
    """Each rank has streams of its own, and rank 1's are the longer."""

    def train_dataloader(self):
        return DataLoader(Sized(pairs(8 + 8 * self.global_rank)), 4)

    val_dataloader = train_dataloader

    def on_train_epoch_start(self):
        self.net[0].weight.data += torch.rand(())  # what a hook draws must not depend on reads

    def configure_optimizers(self):
        note("steps", self.trainer.estimated_stepping_batches)
        return super().configure_optimizers()


@pytest.mark.filterwarnings("ignore:The data hooks read the number of ranks")
@pytest.mark.parametrize("split", [True, False])
def test_rank_zero_alone_may_read_every_property_in_any_hook(split):
    class Reading(Callback):
        def read(self, own, *_, **__):
            for name, _ in inspect.getmembers(Facade, lambda member: isinstance(member, property)):
                if own.is_global_zero:
                    getattr(own, name, None)

        on_fit_start = on_train_start = on_train_epoch_start = on_train_batch_end = on_validation_end = read

    data = [DataLoader(Sized(pairs(13)), 4)] * 2 if split else []
    models = [start := OwnStreams(), copy.deepcopy(start)]
    for model, callbacks in zip(models, [[], [Reading()]], strict=True):
        (own := trainer(2, max_epochs=2, split_batches=split, callbacks=callbacks)).fit(model, *data)
        assert (own.num_training_batches, own.num_val_batches) == (4, [4])
    assert_same(*models, tolerance=0)
    assert notes("steps") == [8] * 4


def test_limits_can_be_written_through_the_fit_loop():
    model, own = Regression(), trainer()
    expected = plain(model, list(loader()) * 2 + list(loader())[:2])
    own.fit(model, loader())
    own.fit_loop.max_epochs = 7
    own.fit_loop.epoch_loop.max_steps = 12
    own.fit(model, loader())
    assert_same(model, expected)
    assert (own.max_epochs, own.fit_loop.max_epochs, own.fit_loop.max_steps) == (7, 7, 12)


def test_a_write_that_could_not_take_effect_raises():
    own = trainer()
    for owner, name in [
        (own, "global_step"),
        (own.fit_loop, "no_such_limit"),
        (own.fit_loop.epoch_loop, "_batches_that_stepped"),
        (own.fit_loop.epoch_loop.batch_progress, "is_last_batch"),
        (own.fit_loop.epoch_loop.val_loop, "_has_run"),
        (own._logger_connector, "should_update_logs"),
    ]:
        with pytest.raises(AttributeError):
            setattr(owner, name, 1)


def test_an_assigned_checkpoint_path_and_precision_take_effect():
    expected = plain(start := Regression(), loader(), epochs=2)
    trainer(enable_checkpointing=True).fit(start, loader())
    own = trainer(max_epochs=2, precision="32-true")
    own.ckpt_path, own.precision = "checkpoints/last.ckpt", 64
    own.fit(model := Regression().float(), loader())
    own.validate(model, loader())
    assert_same(model, expected)


def test_skipping_an_epochs_last_batch_steps_its_scheduler_once():
    class Skipping(BySGD):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    (own := trainer(accumulate_grad_batches=2)).fit(Skipping(), loader(28, 7))
    assert own.optimizers[0].param_groups[0]["lr"] == 0.025

"""No request to stop is forgotten, and nothing but such a request ends a run."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from kit import Augmented, Regression, assert_same, loader, note, notes, plain, trainer
from lightning.pytorch.callbacks import EarlyStopping
from resumable import Resumable
from torch.utils.data import DataLoader

import instep

HOOKS = ["setup", "on_fit_start", "on_sanity", "on_train_start", "on_validation_end", "on_train_end", "teardown"]


class Signalling(Regression):
    """Sends `number` to the process `target`, or to its own, in the hook `hook`."""

    def __init__(self, hook, number=signal.SIGTERM, target=None):
        torch.manual_seed(0)
        super().__init__()
        self.hook, self.number, self.target = hook, number, target

    def at(self, hook):
        if hook == self.hook and self.global_rank == self.trainer.world_size - 1:
            os.kill(self.target or os.getpid(), self.number)
            time.sleep(0.3 if self.target else 0)

    def validation_step(self, batch, batch_idx):
        self.at("on_sanity")

    def on_train_batch_start(self, batch, batch_idx):
        self.at(f"batch {batch_idx}")


for _hook in {*HOOKS, "on_test_end", "on_predict_end"} - {"on_sanity"}:
    setattr(Signalling, _hook, lambda self, stage=None, hook=_hook: self.at(hook))


@pytest.mark.parametrize(("strategy", "to_caller"), [("single", False), ("ddp", False), ("ddp", True)])
def test_a_stop_in_any_phase_ends_the_program_and_loses_nothing(strategy, to_caller):
    expected = plain(Signalling(None), loader())
    for hook in HOOKS if strategy == "single" else ["setup", "on_train_end", "teardown"]:
        options = {"enable_checkpointing": True, "num_sanity_val_steps": 2, "default_root_dir": hook}
        with pytest.raises(SystemExit, match="143"):
            trainer(strategy, **options).fit(Signalling(hook, target=os.getpid() * to_caller), loader(), loader())
        trainer(**options).fit(model := Signalling(None), loader(), loader(), ckpt_path="last")
        assert_same(model, expected)
    for command in ("test", "predict"):
        with pytest.raises(SystemExit, match="143"):
            getattr(trainer(strategy), command)(
                Signalling(f"on_{command}_end", target=os.getpid() * to_caller), loader()
            )


@pytest.mark.parametrize("strategy", ["single", "ddp"])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_hang_up_and_usr1_save_and_stop_unless_the_user_has_taken_them(strategy, number):
    before, got = signal.signal(number, signal.SIG_DFL), []
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            trainer(strategy, enable_checkpointing=True).fit(Signalling("batch 1", number), loader())
        assert torch.load("checkpoints/last.ckpt")["global_step"] == 2
        for handler, target in ((signal.SIG_IGN, None), (lambda *_: got.append(1), os.getpid())):
            signal.signal(number, handler)
            (own := trainer(strategy)).fit(Signalling("batch 1", number, target), loader())
            assert (own.global_step, signal.getsignal(number)) == (5, handler)
        assert got == [1]
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("end", ["stall", "death"])
def test_a_stop_outlives_the_ranks_and_prevents_a_restart(end):
    class Failing(Signalling):
        def on_train_start(self):
            note("starts", 1)

        def loss(self, batch):
            if self.global_step == 1 and self.global_rank == 1:
                time.sleep(600) if end == "stall" else os.kill(os.getpid(), signal.SIGKILL)
            return super().loss(batch)

    with pytest.raises(SystemExit, match="143"):
        trainer(2, enable_checkpointing=True, max_restarts=1, hang_timeout=1.5).fit(Failing("batch 1"), loader())
    assert len(notes("starts")) == 2


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_a_stop_does_not_wait_for_a_validation_and_the_resume_runs_it_whole(strategy):
    class Stopping(Resumable):
        stops = False

        def val_dataloader(self):
            return loader(400, 4)

        def on_validation_start(self):
            pass

        def on_validation_end(self):
            assert not self.stops

        def validation_step(self, batch, batch_idx):
            self.log("val/loss", self.errors(batch).mean(), on_step=True, on_epoch=True)
            if self.stops:
                note("validated", batch_idx)
                time.sleep(0.05)
                if batch_idx == 2 and self.global_rank == self.trainer.world_size - 1:
                    os.kill(os.getpid(), signal.SIGTERM)

    def fitted(folder, stops=False):
        (model := Stopping()).stops = stops
        own = trainer(strategy, max_epochs=2, enable_checkpointing=True, logger=True, default_root_dir=folder)
        own.fit(model, DataLoader(Augmented(16), 8), ckpt_path="last")
        return model

    with pytest.raises(SystemExit):
        fitted("parts", stops=True)
    assert max(notes("validated")) < 50
    assert_same(fitted("parts"), fitted("whole"), tolerance=0)
    assert Path("parts/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("opening", "closing", "strategy"),
    [("start", "end", "single"), ("model_eval", "model_train", "single"), ("epoch_start", "epoch_end", "ddp")],
)
def test_weights_that_a_validation_has_swapped_for_their_average_are_put_back(opening, closing, strategy):
    class Averaged(Signalling):
        def __init__(self, hook):
            super().__init__(hook)
            self.register_buffer("average", torch.zeros(6, 4).double())

        def on_train_batch_end(self, *_):
            self.average.lerp_(self.net[0].weight.data, 0.1)

        def swap(self):
            if not self.trainer.sanity_checking:
                weight = self.net[0].weight.data.clone()
                self.net[0].weight.data.copy_(self.average)
                self.average.copy_(weight)

    for hook in (opening, closing):
        setattr(Averaged, f"on_validation_{hook}", Averaged.swap)

    def fitted(folder, hook=None):
        own = trainer(strategy, max_epochs=2, enable_checkpointing=True, default_root_dir=folder)
        own.fit(model := Averaged(hook), loader(), loader(), ckpt_path="last")
        return model

    with pytest.raises(SystemExit):
        fitted("parts", "on_sanity")
    assert torch.load("parts/checkpoints/last.ckpt")["instep"]["progress"]["pending"] == "after batch"
    assert_same(fitted("parts"), fitted("whole"), tolerance=0)


@pytest.mark.parametrize("hook", [None, "on_validation_end"])
def test_a_run_that_has_stopped_early_stays_stopped_until_a_setting_changes(hook):
    class Flat(Signalling):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss", 1.0)

        def at(self, name):
            if self.current_epoch == 1:
                super().at(name)

    def steps(hook=None, epochs=9):
        own = trainer(max_epochs=epochs, enable_checkpointing=True, callbacks=[EarlyStopping("val/loss", patience=1)])
        with suppress(SystemExit):
            own.fit(Flat(hook), loader(), loader(), ckpt_path="last")
        return own.global_step

    assert [steps(hook), steps(), steps(), steps(epochs=10)] == [10, 10, 10, 15]


def test_a_killed_loader_worker_is_named_and_restarted():
    class Deadly(Augmented):
        def __getitem__(self, index):
            if index == 19 and len(notes("killed")) < 2:
                note("killed", 1)
                os.kill(os.getpid(), signal.SIGKILL)
            return self.data[index]

    data = DataLoader(Deadly(29), 7, num_workers=1)
    with pytest.raises(instep.RankDiedError, match="A loader worker of rank 1 was killed by SIGKILL"):
        trainer(2).fit(Regression(), data)
    expected = plain(model := Regression(), loader())
    trainer(enable_checkpointing=True, max_restarts=1).fit(model, data)
    assert_same(model, expected)

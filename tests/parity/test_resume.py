"""A resumed run is the uninterrupted one, bit for bit."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from kit import STRATEGIES, BySGD, Regression, Stream, assert_same, loader, note, notes, pairs, plain, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from resumable import Resumable, fit
from torch.utils.data import DataLoader, IterableDataset

import instep


def assert_each_sample_once():
    for epoch in (0, 1):
        assert sorted(index for own, indices in notes("samples") for index in indices if own == epoch) == list(
            range(64)
        )


def interrupted(step, rank, number, *arguments, noisy=True, **options):
    model = Resumable(noisy)
    model.signal_at = step, rank, number
    with pytest.raises(SystemExit) as caught:
        fit(model, *arguments, **options)
    assert caught.value.code == 128 + number
    return model


@pytest.mark.parametrize(
    ("strategy", "replicas", "step", "number", "options"),
    [
        ("single", 1, 3, signal.SIGTERM, {}),
        ("single", 1, 7, signal.SIGINT, {}),
        ("single", 1, 5, signal.SIGTERM, {"precision": "16-mixed", "val_check_interval": 2}),
        ("dp", 2, 10, signal.SIGTERM, {}),
        ("ddp", 3, 3, signal.SIGTERM, {"precision": "32-true"}),
        ("ddp", 2, 4, signal.SIGINT, {"accumulate_grad_batches": 3}),
        ("single", 1, 2, signal.SIGTERM, {"accumulate_grad_batches": 3, "val_check_interval": 4}),
        ("single", 1, 15, signal.SIGTERM, {"max_steps": 16}),
        ("fsdp", 2, 11, signal.SIGTERM, {}),
    ],
)
def test_a_signal_saves_and_the_resume_is_bit_for_bit(strategy, replicas, step, number, options):
    whole = fit(expected := Resumable(), strategy, "whole", replicas, **options)
    os.remove("samples.notes")
    interrupted(step, replicas - 1 if strategy != "dp" else 0, number, strategy, "parts", replicas, **options)
    resumed = fit(model := Resumable(), strategy, "parts", replicas, workers=1, ckpt_path="last", seed=99, **options)
    assert_same(model, expected, tolerance=0)
    assert_each_sample_once()
    assert Path("parts/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert resumed.early_stopping_callback.state_dict() == whole.early_stopping_callback.state_dict()
    assert dict(resumed.history) == dict(whole.history)


def test_at_another_world_size_and_strategy_it_goes_on_with_the_same_samples():
    whole = fit(expected := Resumable(noisy=False), "single", "whole")
    os.remove("samples.notes")
    interrupted(3, 0, signal.SIGTERM, "ddp", "parts", 3, noisy=False)
    interrupted(10, 0, signal.SIGTERM, "fsdp", "parts", 2, noisy=False, ckpt_path="last")
    resumed = fit(model := Resumable(noisy=False), "dp", "parts", ckpt_path="last")
    assert_same(model, expected)
    assert_each_sample_once()
    for name in ("train/loss_epoch", "train/mean"):
        assert resumed.history[name].values == pytest.approx(whole.history[name].values, abs=1e-6)


@pytest.mark.parametrize("options", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}, {}])
def test_every_checkpoint_of_a_model_checkpoint_resumes_exactly(options):
    def run(model, **resume):
        return fit(
            model,
            "single",
            "run",
            callbacks=[ModelCheckpoint(save_top_k=-1, **options)],
            val_check_interval=4,
            **resume,
        )

    run(expected := Resumable())
    table, saved = Path("run/metrics.csv").read_text(), sorted(Path("run/checkpoints").iterdir())
    assert len(saved) == (16 if "every_n_train_steps" in options else 4)
    for path in saved:
        run(model := Resumable(), ckpt_path=path)
        assert_same(model, expected, tolerance=0)
        assert Path("run/metrics.csv").read_text() == table, path


def test_each_strategys_checkpoint_goes_on_under_each_other():
    start = Regression()
    expected = plain(start, loader(9, 5), epochs=2)
    for saver in STRATEGIES:
        trainer(saver, enable_checkpointing=True, default_root_dir=saver).fit(copy.deepcopy(start), loader(9, 5))
        assert (
            torch.load(f"{saver}/checkpoints/last.ckpt", weights_only=True)["state_dict"].keys()
            == start.state_dict().keys()
        )
        for resumer in STRATEGIES:
            if resumer != saver:
                trainer(resumer, max_epochs=2).fit(
                    model := Regression(), loader(9, 5), ckpt_path=f"{saver}/checkpoints/last.ckpt"
                )
                assert_same(model, expected)


def test_raising_max_steps_finishes_the_epoch_that_was_cut_short():
    expected = plain(model := Regression(), loader(), epochs=2)
    for steps in (3, 10):
        trainer(2, max_steps=steps, max_epochs=None, enable_checkpointing=True).fit(model, loader(), ckpt_path="last")
    assert_same(model, expected)


def test_another_batch_size_in_mid_epoch_is_refused():
    trainer(max_steps=2, enable_checkpointing=True).fit(Regression(), loader())
    with pytest.raises(instep.ConfigError, match=r"global batch of 7. It is now 8"):
        trainer(enable_checkpointing=True).fit(Regression(), loader(29, 8), ckpt_path="last")


class Tape(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 29:
            note("read", self.position)
            self.position += 1
            yield pairs(29)[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("stateful", [True, False])
def test_a_stream_uses_its_state_or_is_replayed(stateful):
    expected = plain(model := Regression(), loader(), epochs=2)
    for steps in (2, 10):
        Path("read.notes").unlink(missing_ok=True)
        data = DataLoader(Tape() if stateful else Stream(pairs(29)), 7)
        trainer(max_steps=steps, max_epochs=None, enable_checkpointing=True).fit(model, data, ckpt_path="last")
    assert_same(model, expected)
    assert notes("read") == [*range(14, 29), *range(29)] * stateful


def test_a_stream_that_outlasts_its_epochs_keeps_its_place():
    expected = plain(model := Regression(), list(loader())[:4])
    for epochs in (1, 2):
        own = trainer(max_epochs=epochs, limit_train_batches=2, enable_checkpointing=True)
        own.fit(model, DataLoader(Tape(), 7), ckpt_path="last")
    assert_same(model, expected)


def test_a_signal_waits_for_the_step_of_a_module_that_accumulates_by_hand():
    class Manual(BySGD):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    expected = plain(model := Manual(), loader(28, 14))
    model.loss = lambda batch: BySGD.loss(model, batch) / 2
    with pytest.raises(SystemExit):
        trainer(enable_checkpointing=True).fit(model, loader(28, 7))
    model.zero_grad()
    trainer(enable_checkpointing=True).fit(model, loader(28, 7), ckpt_path="last")
    assert_same(model, expected)


def test_a_scheduler_that_holds_a_function_and_another_scheduler():
    class Chained(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.inner, self.shape = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), lambda count: 1 / count
            super().__init__(optimizer)

        def get_lr(self):
            self.inner.last_epoch += 1
            return [0.05 * self.shape(self.inner.last_epoch)]

    class Scheduled(BySGD):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [Chained(optimizer)]

    with pytest.warns(UserWarning, match="shape.*left out of checkpoints"):
        for epochs in (2, 4):
            (own := trainer(max_epochs=epochs, enable_checkpointing=True)).fit(Scheduled(), loader(), ckpt_path="last")
    assert own.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 / 5)


def test_going_on_from_a_named_checkpoint_prunes_nothing_of_its_run():
    interrupted(10, 0, signal.SIGTERM, "single", "run")
    before = set(Path("run/checkpoints").glob("epoch*"))
    fit(Resumable(), "single", "run", ckpt_path=max(before), callbacks=[instep.RunCheckpoint(every_minutes=0)])
    assert len(before) == 2
    assert before < set(Path("run/checkpoints").glob("epoch*"))


def test_map_style_data_is_skipped_without_loading():
    class Counted(torch.utils.data.Dataset):
        def __len__(self):
            return 29

        def __getitem__(self, index):
            note("read", index)
            return pairs(29)[index]

    for steps in (2, 5):
        trainer(max_steps=steps, enable_checkpointing=True).fit(
            Regression(), DataLoader(Counted(), 7), ckpt_path="last"
        )
    assert notes("read") == list(range(29))


@pytest.mark.parametrize("strategy", ["single", "ddp"])
def test_a_long_epoch_is_saved_by_time_and_max_restarts_relaunches_from_there(strategy):
    class Unlucky(Resumable):
        def on_train_batch_end(self, *_):
            if self.global_step in (5, 11) and self.global_rank == 0 and self.global_step not in notes("died"):
                note("died", self.global_step)
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_start(self):
            note("starts", self.global_step)

    fit(expected := Resumable(), strategy, "whole")
    fit(model := Unlucky(), strategy, "parts", max_restarts=2, callbacks=[instep.RunCheckpoint(every_minutes=0)])
    assert_same(model, expected, tolerance=0)
    assert sorted(set(notes("starts"))) == [0, 4, 10]
    assert Path("parts/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()

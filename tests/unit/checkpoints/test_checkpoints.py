"""Checkpoint files: what is kept, what is refused, and what damage does."""

import os
import resource
import signal
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import Regression, assert_same, loader, pairs, plain, trainer
from lightning.pytorch import Callback
from omegaconf import DictConfig, OmegaConf
from torch import nn

import instep
from instep.checkpoints import files


def saving(strategy="single", **options):
    return trainer(strategy, enable_checkpointing=True, **options)


def names():
    return sorted(path.name for path in Path("checkpoints").iterdir())


class Scripted(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", [3.0, 1.0, 2.0, 4.0, 5.0][self.current_epoch])


def test_the_last_the_two_newest_and_the_best_are_kept_and_another_runs_files_are_left():
    own = saving(2, max_epochs=5)
    own.fit(Scripted(), loader(), loader(7))
    first = ["epoch001-step000010.ckpt", "epoch003-step000020.ckpt", "epoch004-step000025.ckpt"]
    assert names() == [*first, "last.ckpt"]
    assert own.checkpoint_callback.best_model_path == os.path.abspath(f"checkpoints/{first[0]}")
    saving().validate(best := Regression(), loader(), ckpt_path="best")
    assert_same(best, torch.load(f"checkpoints/{first[0]}", weights_only=True)["state_dict"], tolerance=0)
    contents = [Path("checkpoints", name).read_bytes() for name in first]
    saving(max_epochs=5).fit(Scripted(), loader(), loader(7))
    assert [Path("checkpoints", name).read_bytes() for name in first] == contents
    assert len(names()) == 7


def test_modules_that_the_user_compiled_keep_their_plain_keys():
    def inner():
        model = Regression()
        model.net = torch.compile(model.net, backend="eager")
        return model

    x = pairs(5).tensors[0]
    for saved, loaded in [
        (inner(), Regression()),
        (Regression(), inner()),
        (torch.compile(Regression(), backend="eager"), Regression()),
    ]:
        saving().fit(saved, loader(7))
        assert list(torch.load("checkpoints/last.ckpt")["state_dict"]) == list(Regression().state_dict())
        saving().validate(loaded, loader(), ckpt_path="last")
        assert torch.equal(loaded(x), saved(x))


def test_a_cut_last_checkpoint_falls_back_with_a_warning_and_none_whole_stops():
    expected = plain(model := Regression(), loader(), epochs=3)
    saving(max_epochs=2).fit(model, loader())
    os.truncate("checkpoints/last.ckpt", os.path.getsize("checkpoints/last.ckpt") // 2)
    with pytest.raises(instep.ConfigError, match=r"last.ckpt is damaged"):
        saving().fit(model, loader(), ckpt_path="checkpoints/last.ckpt")
    with pytest.warns(UserWarning, match=r"last.ckpt is damaged. Falling back on .*step000010"):
        saving(max_epochs=3).fit(model := Regression(), loader(), ckpt_path="last")
    assert_same(model, expected)
    for name in names():
        os.truncate(f"checkpoints/{name}", 100)
    with pytest.raises(instep.ConfigError, match="found no checkpoint to go on from"):
        saving().fit(model, loader(), ckpt_path="last")


def test_a_flipped_bit_anywhere_is_detected():
    saving().fit(Regression(), loader(7))
    whole = Path("checkpoints/last.ckpt").read_bytes()
    for position in [*range(0, len(whole), 7), *range(len(whole) - 60, len(whole))]:
        Path("flipped.ckpt").write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        with pytest.raises(files.Damaged):
            files.verify("flipped.ckpt")


def test_a_full_disk_leaves_the_earlier_checkpoints_whole():
    class Filling(Regression):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (6000, -1))

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("checkpoints/last.ckpt")

    with pytest.raises(OSError, match=r"Could not write checkpoints/last.ckpt: File too large"):
        saving(2, max_epochs=2).fit(Filling(), loader())
    assert names() == ["epoch000-step000005.ckpt", "last.ckpt"]
    assert files.read("checkpoints/last.ckpt")["global_step"] == 5


def test_what_cannot_be_loaded_is_refused_with_the_difference(capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    own = saving()
    own.fit(Regression(), loader(), ckpt_path="last")
    assert "starts afresh" in capsys.readouterr().out
    own.save_checkpoint("weights.ckpt", weights_only=True)
    checkpoint = torch.load("checkpoints/last.ckpt")
    torch.save(checkpoint | {"instep": {"version": 2}}, "newer.ckpt")
    torch.save(checkpoint | {"extra": Trap()}, "trap.ckpt")
    other = Regression()
    other.net[2], other.more = nn.Linear(6, 2), nn.Linear(1, 1)
    for model, path, message in [
        (Regression(), "newer.ckpt", "format version 2, and this instep reads up to 1"),
        (Regression(), "trap.ckpt", "could run code"),
        (Regression(), "weights.ckpt", "holds weights only"),
        (Regression(), "checkpoints/lost.ckpt", "no checkpoint at .*lost.ckpt. Did you mean `.*last.ckpt`"),
        (other, "checkpoints/last.ckpt", r"net.2.weight is \(1, 6\) there and \(2, 6\) here.*missing: more.weight"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            saving().fit(model, loader(), ckpt_path=path)
    assert not Path("sprung").exists()
    with pytest.raises(instep.ConfigError, match="there is no checkpoint in"):
        saving(default_root_dir="elsewhere").test(Regression(), loader(), ckpt_path="last")


def test_hyperparameters_are_plain_in_the_file_and_typed_when_loaded():
    class Typed(Regression):
        def __init__(self, config, folder, table, make):
            super().__init__()
            self.save_hyperparameters()

    class Whole(Regression):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    config, make = OmegaConf.create({"width": 3, "double": "${width}${width}"}), partial(nn.Linear, 1)
    saving(2, logger=True).fit(model := Typed(config, Path("a b"), np.eye(2, dtype=np.int16), make), loader())
    saved = torch.load("checkpoints/last.ckpt", weights_only=True)["hyper_parameters"]
    assert (saved["config"], saved["folder"]) == ({"width": 3, "double": "33"}, "a b")
    with pytest.raises(instep.ConfigError, match=r"`make` \(partial\).*make=\.\.\."):
        Typed.load_from_checkpoint("checkpoints/last.ckpt")
    loaded = Typed.load_from_checkpoint("checkpoints/last.ckpt", make=make)
    assert_same(loaded, model, tolerance=0)
    assert (type(loaded.hparams.config), loaded.hparams.config.double) == (DictConfig, "33")
    assert (loaded.hparams.folder, loaded.hparams.make) == (Path("a b"), make)
    np.testing.assert_array_equal(loaded.hparams.table, np.eye(2, dtype=np.int16), strict=True)
    saving().fit(Whole(config), loader())
    assert Whole.load_from_checkpoint("checkpoints/last.ckpt").hparams == config


class Decaying(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, np.arange(1, 3), gamma=np.float32(0.3))]


class Counting(Callback):
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_numpys_numbers_in_keys_and_the_usual_mappings_come_back():
    state = {
        "pairs": {(np.int64(1), (np.float32(0.5), "a")): 1},
        "seen": Counter({np.int64(3): np.int64(2)}),
        "lists": defaultdict(list, a=[np.arange(2)]),
    }
    saving(callbacks=Counting(**state)).fit(Decaying(), loader())
    assert torch.load("checkpoints/last.ckpt", weights_only=True)["lr_schedulers"][0]["milestones"] == {1: 1, 2: 1}
    own = saving(callbacks=(callback := Counting()), max_epochs=2)
    own.fit(Decaying(), loader(), ckpt_path="last")
    assert own.optimizers[0].param_groups[0]["lr"] == 0.1 * np.float32(0.3) * np.float32(0.3)
    assert type(own.lr_scheduler_configs[0].scheduler.gamma) is np.float32
    assert callback.state["pairs"] == {(1, (0.5, "a")): 1}
    assert (callback.state["seen"][3], callback.state["seen"][4]) == (2, 0)
    assert (callback.state["lists"]["a"][0].tolist(), callback.state["lists"]["b"]) == ([0, 1], [])


@pytest.mark.parametrize(
    ("value", "named"),
    [(defaultdict(lambda: 1), r"own` \(defaultdict\)"), ({Path("a"): 1}, r"own.a` \(PosixPath\)")],
)
def test_state_that_a_resume_gives_back_as_another_type_is_named(value, named):
    with pytest.warns(UserWarning, match=rf"`callbacks.Counting.{named} is saved as plain values, and a resume"):
        saving(callbacks=Counting(own=value)).fit(Regression(), loader())


@pytest.mark.parametrize("change", [{"version": 99}, {"made": Path("an object")}])
def test_a_runs_checkpoint_that_cannot_be_read_is_not_passed_over(change):
    (own := saving()).fit(Regression(), loader())
    checkpoint = torch.load("checkpoints/last.ckpt")
    checkpoint["instep"] |= change
    os.mkdir("other")
    torch.save(checkpoint, "other/last.ckpt")
    assert files.newest_whole(["other"], True, own.run_id) == "other/last.ckpt"
    assert files.newest_whole(["other"], True, "another run") is None

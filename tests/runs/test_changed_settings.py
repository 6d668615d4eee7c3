"""A resume says which settings differ, and tells the truth about whether each takes effect."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from kit import RELEASED, Regression, assert_same, loader, trainer, write

import instep

VAE = ["experiment=constrained_vae", "trainer.accelerator=cpu", "trainer.limit_train_batches=3"]
VAE += ["trainer.limit_val_batches=1", "trainer.num_sanity_val_steps=0"]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("instep.metrics.figures.draw", lambda *_: None)


def last(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def fit(main, folder, epochs, *overrides):
    return main("fit", *VAE, f"trainer.max_epochs={epochs}", f"trainer.default_root_dir={folder}", *overrides).out


def test_resume_takes_the_config_from_a_folder_that_has_moved(main):
    for folder, epochs in (("whole", 2), ("cut", 1)):
        fit(main, folder, epochs, "constraint.rate.bound=8", "logger=tensorboard")
    os.rename("cut", moved := "lr=0,1 (é)")
    out = main("resume", moved, "trainer.max_epochs=2").out
    assert "had:\n  trainer.max_epochs: 1 → 2, takes effect\ngoing on from" in out
    assert_same(last(moved)["state_dict"], last("whole")["state_dict"], tolerance=0)
    assert Path(moved, "metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert [config(f"{moved}/{own}")["trainer"]["max_epochs"] for own in ("starts/001", "starts/002", "")] == [1, 2, 2]
    assert not Path("cut").exists()
    assert "already reached max_epochs" in main("resume", moved).out


def test_the_old_form_names_a_forgotten_override_and_a_rate_that_has_no_effect(main):
    fit(main, "run", 1, "constraint.rate.bound=8")
    out = fit(main, "run", 2, "ckpt_path=last", "optimizer.lr=1e-4", "seed=5")
    assert "constraint.rate.bound: 8 → 5.0, takes effect" in out
    assert "constraint rate <= 5:" in out
    assert "optimizer.lr: 0.005 → 0.0001, has no effect: the run keeps 0.005" in out
    assert "seed: 0 → 5, has no effect" in out
    assert last("run")["optimizer_states"][0]["param_groups"][0]["lr"] == config("run")["optimizer"]["lr"] == 0.005
    assert config("run/starts/001")["constraint"]["rate"]["bound"] == 8


@pytest.mark.parametrize("scheduler", ["none", "cosine", "one_cycle", "plateau"])
def test_a_rate_that_is_given_to_resume_takes_the_schedule_with_it(main, scheduler):
    def rate(folder):
        return last(folder)["optimizer_states"][0]["param_groups"][0]["lr"]

    common = [f"scheduler={scheduler}", "trainer.log_every_n_steps=1"]
    write("stopper.py", STOPPER)
    common += ["+callbacks.stop._target_=stopper.Stopper"]
    fit(main, "low", 3, *common, "optimizer.lr=1e-3", "+callbacks.stop.step=7")
    fit(main, "run", 3, *common, "+callbacks.stop.step=4")
    out = main("resume", "run", "optimizer.lr=1e-3", "optimizer.weight_decay=0.5", "callbacks.stop.step=7").out
    assert "optimizer.lr: 0.005 → 0.001, takes effect" in out
    assert "no effect" not in out
    assert last("run")["global_step"] == 7
    assert rate("run") == pytest.approx(rate("low"), rel=1e-9)
    assert last("run")["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.5
    assert "optimizer" not in main("resume", "run", "callbacks.stop.step=8").out  # and it is not applied twice
    main("resume", "low", "callbacks.stop.step=8")
    assert rate("run") == pytest.approx(rate("low"), rel=1e-9)


STOPPER = """
    from lightning.pytorch import Callback

    class Stopper(Callback):
        def __init__(self, step):
            self.step = step

        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == self.step
"""


def test_a_branch_leaves_its_parent_as_it_was(main):
    fit(main, "whole", 2)
    fit(main, "run", 1)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    main("resume", "run", "trainer.default_root_dir=branch", "trainer.max_epochs=2")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert_same(last("branch")["state_dict"], last("whole")["state_dict"], tolerance=0)
    assert config("branch")["logger"]["csv"]["save_dir"] == os.path.abspath("branch")


def test_evaluation_takes_the_best_or_the_last_checkpoint_from_any_working_folder(main, monkeypatch):
    write("project/own_model.py", "from instep.examples.digits import DigitClassifier as Base\nclass Own(Base): ...")
    monkeypatch.chdir("project")
    worst_is_best = ["callbacks.checkpoint.monitor=val/loss", "callbacks.checkpoint.mode=max"]
    main("fit", "model._target_=own_model.Own", *worst_is_best, "trainer.max_epochs=2", "hydra.run.dir=../run")
    losses = instep.load_history("../run")["val/loss"].values
    monkeypatch.chdir("..")
    for words, expected in [([], max(losses)), (["last"], losses[-1]), (["ckpt_path=best"], max(losses))]:
        main("validate", "run", *words)
        assert json.loads(Path("run/summary.json").read_text())["val/loss"] == pytest.approx(expected)
    assert max(losses) != losses[-1]
    main("test", "run/checkpoints/last.ckpt", "strategy=dp")
    main("predict", "run", "last", "output_dir=out")
    assert "overwrite=True" in main("predict", "run", "best", "output_dir=out", status=2).err
    main("predict", "run", "best", "output_dir=out", "overwrite=true")
    assert sum(map(len, instep.load_predictions("out"))) == 270
    assert config("run")["strategy"] == {}


def test_what_is_not_a_run_is_named(main):
    trainer(enable_checkpointing=True, default_root_dir="script").fit(Regression(), loader())
    fit(main, "all/mine", 1)
    for words, message in [
        (["resume"], "needs a run folder"),
        (["resume", "all/mien"], "There is no run folder all/mien. Did you mean `all/mine`?"),
        (["test", "all"], "It holds runs: name one, such as `all/mine`"),
        (["resume", "script"], "started by a script"),
        (["fit", "all/mine"], "use `instep resume RUN`"),
        (["resume", "all/mine", "experiment=digits"], "that one run's config"),
        (["resume", "all/mine", "trainer.max_epoch=3"], "Did you mean `trainer.max_epochs`?"),
        (["resume", "all/mine", "optimizer=sgd"], "SGD cannot go on from its state"),
        (["test", "all/mine", "none.ckpt"], "There is no checkpoint at"),
    ]:
        assert message in main(*words, status=2).err
    assert config("all/mine")["optimizer"]["_target_"] == "torch.optim.Adam"


def test_a_run_folder_of_the_release_resumes_to_its_uninterrupted_weights(main):
    shutil.copytree(RELEASED / "run-folder", "run")
    main("resume", "run", "trainer.max_epochs=2")
    assert_same(last("run")["state_dict"], torch.load(RELEASED / "run-folder-weights.pt"))
    assert config("run/starts/001")["trainer"]["max_epochs"] == 1


def test_a_script_is_told_which_of_its_settings_the_checkpoint_overwrites(capsys):
    class Tuned(Regression):
        def __init__(self, lr, weight, temperature):
            super().__init__()
            self.save_hyperparameters()
            self.register_buffer("temperature", torch.tensor(temperature))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    trainer(enable_checkpointing=True).fit(Tuned(0.1, 1, 0.5), loader())
    own = trainer(enable_checkpointing=True, max_epochs=2, gradient_clip_val=2)
    own.fit(model := Tuned(0.01, 3, 0.7), loader(), ckpt_path="last")
    out = capsys.readouterr().out
    assert "model.lr: 0.1 → 0.01, has no effect" in out
    assert "model.temperature: 0.5 → 0.7, has no effect" in out
    assert "model.weight: 1 → 3, takes effect" in out
    assert "trainer.gradient_clip_val: null → 2, takes effect" in out
    assert (own.optimizers[0].param_groups[0]["lr"], model.temperature, model.hparams.weight) == (0.1, 0.5, 3)

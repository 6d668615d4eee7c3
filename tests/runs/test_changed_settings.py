"""A resume says which settings differ, and tells the truth about whether each takes effect."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from kit import RELEASED, Regression, assert_same, loader, notes, trainer, write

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


SCHEDULED = """
    import kit, torch
    from torch.optim import lr_scheduler as s

    class Model(kit.Regression):
        def __init__(self, kind="none", lr=0.01, drops=(99,), weights=(1.0, 1.0), temp=1.0, freeze=2, optimizer=None):
            super().__init__()
            self.kind, self.lr, self.drops, self.freeze = kind, lr, drops, freeze
            self.register_buffer("per_class", torch.tensor(weights))
            self.register_buffer("batches", torch.tensor(0))
            self.log_temp = torch.nn.Parameter(torch.tensor(temp).log())

        def train_dataloader(self):
            return kit.loader(14)

        def on_train_batch_start(self, batch, batch_idx):
            self.batches += 1
            kit.note("rates", [group["lr"] for group in self.optimizers().param_groups])

        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters(), "lr": self.lr / 10}, {"params": self.net[2].parameters()}]
            own = torch.optim.SGD(groups, self.lr, momentum=0.9)
            made = {
                "none": lambda: [],
                "steps": lambda: [s.MultiStepLR(own, self.drops)],
                "cyclic": lambda: [s.CyclicLR(own, self.lr / 10, self.lr, 3)],
                "cosine": lambda: [s.CosineAnnealingLR(own, self.trainer.estimated_stepping_batches)],
                "cycle": lambda: [s.OneCycleLR(own, self.lr, self.trainer.estimated_stepping_batches)],
                "warm": lambda: [s.SequentialLR(own, [s.LinearLR(own), s.ExponentialLR(own, 0.9)], [3])],
            }[self.kind]()
            return [own], [{"scheduler": one, "interval": "step"} for one in made]
"""


def fit_scheduled(main, folder, *overrides):
    write("mine.py", SCHEDULED)
    keys = ["kind=none", "lr=0.01", "drops=[99]", "weights=[1.0,1.0]", "temp=1.0", "freeze=2"]
    common = [
        "~data",
        "~optimizer",
        "~model.hidden",
        "model._target_=mine.Model",
        *(f"+model.{own}" for own in keys),
        "logger=none",
    ]
    common += ["trainer.accelerator=cpu", "trainer.precision=64", "trainer.max_epochs=1"]
    return main("fit", *common, f"trainer.default_root_dir={folder}", *overrides).out


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("steps", "model.drops=[1,3]"),
        ("cyclic", "model.lr=0.001"),
        ("warm", "model.lr=0.001"),
        ("cosine", "trainer.log_every_n_steps=1"),
        ("cycle", "trainer.log_every_n_steps=1"),
        ("cosine", "model.kind=cycle"),
        ("cycle", "model.kind=none"),
        ("none", "model.kind=cosine"),
    ],
)
def test_a_changed_or_longer_schedule_goes_on_as_if_the_run_had_always_had_it(main, kind, override):
    fit_scheduled(main, "whole", f"model.kind={kind}", override, "trainer.max_epochs=4")
    fit_scheduled(main, "run", f"model.kind={kind}")
    assert "no effect" not in main("resume", "run", override, "trainer.max_epochs=4").out
    assert notes("rates")[10:] == [pytest.approx(own, rel=1e-9) for own in notes("rates")[2:8]]


def test_the_old_form_cannot_outlast_its_one_cycle_and_says_what_can(main):
    fit_scheduled(main, "run", "model.kind=cycle")
    with pytest.raises(AssertionError, match="`instep resume` stretches it"):
        fit_scheduled(main, "run", "model.kind=cycle", "trainer.max_epochs=2", "ckpt_path=last")


def test_what_the_checkpoint_overwrites_is_told_from_a_coincidence(main):
    fit_scheduled(main, "run")
    for epochs, (override, verdict) in enumerate(
        [
            ("model.freeze=0", "takes effect"),  # a counter has gone from 0 to 2 as well
            ("model.weights=[5.0,9.0]", "has no effect: the run keeps [1.0, 1.0]"),
            ("model.temp=3.0", "has no effect on `log_temp`"),
        ],
        2,
    ):
        assert (
            f"{override.partition('=')[2].replace(',', ', ')}, {verdict}"
            in main("resume", "run", f"trainer.max_epochs={epochs}", override).out
        )
    assert (config("run")["model"]["freeze"], config("run")["model"]["weights"]) == (0, [1, 1])


def test_an_option_that_the_old_form_could_not_add_is_not_kept_for_later(main):
    fit(main, "run", 1)
    out = fit(main, "run", 2, "ckpt_path=last", "+optimizer.amsgrad=true")
    assert [line for line in out.splitlines() if "amsgrad" in line] == [
        "  optimizer.amsgrad: (not set) → true, has no effect"
    ]
    main("resume", "run", "trainer.max_epochs=3")
    assert "`amsgrad` needs state" in main("resume", "run", "+optimizer.amsgrad=true", status=2).err


def test_a_released_folder_whose_config_names_a_rate_that_it_never_had(main):
    def rate():
        return last("run")["optimizer_states"][0]["param_groups"][0]["lr"]

    for first in ([], ["optimizer.lr=0.0001"]):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(RELEASED / "run-folder", "run")
        Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("lr: 0.005", "lr: 0.0001"))
        out = main("resume", "run", "trainer.max_epochs=2", *first).out
        assert f"optimizer.lr: 0.005 → 0.0001, {'takes effect' if first else 'has no effect'}" in out
        assert rate() == (0.0001 if first else 0.005)
        main("resume", "trainer.max_epochs=3", "optimizer.lr=0.00005", "run")
        assert rate() == pytest.approx(0.00005)


def test_best_follows_the_users_own_model_checkpoint_and_leaves_the_curves_alone(main):
    own = "+callbacks.own={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val/loss,mode:max}"
    main("fit", own, "trainer.max_epochs=2", "trainer.accelerator=cpu", "trainer.default_root_dir=run")
    table = Path("run/metrics.csv").read_text()
    assert "epoch=0-step=20.ckpt" in main("validate", "run").out
    main("validate", "run", "epoch=0-step=20.ckpt")
    assert Path("run/metrics.csv").read_text() == table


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

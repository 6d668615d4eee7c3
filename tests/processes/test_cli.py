"""Whole runs from the command line, and users' own Hydra projects."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from kit import assert_same, notes, run, write

import instep

QUICK = ["trainer.accelerator=cpu", "trainer.max_epochs=1"]


def weights(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)["state_dict"]


def test_help_does_not_import_torch():
    out, imports = run(sys.executable, "-X", "importtime", "-m", "instep", "--help")
    assert "constrained_vae" in out
    assert not any(name in imports for name in ("torch", "lightning", "hydra", "numpy"))


def test_ddp_gives_the_weights_of_single_and_the_run_folder_holds_everything(main):
    for name, options in {"single": ["strategy=single"], "ddp": ["strategy=ddp", "trainer.devices=2"]}.items():
        main("fit", *options, *QUICK, "trainer.max_epochs=2", "trainer.precision=64-true", f"hydra.run.dir={name}")
    assert_same(weights("ddp"), weights("single"))
    assert {"config.yaml", "metrics.csv", "summary.json", "checkpoints", "history.png"} <= set(os.listdir("ddp"))
    assert yaml.safe_load(Path("ddp/config.yaml").read_text())["logger"]["csv"]["save_dir"] == os.path.abspath("ddp")
    for command in ("test", "predict"):
        main(command, "ckpt_path=best", "trainer.default_root_dir=ddp", "trainer.accelerator=cpu")
    summary = json.loads(Path("ddp/summary.json").read_text())
    assert min(summary["val/accuracy"], summary["test/accuracy"]) > 0.8
    assert sum(map(len, instep.load_predictions("ddp/predictions"))) == 270
    assert "going on from" in main("fit", "ckpt_path=last", "hydra.run.dir=ddp", "trainer.max_epochs=3").out


@pytest.mark.parametrize("chdir", ["true", "false"])
def test_a_time_stamped_run_has_one_folder_and_a_relative_path_resolves(main, chdir):
    os.mkdir("my data é")
    np.savez("my data é/digits.npz", images=np.ones((40, 8, 8)), labels=np.arange(40) % 10)
    out = main(
        "fit", "strategy=ddp", "trainer.devices=2", "data.path=my data é/digits.npz", f"hydra.job.chdir={chdir}", *QUICK
    ).out
    (folder,) = Path().glob("outputs/*/*")
    assert f"run folder: {folder.absolute()}" in out
    assert "finished at step 1\n" in out
    assert sorted(os.listdir()) == ["my data é", "outputs"]
    assert [path.parent for path in Path().rglob("metrics.csv")] == [folder]


EXPERIMENT = """\
# @package _global_
defaults:
  - override /optimizer: sgd
model:
  _target_: mine.Mine
  hidden: 3
trainer:
  max_epochs: 1
  accelerator: cpu
  gradient_clip_val: None
  precision: 64
metric: val/loss
"""


@pytest.fixture
def project():
    write("trainer.py", "SIZE = 21")
    write(
        "mine.py",
        """
        import os, torch, instep, kit
        from trainer import SIZE

        class Mine(kit.Regression):
            def __init__(self, hidden, optimizer=None):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(4, hidden), torch.nn.Linear(hidden, 1))
                self.home = os.getcwd()

            def train_dataloader(self):
                return kit.loader(SIZE)

            val_dataloader = train_dataloader

            def on_train_start(self):
                kit.note("ranks", [self.trainer.default_root_dir, self.net[0].out_features, os.getpid()])
                if self.net[0].out_features == 13:
                    raise KeyError("my own mistake")
        """,
    )
    write("conf/experiment/mine.yaml", EXPERIMENT)
    yield ["--config-dir", "conf", "experiment=mine"]
    sys.modules.pop("trainer", None)


def test_a_users_project_with_its_own_trainer_py_and_its_own_traceback(main, project):
    assert "finished at step 3" in main("fit", *project, "strategy=ddp").out
    _, err = run("instep", "fit", *project, "strategy=ddp", "model.hidden=13", status=1)
    assert 'raise KeyError("my own mistake")' in err
    assert "mine.py" in err


def test_crlf_and_a_byte_order_mark(main, project):
    for mark in (b"\xef\xbb\xbf", b""):
        Path("conf/experiment/mine.yaml").write_bytes(mark + EXPERIMENT.replace("\n", "\r\n").encode())
        assert "finished at step 3" in main("fit", *project).out


def test_a_file_that_is_not_yaml_or_not_utf_8_is_named(main, project):
    for content, message in [
        (EXPERIMENT.replace("  hidden", "\thidden").encode(), 'mine.yaml", line 6'),
        (EXPERIMENT.encode("utf-16"), "not in UTF-8"),
    ]:
        Path("conf/experiment/mine.yaml").write_bytes(content)
        assert message in main("fit", *project, status=2).err


def test_a_users_own_hydra_main(project):
    config = "trainer: {_target_: instep.Trainer, strategy: {_target_: instep.strategies.DDP}, devices: [0, 1],"
    write("conf/own.yaml", config + " accelerator: cpu, max_epochs: 1, precision: 64}")
    script = """
        import hydra
        from mine import Mine

        @hydra.main("conf", "own", version_base="1.3")
        def main(config):
            trainer = hydra.utils.instantiate(config.trainer)
            trainer.fit(Mine(3))
            print("loss", float(trainer.callback_metrics["val/loss"]))

        main()
    """
    out, _ = run(sys.executable, write("train.py", script), "hydra.job.chdir=true")
    assert out.count("\nloss ") == 1
    assert "2 ranks × 3 or 4" in out


def test_an_unseeded_optuna_sweep_has_one_draw_and_one_folder_for_each_trial(project):
    sweep = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1", "model.hidden=range(20,900)"]
    run(
        "instep",
        "fit",
        "--multirun",
        *project,
        *sweep,
        "strategy=ddp",
        "optimizer=adam",
        "trainer.default_root_dir=sweep",
    )
    assert len({pid for _, _, pid in notes("ranks")}) == 6
    draws = sorted({(Path(folder).name, hidden) for folder, hidden, _ in notes("ranks")})
    assert [name for name, _ in draws] == ["0", "1", "2"]
    losses = {hidden: json.loads(Path("sweep", name, "summary.json").read_text())["val/loss"] for name, hidden in draws}
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == min(losses.values()) == losses[best["best_params"]["model.hidden"]]


@pytest.mark.filterwarnings("ignore:strategy=single uses only the first")
def test_sweeping_the_strategy_and_the_devices(main, project):
    main("fit", "-m", *project, "strategy=single,DDP", "trainer.devices=1,2", "trainer.default_root_dir=sweep")
    for job in range(4):
        assert_same(weights(f"sweep/{job}"), weights("sweep/0"))
    assert len(notes("ranks")) == 5


def test_the_exit_status_of_verify_is_its_verdict(main):
    assert "verdict: the same" in main("verify", "strategy=dp", "trainer.accelerator=cpu").out
    assert (
        "random noise"
        in main("verify", "experiment=constrained_vae", "strategy=ddp", "trainer.accelerator=cpu", status=1).out
    )


def test_hydras_runtime_config():
    write(
        "app.py",
        """
        import hydra
        from hydra.core.hydra_config import HydraConfig
        from kit import Regression, loader, trainer

        class Asking(Regression):
            def predict_step(self, batch):
                return HydraConfig.get().job.name, self.config.where

        @hydra.main(version_base="1.3", config_path=None)
        def main(config):
            model = Asking()
            model.config = config
            print(trainer(2).predict(model, loader(2, 1)))

        main()
        """,
    )
    out, _ = run(sys.executable, "app.py", "+where=${hydra:job.name}-folder")
    assert str([("app", "app-folder")] * 2) in out

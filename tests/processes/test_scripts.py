"""Unchanged Lightning scripts: `install`, `instep run` and LightningCLI."""

import sys
from pathlib import Path

import torch
from kit import Plain, assert_same, free_port, loader, notes, plain, run, started, write

LIBRARY = """
    import pytorch_lightning

    class Wrapped(pytorch_lightning.Trainer):
        pass
"""


def test_install_reaches_both_packages_earlier_imports_and_the_ranks():
    write("library.py", LIBRARY)
    script = """
        import lightning, pytorch_lightning, library
        from lightning import Trainer
        from pytorch_lightning.demos.boring_classes import BoringModel
        import instep.lightning
        from kit import note

        def installed():
            import library
            kinds = [lightning.Trainer, lightning.pytorch.Trainer, pytorch_lightning.Trainer, library.Wrapped]
            return [issubclass(kind, instep.Trainer) for kind in kinds]

        class Asking(BoringModel):
            def on_train_start(self):
                note("installed", installed())

        instep.lightning.install(hang_timeout=77)
        own = library.Wrapped(accelerator="cpu", devices=2, max_steps=2)
        own.fit(Asking())
        note("installed", installed())
        assert Trainer is instep.lightning.Trainer and own.hang_timeout == 77
        assert isinstance(own.checkpoint_callback, pytorch_lightning.callbacks.ModelCheckpoint)
    """
    run(sys.executable, write("script.py", script))
    assert notes("installed") == [[True] * 4] * 3


CLI = """
    import dataclasses, torch
    from lightning.pytorch.cli import LightningCLI
    from kit import Plain, loader, note

    class Model(Plain):
        def __init__(self, rate: float = 0.5):
            torch.manual_seed(0)
            super().__init__()
            self.save_hyperparameters()
            self.lr = rate

        def train_dataloader(self):
            return loader(28)

        test_dataloader = train_dataloader

    FIT = ["fit", "--model.rate=0.05", "--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_epochs=1"]
    first = LightningCLI(Model, args=[*FIT, "--trainer.callbacks+=LearningRateMonitor"])
    assert hasattr(first.trainer, "unwatched")
    saved, path = f"--config={first.trainer.log_dir}/config.yaml", first.trainer.checkpoint_callback.best_model_path
    LightningCLI(Model, args=["fit", saved])
    resumed = LightningCLI(Model, args=["fit", saved, f"--ckpt_path={path}", "--trainer.max_epochs=2"])
    torch.save(resumed.model.state_dict(), "resumed.pt")
    LightningCLI(Model, args=["test", "--trainer.accelerator=cpu", f"--ckpt_path={path}"])
"""


def test_lightning_cli_runs_again_from_its_saved_config_and_resumes():
    run("instep", "run", write("main.py", CLI))
    assert len(list(Path().glob("lightning_logs/version_*/config.yaml"))) == 4
    torch.manual_seed(0)
    assert_same(torch.load("resumed.pt"), plain(Plain(), loader(28, 14), epochs=2))


SCRIPT = """
    import dataclasses, sys, threading, lightning, torch
    from kit import Plain, loader, note
    from helper import SEED

    @dataclasses.dataclass
    class Options:
        width: int = 6

    class Model(Plain):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.pending = (own for own in ()) if "--generator" in sys.argv else None

    if __name__ == "__main__":
        torch.manual_seed(SEED)
        own = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1)
        own.fit(model := Model(Options()), loader(28))
        loaded = Model.load_from_checkpoint(own.checkpoint_callback.best_model_path, weights_only=False)
        ranks = own.strategy.all_gather(torch.tensor(own.global_rank)).tolist()
        note("ended", [sys.argv[1:], own.hang_timeout, loaded.hparams.options == Options(), ranks])
        if own.strategy.broadcast(own.global_rank, src=0) == own.global_rank:
            torch.save(model.state_dict(), "weights.pt")
"""


def test_instep_run_passes_arguments_on_and_with_nproc_runs_what_cannot_be_pickled():
    write("project/helper.py", "SEED = 3")
    script = write("project/train.py", SCRIPT)
    torch.manual_seed(3)
    expected = plain(Plain(), loader(28, 14))
    run("instep", "run", "--set", "hang_timeout=90", script, "-h", "--nproc", "5")
    assert_same(torch.load("weights.pt"), expected)
    Path("weights.pt").unlink()
    run("instep", "run", "--nproc", "2", script, "--generator", "--r", GLOO_SOCKET_IFNAME="lo")
    assert_same(torch.load("weights.pt"), expected)
    assert notes("ended") == [
        [["-h", "--nproc", "5"], 90, True, 0],
        *[[["--generator", "--r"], "auto", True, [0, 1]]] * 2,
    ]
    assert sorted(own.name for own in Path("lightning_logs").iterdir()) == ["version_0", "version_1"]


def test_instep_run_names_a_mistake(main):
    assert "There is no script at gone.py" in main("run", "gone.py", status=2).err
    assert "Write it as KEY=VALUE" in main("run", "--set", "seed", write("a.py", ""), status=2).err


def test_a_cluster_plugin_says_where_each_rank_stands():
    script = """
        import os, sys, torch
        from lightning.pytorch.plugins.environments import LightningEnvironment
        from kit import *

        class Scheduler(LightningEnvironment):
            creates_processes_externally, main_address, main_port = True, "127.0.0.1", int(sys.argv[2])
            world_size = lambda self: 2
            global_rank = local_rank = lambda self: int(sys.argv[1])

        torch.manual_seed(0)
        assert_matches_plain(Regression(), trainer(2, plugins=Scheduler()), loader())
    """
    command, port = [sys.executable, write("script.py", script)], free_port()
    with started(*command, 1, port, GLOO_SOCKET_IFNAME="lo") as other:
        run(*command, 0, port, GLOO_SOCKET_IFNAME="lo")
        assert other.wait(60) == 0

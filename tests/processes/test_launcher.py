"""Ranks are clean processes. State comes back, errors come back, and nothing is left behind."""

import importlib
import logging
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from kit import (
    BySGD,
    Regression,
    alive,
    assert_matches_plain,
    assert_same,
    loader,
    note,
    notes,
    plain,
    run,
    started,
    trainer,
    wait_for,
    write,
)
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

import instep


def test_a_ranks_exception_arrives_as_its_own_type_within_five_seconds():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.second = second

    class Failing(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2 and self.global_rank == 1:
                note("time", time.time())
                raise Odd("this", "that")
            return self.loss(batch)

    with pytest.raises(Odd) as caught:
        trainer(3).fit(Failing(), loader(num_workers=1, collate_fn=lambda rows: torch.utils.data.default_collate(rows)))
    assert time.time() - notes("time")[0] < 5
    assert (str(caught.value), caught.value.second) == ("this and that", "that")
    (trace,) = caught.value.__notes__
    assert "Raised in rank 1" in trace
    assert 'raise Odd("this", "that")' in trace


@pytest.mark.parametrize(("ending", "message"), [(signal.SIGKILL, "killed by SIGKILL"), (None, "exited with status 3")])
def test_a_dead_rank_is_named_within_five_seconds(ending, message):
    class Dying(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2 and self.global_rank == 1:
                note("time", time.time())
                os.kill(os.getpid(), ending) if ending else os._exit(3)

    with pytest.raises(instep.RankDiedError, match=f"Rank 1 (was )?{message} at step 2"):
        trainer(2).fit(Dying(), loader())
    assert time.time() - notes("time")[0] < 5


def test_what_cannot_be_sent_is_named():
    model = Regression()
    model.net[0].extras = {"guard": threading.Lock()}
    with pytest.raises(instep.ConfigError, match=r"`model.net.0.extras\['guard'\]` \(lock\) cannot be sent.*`setup`"):
        trainer(2).fit(model, loader())


def test_ranks_inherit_the_callers_settings(monkeypatch):
    class Looking(Regression):
        def on_train_start(self):
            self.found = [
                os.environ["A_SETTING"],
                os.getcwd(),
                torch.get_default_dtype(),
                torch.get_float32_matmul_precision(),
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.cudnn.benchmark,
                torch.get_num_threads(),
            ]

    monkeypatch.setenv("A_SETTING", "here")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_num_threads(4)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True)
    try:
        torch.ones(300, 300) @ torch.ones(300, 300)  # a fork after this would deadlock
        trainer(2).fit(model := Looking(), loader())
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert model.found == ["here", os.getcwd(), torch.float64, "medium", True, True, 2]


def test_ranks_inherit_what_pickling_has_put_into_the_environment(monkeypatch):
    class Attaching(Callback):
        """As Lightning's WandbLogger, which starts a service when it is pickled."""

        def __getstate__(self):
            os.environ["SERVICE"] = "started"
            return {}

        def on_fit_start(self, trainer, model):
            assert os.environ["SERVICE"] == "started"

    monkeypatch.setenv("SERVICE", "not started")
    assert_matches_plain(Regression(), trainer(2, callbacks=[Attaching()]), loader())


def test_a_new_server_reads_what_pickling_has_set_and_ranks_see_a_zip_file_that_was_rebuilt_since():
    script = """
        import importlib, os, sys, zipfile
        def build(name):
            with zipfile.ZipFile("code.zip", "w") as archive:
                archive.writestr(f"{name}.py", f"NAME = {name!r}")
        build("first")
        sys.path.insert(0, os.path.abspath("code.zip"))
        from instep import Trainer
        from kit import Regression, loader, trainer
        import torch

        class Asking(Regression):
            def __getstate__(self):
                os.environ["TORCHDYNAMO_VERBOSE"] = "1"
                return super().__getstate__()

            def predict_step(self, batch):
                return importlib.import_module(self.wanted).NAME, torch._dynamo.config.verbose

        model = Asking()
        for model.wanted in ("first", "other"):
            build(model.wanted)
            assert trainer(2).predict(model, loader(2, 1)) == [(model.wanted, True)] * 2
    """
    run(sys.executable, write("script.py", script))


def test_large_data_is_mapped_copy_on_write_and_a_memmap_travels_by_name():
    class Writing(Regression):
        def on_train_start(self):
            maps = psutil.Process().memory_maps(grouped=False)
            for address in (self.table.data_ptr(), self.array.ctypes.data, self.file.ctypes.data):
                (home,) = [
                    own for own in maps if int(own.addr.split("-")[0], 16) <= address < int(own.addr.split("-")[1], 16)
                ]
                note("homes", [os.path.basename(home.path).split()[0], home.perms[3]])
            self.array[0] = self.global_rank + 1
            self.trainer.strategy.barrier()
            note("values", [self.array[0], float(self.file[0]), self.view.data_ptr() - self.table.data_ptr()])

    np.save("file.npy", np.arange(10.0))
    model = Writing()
    model.table, model.array, model.file = torch.zeros(1 << 19), np.zeros(1 << 18), np.load("file.npy", "r")[3:]
    table, model.view = model.table, model.table[2:]
    trainer(2).fit(model, loader())
    assert sorted(notes("homes")) == [["file.npy", "s"]] * 2 + [["memfd:instep", "p"]] * 4
    assert sorted(notes("values")) == [[1, 3, 8], [2, 3, 8]]
    assert model.table is table


def test_state_comes_back_in_place(capsys, caplog):
    class Counting(Callback):
        def __init__(self, epochs):
            self.epochs = epochs

        def on_train_epoch_end(self, trainer, module):
            self.epochs.append(trainer.current_epoch)
            module.best = {"loss": trainer.callback_metrics["train/loss_epoch"].item()}

        def on_train_end(self, trainer, module):
            print("hello from", trainer.global_rank)
            warnings.warn("once", stacklevel=1)
            logging.getLogger("mine").warning("logged by %d", trainer.global_rank)

    model, epochs = Regression(), []
    weight, own = model.net[0].weight, trainer(2, max_epochs=2, callbacks=Counting(epochs))
    with pytest.warns(UserWarning, match="once") as caught:
        assert_matches_plain(model, own, loader(), epochs=2)
    assert model.net[0].weight is weight
    assert (epochs, own.global_step, own.current_epoch, len(caught)) == ([0, 1], 10, 2, 1)
    assert model.best == {"loss": own.callback_metrics["train/loss_epoch"].item()}
    assert own.optimizers[0].state[weight]["step"] == 10
    assert {"hello from 0", "[rank 1] hello from 1"} <= set(capsys.readouterr().out.splitlines())
    assert {"logged by 0", "logged by 1"} <= set(caplog.messages)


def test_layers_and_splits_made_in_setup_agree_and_come_back():
    class Data(LightningDataModule):
        def prepare_data(self):
            note("prepared", 1)

        def setup(self, stage):
            self.train, _ = torch.utils.data.random_split(loader().dataset, [20, 9])

        def train_dataloader(self):
            return DataLoader(self.train, 6)

    class Late(BySGD):
        def __init__(self):
            super().__init__()
            del self.net

        def setup(self, stage):
            if not hasattr(self, "net"):
                self.net = nn.Linear(4, 1)

    models = [Late(), Late()]
    for ranks, model in enumerate(models, 1):
        trainer(ranks).fit(model, Data())
    assert_same(*models)
    assert notes("prepared") == [1, 1]


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_a_second_fit_goes_on_from_the_first(strategy, capsys):
    model, own = Regression(), trainer(strategy)
    expected = plain(model, loader(), epochs=2)
    own.fit(model, loader())
    own.max_epochs = 2
    own.fit(model, loader())
    assert_same(model, expected)
    assert "going on from this Trainer's last fit, at epoch 1 and step 5" in capsys.readouterr().out
    model.net[0].requires_grad_(False)
    own.max_epochs = 3
    assert_matches_plain(model, own, loader())
    assert "optimisers are built anew" in capsys.readouterr().out
    assert_matches_plain(Regression(), own, loader(), epochs=3)


def test_after_an_error_the_next_fit_does_not_use_stale_optimiser_state(capsys):
    class Failing(Regression):
        def on_train_epoch_start(self):
            assert self.current_epoch != 2 or self.trainer.max_epochs == 4

    model, own = Failing(), trainer()
    own.fit(model, loader())
    own.max_epochs = 3
    with pytest.raises(AssertionError):
        own.fit(model, loader())
    own.max_epochs = 4
    assert_matches_plain(model, own, loader(), epochs=2)
    assert "ended with an error, so the optimisers are built anew" in capsys.readouterr().out


def test_a_job_in_one_process_leaves_no_server_to_compete_for_its_cores():
    script = """
        import instep, psutil
        instep.Module
        assert len(psutil.Process().children()) == 1
        instep.Trainer(accelerator="cpu"), instep.Constrained
        assert not psutil.Process().children()
    """
    run(sys.executable, write("script.py", script))


@pytest.mark.parametrize("frozen", [False, True])
def test_importing_the_trainer_leaves_garbage_collectable_and_frozen_objects_frozen(frozen):
    script = f"""
        import gc, weakref
        class Cycle: pass
        held = [[] for _ in range(2000)]
        if {frozen}:
            gc.freeze()
        cycle = Cycle()
        cycle.itself, gone = cycle, weakref.ref(cycle)
        from instep import Trainer
        assert gc.isenabled()
        assert any(own is held for own in gc.get_objects()) != {frozen}
        assert {frozen} or any(own is Trainer for own in gc.get_objects(generation=2))
        del cycle
        gc.collect()
        assert gone() is None
    """
    run(sys.executable, write("script.py", script))


def test_an_edit_that_the_caller_has_not_loaded_gets_a_warning(monkeypatch):
    source = "from kit import Regression\nclass Mine(Regression):\n    def loss(self, batch):\n        return {}\n"
    write("edited.py", source.format("self.errors(batch).mean()"))
    monkeypatch.syspath_prepend(os.getcwd())
    model = importlib.import_module("edited").Mine()
    with warnings.catch_warnings(action="error"):
        trainer(2).fit(model, loader())
    write("edited.py", source.format("2 * self.errors(batch).mean()"))
    with pytest.warns(UserWarning, match=r"edited.py has changed since `Mine` was imported"):
        trainer(2).fit(model, loader())


def test_a_script_runs_once_and_nothing_outlives_it_when_it_is_killed():
    script = """
        import os, time, instep
        from instep.strategies.launch.fork_server import server, warm_up
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
        warm_up()
        first = server.process.pid
        from kit import *
        trainer(2)
        note("started", server.process.pid == first)  # what imports put in the environment must not restart it

        class Stuck(Augmented):
            def __getitem__(self, index):
                note("workers", os.getpid())
                time.sleep(600)

        class Mine(Regression):
            def on_fit_start(self):
                torch.backends.cudnn.benchmark = False

        trainer(2).fit(Mine(), DataLoader(Stuck(8), 2, num_workers=1))
    """
    with started(sys.executable, write("script.py", script)) as process:
        wait_for(lambda: len(notes("workers")) == 2 or process.poll())
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {own.laddr.ip for member in family for own in member.net_connections() if own.status == "LISTEN"}
        process.kill()
        wait_for(lambda: not any(alive(member.pid) for member in family), seconds=5)
    assert len(family) == 5  # the fork server, and two ranks with a worker each
    assert listening <= {"127.0.0.1", "::1"}
    assert notes("started") == [True]

"""A stall is explained, a healthy job is left alone, and no NaN or drift goes unnoticed."""

import ctypes
import inspect
import os
import re
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from kit import Augmented, BySGD, Regression, assert_matches_plain, loader, notes, started, trainer, wait_for, write
from models import Poisoned
from torch import nn
from torch.utils.data import DataLoader

import instep
from instep.strategies import CompiledDDP
from instep.strategies.watchdog import clock, probe, report
from instep.strategies.watchdog.heartbeat import Phase


def sleep():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).usleep(600_000_000)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP) or time.sleep(600)


def lone_barrier():
    torch.distributed.barrier()


def place_of(function):
    return f"test_watchdog.py:{inspect.getsourcelines(function)[1] + 1} in {function.__name__}"


class Stalling(Regression):
    def __init__(self, stall, rank=1):
        super().__init__()
        self.stall, self.rank = stall, rank

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == self.rank and len(batch[0]) != 4:
            self.stall()
        return self.loss(batch)


@pytest.mark.parametrize("stall", [sleep, hold_the_gil, stop, lone_barrier])
def test_a_stalled_rank_is_named_with_its_step_and_line(stall, capsys):
    with pytest.raises(instep.HangError) as caught:
        trainer(2, hang_timeout=1.5).fit(Stalling(stall), loader())
    assert re.search(rf"At fault: rank 1 .* the forward pass at step 2, at .*{place_of(stall)}", str(caught.value))
    assert "Rank 0 waits for it in a collective of the backward pass, step 2" in str(caught.value)
    assert re.search("no progress for .* rank 1 .* the forward pass", capsys.readouterr().err)
    assert Path("hang.txt").read_text().count("most recent call first") == 2


@pytest.mark.parametrize("name", ["proteins/pdb.py", "my_debugpy/bdb.py", "données é/fsdp.py"])
def test_a_files_name_does_not_hide_a_stall(name):
    namespace = {}
    exec(compile("import time\ndef read():\n    time.sleep(600)", os.path.abspath(name), "exec"), namespace)
    with pytest.raises(instep.HangError, match=f"{name}:3 in read"):
        trainer(2, hang_timeout=1).fit(Stalling(namespace["read"]), loader())


def test_a_rank_that_stops_in_the_middle_of_a_large_message_is_found():
    def stop_in_a_message():
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGSTOP]).start()
        while True:
            warnings.warn_explicit("x" * (8 << 20), DeprecationWarning, "file", 1)

    with warnings.catch_warnings(), pytest.raises(instep.HangError, match="At fault: rank 1"):
        warnings.simplefilter("always")
        trainer(2, hang_timeout=1.5).fit(Stalling(stop_in_a_message), loader())


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_blocks"])
def test_a_forward_on_one_rank_under_fsdp_is_reported_at_the_users_line(strategy):
    class Sampling(Regression):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self(torch.ones(1, 4).double())

    with pytest.raises(instep.ConfigError, match=r"^[^\n]*, at .*kit.py:\d+ in forward"):
        trainer(strategy).fit(Sampling(), loader())


def test_a_stuck_loader_worker_is_found():
    class Stuck(Augmented):
        def __getitem__(self, index):
            return sleep() if index == 19 else super().__getitem__(index)

    with pytest.raises(
        instep.HangError, match=rf"rank 1 is behind, in loading a batch .*{place_of(sleep)} \(in a loader"
    ):
        trainer(2, hang_timeout=1.5).fit(Regression(), DataLoader(Stuck(29), 7, num_workers=2))


def test_a_hang_during_start_up_falls_under_the_phase_timeout():
    class Stuck(Regression):
        def setup(self, stage):
            if self.global_rank == 1:
                sleep()

    trainer(2).fit(Regression(), loader())  # the ranks now start at once
    with pytest.raises(
        instep.HangError, match=rf"(?s)phase_timeout=3.*rank 1 is behind, in start-up.*{place_of(sleep)}"
    ):
        trainer(2, phase_timeout=3).fit(Stuck(), loader())


def test_slow_hooks_compiling_and_unwatched_work_raise_no_alarm():
    def slow_backend(graph, inputs):
        time.sleep(2.5 * torch.distributed.get_rank())
        return graph

    class Slow(BySGD):
        def on_train_epoch_end(self):
            time.sleep(2.5 * self.global_rank)

        def on_train_end(self):
            with self.trainer.unwatched():
                time.sleep(7 * self.global_rank)

    assert_matches_plain(
        Slow(), trainer(CompiledDDP(backend=slow_backend), hang_timeout=1.5, phase_timeout=6), loader(16, 8)
    )


def test_time_in_a_debugger_does_not_count():
    def debug():
        import pdb

        reading, writing = os.pipe()
        threading.Timer(3, os.write, [writing, b"continue\n"]).start()
        pdb.Pdb(stdin=open(reading), stdout=open(os.devnull, "w"), nosigint=True).set_trace()  # noqa: SIM115

    assert_matches_plain(Stalling(debug), trainer(2, hang_timeout=1), loader())


def test_in_one_process_a_number_ends_the_run_and_a_replicas_thread_is_found(capfd):
    with pytest.raises(instep.HangError, match=place_of(sleep)):
        trainer(hang_timeout=1).fit(Stalling(sleep, rank=0), loader())
    released = threading.Event()

    def wait():
        released.wait(60)

    with pytest.raises(instep.HangError, match=place_of(wait)):
        trainer("dp", hang_timeout=1).fit(Stalling(wait, rank=0), loader())
    released.set()
    assert capfd.readouterr().err.count("At fault: rank 0") == 2


def test_in_one_process_the_default_only_reports(monkeypatch, capfd):
    monkeypatch.setattr("instep.core.settings.AUTO_HANG_TIMEOUT", 1.0)
    assert_matches_plain(Stalling(lambda: time.sleep(3), rank=0), trainer(), loader())
    assert capfd.readouterr().err.count("At fault: rank 0 is behind, in the forward pass at step 2") == 1


def test_a_suspended_job_goes_on_and_a_process_that_holds_the_gil_is_killed():
    script = """
        import ctypes, time
        from kit import *

        class Slow(Regression):
            def training_step(self, batch, batch_idx):
                note("steps", batch_idx)
                time.sleep(0.3)
                return self.loss(batch)

        class Spinning(Regression):
            def loss(self, batch):
                sum(range(10**15))

        trainer(2, hang_timeout=2.5).fit(Slow(), loader())
        print("survived", flush=True)
        trainer(hang_timeout=1).fit(Spinning(), loader())
    """
    with started(sys.executable, write("script.py", script)) as process:
        wait_for(lambda: len(notes("steps")) > 2)
        job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for member in job:
            member.suspend()
        time.sleep(4)
        for member in reversed(job):
            member.resume()
        out, err = process.communicate(timeout=60)
    assert "survived" in out
    assert "script.py:13 in loss" in err
    assert process.returncode == -signal.SIGKILL


def test_a_first_collective_that_stalls_on_gpus_points_to_the_doctor():
    seen = [probe.RankStatus(rank, 1, Phase.STARTUP, waiting=True, stack="") for rank in range(2)]
    stall = clock.StallClock(clock.Limits(1, 1), ranks=2)
    assert "Run `instep doctor`" in report.diagnose(seen, stall, ".", accelerated=True)
    assert "doctor" not in report.diagnose(seen, stall, ".", accelerated=False)


@pytest.mark.parametrize(("in_gradient", "what"), [(False, "loss"), (True, "gradient of `net.0.weight`")])
def test_a_nan_names_rank_step_and_samples_or_is_skipped_by_all(in_gradient, what):
    model = Poisoned()
    model.in_gradient = in_gradient
    message = rf"The {what} is not finite at step 1, on rank 1 \(batch 1, samples \[11, 12, 13\]\)\."
    with pytest.raises(instep.NonFiniteError, match=message):
        trainer(2, enable_checkpointing=True).fit(model, loader())
    assert not list(Path().glob("checkpoints/*"))
    for strategy in ("single", "ddp", "fsdp"):
        with pytest.warns(UserWarning, match="Skipping an update"):
            clean = [batch for index, batch in enumerate(loader()) if index != 1]
            assert_matches_plain(model, trainer(strategy, on_nonfinite="skip"), loader(), clean)


def test_replicas_that_differ_are_named():
    class Misbuilt(Regression):
        def setup(self, stage):
            self.extra = nn.Linear(2, 2 + self.global_rank)

    class Drifting(Regression):
        def on_train_batch_end(self, *_):
            self.net[2].bias.data += 1e-12 * self.global_rank

    with pytest.raises(instep.DivergenceError, match=r"`extra.weight` is \(2, 2\) .* rank 0 and \(3, 2\) .* rank 1"):
        trainer(2).fit(Misbuilt(), loader())
    with pytest.raises(instep.DivergenceError, match=r"`net.2.bias` differs between rank 0 and rank 1"):
        trainer(2).fit(Drifting(), loader())


def test_a_rank_that_waits_for_its_device_is_not_blamed():
    stall = clock.StallClock(clock.Limits(1, 1), ranks=3)
    seen = [
        probe.RankStatus(0, 1, Phase.OPTIMIZER, 7, waiting=True, on_device=True, sent=8, stack=""),
        probe.RankStatus(1, 1, Phase.FORWARD, 7, sent=8, stack=""),  # held up in a read of the user's own
        probe.RankStatus(2, 1, Phase.BACKWARD, 7, sent=7, stack=""),
    ]
    text = report.diagnose(seen, stall, ".", accelerated=True)
    assert text.count("At fault") == 1
    assert "At fault: rank 2 is behind, in the backward pass" in text
    seen = [probe.RankStatus(rank, 1, Phase.OPTIMIZER, 7, True, on_device=True, sent=8, stack="") for rank in range(3)]
    text = report.diagnose(seen, stall, ".", accelerated=True)
    assert "rank 0 waits for its device" in text
    assert "Run `instep doctor`" in text


def test_a_broken_link_is_named_as_the_ranks_connect(monkeypatch):
    write(
        "broken_link.py",
        """
        import os, time
        import torch.distributed as dist
        from kit import Regression

        if os.environ.get("RANK") == "1":
            dist.all_reduce = lambda *_, **__: time.sleep(600)

        class Model(Regression):
            pass
        """,
    )
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("INSTEP_CONNECT_TIMEOUT", "0.5")
    from broken_link import Model

    with pytest.raises(instep.HangError, match=r"through gloo on cpu, did not finish in 0.5 s.*`instep doctor`"):
        trainer(2).fit(Model(), loader())
    monkeypatch.setenv("INSTEP_CONNECT_TIMEOUT", "soon")
    with pytest.raises(instep.ConfigError, match="INSTEP_CONNECT_TIMEOUT=soon is not valid"):
        trainer(2).fit(Regression(), loader())

"""A run knows its own folder and checkpoints, and keeps others out."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from kit import Regression, assert_same, loader, note, notes, plain, started, trainer, wait_for, write
from lightning.pytorch.callbacks import ModelCheckpoint
from resumable import Resumable, fit

import instep
from instep.folders import atomic, locks, starts


def saving(strategy="single", folder="run", **options):
    return trainer(strategy, enable_checkpointing=True, default_root_dir=folder, **options)


def run_of(path):
    return torch.load(path, weights_only=True)["instep"]["run"]


class Waiting(Regression):
    """At step 6 the last rank waits for the file `go`, and then dies if it is to."""

    dies = False

    def training_step(self, batch, batch_idx):
        if self.global_step == 6 and self.global_rank == self.trainer.world_size - 1 and not notes("paused"):
            note("paused", 1)
            wait_for(Path("go").exists)
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)
        return self.loss(batch)


@contextmanager
def live(own, model):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(own.fit, model, loader())
        try:
            wait_for(lambda: notes("paused") or running.done())
            yield
        finally:
            Path("go").touch()
        running.result()


def test_a_second_live_run_goes_beside_the_first_and_cannot_resume_it(capsys):
    expected, other = plain(model := Waiting(), loader(), epochs=2), Regression()
    first, second, expected_other = saving(2, max_epochs=2, logger=True), saving(logger=True), plain(other, loader(9))
    with live(first, model):
        second.fit(other, loader(9))
        for path in ("last", "run/checkpoints/last.ckpt"):
            with pytest.raises(instep.ConfigError, match=rf"still live, in process {os.getpid()} on"):
                saving().fit(Regression(), loader(), ckpt_path=path)
        with pytest.warns(UserWarning, match="adds nothing to .*metrics.csv: a live run"):
            saving(logger=True).validate(Regression(), loader(), ckpt_path="last")
    assert f"This run goes to {os.path.abspath('run-2')} instead" in capsys.readouterr().out
    assert_same(model, expected)
    assert_same(torch.load("run-2/checkpoints/last.ckpt")["state_dict"], expected_other)
    assert {run_of(path) for path in Path("run").rglob("*.ckpt")} == {first.run_id} != {second.run_id}
    assert len(instep.load_history("run-2")["train/loss_epoch"].steps) == 1


def test_a_restart_passes_over_a_newer_checkpoint_of_another_run():
    expected = plain(model := Waiting(), loader(), epochs=2)
    model.dies = True
    with live(saving(2, max_epochs=2, max_restarts=1), model):
        saving(folder="other").fit(Regression(), loader(9))
        shutil.copy("other/checkpoints/last.ckpt", "run/checkpoints/last.ckpt")
    assert_same(model, expected)


def test_a_restart_before_the_first_save_does_not_take_an_older_runs_weights():
    saving().fit(Regression(), loader(9))
    expected = plain(model := Waiting(), loader(29, 3))
    model.dies = True
    Path("go").touch()
    saving(2, max_restarts=1).fit(model, loader(29, 3))
    assert_same(model, expected)


def test_a_killed_holder_leaves_no_lock_even_if_its_child_lives_on():
    script = """
        import os, time
        from pathlib import Path
        from instep.folders import locks

        with locks.locked(Path("run/starts/.lock")):
            print(os.fork() or time.sleep(60), flush=True)
            time.sleep(60)
    """
    with started(sys.executable, write("holder.py", script)) as process:
        child = int(process.stdout.readline())
        assert locks.is_locked(starts.lock_file("run"))
        process.kill()
        process.wait()
        try:
            (own := saving()).fit(Regression(), loader(), ckpt_path="last")
        finally:
            os.kill(child, signal.SIGKILL)
    assert own.default_root_dir == os.path.abspath("run")


def test_a_resume_keeps_the_id_and_a_new_run_or_a_branch_gets_its_own():
    ids = []
    for options, path in [({}, None), ({}, "last"), ({"folder": "branch"}, "run/checkpoints/last.ckpt"), ({}, None)]:
        (own := saving(max_epochs=len(ids) + 1, **options)).fit(Regression(), loader(), ckpt_path=path)
        ids.append(own.run_id)
        assert run_of(Path(own.default_root_dir, "checkpoints/last.ckpt")) == own.run_id
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3
    assert [(start.run, start.step) for start in starts.read("run")] == [(ids[0], 0), (ids[0], 5), (ids[3], 0)]


def test_last_of_another_run_than_the_trainers_is_named():
    (own := saving()).fit(model := Regression(), loader())
    saving().fit(Regression(), loader())
    with pytest.warns(UserWarning, match=f"This Trainer's run is {own.run_id}"):
        own.test(model, loader(), ckpt_path="last")


def test_a_start_records_the_versions_the_command_line_and_the_commit():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", write("notes.txt", "one")], ["commit", "-qm", "one"]):
        subprocess.run([*git, *words], check=True)
    write("notes.txt", "two")
    instep.run(instep.compose(["trainer.max_steps=1", "trainer.accelerator=cpu", "trainer.default_root_dir=run"]))
    saved = json.loads(Path("run/starts/001/start.json").read_text())
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    assert saved["git"] == {"commit": commit, "dirty": True}
    assert (saved["versions"]["torch"], saved["command_line"], saved["version"]) == (
        torch.__version__,
        sys.orig_argv,
        1,
    )


@pytest.mark.parametrize("lightnings", [False, True])
def test_a_moved_folder_resumes_and_leaves_the_old_place_alone(lightnings):
    def run(model, folder, **options):
        callbacks = [ModelCheckpoint(monitor="val/loss", save_last=True)] * lightnings
        return fit(model, "single", folder, callbacks=callbacks, **options)

    whole = run(expected := Resumable(), "whole")
    (stopped := Resumable()).signal_at = 11, 0, signal.SIGTERM
    with pytest.raises(SystemExit):
        run(stopped, "old")
    with open("old/metrics.csv", "a") as table:
        table.write("1,999\n")  # as if logged after the checkpoint
    os.renames("old", "new place/é")
    resumed = run(model := Resumable(), "new place/é", ckpt_path="last")
    assert_same(model, expected, tolerance=0)
    assert Path("new place/é/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert not Path("old").exists()
    best = [Path(own.checkpoint_callback.best_model_path) for own in (resumed, whole)]
    assert best[0] == Path("new place/é/checkpoints", best[1].name).absolute()
    assert best[0].exists()


def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step():
    class Noting(Regression):
        def loss(self, batch):
            note("steps", 1)

    Path("file").touch()  # permissions would not stop root
    for options in ({"folder": "file/run"}, {"callbacks": [ModelCheckpoint("file/run")]}):
        with pytest.raises(instep.ConfigError, match=r"Nothing can be written in .*file/run.*\(Not a directory\)"):
            saving(**options).fit(Noting(), loader())
    with pytest.raises(instep.ConfigError, match="Choose another `output_dir`"):
        trainer().predict(Noting(), loader(), output_dir="file/out")
    assert not notes("steps")


def test_a_tilde_means_home_in_every_path(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    (own := saving(folder="~/run", logger=True)).fit(model := Regression(), loader())
    own.save_checkpoint("~/a.ckpt")
    own.predict(model, loader(), ckpt_path="~/a.ckpt", output_dir="~/out")
    instep.load_history("~/run").plot(path="~/a.png")
    assert len(instep.load_predictions("~/out")) == 5
    assert_same(Regression.load_from_checkpoint("~/a.ckpt"), model)
    assert (os.listdir(), sorted(os.listdir("home"))) == (["home"], ["a.ckpt", "a.png", "out", "run"])


def test_two_writers_of_one_file_do_not_collide():
    both = threading.Barrier(2)

    def save(text):
        with atomic.writing("file") as file:
            both.wait(10)
            file.write(text)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, [b"one", b"two"]))
    assert os.listdir() == ["file"]
    assert Path("file").read_bytes() in (b"one", b"two")

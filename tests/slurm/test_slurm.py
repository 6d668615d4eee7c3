"""The ways to start a job under a real SLURM."""

import re
import sys
from pathlib import Path

import pytest
import torch
from kit import TESTS, assert_same, notes, wait_for, write

import instep

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

SCRIPT = """
    import socket, sys
    from kit import *

    torch.manual_seed(0)
    assert_matches_plain(Regression(), own := trainer("ddp", devices="auto"), loader())
    note(sys.argv[1], [own.global_rank, own.world_size, own.num_nodes, own.local_rank, socket.gethostname()])
"""
SLOW = """
    import os, time
    from instep.examples.digits import DigitClassifier
    from kit import note

    class Slow(DigitClassifier):
        def on_train_start(self):
            note("starts", [self.global_rank, self.global_step])

        def on_train_batch_end(self, *_):
            time.sleep(0.7 * ("SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ))
"""


def documented(heading):
    page = (TESTS.parent / "docs/machines.md").read_text()
    script = re.search(rf"^## {heading}.*?^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    return re.sub("#SBATCH --gpus.*\n", "", script)  # these nodes have none


def test_the_documented_script_saves_at_the_time_limit_is_requeued_and_ends_at_the_same_weights(slurm, monkeypatch):
    write("job.sh", documented("SLURM"))
    write("slow.py", SLOW)
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("SCRATCH", str(Path.cwd()))
    overrides = ["model._target_=slow.Slow", "trainer.max_epochs=8", "trainer.precision=64-true"]
    job = slurm.run("sbatch", "--parsable", "--time=4", "--ntasks-per-node=2", "job.sh", *overrides)[0].strip()
    wait_for(lambda: re.search("JobState=(COMPLETED|FAILED)", slurm.says("scontrol", "show", "job", job)), 500)
    output = Path(f"slurm-{job}.out").read_text()
    assert re.search(r"JobState=COMPLETED.*Restarts=1", slurm.says("scontrol", "show", "job", job), re.DOTALL), output
    stopped = int(re.search(r"Stopped by SIGTERM at step (\d+)", output)[1])
    assert 0 < stopped < 160
    assert sorted(notes("starts")) == [[rank, step] for rank in range(4) for step in (0, stopped)]
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    whole = instep.run(instep.compose([*overrides, "strategy=ddp", "trainer.devices=4", "trainer.accelerator=cpu"]))
    assert_same(torch.load(f"runs/{job}/checkpoints/last.ckpt")["state_dict"], whole.model, tolerance=0)
    assert Path(f"runs/{job}/metrics.csv").read_text().count("\n") == (whole.folder / "metrics.csv").read_text().count(
        "\n"
    )


def test_srun_alone_and_inside_salloc(slurm):
    python = [sys.executable, write("script.py", SCRIPT)]
    slurm.run("srun", "-N2", "-n3", *python, "uneven")
    places = [[0, "node01"], [1, "node01"], [0, "node02"]]
    assert sorted(notes("uneven")) == [[rank, 3, 2, *own] for rank, own in enumerate(places)]
    slurm.run("srun", "-n2", *python, "by count")
    assert [own[:3] for own in sorted(notes("by count"))] == [[0, 2, 1], [1, 2, 1]]
    steps = f"srun {' '.join(python)} both && srun -N1 -n2 --relative=1 {' '.join(python)} second"
    slurm.run("salloc", "-N2", "--ntasks-per-node=2", "--job-name=interactive", "sh", "-c", steps)
    assert sorted(notes("both")) == [[rank, 4, 2, rank % 2, f"node0{1 + rank // 2}"] for rank in range(4)]
    assert sorted(notes("second")) == [[rank, 2, 1, rank, "node02"] for rank in range(2)]


def test_a_batch_script_and_an_interactive_shell_start_their_own_ranks(slurm):
    python = f"{sys.executable} {write('script.py', SCRIPT)}"
    slurm.run("sbatch", "--wait", "-n4", f"--wrap={python} batch")
    inside = f'[ "$SLURM_PROCID" != 0 ] || {{ {python} shell && srun --overlap -n2 {python} inner; }}'
    write("shell.sh", inside)
    slurm.run("script", "--quiet", "--return", "--command", "srun -n2 --pty sh shell.sh", "/dev/null")
    assert notes("batch") == notes("shell") == [[0, 2, 1, 0, "node01"]]
    assert sorted(notes("inner")) == [[rank, 2, 1, rank, "node01"] for rank in range(2)]


def test_srun_torchrun(slurm, monkeypatch):
    script = documented("torchrun under SLURM")
    write("job.sh", script.replace("--nproc-per-node=8", "--nproc-per-node=2"))
    monkeypatch.setenv("SCRATCH", str(Path.cwd()))
    job = slurm.run("sbatch", "--parsable", "--wait", "job.sh", "trainer.max_epochs=1")[0].strip()
    output = Path(f"slurm-{job}.out").read_text()
    assert "4 ranks × 16" in output
    assert output.count("finished at step 20") == 1


def test_a_task_that_fails_ends_the_step_with_its_own_error(slurm):
    script = """
        from kit import *

        class Failing(Regression):
            def loss(self, batch):
                assert self.global_rank == 0 or self.global_step < 2, "my own mistake"
                return super().loss(batch)

        trainer("ddp", devices="auto").fit(Failing(), loader())
    """
    _, err = slurm.run("srun", "-N2", "-n2", sys.executable, write("script.py", script), status=1, seconds=60)
    assert "AssertionError: my own mistake" in err
    assert "rank 0, on node01, has lost its connection to another rank" in err


@pytest.mark.parametrize(("fault", "said"), [("1 / 0", "ZeroDivisionError"), ("time.sleep(600)", "At fault: rank 3")])
def test_the_documented_script_does_not_requeue_a_job_that_fails(slurm, monkeypatch, fault, said):
    faulty = f"""
        import time
        from instep.examples.digits import DigitClassifier

        class Faulty(DigitClassifier):
            def training_step(self, batch, batch_idx):
                if self.global_rank == 3 and self.global_step == 2:
                    {fault}
                return super().training_step(batch, batch_idx)
    """
    write("job.sh", documented("SLURM"))
    write("faulty.py", faulty)
    monkeypatch.setenv("SCRATCH", str(Path.cwd()))
    overrides = ["model._target_=faulty.Faulty", "trainer.hang_timeout=3"]
    job = slurm.run("sbatch", "--parsable", "--ntasks-per-node=2", "job.sh", *overrides)[0].strip()
    wait_for(lambda: re.search("JobState=(COMPLETED|FAILED)|Restarts=1", slurm.says("scontrol", "show", "job", job)))
    output = Path(f"slurm-{job}.out").read_text()
    assert said in output
    assert re.search(r"JobState=FAILED.*Restarts=0", slurm.says("scontrol", "show", "job", job), re.DOTALL), output

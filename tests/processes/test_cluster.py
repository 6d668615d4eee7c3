"""Ranks that torchrun or SLURM started."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from kit import assert_same, free_port, notes, run, started, write
from resumable import Resumable, fit


@contextmanager
def two_hosts():
    """Each host's command prefix, interface and address: two network namespaces, or else loopback twice."""

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0

    names = [f"instep{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        made = bool(shutil.which("ip"))
        for name in names:
            if made := made and ip(f"netns add {name}"):
                stack.callback(ip, f"netns del {name}")
        made = made and ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            steps = [f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"]
            made = made and all(ip(f"-n {name} {step}") for step in steps)
        print("network namespaces:", made)
        yield [
            (["ip", "netns", "exec", name], "wire", f"10.77.0.{n}") if made else ([], "lo", "127.0.0.1")
            for n, name in enumerate(names, 1)
        ]


def test_two_nodes_lose_one_and_torchruns_restart_ends_at_the_uninterrupted_weights():
    script = """
        import os, signal, torch, instep
        from kit import note, notes
        from resumable import *

        class Unlucky(Resumable):
            def on_train_start(self):
                note("starts", [self.global_step, self.trainer.node_rank, self.trainer.num_nodes])

            def on_train_batch_end(self, *_):
                if self.global_step == 11 and self.trainer.node_rank == 1 and not notes("died"):
                    note("died", 1)
                    os.kill(os.getpid(), signal.SIGKILL)

        own = fit(model := Unlucky(), "auto", "run", devices="auto", num_nodes=2, ckpt_path="last")
        torch.save(model.state_dict(), f"rank{own.global_rank}.pt")
    """
    write("script.py", script)
    with two_hosts() as hosts, ExitStack() as stack:
        meeting = [
            "--nnodes=2",
            "--max-restarts=3",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={hosts[0][2]}:{free_port()}",
        ]
        agents = [
            stack.enter_context(
                started(
                    *(
                        *prefix,
                        "torchrun",
                        *meeting,
                        f"--local-addr={address}",
                        f"--rdzv-conf=is_host={int(node == 0)}",
                        "script.py",
                    ),
                    GLOO_SOCKET_IFNAME=interface,
                    INSTEP_SHARED_MEMORY="0",
                )
            )
            for node, (prefix, interface, address) in enumerate(hosts)
        ]
        for agent in agents:
            _, err = agent.communicate(timeout=200)
            assert agent.returncode == 0, err[-5000:]
    assert sorted(notes("starts")) == [[0, 0, 2], [0, 1, 2], [8, 0, 2], [8, 1, 2]]
    fit(expected := Resumable(), "ddp", "whole")
    for rank in range(2):
        assert_same(torch.load(f"rank{rank}.pt"), expected, tolerance=0)
    assert Path("run/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


def test_under_torchrun_every_strategy_joins_the_cli_has_one_folder_and_a_hang_is_explained():
    script = """
        import sys, time, torch, instep.cli
        from kit import *

        torch.manual_seed(0)
        for strategy in ["ddp", "model_parallel_ddp", "fsdp"]:
            model, own = Regression(), trainer(strategy)
            assert_matches_plain(model, own, loader())
            own.max_epochs = 2
            own.fit(model, loader())
            torch.testing.assert_close(own.predict(model, loader()), [model(x).detach() for x, _ in loader()])
        assert own.verify(model, loader())
        import large_kit
        large_kit.resume_past_a_damaged_part()
        sys.argv = ["instep", "fit", "trainer.accelerator=cpu", "trainer.max_epochs=1"]
        try:
            instep.cli.main()
        except SystemExit as ended:
            note("passed", ended.code)

        class Stuck(Regression):
            def loss(self, batch):
                time.sleep(600 * self.global_rank * self.global_step)
                return super().loss(batch)

        trainer("ddp", hang_timeout=2).fit(Stuck(), loader())
    """
    meeting = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    _, err = run("torchrun", *meeting, write("script.py", script), status=1, GLOO_SOCKET_IFNAME="lo")
    assert notes("passed") == [0, 0], err[-4000:]
    (folder,) = Path().glob("outputs/*/*")
    assert {"metrics.csv", "summary.json", "checkpoints"} <= set(os.listdir(folder))
    assert "At fault: rank 1 is behind, in the forward pass at step 1, at " in err
    assert "script.py:23 in loss" in err
    assert "Rank 0 waits for it" in Path("hang.txt").read_text()


def test_slurms_tasks_are_joined():
    script = """
        from kit import *
        torch.manual_seed(0)
        assert_matches_plain(Regression(), own := trainer("auto", devices="auto"), loader())
        note("ranks", [own.global_rank, own.world_size, own.strategy.name])
    """
    write("script.py", script)
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NODEID": "0",
    }
    job |= {
        "SLURM_JOB_NAME": "test",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(started(sys.executable, "script.py", SLURM_PROCID=r, SLURM_LOCALID=r, **job))
            for r in "01"
        ]
        for task in tasks:
            assert (task.communicate(timeout=120)[1], task.returncode)[1] == 0
    assert sorted(notes("ranks")) == [[0, 2, "ddp"], [1, 2, "ddp"]]

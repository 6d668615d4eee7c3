"""Ranks that torchrun or SLURM started."""

import os
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hosts import two_hosts
from kit import assert_same, free_port, note, notes, run, started, wait_for, write
from resumable import Resumable, fit


def assert_as_if_uninterrupted():
    fit(expected := Resumable(), "ddp", "whole")
    for rank in range(2):
        assert_same(torch.load(f"rank{rank}.pt"), expected, tolerance=0)
    assert Path("run/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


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
        meeting = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
        meeting.append(f"--rdzv-endpoint={hosts[0].address}:{free_port()}")
        agents = []
        for node, host in enumerate(hosts):
            own = [f"--local-addr={host.address}", f"--rdzv-conf=is_host={int(node == 0)}"]
            command = [*host.prefix, "torchrun", *meeting, *own, "script.py"]
            agents.append(stack.enter_context(started(*command, INSTEP_SHARED_MEMORY="0")))
        for agent in agents:
            _, err = agent.communicate(timeout=200)
            assert agent.returncode == 0, err[-5000:]
    assert sorted(notes("starts")) == [[0, 0, 2], [0, 1, 2], [8, 0, 2], [8, 1, 2]]
    assert_as_if_uninterrupted()


def test_under_torchrun_every_strategy_joins_the_cli_has_one_folder_and_a_hang_is_explained():
    script = """
        import sys, time, torch, instep.cli
        from kit import *

        torch.manual_seed(0)
        for strategy in ["ddp", "model_parallel_ddp", "fsdp", "fsdp_blocks"]:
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


FORKED = """
    import os, sys
    from kit import *
    import torch._dynamo

    def in_ranks(places, function):
        '''Forking saves each rank its imports. Returns their exit codes.'''
        children = []
        for place in places:
            if not (pid := os.fork()):
                os.environ.update({name: str(value) for name, value in place.items()})
                sys.exit(function())
            children.append(pid)
        return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
"""


def test_both_ends_of_a_cut_wire_say_so_and_a_restart_resumes_exactly():
    script = """
        import socket
        from resumable import *

        class Cut(Resumable):
            def on_after_backward(self):
                if self.global_step == 11 and not notes("cut"):
                    note("ready", 1)
                    wait_for(lambda: notes("cut"))

        def rank():
            own = fit(model := Cut(), "ddp", "run", devices="auto", ckpt_path="last", hang_timeout=3)
            torch.save(model.state_dict(), f"rank{own.global_rank}.pt")

        place = {"RANK": sys.argv[1], "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "node01"}
        note("ended", in_ranks([place | {"MASTER_PORT": 29500}], rank))
        wait_for(lambda: notes("mended"))
        assert in_ranks([place | {"MASTER_PORT": 29501}], rank) == [0]
    """
    write("script.py", textwrap.dedent(FORKED) + textwrap.dedent(script))
    with two_hosts() as hosts, ExitStack() as stack:
        if hosts[0].namespace is None:
            pytest.skip("There is no wire to cut without network namespaces, which need root and iproute2.")
        nodes = [
            stack.enter_context(started(*own.prefix, sys.executable, "script.py", rank, INSTEP_SHARED_MEMORY="0"))
            for rank, own in enumerate(hosts)
        ]
        wait_for(lambda: len(notes("ready")) == 2)
        hosts[1].plug("down")
        note("cut", 1)
        wait_for(lambda: len(notes("ended")) == 2, seconds=60)
        hosts[1].plug("up")
        note("mended", 1)
        errors = [own.communicate(timeout=120)[1] for own in nodes]
    assert [own.returncode for own in nodes] == [0, 0], errors
    assert all(code for (code,) in notes("ended"))
    for err, other in zip(errors, (1, 0), strict=True):
        assert f"At fault: rank {other} (on node0{other + 1}) cannot be reached" in err, err
        assert "the network between here and there" in err
        assert "The stacks that can be seen are in" in err
    assert {"hang.txt", "hang-rank1.txt"} <= set(os.listdir("run"))
    assert_as_if_uninterrupted()


def test_slurms_tasks_are_joined_with_few_sockets_and_one_that_fails_does_not_wait():
    script = """
        import torch.distributed as dist

        def step(number, tasks):
            job = {"SLURM_JOB_NAME": "interactive", "SLURM_NTASKS": 64, "SLURM_NODELIST": "elsewhere[1-9],localhost"}
            own = {"SLURM_STEP_ID": number, "SLURM_STEP_NUM_TASKS": sum(tasks), "SLURM_STEP_NODELIST": "localhost"}
            own |= {"SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks)), "MASTER_PORT": free_port()}
            places = [(node, local) for node, count in enumerate(tasks) for local in range(count)]
            names = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
            return [job | own | dict(zip(names, (rank, *place))) for rank, place in enumerate(places)]

        class Counting(Regression):
            def on_train_end(self):
                sockets = len(psutil.Process().net_connections())
                timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()
                own = self.trainer
                note("ranks", [own.global_rank, own.world_size, own.num_nodes, own.strategy.name, sockets, timeout])

        def train():
            torch.manual_seed(0)
            assert_matches_plain(Counting(), trainer("auto", devices="auto"), loader(45, 20))

        class Failing(Regression):
            def loss(self, batch):
                if self.global_rank:
                    dist.all_reduce(torch.ones(1), async_op=True)
                    raise KeyError("my own mistake")
                with self.trainer.strategy.world.heartbeat.waiting:  # as under NCCL, which does not notice
                    time.sleep(600)

        def fail():
            torch.manual_seed(0)
            trainer("ddp", devices="auto", hang_timeout=3).fit(Failing(), loader())

        assert in_ranks(step(0, [10, 8]), train) == [0] * 18
        assert in_ranks(step(1, [1, 1]), fail) == [1, 1]
    """
    _, err = run(sys.executable, write("script.py", textwrap.dedent(FORKED) + textwrap.dedent(script)))
    ranks = sorted(notes("ranks"))
    assert [own[:4] for own in ranks] == [[rank, 18, 2, "ddp"] for rank in range(18)]
    assert max(own[4] for own in ranks[1:]) < 2 * 17  # two full meshes would take more. Rank 0 also serves the store.
    assert {own[5] for own in ranks} == {2 * 3600}
    assert "KeyError: 'my own mistake'" in err
    assert "At fault: rank 1 has ended" in err


def test_a_rank_that_is_busy_or_gone_between_two_calls():
    script = """
        def calls(between):
            torch.manual_seed(0)
            own, model = trainer("ddp", devices="auto", phase_timeout=20), Regression()
            own.fit(model, loader())
            own.phase_timeout = 20 if between is None else 3
            if own.global_rank == 1 and between == "gone":
                return
            if own.global_rank == 1 and between == "busy":
                with own.unwatched():
                    time.sleep(6)
            if between is None and own.global_rank == 0:
                os._exit(0)
            time.sleep(between is None)
            try:
                own.validate(model, loader())
            except Exception as error:
                note("errors", [type(error).__name__, str(error), *getattr(error, "__notes__", ())])

        for between in ("busy", "gone", None):
            where = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
            ranks = [where | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]
            assert in_ranks(ranks, lambda: calls(between)) == [0, 0]
    """
    run(sys.executable, write("script.py", textwrap.dedent(FORKED) + textwrap.dedent(script)))
    gone, first_gone = sorted(notes("errors"), reverse=True)
    assert gone[0] == "HangError"
    assert "At fault: rank 1 did not begin this call, or cannot be reached" in gone[1]
    assert "has lost its connection to another rank" in first_gone[2]


def test_a_rank_whose_peers_never_start_says_so_and_blames_no_one():
    script = """
        where = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
        (status,) = in_ranks([where], lambda: trainer("ddp", phase_timeout=3).fit(Regression(), loader()))
        assert status
    """
    _, err = run(sys.executable, write("script.py", textwrap.dedent(FORKED) + textwrap.dedent(script)))
    assert "The ranks have not all connected" in err
    assert "At fault" not in err


def test_under_torchrun_no_shard_outlives_the_run():
    write(
        "script.py",
        """
        import copy, torch
        from kit import Regression, assert_same, loader, plain, trainer

        class Keeping(Regression):
            def on_train_end(self):
                self.best = copy.deepcopy(self.state_dict())
                self.kept = (self.net[0].weight,)

        torch.manual_seed(0)
        expected = plain(model := Keeping(), loader())
        trainer("fsdp").fit(model, loader())
        model.load_state_dict(model.best)
        assert_same(model, expected)
        assert model.kept[0] is model.net[0].weight
        """,
    )
    run("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "script.py")

"""What `srun` tells a task about its step. The job's own variables describe the whole allocation, and are not read."""

import os
import re
from dataclasses import dataclass

from instep.strategies.errors import ConfigError


@dataclass(frozen=True)
class Step:
    """A task's place in its step."""

    rank: int
    local_rank: int
    node_rank: int
    tasks: list[int]
    """The number of tasks on each node."""
    address: tuple[str, int]
    """The host and port of the tasks' rendezvous."""


def current_step() -> Step | None:
    """This task's place in its `srun` step.

    None in a batch script, in the only task of a step, and in an interactive shell. Those start their own ranks.
    """
    env = os.environ
    if "SLURM_STEP_ID" not in env or _in_a_shell():
        return None
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
    if size == 1:
        return None
    tasks = _expanded(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if sum(tasks) != size:
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        tasks = [-(-(size - node) // nodes) for node in range(nodes)]
    host = env.get("MASTER_ADDR") or _first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
    if not host:
        raise ConfigError("srun has not said which nodes this step has. Set MASTER_ADDR to the name of the first.")
    # Steps of one job may run side by side. This range lies below the ports that Linux hands out by itself.
    port = env.get("MASTER_PORT") or 15000 + (97 * int(env.get("SLURM_JOB_ID", 0)) + int(env["SLURM_STEP_ID"])) % 15000
    place = (int(env.get(f"SLURM_{name}", 0)) for name in ("PROCID", "LOCALID", "NODEID"))
    return Step(*place, tasks, (host, int(port)))  # type: ignore[call-arg,arg-type]


def _in_a_shell() -> bool:
    """Whether this process was started from an interactive `srun` shell.

    After `srun -n 8 --pty bash`, a command has the variables of 8 tasks, and is not one of them.
    A further `srun` from that shell passes on its SLURM_PTY_PORT, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _expanded(counts: str) -> list[int]:
    """From "8(x2),4" to [8, 8, 4]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """From "rack[2-3]-n[07,09],other" to "rack2-n07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]

"""A SLURM cluster of two nodes, each in a network namespace, with its files in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from hosts import two_hosts
from kit import run, started, wait_for

CONFIG = """\
ClusterName=test
SlurmctldHost=node01(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node01 NodeAddr=10.77.0.1 CPUs=64
NodeName=node02 NodeAddr=10.77.0.2 CPUs=64
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """Runs commands on the first node."""

    def __init__(self, prefix, config):
        self.prefix, self.environment = prefix, {"SLURM_CONF": str(config), "INSTEP_SHARED_MEMORY": "0"}

    def run(self, *command, **options):
        return run(*self.prefix, *command, **self.environment, **options)

    def says(self, *command):
        env = os.environ | self.environment
        return subprocess.run([*self.prefix, *command], env=env, capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def slurm():
    lacking = [own for own in ("munged", "slurmctld", "slurmd", "srun", "ip") if not shutil.which(own)]
    assert not lacking, f"{lacking} not found. On Debian: apt-get install slurm-wlm iproute2"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # its sockets need a short path
        folder.chmod(0o755)
        hosts = stack.enter_context(two_hosts(folder))
        assert hosts[0].namespace, "These tests need root, to make network namespaces."
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, and v2 would need systemd
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        cluster = Slurm(hosts[0].prefix, folder / "slurm.conf")
        daemons = [
            [*hosts[0].prefix, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files],
            [*hosts[0].prefix, "slurmctld", "-D"],
            *([*own.prefix, "slurmd", "-D"] for own in hosts),
        ]
        stack.callback(_end_all_in, hosts)
        for command in daemons:
            stack.enter_context(started("sh", "-c", 'exec "$@" >/dev/null 2>&1', "-", *command, **cluster.environment))
            wait_for((folder / "munge.socket").exists)
        stack.callback(lambda: print(*(own.read_text()[-3000:] for own in folder.glob("*.log")), sep="\n"))
        wait_for(lambda: cluster.says("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle")
        yield cluster


def _end_all_in(hosts):
    """A step's daemon leaves its parent, so it is found by its namespace."""
    for own in hosts:
        for pid in subprocess.run(["ip", "netns", "pids", own.namespace], capture_output=True).stdout.split():
            if psutil.pid_exists(int(pid)):
                os.kill(int(pid), 9)

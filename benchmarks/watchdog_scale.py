"""The watchdog's work in a large job, and how soon it names a stalled rank.

Each simulated machine is a process. In it, each rank is a thread that beats once a second, with the real watcher
in another thread. The watchers talk over loopback. Only ending a rank is replaced, by noting the report.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass

from instep.strategies.watchdog.clock import Limits
from instep.strategies.watchdog.heartbeat import Heartbeat, Phase, dump_stacks_on_request
from instep.strategies.watchdog.probe import Probe
from instep.strategies.watchdog.relay import Meeting, connect
from instep.strategies.watchdog.watcher import Watcher, WatchTarget

FILE_EVENTS = ("open", "os.listdir", "os.scandir", "os.rename", "os.mkdir", "os.remove", "glob.glob")


@dataclass
class Job:
    machines: int
    each: int
    folder: str
    limit: float
    stalls_at: float
    stalled: int

    def __post_init__(self):
        self.listeners = [socket.create_server(("127.0.0.1", 0), backlog=4096) for _ in range(self.machines)]


class InTurns(Probe):
    """The ranks of a simulated machine are one process, with one file for their stacks."""

    turn = threading.Lock()

    def examine(self):
        with self.turn:
            return super().examine()


class Simulated(Watcher):
    verdict = None

    def pause(self, seconds):
        time.sleep(seconds * (self.verdict is None))
        return self.verdict is None

    def end(self, verdict):
        self.verdict, self.ended = verdict, time.time()


def stuck_in_the_forward():
    time.sleep(3600)


def rank(job, number, heartbeat):
    while time.time() < job.stalls_at:
        heartbeat.enter(Phase.FORWARD)
        time.sleep(min(1, max(job.stalls_at - time.time(), 0)))
    if number == job.stalled:
        stuck_in_the_forward()
    heartbeat.enter(Phase.BACKWARD)
    with heartbeat.waiting:
        threading.Event().wait()


def machine(job, number, results):
    stacks, watchers, files = dump_stacks_on_request(), [], []
    for local in range(job.each):
        own, heartbeat = number * job.each + local, Heartbeat()
        files.append(tempfile.TemporaryFile())  # noqa: SIM115
        heartbeat.share(files[-1].fileno())
        (thread := threading.Thread(target=rank, args=[job, own, heartbeat], daemon=True)).start()
        above = number if local else 0
        listener = None if local else job.listeners[number].fileno()
        connection = connect(job.listeners[above].getsockname(), "token", own) if own else None
        meeting = Meeting("token", listener, connection, above * job.each, f"machine-{above}")
        target = WatchTarget(job.folder, own, job.machines * job.each, meeting, thread=thread.native_id)
        watchers.append(
            Simulated(InTurns(own, files[-1].fileno(), stacks, os.getpid()), Limits(job.limit, 3600), target)
        )
        watchers[-1].host = f"machine-{number}"
    touched, began = Counter(), time.time()
    sys.addaudithook(lambda event, args: event in FILE_EVENTS and touched.update([str(args[0]).startswith("/proc/")]))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    threads = [threading.Thread(target=own.run, daemon=True) for own in watchers]
    for thread in threads:
        thread.start()
    time.sleep(max(job.stalls_at + job.limit / 2 - time.time(), 0))
    rates = {in_proc: (count - (not in_proc)) / (time.time() - began) for in_proc, count in touched.items()}
    busy = time.clock_gettime(time.pthread_getcpuclockid(threads[0].ident)) / (time.time() - began)
    for thread in threads:
        thread.join()
    results.put((number, rates, busy, [own.ended for own in watchers], {own.verdict for own in watchers}))
    time.sleep(3600)  # a watcher that left would count as a rank that has ended


def simulate(machines, each, limit, healthy_seconds):
    """What came of a job in which one rank stalls."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(machines, each, folder, limit, time.time() + healthy_seconds, stalled=machines * each * 2 // 3)
        results = context.Queue()
        processes = [context.Process(target=machine, args=[job, own, results]) for own in range(machines)]
        try:
            for process in processes:
                process.start()
            found = sorted((results.get(timeout=healthy_seconds + limit + 120) for _ in processes), key=lambda r: r[0])
        finally:
            for process in processes:
                process.kill()
                process.join()
    (verdict,) = set().union(*(own[4] for own in found))
    return {
        "stalled": job.stalled,
        "verdict": verdict,
        "in /proc": sum(own[1].get(True, 0) for own in found),
        "elsewhere": sum(own[1].get(False, 0) for own in found),
        "first's load": found[0][2],
        "named": found[0][3][0] - job.stalls_at - limit,
        "all told": max(max(own[3]) for own in found) - job.stalls_at - limit,
    }


def main():
    columns = ["Files opened a second: shared", "In `/proc`", "Rank 0's watcher, of a core", "Named", "All ranks told"]
    print("| Ranks | Machines | " + " | ".join(columns) + " |\n" + "|---" * 7 + "|")
    for machines in (1, 8, 128):
        found = simulate(machines, each=8, limit=10, healthy_seconds=15)
        assert f"At fault: rank {found['stalled']} " in found["verdict"]
        cells = [f"{found['elsewhere']:.0f}", f"{found['in /proc']:,.0f}", f"""{found["first's load"]:.1%}"""]
        cells += [f"{found[name]:.1f} s" for name in ("named", "all told")]
        print(f"| {8 * machines:,} | {machines} | " + " | ".join(cells) + " |")
    print(f"\n{found['verdict']}")


if __name__ == "__main__":
    main()

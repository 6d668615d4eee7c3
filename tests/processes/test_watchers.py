"""The watchers of a job on several machines."""

import json
import os
import socket
import sys
import threading
import time

import pytest
from kit import TESTS, run, wait_for

from instep.strategies.watchdog import clock, relay, report
from instep.strategies.watchdog.heartbeat import Phase
from instep.strategies.watchdog.probe import Contact, Probe, RankStatus
from instep.strategies.watchdog.relay import Meeting, Order, Relay, connect
from instep.strategies.watchdog.watcher import Watcher, WatchTarget


def test_one_stalled_rank_of_many_is_named_to_all_without_a_shared_file():
    script = "import json, watchdog_scale as w; print(json.dumps(w.simulate(4, each=8, limit=2, healthy_seconds=3)))"
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(TESTS.parent / "benchmarks")])
    found = json.loads(run(sys.executable, "-c", script, PYTHONPATH=path)[0])
    lines = found["verdict"].splitlines()
    assert lines[1].startswith("At fault: rank 21 (on machine-2) is behind, in the forward pass at step 0, at ")
    assert lines[1].endswith("in stuck_in_the_forward.")
    assert lines[2].startswith("Rank 0 (on machine-0) waits for it")
    assert lines[2].endswith("Likewise ranks 1-20, 22-31.")
    assert found["elsewhere"] == 0
    assert found["named"] > -0.5  # not before its time, though the job was healthy for longer than the limit


def ticked(monkeypatch, limits, looks):
    """The clock after one look a second."""
    now = [0.0]
    monkeypatch.setattr(clock.time, "monotonic", lambda: now[0])
    stall = clock.StallClock(limits, ranks=2)
    for seen in looks:
        now[0] += 1
        stall.tick(seen)
    monkeypatch.undo()
    return stall


def test_a_rank_that_drops_out_of_sight_and_comes_back_is_no_progress(monkeypatch):
    both = [RankStatus(0, 5, Phase.BACKWARD, waiting=True), RankStatus(1, 9, Phase.FORWARD)]
    assert ticked(monkeypatch, clock.Limits(600, 1800), [both[: 1 + bool(s % 300)] for s in range(1, 700)]).expired


def test_unwatched_work_counts_only_while_its_rank_can_be_heard(monkeypatch):
    def looks(contact, seconds):
        waiting = RankStatus(0, 5, Phase.BACKWARD, waiting=True)
        return [[waiting, RankStatus(1, 9, Phase.FORWARD, unwatched=True, contact=contact)]] * seconds

    assert not ticked(monkeypatch, clock.Limits(10, 30), looks(Contact.HEARD, 99)).expired
    assert not ticked(monkeypatch, clock.Limits(10, 30), looks(Contact.SILENT, 20)).expired
    assert ticked(monkeypatch, clock.Limits(10, 30), looks(Contact.SILENT, 40)).expired


def test_a_rank_in_a_long_hook_is_given_up_only_after_a_long_silence(monkeypatch):
    def looks(contact, seconds):
        waiting = RankStatus(0, 5, Phase.BACKWARD, waiting=True)
        return [[waiting, RankStatus(1, 9, Phase.HOOKS, contact=contact)]] * seconds

    assert not ticked(monkeypatch, clock.Limits(10, 99), looks(Contact.HEARD, 50) + looks(Contact.SILENT, 5)).expired
    assert ticked(monkeypatch, clock.Limits(10, 99), looks(Contact.SILENT, 12)).expired


def test_a_file_system_that_hangs_does_not_hold_the_report_back(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(report, "_write", lambda *_: released.wait(60))
    monkeypatch.setattr(report, "_SECONDS_TO_WRITE", 0.1)
    seen = [RankStatus(0, 1, Phase.FORWARD, stack='File "mine.py", line 3 in step')]
    text = report.diagnose(seen, clock.StallClock(clock.Limits(1, 1), 1), ".", accelerated=False)
    released.set()
    assert text.endswith('Rank 0\nFile "mine.py", line 3 in step')


def test_a_watcher_heeds_only_its_own_job_and_notices_one_that_ends():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    first = Relay(Meeting("ours", listener.detach()))
    ours, another = (Relay(Meeting(token, None, connect(address, token, 1))) for token in ("ours", "another job's"))
    with socket.create_connection(address) as scanner:
        scanner.sendall(b"GET / HTTP/1.0\r\n\r\n")
        for _ in range(10):
            ours.tell_parent([RankStatus(1, beat=4)])
            another.tell_parent([RankStatus(2, beat=4)])
            time.sleep(0.02)
            first.hear_children()
    assert first.hear_children() == [RankStatus(1, beat=4)]
    del ours
    wait_for(lambda: first.hear_children()[0].contact == Contact.ENDED, seconds=5)


def test_both_ends_name_the_others_machine_if_contact_is_lost_before_a_watcher_has_spoken(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    child = Relay(Meeting("ours", None, connect(listener.getsockname(), "ours", 1), 0, "node01"))
    parent = Relay(Meeting("ours", listener.detach()))
    wait_for(parent.hear_children, seconds=5)
    monkeypatch.setattr(relay, "SILENCE", 0)
    assert child.hear_parent() is None
    lost = [(own.rank, own.host, own.contact) for own in child.lost_parent() + parent.hear_children()]
    assert lost == [(0, "node01", Contact.SILENT), (1, socket.gethostname(), Contact.SILENT)]


@pytest.mark.parametrize("is_first_of_machine", [True, False])
def test_each_machine_is_told_who_is_at_fault_once_even_if_all_have_one_name(is_first_of_machine, capfd):
    class UntilEnded(Watcher):
        verdict = None

        def pause(self, seconds):
            parent.hear_children()
            parent.tell_children(Order(verdict="No progress.\nAt fault: rank 1.\nAdvice."))
            return self.verdict is None

        def end(self, verdict):
            self.verdict = verdict

    listener = socket.create_server(("127.0.0.1", 0))
    connection = connect(listener.getsockname(), "ours", 1)
    parent = Relay(Meeting("ours", listener.detach()))
    own = socket.create_server(("127.0.0.1", 0)).detach() if is_first_of_machine else None
    target = WatchTarget(".", 1, 2, Meeting("ours", own, connection, 0, socket.gethostname()))
    UntilEnded(Probe(1, board=-1, stacks=-1), clock.Limits(None, None), target).run()
    assert capfd.readouterr().err == "instep: No progress.\nAt fault: rank 1.\n" * is_first_of_machine


def test_torchs_own_limit_is_finite_and_comes_after_the_watchdogs():
    def hours(step, phase, on_a_cluster=True):
        return clock.Limits(step, phase).collective_timeout(on_a_cluster).total_seconds() / 3600

    assert (hours(600, 1800), hours(600, 1800, False), hours(7200, 1800), hours(None, 1800)) == (2, 24, 8, 480)

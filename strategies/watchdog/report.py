"""From the ranks' last status to a message that says who is stuck, where, and what to try."""

import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from . import heartbeat
from .clock import StallClock
from .heartbeat import Phase
from .probe import Contact, RankStatus

_FRAME = re.compile(r'File "(.+?)", line (\d+) in (\S+)')
_OURS = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_AT_FAULT, _LIKEWISE = "At fault: ", " Likewise {}."
_LOST: dict[int, str] = {
    Contact.SILENT: "cannot be reached, and was last seen in",
    Contact.ENDED: "has ended, and was last seen in",
}
_MOST_LINES = 8
_SECONDS_TO_WRITE = 3.0


def in_debugger(seen: Sequence[RankStatus]) -> bool:
    """Whether a debugger holds any of the ranks that were `seen`. A file's name alone is no sign of that."""
    return any(
        (file == f"{_STANDARD_LIBRARY}bdb.py" and function == "trace_dispatch")
        or (file == f"{_STANDARD_LIBRARY}pdb.py" and function == "interaction")
        or ("pydevd" in file and function.endswith("do_wait_suspend"))
        for rank in seen
        for file, _, function in _FRAME.findall(rank.stack or "")
    )


def notice(seen: Sequence[RankStatus], clock: StallClock) -> str:
    """The early warning of a stall, from the ranks that were `seen` and the `clock`."""
    seen = _with_hosts(_with_hidden_waits(seen))
    behind = "; ".join(_lines(_at_fault(seen), _doing, " (and likewise {})"))
    behind = f"{_ranks(seen)} still cannot reach all the others" if _is_connecting(seen, clock) else behind
    ending = "ends" if clock.limits.fatal else "is diagnosed"
    return (
        f"instep: no progress for {clock.quiet:.0f} s: {behind}. "
        f"The run {ending} after {clock.limit_name}={clock.limit:g} s."
    )


def diagnose(seen: Sequence[RankStatus], clock: StallClock, folder: str, accelerated: bool) -> str:
    """The report of a hang. Also writes it, with every rank's stack, to a file in `folder`."""
    seen = _with_hosts(_with_hidden_waits(seen))
    at_fault = _at_fault(seen)
    others = {rank.rank for rank in seen} - {rank.rank for rank in at_fault}
    lines = [f"No progress for {clock.quiet:.0f} s ({clock.limit_name}={clock.limit:g})."]
    if _is_connecting(seen, clock):
        lines += _lines(at_fault, lambda rank: f"Rank {_name(rank)} waits for the others{_place(rank)}.", _LIKEWISE)
    else:
        lines += _lines(at_fault, lambda rank: f"{_AT_FAULT}{_doing(rank)}{_place(rank)}.", _LIKEWISE)
    lines += _lines([rank for rank in seen if rank.rank in others], _bystander, _LIKEWISE)
    if len(seen) < clock.ranks:
        lines.append(f"{clock.ranks - len(seen)} rank(s) cannot be seen from here: read their own output too.")
    lines.append(_advice(at_fault[0], seen, clock, accelerated))
    first = next(rank.rank for rank in seen if rank.contact == Contact.HEARD)
    path = Path(folder, "hang.txt" if first == 0 else f"hang-rank{first}.txt")
    stacks = [
        f"\n\n{_ranks(alike).capitalize()}\n{stack or 'gave no stack'}"
        for stack, alike in _grouped(seen, lambda rank: rank.stack or "").items()
    ]
    if within_seconds(_write, path, "\n".join(lines) + "".join(stacks)):
        has_all = sum(rank.contact == Contact.HEARD for rank in seen) == clock.ranks
        whose = "Every rank's stack is" if has_all else "The stacks that can be seen are"
        return "\n".join([*lines, f"{whose} in {path}"])
    return "\n".join([*lines, "".join(stacks[:_MOST_LINES])])


def headline(diagnosis: str) -> str:
    """The lines of a `diagnosis` that say who is at fault."""
    first, *rest = diagnosis.splitlines()
    return "\n".join([first, *(line for line in rest if line.startswith(_AT_FAULT))])


def within_seconds(write: Callable[..., object], *arguments: object) -> bool:
    """Call `write` with `arguments`. False if it fails, or takes long: a file system that hangs must not stop us."""
    done = threading.Event()

    def run() -> None:
        with suppress(OSError):
            write(*arguments)
            done.set()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(_SECONDS_TO_WRITE)
    return done.is_set()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", "backslashreplace")


def _grouped(seen: Sequence[RankStatus], key: Callable[[RankStatus], str]) -> dict[str, list[RankStatus]]:
    groups: dict[str, list[RankStatus]] = {}
    for rank in seen:
        groups.setdefault(key(rank), []).append(rank)
    return groups


def _lines(seen: Sequence[RankStatus], describe: Callable[[RankStatus], str], likewise: str) -> list[str]:
    """A line for each rank. With many ranks, those with the same description share a line."""
    if len(seen) <= _MOST_LINES:
        return list(map(describe, seen))
    groups = list(_grouped(seen, lambda rank: describe(replace(rank, rank=0, host=""))).values())
    lines = [describe(first) + (likewise.format(_ranks(rest)) if rest else "") for first, *rest in groups[:_MOST_LINES]]
    left = [rank for group in groups[_MOST_LINES:] for rank in group]
    return lines + [f"{len(left)} more rank(s) are elsewhere."] * bool(left)


def _ranks(seen: Sequence[RankStatus]) -> str:
    """The ranks as text, such as "ranks 0-4, 6"."""
    runs = [[rank.rank for _, rank in run] for _, run in groupby(enumerate(seen), lambda pair: pair[1].rank - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(seen) > 1)} {spans}"


def _with_hosts(seen: Sequence[RankStatus]) -> Sequence[RankStatus]:
    """`seen`, with the host names blanked unless they differ."""
    return seen if len({rank.host for rank in seen}) > 1 else [replace(rank, host="") for rank in seen]


def _name(rank: RankStatus) -> str:
    return f"{rank.rank} (on {rank.host})" if rank.host else str(rank.rank)


def _bystander(rank: RankStatus) -> str:
    state = "waits for it in a collective of" if _waits(rank) else "is in"
    state = state if rank.contact == Contact.HEARD else "was last seen in"
    return f"Rank {_name(rank)} {state} {heartbeat.PHASE_NAMES[rank.phase]}, step {rank.step}{_place(rank)}."


def _with_hidden_waits(seen: Sequence[RankStatus]) -> list[RankStatus]:
    """Mark as waiting each rank that has queued more collectives than a busy rank, wherever its host code is."""
    fewest = min((rank.sent for rank in seen if not _waits(rank)), default=math.inf)
    return [replace(rank, waiting=True) if rank.sent > fewest else rank for rank in seen]


def _own_collective(rank: RankStatus) -> bool:
    frames = _FRAME.findall(rank.stack or "")
    in_fsdp = any("/torch/distributed/fsdp/" in file for file, _, _ in frames)
    return not rank.waiting and bool(frames) and "/torch/distributed/" in frames[0][0] and not in_fsdp


def _waits(rank: RankStatus) -> bool:
    frames = _FRAME.findall(rank.stack or "")
    return rank.waiting or (bool(frames) and "/torch/distributed/" in frames[0][0])


def _is_connecting(seen: Sequence[RankStatus], clock: StallClock) -> bool:
    """Whether the ranks that were `seen` only wait for others to start, so that none of them is to blame."""
    return len(seen) < clock.ranks and all(
        _waits(rank) and rank.phase == Phase.STARTUP and rank.contact == Contact.HEARD for rank in seen
    )


def _at_fault(seen: Sequence[RankStatus]) -> list[RankStatus]:
    places = Counter((rank.step, rank.phase) for rank in seen)
    for contact in (Contact.ENDED, Contact.SILENT):
        if lost := [rank for rank in seen if rank.contact == contact]:
            return lost
    suspects = (
        [rank for rank in seen if rank.stopped]
        or [rank for rank in seen if not _waits(rank)]
        or [rank for rank in seen if _own_collective(rank)]
        or [rank for rank in seen if len(places) > 1 and rank.phase >= Phase.HOOKS]
        or list(seen)
    )
    earliest = min(rank.step for rank in suspects)
    return [rank for rank in suspects if rank.step == earliest]


def _doing(rank: RankStatus) -> str:
    state = "was stopped by a signal in" if rank.stopped else "is behind, in"
    state = "waits for its device in" if rank.on_device and not rank.stopped else state
    state = _LOST.get(rank.contact, state)
    return f"rank {_name(rank)} {state} {heartbeat.PHASE_NAMES[rank.phase]} at step {rank.step}"


def _place(rank: RankStatus) -> str:
    """The innermost line of the user's own code. A worker's or replica's stack comes before its parent's."""
    own, *helpers = re.split(r"^(?=Loader worker|Thread )", rank.stack or "", flags=re.MULTILINE)
    for stack in (*helpers, own):
        in_worker = stack.startswith("Loader worker")
        for file, line, function in _FRAME.findall(stack):
            if in_worker and function == "_worker_loop":
                break  # an idle worker, whose stack goes on into the script that forked it
            if _is_users(file):
                return f", at {file}:{line} in {function}" + " (in a loader worker)" * in_worker
    frames = _FRAME.findall(own)
    return ", at {}:{} in {}".format(*frames[0]) if frames else ""


def _is_users(file: str) -> bool:
    if file.startswith(_OURS):
        return file.startswith(f"{_OURS}examples/")
    return not (file.startswith(("<frozen", "<string>", _STANDARD_LIBRARY)) or _INSTALLED.search(file))


def _advice(at_fault: RankStatus, seen: Sequence[RankStatus], clock: StallClock, accelerated: bool) -> str:
    if at_fault.contact == Contact.ENDED:
        return "It has failed or was killed: read its own output, and look for running out of memory in `dmesg`."
    if at_fault.contact == Contact.SILENT:
        return (
            "Its machine, or the network between here and there, is down or frozen. A restart with ckpt_path='last' "
            "goes on from the newest checkpoint."
        )
    if at_fault.stopped:
        return "Find out what sent it SIGSTOP: a debugger, job control or the scheduler."
    if _waits(at_fault) and accelerated and at_fault.step == 0 and not _own_collective(at_fault):
        return (
            "The first collective between the devices never finished. That points to the machine, such as an "
            "IOMMU or ACS breaking peer-to-peer copies, and not to your code. Run `instep doctor`."
        )
    if at_fault.on_device and len({rank.sent for rank in seen}) == 1:
        return (
            "Work on the device never finished, though every rank has sent the same collectives. That points to a "
            "link between the devices, the driver or a kernel. Run `instep doctor`, and look at dmesg."
        )
    if _waits(at_fault) and len(seen) == clock.ranks > 1:
        return (
            "Every rank waits in a collective, so their calls do not match. Make each collective (barrier, "
            "all_reduce, save_checkpoint, a metric's compute) on every rank, in the same order."
        )
    if _is_connecting(seen, clock):
        return (
            "The ranks have not all connected. Check that each was started and reaches the first machine, and name "
            "the network to use in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. If an earlier call of this job worked, "
            "a machine or the network has gone down since."
        )
    slow = f"If this is slow and not stuck, raise {clock.limit_name} or wrap it in `with trainer.unwatched():`."
    if at_fault.phase == Phase.DATA:
        return f"Look for a read that blocks, or a lock held across a fork; num_workers=0 narrows it down. {slow}"
    return slow

"""Running the probes, with a time limit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from instep.strategies import system

PROBE = (sys.executable, "-P", "-m", f"{__package__}.probe")
_START_SECONDS = 120.0  # importing torch from a cold disk


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1] if line.startswith("{")]


def run_probes(
    tasks: Sequence[Sequence[str]], timeout: float, probe: Sequence[str] = PROBE, environment: Mapping[str, str] = {}
) -> list[dict[str, Any]]:
    """Run the tasks side by side. Returns each test's result: its "outcome" is ok, wrong, stalled or failed."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        logs = [(folder / f"{number}.out", folder / f"{number}.err") for number in range(len(tasks))]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": system.LOOPBACK, **environment}
        children = []
        for task, paths in zip(tasks, logs, strict=True):
            out, err = (stack.enter_context(open(path, "w")) for path in paths)
            command = [*probe, *(word.replace("{store}", str(folder / "store")) for word in task)]
            children.append(
                subprocess.Popen(command, stdout=out, stderr=err, env={"NCCL_SOCKET_IFNAME": "lo"} | variables)
            )
            stack.callback(_end, children[-1])
        said, deadline = 0, time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and any(child.poll() is None for child in children):
            if any(child.poll() for child in children):
                break
            time.sleep(0.05)
            if (now := sum(len(_lines(out)) for out, _ in logs)) > said:
                said, deadline = now, time.monotonic() + timeout
        errors = [err.read_text().strip() for child, (_, err) in zip(children, logs, strict=True) if child.poll()]
        return _results([_lines(out) for out, _ in logs], errors)


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never end
        child.wait(5)


def _results(reports: list[list[dict[str, Any]]], errors: list[str]) -> list[dict[str, Any]]:
    lines = [line for report in reports for line in report]
    unfinished = {"outcome": "failed", "error": errors[0].rpartition("\n")[2]} if errors else {"outcome": "stalled"}
    results = [
        {"test": "choosing devices", "outcome": "refused", "error": own["refused"]} for own in lines if "refused" in own
    ]
    for test in () if results else dict.fromkeys(line["begin"] for line in lines if "begin" in line):
        ends = [line for line in lines if line.get("end") == test]
        if len(ends) < len(reports):
            results.append({"test": test} | unfinished)
        else:
            details = {key: value for key, value in ends[0].items() if key not in ("end", "right")}
            results.append({"test": test, "outcome": "ok" if all(end["right"] for end in ends) else "wrong"} | details)
    return results or [{"test": "starting a process"} | unfinished]

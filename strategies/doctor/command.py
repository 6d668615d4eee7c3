"""The doctor's examination, verdict and output."""

import argparse
import json
import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from instep.strategies.errors import ConfigError

from .checks import WARN, Finding, Machine
from .live import PROBE, run_probes


def examine(
    accelerator: str = "auto",
    devices: str = "auto",
    timeout: float = 30.0,
    probe: Sequence[str] = PROBE,
    machine: Callable[[int], Machine] = Machine,
) -> dict[str, Any]:
    """Run all checks and live tests on the chosen devices. Returns the report."""
    found = run_probes([["inventory", accelerator, devices]], max(timeout, 30), probe)[0]
    if found["outcome"] == "refused":
        raise ConfigError(found["error"])
    chosen = found.get("devices", [])
    host = machine(len({name for name in chosen if name != "cpu"}))
    host.chosen = {int(name.partition(":")[2] or 0) for name in chosen if name != "cpu"}
    findings, listed = host.findings(), ",".join(chosen)
    ranks = [["reduce", listed, str(rank), "{store}"] for rank in range(len(chosen))]
    tests = [found] if not chosen else run_probes([["copies", listed]], timeout, probe) if host.gpus else []
    reduced = run_probes(ranks, timeout, probe) if chosen else []
    retried = [] if _passed(reduced) else run_probes(ranks, timeout, probe, {"NCCL_P2P_DISABLE": "1"})
    tests += reduced + [result | {"test": f"{result['test']}, peer to peer off"} for result in retried]
    verdict, remedies = _verdict(tests, bool(retried) and _passed(retried), findings)
    packages = {"instep": sys.modules["instep"].__version__} | {
        own: version(own) for own in ("lightning", "hydra-core")
    }
    return {
        "versions": {"Python": platform.python_version(), **packages, **found.get("versions", {})},
        "devices": [
            f"{device} ({name})" if name != device else device
            for device, name in zip(chosen, found.get("names", ()), strict=True)
        ],
        "topology": host.run("nvidia-smi", "topo", "-m") if host.gpus else None,
        "checks": [asdict(finding) for finding in findings],
        "tests": tests,
        "ready": _passed(tests),
        "verdict": verdict,
        "remedies": remedies,
    }


def _passed(tests: Sequence[dict[str, Any]]) -> bool:
    return all(test["outcome"] == "ok" for test in tests)


def _verdict(tests: list[dict[str, Any]], works_without_p2p: bool, findings: list[Finding]) -> tuple[str, list[str]]:
    if _passed(tests):
        return "This machine can run a distributed job.", []
    first = next(test for test in tests if test["outcome"] != "ok")
    what = {"stalled": "stalled", "wrong": "gave wrong values"}.get(first["outcome"], f"failed: {first.get('error')}")
    remedies = [f"{finding.check}: {finding.remedy}" for finding in findings if finding.status == WARN]
    if works_without_p2p:
        now = "For now, set NCCL_P2P_DISABLE=1, at a cost in speed, and avoid dp and model_parallel_ddp."
        return f"Peer-to-peer transfers are broken: the {first['test']} {what}, and works without them.", [
            now,
            *remedies,
        ]
    otherwise = (
        "Run this again with NCCL_DEBUG=INFO and fewer --devices, and check the driver with nvidia-smi and dmesg."
    )
    return f"This machine cannot run a distributed job: the {first['test']} {what}.", remedies or [otherwise]


def render(report: dict[str, Any]) -> str:
    """The `report` as text."""
    lines = [", ".join(f"{name} {number}" for name, number in report["versions"].items() if number)]
    lines += [f"devices: {', '.join(report['devices']) or 'unknown'}", *(report["topology"] or "").splitlines(), ""]
    for check in report["checks"]:
        lines.append(f"{check['status']:<8} {check['check']}: {check['detail']}")
        lines += [f"{'':<8} {check['remedy']}"] * bool(check["remedy"])
    for test in report["tests"]:
        took = f", {test['milliseconds']} ms" if "milliseconds" in test else ""
        lines.append(f"{test['outcome']:<8} {test['test']}{took}")
    return "\n".join([*lines, "", report["verdict"], *(f"- {remedy}" for remedy in report["remedies"])])


def main(arguments: Sequence[str]) -> int:
    """`instep doctor` with these `arguments`. Returns the exit status."""
    parser = argparse.ArgumentParser("instep doctor", description="Can this machine run a distributed job?")
    parser.add_argument("--accelerator", default="auto", help="as the Trainer's argument")
    parser.add_argument("--devices", default="auto", help="a count, or a list such as 1,5")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds after which a test counts as stalled")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    report = examine(options.accelerator, options.devices, options.timeout)
    print(json.dumps(report, indent=2) if options.json else render(report))
    return 0 if report["ready"] else 1

"""The races of steps.py on the GPUs of this machine, within a time limit. It ends with a table."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import steps

DEVICES = Path(__file__).parents[1] / "tests" / "devices"
SECONDS = 420
ENDING_SECONDS = 30


def plan(kind, count):
    """The ranks, precision and workloads of each launch, the most telling first."""
    if kind == "sim":
        return [(1, "32-true", ["mlp"]), (1, "bf16-mixed", ["transformer"]), (2, "32-true", ["constrained"])]
    large, several = ["large-transformer", "large-cnn"], min(8, 1 << (count.bit_length() - 1))
    launches = [(1, "bf16-mixed", large), (1, "32-true", ["mlp", "augmented", "constrained"])]
    if several > 1:
        launches += [(several, "bf16-mixed", large), (several, "32-true", ["mlp", "constrained", "batchnorm"])]
    return [*launches, (1, "32-true", ["large-cnn"])]


def results(kind, ranks, precision, names, seconds):
    """By workload, each contender's times. Also what went wrong, if anything."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(DEVICES)]))
    variables = {"BENCH_DEVICE": kind, "BENCH_PRECISION": precision, "PYTHONPATH": path}
    command = steps.launch(ranks, [*names, "--json", "--rounds", "2" if kind == "sim" else "3"], **variables)
    with subprocess.Popen(**command, stdout=subprocess.PIPE, text=True) as process:
        try:
            out = process.communicate(timeout=seconds)[0]
            problem = f"failed with status {process.returncode}"
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes it on
            try:
                out = process.communicate(timeout=ENDING_SECONDS + 5)[0]
            finally:
                process.kill()
            problem = "out of time"
    return dict(json.loads(line.removeprefix("RESULT")) for line in out.splitlines() if line[:6] == "RESULT"), problem


def row(times):
    medians = {who: statistics.median(own) for who, own in times.items()}
    base = "tuned" if "tuned" in medians else "instep, without"
    others = "; ".join(
        f"{who} {own / medians[base]:.2f}" for who, own in medians.items() if who not in (base, "instep")
    )
    return (
        f"{base} | {medians[base]:,.0f} | {medians['instep']:,.0f} | {medians['instep'] / medians[base]:.2f} | {others}"
    )


def main():
    sys.path.insert(0, str(DEVICES))
    import environment
    import torch

    kind, deadline, rows, whole = environment.accelerator(), time.monotonic() + SECONDS, [], True
    for ranks, precision, names in plan(kind, torch.accelerator.device_count()):
        print(f"{', '.join(names)}: {ranks} rank(s), {precision}", flush=True)
        left = deadline - time.monotonic()
        found, problem = results(kind, ranks, precision, names, left) if left > 20 else ({}, "out of time")
        whole &= len(found) == len(names)
        rows += [f"| {own} | {ranks} | {precision} | {row(found[own]) if own in found else problem} |" for own in names]
    print(f"\n{environment.description()}\n")
    print("| Work | Ranks | Precision | Compared with | Its µs | instep's µs | Ratio | Others' ratios |")
    print("|---" * 8 + "|", *rows, sep="\n")
    sys.exit(not whole)


if __name__ == "__main__":
    main()

"""Seconds from a script's start to its first step at 2 ranks, and from a second `fit` to its first step."""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path


def run(framework, steps=2, megabytes=1, fits=1):
    """What small_job.py reported, by name."""
    command = [sys.executable, Path(__file__).with_name("small_job.py"), framework, *map(str, (steps, megabytes, fits))]
    results = defaultdict(list, start=[time.time()])
    for line in subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout.splitlines():
        if "RESULT" in line:
            name, value = line.partition("RESULT")[2].split()
            results[name].append(float(value))
    return results


def main(rounds=5):
    seconds = defaultdict(list)
    for _ in range(rounds):
        for framework in ("lightning", "instep-last", "instep"):
            results = run(framework, fits=2 if framework == "instep" else 1)
            seconds[framework].append(results["first_step"][0] - results["start"][0])
        seconds["instep, second fit"].append(results["first_step"][1] - results["fit"][1])
    print("\nseconds to the first step at 2 ranks: median (range), ratio")
    for name, own in seconds.items():
        ratio = statistics.median(own) / statistics.median(seconds["lightning"])
        print(f"  {name:<19} {statistics.median(own):6.2f}  ({min(own):.2f} to {max(own):.2f})  {ratio:.2f}")


if __name__ == "__main__":
    main()

"""The time of a training step, beside every peer, at one and two ranks.

Contenders take turns within each round, so that they meet the same noise. A round's figure is the mean over
one epoch without its first steps; the table gives the median over the rounds, and their quartiles.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import statistics
import subprocess
import sys
import warnings

AT_ONE_RANK = ["mlp", "augmented", "tensors", "constrained", "cnn", "transformer", "distilgpt2"]
AT_SEVERAL = ["mlp", "augmented", "tensors", "constrained", "cnn", "constrained-cnn", "batchnorm", "transformer"]


def race(name, rounds, only):
    """Each contender's microseconds for a step, in each round."""
    import contenders
    import workloads

    entrants = {who: train for who, train in contenders.entrants(name).items() if not only or who.split(",")[0] in only}
    times = {who: [] for who in entrants}
    for _ in range(min(rounds, 3) if name == "distilgpt2" else rounds):
        for who, train in entrants.items():
            work = workloads.build(name)
            before = work.loss()
            with contextlib.redirect_stdout(io.StringIO()):
                train(work)
            times[who].append(work.model.microseconds())
            assert work.loss() < before / 2, f"{who} did not learn {name}: from {before:.2f} to {work.loss():.2f}"
    return times


def run_races(options):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if os.environ.get("BENCH_DEVICE") == "sim":
        __import__("simulated_device.register")
    import contenders

    for name in options.workloads or (AT_ONE_RANK if contenders.RANKS == 1 else AT_SEVERAL):
        times = race(name, options.rounds, options.only)
        if contenders.RANK == 0 and options.json:
            print("RESULT", json.dumps([name, times]), flush=True)
        elif contenders.RANK == 0:
            print(f"\n{name}, {contenders.RANKS} rank(s) on {contenders.KIND}: µs per step, median (quartiles), ratio")
            base = statistics.median(next(iter(times.values())))
            for who, own in times.items():
                low, median, high = statistics.quantiles(own, method="inclusive")
                print(f"  {who:<28} {median:9,.0f}  ({low:,.0f} to {high:,.0f})  {median / base:.2f}", flush=True)


def launch(ranks, arguments, **variables):
    """The command and the environment that run this script's races at `ranks` ranks."""
    fixed = {"RACING": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "INSTEP_PRELOAD": "0"}
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
    return {"args": [sys.executable, *launcher, __file__, *arguments], "env": os.environ | fixed | variables}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--rounds", type=int, default=5, help="at least 2")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", help="contenders")
    parser.add_argument("--json", action="store_true", help="print each round's figure, for gpu.py")
    options = parser.parse_args()
    if "RACING" in os.environ:
        return run_races(options)
    for ranks in options.ranks:
        subprocess.run(**launch(ranks, sys.argv[1:]), check=True)


if __name__ == "__main__":
    main()

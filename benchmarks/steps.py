"""The time of a training step, beside every peer, at one and two ranks.

Contenders take turns within each round, so that they meet the same noise. A round's figure is the mean over
one epoch without its first steps; the table gives the median over the rounds, and their quartiles.
"""

import argparse
import contextlib
import io
import logging
import os
import statistics
import subprocess
import sys
import warnings

STEPS = {"mlp": 400, "generic": 200, "constrained": 400, "cnn": 60, "transformer": 30}
WARM_UP = 5


def race(names, rounds, only):
    import contenders
    import torch
    import workloads

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in [name for name in names if name in contenders.RACES]:
        entrants = {
            who: train for who, train in contenders.RACES[name].items() if not only or who.split(",")[0] in only
        }
        times = {who: [] for who in entrants}
        for _ in range(rounds):
            for who, train in entrants.items():
                model, data = workloads.build(name, STEPS[name])
                with contextlib.redirect_stdout(io.StringIO()):
                    train(model, data)
                stamps = model.stamps[WARM_UP:]
                assert len(model.stamps) == STEPS[name], f"{who} took {len(model.stamps)} steps"
                times[who].append(1e6 * (stamps[-1] - stamps[0]) / (len(stamps) - 1))
                with torch.no_grad():
                    accuracy = (model.cpu()(data.tensors[0]).argmax(1) == data.tensors[1]).float().mean()
                assert accuracy > 0.9, f"{who} did not learn {name}: accuracy {accuracy:.2f}"
        if contenders.RANK == 0:
            print(f"\n{name}, {contenders.RANKS} rank(s) on {contenders.KIND}: µs per step, median (quartiles), ratio")
            base = statistics.median(next(iter(times.values())))
            for who, own in times.items():
                low, median, high = statistics.quantiles(own, method="inclusive")
                print(f"  {who:<19} {median:8,.0f}  ({low:,.0f} to {high:,.0f})  {median / base:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", help="contenders")
    options = parser.parse_args()
    if "RACING" in os.environ:
        return race(options.workloads, options.rounds, options.only)
    environment = os.environ | {
        "RACING": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "INSTEP_PRELOAD": "0",
    }
    for ranks in options.ranks:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
        subprocess.run([sys.executable, *launcher, __file__, *sys.argv[1:]], env=environment, check=True)


if __name__ == "__main__":
    main()

"""The time of a step with `exact_noise=True`, against the same step with torch's own noise.

The two take turns, and each pair of epochs gives one ratio.
"""

import argparse
import contextlib
import io
import os
import statistics
from importlib.util import find_spec

os.environ |= {"OMP_NUM_THREADS": "1", "INSTEP_PRELOAD": "0"}

import contenders
import torch
import workloads
from torch import nn


def with_dropout():
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return workloads.Work(net, workloads.Ordinary(*workloads.clusters(400 * 64)))


WORK = {
    "transformer, 2 layers of width 64, 64 × 32 tokens": lambda: workloads.transformer(30, dropout=0.1),
    "transformer, 4 layers of width 256, 8 × 128 tokens": lambda: workloads.transformer(16, 256, 4, 128, 8, 0.1),
    "distilgpt2": lambda: workloads.distilgpt2(11),
    "MLP with one dropout": with_dropout,
}


def microseconds(build, exact):
    torch.manual_seed(0)
    work = build()
    with contextlib.redirect_stdout(io.StringIO()):
        contenders.with_instep(work, exact_noise=exact)
    return work.model.microseconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("\nµs per step with torch's noise and with exact noise; the ratios' median and range")
    for name, build in WORK.items():
        if name != "distilgpt2" or find_spec("transformers"):
            pairs = [(microseconds(build, False), microseconds(build, True)) for _ in range(rounds)]
            ratios, (theirs, ours) = [b / a for a, b in pairs], map(statistics.median, zip(*pairs, strict=True))
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"  {name:<52} {theirs:10,.0f} {ours:10,.0f}  {spread}", flush=True)


if __name__ == "__main__":
    main()

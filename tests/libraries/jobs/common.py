"""Shared by the jobs. Each is run in an empty folder as `JOB.py lightning|instep RANKS`, and imports this first."""

import os
import sys

import torch

WHICH, RANKS = sys.argv[1], int(sys.argv[2])
WHERE = {"accelerator": "cpu", "devices": RANKS, "strategy": "ddp" if RANKS > 1 else "auto"}

if WHICH == "instep":
    import instep.lightning

    instep.lightning.install()


def finish(trainer, module, **figures):
    """Leave the weights and the figures for the test to compare."""
    assert (WHICH == "instep") == hasattr(trainer, "unwatched")
    if not int(os.environ.get("LOCAL_RANK", 0)):
        weights = torch.cat([own.detach().double().flatten() for own in module.parameters()])
        torch.save({"weights": weights, **{name: float(own) for name, own in figures.items()}}, "result.pt")

"""A step under `fsdp` against that of a hand-written FSDP2 loop, at 2 ranks with AdamW and clipping.

They take turns, each in fresh ranks with one thread. A turn counts as the median of its steps after the first three.
"""

import contextlib
import copy
import io
import os
import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import instep
from instep.strategies import FSDP

ROUNDS, STEPS = int(sys.argv[1]) if sys.argv[1:] else 5, 11
MODELS = {"small, 0.2M": (64, 4, 16), "medium, 6M": (256, 8, 32), "large, 25M": (512, 8, 32)}
"""Width, layers, and tokens in each of a batch's 8 rows."""


def transformer(width, layers):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
    blocks = [copy.deepcopy(layer) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))


def loss_of(net, ids):
    return nn.functional.cross_entropy(net(ids).flatten(0, 1), ids.flatten())


def median_step(ends):
    return statistics.median(b - a for a, b in pairwise(ends[2:]))


def by_hand(rank, sizes, data, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    net, mesh, ends = transformer(*sizes), init_device_mesh("cpu", (2,)), []
    for block in net[1:-1]:
        fully_shard(block, mesh=mesh)
    fully_shard(net, mesh=mesh)
    optimizer = torch.optim.AdamW(net.parameters())
    for batch in DataLoader(data[rank::2], 4):
        optimizer.zero_grad()
        loss_of(net, batch).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        ends.append(time.perf_counter())
    Path(folder, str(rank)).write_text(str(median_step(ends)))
    dist.destroy_process_group()


def theirs(sizes, data):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(by_hand, (sizes, data, folder), 2, start_method="forkserver")
        return float(Path(folder, "0").read_text())


class Timed(instep.Module):
    def __init__(self, sizes):
        super().__init__()
        self.net, self.ends = transformer(*sizes), []

    def training_step(self, batch, batch_idx):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())


def ours(sizes, data):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    own = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "gradient_clip_val": 1.0}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        trainer = instep.Trainer(strategy=FSDP(["TransformerEncoderLayer"]), **own, **quiet)
        trainer.fit(model := Timed(sizes), DataLoader(data, 8))
    return median_step(model.ends)


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "instep.trainer"])
    print("parameters    by hand    instep   ratio (range)")
    for name, (*sizes, length) in MODELS.items():
        data = torch.randint(256, (8 * STEPS, length))
        rounds = [(theirs(sizes, data), ours(sizes, data)) for _ in range(ROUNDS)]
        ratios = [b / a for a, b in rounds]
        times = "".join(f"{1000 * statistics.median(own):7.0f} ms" for own in zip(*rounds, strict=True))
        print(f"{name:<12}{times}{statistics.median(ratios):7.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)

"""Models, data and the plain torch loop that the tests compare against."""

import copy
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import instep
from instep.strategies import FSDP, CompiledDDP

TESTS = Path(__file__).parent
RELEASED = TESTS / "released" / "files"
BIN = Path(sys.executable).parent
STRATEGIES = ["single", "dp", "ddp", "model_parallel_ddp", "compiled_ddp", "fsdp"]


def trainer(strategy="single", replicas=None, **options):
    """`strategy` may also be a count of DDP ranks, or "fsdp_blocks"."""
    if isinstance(strategy, int):
        strategy, replicas = ("single" if strategy == 1 else "ddp"), strategy
    replicas = 1 if strategy == "single" else replicas or 2
    defaults = {
        "devices": replicas * (2 if strategy == "model_parallel_ddp" else 1),
        "accelerator": "cpu",
        "precision": "64-true",
        "max_epochs": 1,
        "seed": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    if strategy == "compiled_ddp":
        strategy = CompiledDDP(backend="aot_eager")
    elif strategy == "fsdp_blocks":
        strategy = FSDP(blocks=["Linear"])
    return instep.Trainer(strategy=strategy, **(defaults | options))


_QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
_PLAIN = _QUIET | {"num_sanity_val_steps": 0, "max_epochs": 1, "accelerator": "cpu", "precision": "64-true"}


def theirs(**options):
    """Lightning's own Trainer, which gives the right values for code that was written for it."""
    return pl.Trainer(**(_PLAIN | options))


def drop_in(ranks=1, **options):
    return instep.lightning.Trainer(**(_PLAIN | {"devices": ranks} | options))


def pairs(count, features=4):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(
        *torch.randn(count, features + 1, generator=generator, dtype=torch.float64).split([features, 1], 1)
    )


def loader(count=29, batch=7, **options):
    return DataLoader(pairs(count), batch, **options)


class Regression(instep.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()

    def forward(self, x):
        return self.net(x)

    def errors(self, batch):
        return (self(batch[0]) - batch[1]).square().squeeze(1)

    def loss(self, batch):
        """What the plain loop minimises."""
        return self.errors(batch).mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val/loss", self.errors(batch).mean())

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.errors(batch).mean())

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.03)


class Plain(pl.LightningModule):
    """`Regression`, as a module that knows nothing of instep."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()
        self.lr = 0.05

    forward, errors, loss = Regression.forward, Regression.errors, Regression.loss
    training_step, validation_step = Regression.training_step, Regression.validation_step
    test_step, predict_step = Regression.test_step, Regression.predict_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class BySGD(Regression):
    """Adam would hide a gradient that is off by a factor."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)


def plain(model, batches, epochs=1, clip=None):
    """A copy of the model, trained by a one-process torch loop."""
    model = copy.deepcopy(model)
    optimizer = model.configure_optimizers()
    for batch in list(batches) * epochs:
        loss = model.loss(batch)
        if loss is not None:
            optimizer.zero_grad()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model


def assert_same(actual, expected, tolerance=1e-10):
    """For modules or state dicts. A tolerance of 0 means bit for bit."""
    states = [dict(own.state_dict() if isinstance(own, nn.Module) else own) for own in (actual, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=tolerance, check_device=False)


def assert_matches_plain(model, own_trainer, data, batches=None, **options):
    expected = plain(model, data if batches is None else batches, **options)
    own_trainer.fit(model, data)
    assert_same(model, expected)


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = range(len(self.data)) if worker is None else range(worker.id, len(self.data), worker.num_workers)
        return (self.data[index] for index in indices)


class Augmented(Dataset):
    """Noise from all three global generators. The third column is the sample's index."""

    def __init__(self, count):
        self.data = pairs(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        import random

        import numpy as np

        x, y = self.data[index]
        return x + 0.1 * (torch.randn(4, dtype=torch.float64) + np.random.rand() + random.random()), y, index


def note(name, value):
    """Append to a file in the test's folder, from any rank."""
    with open(f"{name}.notes", "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(name):
    path = Path(f"{name}.notes")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return name


@contextmanager
def started(*command, **environment):
    """A process that can import the tests' modules. It is ended, with its descendants, on the way out."""
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    with subprocess.Popen(
        list(map(str, command)), env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as own:
        try:
            yield own
        finally:
            if own.poll() is None:
                for process in [*psutil.Process(own.pid).children(recursive=True), own]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def run(*command, status=0, seconds=200, **environment):
    with started(*command, **environment) as process:
        out, err = process.communicate(timeout=seconds)
    assert process.returncode == status, out[-6000:] + err[-6000:]
    return out, err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

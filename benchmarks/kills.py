"""Kills a run with SIGKILL at 50 random moments, resumes it, and compares its weights with an uninterrupted run's.

Half of the trials kill a whole one-process job, and half one rank of two. A checkpoint is written after every
step, so that many kills land in the middle of a write.
"""

import contextlib
import io
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import instep

TRIALS = 50


class Augmented(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.full((8,), index / 100) + 0.1 * torch.randn(8), torch.tensor([index % 3.0])


class Model(instep.Module):
    def __init__(self, kill_after=None, victim=0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.ReLU(), nn.Linear(64, 1))
        self.size = instep.Constraint("<=", 0.5, rule="pi")
        self.kill_after, self.victim = kill_after, victim

    def on_train_start(self):
        self.began = time.monotonic()
        if self.kill_after is not None and self.global_rank == self.victim:
            threading.Timer(self.kill_after, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def on_train_end(self):
        self.seconds = time.monotonic() - self.began
        time.sleep(0 if self.kill_after is None else 60)

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        self.log("loss", loss := (output - batch[1]).square().mean(), on_epoch=True)
        return loss + self.size(output.square())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


def fit(model, ranks, folder):
    options = {"max_epochs": 3, "seed": 0, "log_every_n_steps": 2, "callbacks": instep.RunCheckpoint(every_minutes=0)}
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = instep.Trainer(accelerator="cpu", devices=ranks, default_root_dir=folder, **options)
        trainer.fit(model, DataLoader(Augmented(), 12, shuffle=True), ckpt_path="last")
    return model, Path(folder, "metrics.csv").read_text()


def killed(model, ranks, folder):
    if ranks == 1:
        if (child := os.fork()) == 0:
            try:
                fit(model, ranks, folder)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    else:
        with contextlib.suppress(instep.RankDiedError):
            fit(model, ranks, folder)
            raise AssertionError("the run was not killed")


def main():
    torch.set_num_threads(1)  # so that this process may fork
    rng, exact, steps, mid_write = random.Random(0), 0, set(), 0
    for ranks in (1, 2):
        for _ in range(2):  # the first run is slow, and the second sets the time scale
            with tempfile.TemporaryDirectory() as folder:
                whole, table = fit(Model(), ranks, folder)
        for _ in range(TRIALS // 2):
            with tempfile.TemporaryDirectory() as folder:
                killed(Model(rng.uniform(0, whole.seconds), rng.randrange(ranks)), ranks, folder)
                steps.add(max((path.name for path in Path(folder).glob("checkpoints/epoch*")), default=""))
                mid_write += any(Path(folder).glob("checkpoints/.*partial"))
                model, own_table = fit(Model(), ranks, folder)
            same = all(map(torch.equal, model.state_dict().values(), whole.state_dict().values()))
            exact += same and own_table == table
    print(f"{exact} of {TRIALS} killed runs ended with the uninterrupted weights and metrics.csv, bit for bit")
    print(f"they went on from {len(steps)} different steps, and {mid_write} were killed while writing a checkpoint")
    raise SystemExit(exact != TRIALS)


if __name__ == "__main__":
    main()

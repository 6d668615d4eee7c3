"""Kills a job with SIGKILL at random moments, resumes it, and compares its result with an uninterrupted job's.

A one-process job is killed whole, and one of two ranks loses a rank. A checkpoint or a shard of predictions is written
after every step or two, so that many kills land in the middle of a write. Every checkpoint that a kill leaves must be
whole. Arguments, such as `sharded background`, choose among the jobs.
"""

import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import instep
from instep.checkpoints import files, predictions

TRIALS = 30


class Augmented(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.full((8,), index / 100) + 0.1 * torch.randn(8), torch.tensor([index % 3.0])


class Stream(IterableDataset):
    """Shuffles through a buffer, and has no state, so a resume replays it."""

    start = 0

    def __iter__(self):
        buffer = []
        for index in range(self.start, 100):
            self.read = index
            buffer.append(Augmented()[index])
            if len(buffer) == 10:
                yield buffer.pop(random.randrange(10))
        yield from buffer


class ForgetfulStream(Stream):
    """Its state leaves out the buffer, as that of Hugging Face's streams does."""

    read = -1

    def state_dict(self):
        return {"start": self.read + 1}

    def load_state_dict(self, state):
        self.start = state["start"]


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

    on_predict_start, on_predict_end = on_train_start, on_train_end

    def predict_step(self, batch):
        predictions.SHARD_BATCHES = 2
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        self.log("loss", loss := (output - batch[1]).square().mean(), on_epoch=True)
        return loss + self.size(output.square())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


def fit(model, strategy, data, folder, **saving):
    options = {"max_epochs": 3, "log_every_n_steps": 2, "callbacks": instep.RunCheckpoint(every_minutes=0, **saving)}
    loader = DataLoader(data, 12, shuffle=not isinstance(data, IterableDataset))
    trainer(strategy, default_root_dir=folder, **options).fit(model, loader, ckpt_path="last")
    return [own.tolist() for own in model.state_dict().values()], Path(folder, "metrics.csv").read_text()


def sharded(model, strategy, data, folder):
    return fit(model, strategy, data, folder, format="sharded", asynchronous=False)


def background(model, strategy, data, folder):
    return fit(model, strategy, data, folder, format="sharded", asynchronous=True)


def predict(model, strategy, data, folder):
    trainer(strategy, logger=False).predict(model, DataLoader(data, 1), output_dir=folder)
    return [batch.tolist() for batch in instep.load_predictions(folder)]


def trainer(strategy, **options):
    return instep.Trainer(accelerator="cpu", strategy=strategy, devices=ranks_of(strategy), seed=0, **options)


def ranks_of(strategy):
    return 1 if strategy == "single" else 2


def killed(job, model, strategy, data, folder):
    if strategy == "single":
        if (child := os.fork()) == 0:
            try:
                job(model, strategy, data, folder)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    else:
        with contextlib.suppress(instep.RankDiedError):
            job(model, strategy, data, folder)
            raise AssertionError("the job was not killed")


def trials(job, strategy, make_data, rng):
    """How many ended as the uninterrupted job did, from how many places they went on, and how many died in a write."""
    exact, places, mid_write = 0, set(), 0
    for _ in range(2):  # the first run is slow, and the second sets the time scale
        with tempfile.TemporaryDirectory() as folder:
            expected = job(whole := Model(), strategy, make_data(), folder)
    for _ in range(TRIALS):
        with tempfile.TemporaryDirectory() as folder:
            doomed = Model(rng.uniform(0, whole.seconds), rng.randrange(ranks_of(strategy)))
            killed(job, doomed, strategy, make_data(), folder)
            saved = [*Path(folder).glob("checkpoints/epoch*"), *Path(folder).glob("loader0/*.json")]
            places.add(max((path.name for path in saved), default=""))
            mid_write += any(Path(folder).glob("*/.*partial"))
            for path in Path(folder).glob("checkpoints/*.ckpt"):
                files.verify(path)
            exact += job(Model(), strategy, make_data(), folder) == expected
    return exact, len(places), mid_write


CASES = [
    (fit, "single", Augmented),
    (fit, "ddp", Augmented),
    (fit, "fsdp", Augmented),
    (sharded, "fsdp", Augmented),
    (background, "fsdp", Augmented),
    (fit, "single", ForgetfulStream),
    (fit, "ddp", Stream),
    (predict, "single", Stream),
    (predict, "ddp", Augmented),
]


def main():
    torch.set_num_threads(1)  # so that this process may fork
    warnings.filterwarnings("ignore", "BatchNorm|The ranks ended with different values. `model.began`")
    rng, failures = random.Random(0), 0
    print(f"of {TRIALS} kills each                  bit for bit  places  in a write")
    for job, strategy, data in [own for own in CASES if own[0].__name__ in sys.argv or not sys.argv[1:]]:
        with contextlib.redirect_stdout(io.StringIO()):
            exact, places, mid_write = trials(job, strategy, data, rng)
        print(f"{job.__name__:<11}{strategy:<7}{data.__name__:<16}{exact:11}{places:8}{mid_write:12}", flush=True)
        failures += TRIALS - exact
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()

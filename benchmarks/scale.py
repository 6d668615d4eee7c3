"""What must not grow with a run: a checkpoint's cost with its steps, and memory with its samples.

Each measurement has a process of its own: scale.py [NAME ARGUMENT...].
"""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import instep
import instep.cli

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "seed": 0}
FEW, MANY = 50_000, 50_000_000


def peak_mib():
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


class Generated(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full((16,), index / self.count)


class Model(instep.Module):
    def __init__(self, outputs=1):
        super().__init__()
        self.net = torch.nn.Linear(16, outputs)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = self(batch).square().mean()
        self.log_dict({f"train/value{number}": loss.detach() + number for number in range(16)})
        return loss

    def on_train_end(self):
        self.peak = max(self.all_gather(peak_mib()).reshape(-1).tolist())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(folder, steps):
    """Logs 16 values in each step, goes on from the last checkpoint, and times a save in the last 20 steps."""

    class Saving(Model):
        def on_train_start(self):
            self.saves = []

        def on_train_batch_end(self, *_):
            if self.global_step > int(steps) - 20:
                began = time.perf_counter()
                self.trainer.save_checkpoint(f"{folder}/timed.ckpt")
                self.saves.append(time.perf_counter() - began)

    trainer = instep.Trainer(max_steps=int(steps), log_every_n_steps=1, default_root_dir=folder, **QUIET)
    trainer.fit(model := Saving(), DataLoader(Generated(2 * FEW), 2), ckpt_path="last")
    sizes = {name: Path(folder, name).stat().st_size for name in ("timed.ckpt", "metrics.csv")}
    return sizes | {"save": statistics.median(model.saves), "peak": model.peak}


def shuffle(samples):
    trainer = instep.Trainer(devices=2, max_steps=20, logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(model := Model(), DataLoader(Generated(int(samples)), 64, shuffle=True))
    return model.peak


def start_predicting(folder, samples):
    class Stopping(Model):
        def predict_step(self, batch):
            raise LookupError(time.perf_counter() - began, peak_mib())

    trainer, began = instep.Trainer(logger=False, **QUIET), time.perf_counter()
    try:
        trainer.predict(Stopping(), DataLoader(Generated(int(samples)), 64), output_dir=folder)
    except LookupError as first_batch:
        return first_batch.args


def predict(folder, samples):
    instep.Trainer(logger=False, **QUIET).predict(
        Model(2048), DataLoader(Generated(int(samples)), 64), output_dir=folder
    )


def export(folder, out):
    sys.argv[1:] = ["export", folder, out]
    with contextlib.suppress(SystemExit):
        instep.cli.main()
    return Path(out).stat().st_size / 2**20, peak_mib()


def measured(function, *arguments):
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=1800).stdout)


def main():
    with tempfile.TemporaryDirectory() as folder:
        print("at step   metrics.csv  checkpoint  time of a save  peak of a resume")
        for steps in (2_000, 200_000):
            at, resumed = (measured(train, f"{folder}/run", own) for own in (steps, steps + 20))
            print(
                f"{steps:7,}  {at['metrics.csv'] / 1e6:9.1f} MB  {at['timed.ckpt']:8,} B  {1e3 * at['save']:11.1f} ms"
                f"  {resumed['peak']:12.0f} MiB"
            )
        few, many = (measured(shuffle, samples) for samples in (FEW, MANY))
        print(f"a shuffle of {MANY:,} samples: {(many - few) * 2**20 / (MANY - FEW):.1f} bytes a sample in each rank")
        for samples in (FEW, MANY):
            seconds, peak = measured(start_predicting, f"{folder}/start-{samples}", samples)
            print(f"predicting {samples:,} samples: first batch after {seconds:.2f} s, at a peak of {peak:.0f} MiB")
        for samples in (16_000, 160_000):
            measured(predict, source := f"{folder}/predicted-{samples}", samples)
            for kind in ("npy", "parquet"):
                size, peak = measured(export, source, f"{folder}/rows.{kind}")
                print(f"exporting {samples:,} rows to {kind}: {size:.0f} MiB, at a peak of {peak:.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            result = globals()[sys.argv[1]](*sys.argv[2:])
        print(json.dumps(result))

"""Memory per rank: beside Lightning, over ten times the steps, with a large data set, and in prediction."""

import resource
import tempfile
from pathlib import Path

import torch
from scale import Generated
from startup import run
from torch.utils.data import DataLoader

import instep


class Embedder(instep.Module):
    """8 KiB of output for each sample."""

    def __init__(self):
        super().__init__()
        self.net, self.peak = torch.nn.Linear(16, 2048), 0.0

    def forward(self, x):
        return self.net(x)

    def on_predict_end(self):
        self.peak = max(self.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024).tolist())


def prediction_peak(samples):
    with tempfile.TemporaryDirectory() as folder:
        trainer = instep.Trainer(accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
        trainer.predict(model := Embedder(), DataLoader(Generated(samples), 64), output_dir=folder)
        assert sum(map(len, instep.load_predictions(folder))) == samples
        return model.peak, sum(path.stat().st_size for path in Path(folder).rglob("*.pt")) / 2**20


def main():
    theirs, short, long = run("lightning", 500), run("instep", 500), run("instep", 5000)
    large = run("instep", 500, megabytes=1024)
    predictions = {samples: prediction_peak(samples) for samples in (16_000, 160_000)}
    print("\npeak resident memory of a rank, MiB")
    for name, results in {
        "Lightning, 500 steps": theirs,
        "instep, 500 steps": short,
        "instep, 5000 steps": long,
    }.items():
        print(f"  {name:<45} {max(results['peak_mb']):6.0f}")
    for samples, (peak, written) in predictions.items():
        print(f"  {f'predicting {samples:,} samples ({written:.0f} MiB written)':<45} {peak:6.0f}")
    added = sum(large["proportional_mb"]) - sum(short["proportional_mb"])
    print(f"a data set of 1024 MiB adds {added:.0f} MiB to both ranks together (proportional set size)")


if __name__ == "__main__":
    main()

"""The peak memory of a whole job with AdamW, in model sizes, from building the model to the return of `fit`.

It sums private memory and shared memory files over the caller and its descendants, less that of a job with a tiny
model. Pages of files on disk, which the kernel can drop, do not count. Weights, gradients and two moments make 4.

    host_memory.py              the table, with 100 million parameters
    host_memory.py --billion    a billion parameters: two steps, a save, a resume in another job, and a third step
"""

import contextlib
import gc
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import instep

LAYER_BYTES = 1001000 * 4
CASES = [("fsdp", True, 2), ("fsdp", True, 3), ("fsdp", True, 4), ("fsdp", False, 2), ("ddp", False, 2)]


def usage():
    """That of the whole job, and the private memory of its largest descendant."""
    private, shared, files = [0], 0, {}
    for process in [psutil.Process(), *psutil.Process().children(True)]:
        with contextlib.suppress(OSError, KeyError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            kib = {line.split(":")[0]: int(line.split()[1]) for line in lines}
            private.append(kib["Pss_Anon"])
            shared += kib["Pss_Shmem"]
            in_memory = [own.stat() for own in Path(f"/proc/{process.pid}/fd").iterdir() if "memfd" in os.readlink(own)]
            files |= {own.st_ino: own.st_blocks // 2 for own in in_memory}
    return 1024 * (sum(private) + max(shared, sum(files.values()))), 1024 * max(private[2:], default=0)


def peak_of(job, every=0.03):
    gc.collect()
    seen, done = [usage()], threading.Event()

    def watch():
        while not done.wait(every):
            seen.append(usage())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    done.set()
    watcher.join()
    return [max(column) for column in zip(*seen, strict=True)]


class Wide(instep.Module):
    def __init__(self, layers, width=1000):
        super().__init__()
        self.net = nn.Sequential(*[nn.Linear(width, width) for _ in range(layers)])

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(folder, layers, strategy, empty, ranks, width=1000, steps=3, **options):
    with instep.empty_weights() if empty else contextlib.nullcontext():
        model = Wide(layers, width)
    own = {"accelerator": "cpu", "devices": ranks, "max_steps": steps, "logger": False, "enable_model_summary": False}
    trainer = instep.Trainer(strategy=strategy, default_root_dir=folder, seed=0, **own)
    trainer.fit(model, DataLoader(torch.randn(12, width), 4), **options)
    assert trainer.global_step == steps
    assert model.net[-1].bias.isfinite().all()


def measure(layers, *case):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        return peak_of(lambda: fit(folder, layers, *case))


def one_case(number, layers=100):
    strategy, empty, ranks = case = CASES[number]
    measure(1, *case)
    base, peak = measure(1, *case), measure(layers, *case)
    job, rank = ((high - low) / ((layers - 1) * LAYER_BYTES) for high, low in zip(peak, base, strict=True))
    print(f"{strategy:<10}{'empty' if empty else 'whole':<7}{ranks:5}{job:11.1f}{rank:14.1f}", flush=True)


def billion():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for what, steps in (("two steps and a save", 2), ("a resume, a step and a save", 3)):
            began = time.monotonic()
            peak, _ = peak_of(lambda n=steps: fit(folder, 240, "fsdp", True, 2, 2048, n, ckpt_path="last"), every=2)
            seconds = time.monotonic() - began
            print(f"{240 * 2049 * 2048:,} parameters, {what}: {peak / 1e9:.1f} GB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    if "--billion" in sys.argv:
        billion()
    elif sys.argv[1:]:
        one_case(int(sys.argv[1]))
    else:
        print("strategy  built  ranks  whole job  largest rank", flush=True)
        for number in range(len(CASES)):  # each in a process of its own, which holds nothing of the others
            subprocess.run([sys.executable, __file__, str(number)], check=True)

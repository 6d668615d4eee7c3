"""A user's script at 2 ranks, for startup.py and memory.py: small_job.py FRAMEWORK STEPS DATA_MB FITS.

FRAMEWORK is lightning, instep, or instep-last, which imports torch and Lightning first.
"""

import os
import sys
import time

framework, (steps, megabytes, fits) = sys.argv[1], map(int, sys.argv[2:])
if framework == "instep-last":  # as most scripts have it
    import lightning  # noqa: F401
if framework.startswith("instep"):
    from instep import Module, Trainer
else:
    from lightning import LightningModule as Module
    from lightning import Trainer

import psutil  # noqa: E402
import torch  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402


def say(name, value):
    os.write(1, f"RESULT {name} {value}\n".encode())  # in one piece, since ranks may share the pipe


class Model(Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        if self.global_step == 0 and self.global_rank == 0:
            say("first_step", time.time())
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def on_train_end(self):
        data.tensors[0].sum()  # touch all of it
        self.trainer.strategy.barrier()
        with open("/proc/self/status") as status:
            say("peak_mb", next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024)
        say("proportional_mb", psutil.Process().memory_full_info().pss / 2**20)
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.ones(megabytes * 4096, 64))
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
for _ in range(fits):
    say("fit", time.time())
    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, max_steps=steps, **quiet)
    trainer.fit(Model(), DataLoader(data, 32 if framework == "lightning" else 64))

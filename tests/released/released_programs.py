"""Programs as users wrote them against the release. The files in `files/` come from them, so they never change."""

import os
import random
import signal
import sys
import time
from contextlib import contextmanager

import kit
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Dataset

import instep
from instep.strategies import DDP, Strategy

CONFIG_OVERRIDES = [
    "experiment=constrained_vae",
    "constraint=distortion",
    "scheduler=cosine",
    "callbacks=early_stopping",
    "strategy=ddp",
    "trainer.accelerator=cpu",
    "trainer.devices=2",
    "trainer.precision=64-true",
    "trainer.max_epochs=2",
]


class Augmented(Dataset):
    """Each sample gets noise from the generators of torch, numpy and Python."""

    def __init__(self, count):
        self.x = torch.arange(4.0 * count, dtype=torch.float64).view(count, 4).sin()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4, dtype=torch.float64) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


class Data(LightningDataModule):
    def __init__(self, batch_size=9):
        super().__init__()
        self.save_hyperparameters()
        self.source = "made here"

    def train_dataloader(self):
        return DataLoader(Augmented(61), self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Augmented(11), self.hparams.batch_size)

    def state_dict(self):
        return {"source": self.source}

    def load_state_dict(self, state_dict):
        self.source = state_dict["source"]


class Model(instep.Module):
    """Dropout, BatchNorm statistics that differ by rank, a constraint whose rule has state, and running logs."""

    stop_at = None

    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(4, width), nn.Dropout(0.3), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 1)
        ).double()
        for number, parameter in enumerate(self.net.parameters()):
            parameter.data = torch.arange(parameter.numel(), dtype=torch.float64).add(number).cos().view_as(parameter)
        self.size = instep.Constraint("<=", 0.01, lr=0.1, damping=0.5, rule=instep.constraints.PI(nu=0.5))
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        if self.global_step == self.stop_at and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        output = self.net(batch[0])
        loss = (output - batch[1]).square().mean()
        self.mean(output.detach())
        self.log("train/loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        return loss + self.size(output.square())

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", (self.net(batch[0]) - batch[1]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(folder, stop_at=None, ckpt_path=None, seed=7):
    """Three epochs of seven steps, at 2 ranks. With `stop_at`, a SIGTERM in that step saves and exits."""
    model = Model()
    model.stop_at = stop_at
    trainer = instep.Trainer(
        strategy="ddp",
        accelerator="cpu",
        devices=2,
        precision="64-true",
        max_epochs=3,
        seed=seed,
        log_every_n_steps=2,
        callbacks=[EarlyStopping("val/loss", patience=50)],
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(model, Data(), ckpt_path=ckpt_path)
    return trainer, model


class TakesTurns(Strategy):
    """A plugin with its own `no_sync` and `synchronize`. It fails unless they are called as the manual says."""

    multiprocess = True
    in_no_sync = False

    def wrap(self, bundle, training):
        return _Checked(bundle, self)

    @contextmanager
    def no_sync(self, wrapped):
        assert isinstance(wrapped, _Checked)
        self.in_no_sync = True
        yield
        self.in_no_sync = False

    def synchronize(self, wrapped, backward, control):
        assert isinstance(wrapped, _Checked) and not self.in_no_sync
        backward()
        self.world.barrier()
        assert self.world.broadcast(self.world.rank) == 0
        for parameter in wrapped.parameters():
            if any(self.world.gather(parameter.grad is not None)):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                self.world.all_reduce(parameter.grad.div_(self.world.size))
        self.world.all_reduce(control.div_(self.world.size))
        return control


class _Checked(nn.Module):
    def __init__(self, bundle, strategy):
        super().__init__()
        self.bundle, self.strategy = bundle, strategy

    def forward(self, *arguments):
        assert self.strategy.in_no_sync
        return self.bundle(*arguments)


class Extended(DDP):
    """A plugin that passes every documented member on to DDP's, with the documented arguments."""

    def launch(self, job, layout, supervision):
        return super().launch(job, layout, supervision)

    def place(self, model):
        model.to(self.devices[0])

    def wrap(self, bundle, training):
        return super().wrap(bundle, training)

    def no_sync(self, wrapped):
        return super().no_sync(wrapped)

    def synchronize(self, wrapped, backward, control):
        return super().synchronize(wrapped, backward, control)

    def state_dict(self, owner):
        return super().state_dict(owner)

    def load_state_dict(self, optimizer, state):
        super().load_state_dict(optimizer, state)


class WithCollectivesInForward(Strategy):
    """A plugin that asks for a forward on every rank, since each forward waits for all of them."""

    multiprocess = lockstep = True

    def wrap(self, bundle, training):
        def meet(_, arguments):
            assert self.world.gather(len(arguments[1])) == [1] * self.world.size

        bundle.register_forward_pre_hook(meet)
        return bundle


class Scaled(kit.Regression):
    """Predicts its input times `scale`, in shards of four batches."""

    def __init__(self, scale=1, dies_at=None):
        torch.manual_seed(0)
        super().__init__()
        self.scale, self.dies_at = scale, dies_at

    def setup(self, stage):
        sys.modules[instep.load_predictions.__module__].SHARD_BATCHES = 4

    def predict_step(self, batch, batch_idx):
        if batch_idx == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        kit.note("predicted", batch_idx)
        return {"value": batch * self.scale, "time": time.time_ns()}

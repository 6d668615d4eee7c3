"""An experiment in which everything that a resume could get wrong shows in the weights or the logs."""

import os

import torch
import torchmetrics
from kit import Augmented, Regression, loader, note, trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

import instep


class Resumable(Regression):
    signal_at = None
    """The step, rank and signal."""

    def __init__(self, noisy=True):
        super().__init__()
        torch.manual_seed(0)
        self.noisy = noisy
        middle = [nn.Dropout(0.3), nn.BatchNorm1d(8)] * noisy
        self.net = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
        self.size = instep.Constraint("<=", 0.01, lr=0.1, rule=instep.constraints.Ascent(torch.optim.Adam))
        self.mean = torchmetrics.MeanMetric()

    def forward(self, x):
        return self.net(x.to(self.dtype))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 0.01 * self.noisy * torch.randn_like(batch[0]), *batch[1:]]

    def on_train_epoch_start(self):
        self.strength = 1 / (1 + self.current_epoch)
        self.optimizers().param_groups[0]["weight_decay"] *= 2

    def training_step(self, batch, batch_idx):
        output = self(batch[0]).double()
        loss = (output - batch[1]).square().mean()
        self.mean(output.detach())
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        return self.strength * loss + self.size(output.square())

    def on_train_batch_start(self, batch, batch_idx):
        note("samples", [self.current_epoch, batch[2].tolist()])
        if self.signal_at and self.signal_at[:2] == (self.global_step, self.global_rank):
            os.kill(os.getpid(), self.signal_at[2])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(model, strategy, folder, replicas=None, workers=0, ckpt_path=None, callbacks=(), **options):
    defaults = {"max_epochs": 2, "enable_checkpointing": True, "logger": True, "log_every_n_steps": 2}
    callbacks = [EarlyStopping("val/loss", patience=50), *callbacks]
    own = trainer(strategy, replicas, default_root_dir=folder, callbacks=callbacks, **(defaults | options))
    own.fit(model, DataLoader(Augmented(64), 8, shuffle=True, num_workers=workers), loader(9), ckpt_path=ckpt_path)
    return own

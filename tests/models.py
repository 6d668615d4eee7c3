"""Models that several tiers of tests train, beyond the plain regression in kit.py."""

import copy
from types import SimpleNamespace

import torch
import torchmetrics
from kit import BySGD, pairs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep import Constraint
from instep.constraints import PI


def with_tokens(counts, batch):
    x, y = pairs(len(counts)).tensors
    mask = torch.arange(9) < torch.tensor(counts)[:, None]
    return DataLoader(TensorDataset(x, y, mask), batch)


class Tokens(BySGD):
    def loss(self, batch):
        per_token = self.errors(batch)[:, None] * torch.arange(1.0, 10, device=self.device)
        return (per_token * batch[2]).sum() / batch[2].sum()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": batch[2].sum()}


class Normed(BySGD):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).double()


class Bounded(BySGD):
    """Two constraints, one of them deep in the tree."""

    def __init__(self):
        super().__init__()
        self.size = Constraint("<=", 0.001, lr=0.5, damping=2.0, init=0.3).double()
        self.deep = nn.ModuleDict({"level": Constraint("==", 0.4, lr=0.2, rule=PI(nu=0.5)).double()})

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        return (output - batch[1]).square().mean() + self.size(output.square()) + self.deep["level"](output.mean())

    def validation_step(self, batch, batch_idx):
        self.size(self(batch[0]).square())


def by_hand(model, batches):
    model = copy.deepcopy(model)
    optimizer, size, level, average = model.configure_optimizers(), 0.3, 0.0, 0.0
    for x, y in batches:
        output = model(x)
        g, h = output.square().mean() - 0.001, output.mean() - 0.4
        optimizer.zero_grad()
        ((output - y).square().mean() + (size + 2 * g).clamp_min(0).square() / 4 + level * h).backward()
        optimizer.step()
        size, level = max(size + 0.5 * g.item(), 0), level + 0.2 * (h.item() + 0.5 * (h.item() - average))
        average = 0.5 * average + 0.5 * h.item()
    model.size.multiplier.fill_(size)
    model.deep["level"].multiplier.fill_(level)
    return model


class Poisoned(BySGD):
    """Sample 12 gives a NaN loss, or a finite loss with a NaN gradient."""

    in_gradient = False

    def training_step(self, batch, batch_idx):
        loss, poisoned = self.loss(batch), bool((batch[1].cpu() == pairs(29)[12][1]).any())
        if poisoned and self.in_gradient:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss + torch.nan if poisoned and not self.in_gradient else loss


class GAN(instep.Module):
    """The noise comes with the batch, so that runs can be compared."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 4)).double()
        self.critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()

    def critic_loss(self, real, noise):
        return (self.critic(self.generator(noise).detach()).exp().log1p() + (-self.critic(real)).exp().log1p()).mean()

    def generator_loss(self, real, noise):
        return (-self.critic(self.generator(noise))).exp().log1p().mean()

    def training_step(self, batch, batch_idx):
        generating, judging = self.optimizers()
        self.toggle_optimizer(judging)
        judging.zero_grad()
        self.manual_backward(self.critic_loss(*batch))
        self.clip_gradients(judging, 0.1)
        judging.step()
        self.untoggle_optimizer(judging)
        generating.zero_grad()
        self.generator_loss(*batch).backward()  # a plain backward works too
        generating.step()
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")

    def configure_optimizers(self):
        return [torch.optim.SGD(own.parameters(), 0.2, momentum=0.5) for own in (self.generator, self.critic)]


class Hoarding(Bounded):
    """It keeps a step's results in every usual way."""

    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric().set_dtype(torch.float64), torchmetrics.CatMetric()
        self.memory, self.outputs = SimpleNamespace(state=(torch.zeros(()).double(),)), []
        self.net.register_buffer("average", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        centre = self.global_mean(self(batch[0]))[0].detach()
        self.net.average = 0.5 * self.net.average + centre
        self.memory.state = (self.memory.state[0] + centre,)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        errors = self.errors(batch)
        self.mean.update(errors)
        self.all.update(errors * 2)
        self.size(errors)
        self.outputs.append({"errors": errors + 1})
        self.log_dict({"mean": self.mean, "error": errors.mean()})

    def on_validation_epoch_end(self):
        self.log("all", self.all.compute().double().sum())
        self.log("outputs", self.all_gather(torch.cat([own["errors"] for own in self.outputs])).sum())
        self.log("state", self.memory.state[0])
        self.outputs.clear()
        self.all.reset()


class Deep(BySGD):
    """Several of DDP's buckets, with a constraint and BatchNorm in the middle, and numbers that cross the borders."""

    def __init__(self):
        super().__init__()
        wide = [nn.Linear(4, 400), nn.BatchNorm1d(400), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400)]
        self.net = nn.Sequential(*wide, nn.Linear(400, 1)).double()
        self.size = Constraint("<=", 0.001, lr=0.01, init=0.1).double()

    def training_step(self, batch, batch_idx):
        warmth, rows = (batch_idx + 1) / 100, len(batch[0])
        hidden = self.net[:2](batch[0])
        term = self.size(hidden.square().mean(1))
        output = self.net[2:](hidden).view(rows, 1)
        return warmth * (output - batch[1]).square().sum() / rows + term

"""The host runs ahead of the device, and what it learns late changes no result."""

import copy
import warnings

import pytest
import torch
from device_kit import COUNT, KIND, REAL, distinct, trainer
from kit import BySGD, Regression, assert_matches_plain, assert_same, loader, note, notes, pairs
from kit import trainer as on_host
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep

pytestmark = pytest.mark.gpu
WATCHED = range(6, 10)


@torch.compiler.disable
def watch(batch_idx):
    if REAL:
        torch.cuda.set_sync_debug_mode("warn" if batch_idx in WATCHED else "default")
    else:
        torch.ops.sim.begin_step()
        torch.ops.sim.warn_of_waits(batch_idx in WATCHED)


def waits(model, own, data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        own.fit(model, data)
    return [
        f"{own.filename}:{own.lineno}: {own.message}" for own in caught if "called a synchronizing" in str(own.message)
    ]


class Grouped(BySGD):
    """Dropout, attention with dropout, and a bound for each of three groups, of which one is often absent."""

    def __init__(self):
        super().__init__()
        self.attention, self.limit = (
            nn.MultiheadAttention(2, 1, 0.2, batch_first=True),
            instep.Constraint("<=", 0.1, rule="pi", size=3),
        )

    def training_step(self, batch, batch_idx):
        watch(batch_idx)
        x = nn.functional.dropout(batch[0] + torch.randn_like(batch[0]), 0.2).view(-1, 2, 2)
        errors = (self(self.attention(x, x, x, need_weights=False)[0].flatten(1)) - batch[1]).square().squeeze(1)
        return errors.mean() + self.limit(errors, batch[0][:, :3] > 1.5)


@pytest.mark.parametrize("strategy", ["single", "ddp"])
def test_exact_noise_and_groups_give_the_hosts_numbers_and_never_wait(strategy):
    expected = copy.deepcopy(model := Grouped())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(strategy, devices=distinct() if strategy == "ddp" else [0], exact_noise=True).fit(model, loader(96, 8))
    on_host(exact_noise=True).fit(expected, loader(96, 8))
    assert_same(model, expected)
    assert sum("without its fused kernel" in str(own.message) for own in caught) == 1
    assert not [own for own in caught if "called a synchronizing" in str(own.message)]


def floats(count=96, device="cpu"):
    return DataLoader(TensorDataset(*(column.to(device, torch.float32) for column in pairs(count).tensors)), 8)


class Everything(Regression):
    """An unused parameter, BatchNorm, constraints of two rules, a schedule and logs."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
        self.unused = nn.Linear(2, 2)
        self.size, self.level = instep.Constraint("<=", 0.001, damping=1.0), instep.Constraint("==", 0.4, rule="pi")

    def training_step(self, batch, batch_idx):
        watch(batch_idx)
        output = self(batch[0]).float()
        loss = (output - batch[1]).square().mean() + self.size(output.square()) + self.level(output.mean())
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss / 16

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Plain(BySGD):
    def training_step(self, batch, batch_idx):
        watch(batch_idx)
        return super().training_step(batch, batch_idx) / 16


def test_a_wait_is_noticed():
    class Reading(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * bool(batch[0].any())

    found = waits(Reading().float(), trainer("single", precision="32-true"), floats())
    assert len(found) == len(WATCHED)
    assert all(__file__ in line for line in found)


@pytest.mark.parametrize(
    "strategy", ["single", "dp", "ddp", "model_parallel_ddp", "compiled_ddp", "fsdp", "fsdp_blocks"]
)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_an_ordinary_step_never_waits_for_its_own_work(strategy, precision):
    devices = {"single": [0], "dp": [0, 1 % COUNT], "model_parallel_ddp": distinct(4) if COUNT > 3 else [0, 1 % COUNT]}
    options = {"precision": precision, "gradient_clip_val": 0.1, "sync_batchnorm": True}
    assert waits(Everything(), trainer(strategy, devices=devices.get(strategy, distinct()), **options), floats()) == []


@pytest.mark.parametrize(
    ("options", "device"),
    [({"precision": "16-mixed"}, "cpu"), ({"accumulate_grad_batches": 2}, "cpu"), ({}, f"{KIND}:0")],
    ids=["sgd in fp16", "accumulation", "data on the device"],
)
def test_nor_does_one_with(options, device):
    own = trainer("single", devices=[0], **({"precision": "32-true"} | options))
    assert waits(Plain().float(), own, floats(device=device)) == []


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parameters_that_only_some_ranks_use_in_some_steps(strategy):
    class Gated(BySGD):
        def __init__(self):
            super().__init__()
            self.rare, self.never = nn.Linear(4, 1).double(), nn.Linear(4, 1).double()

        def loss(self, batch):
            rows = batch[0][:, 0] > 1
            return super().loss(batch) + (self.rare(batch[0][rows]).sum() / len(rows) if rows.any() else 0)

    assert_matches_plain(Gated(), trainer(strategy), loader(96, 8))


class Overflowing(Everything):
    """Steps 0, 3, 4 and 8 overflow, on the last rank."""

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        if batch_idx in (0, 3, 4, 8) and self.global_rank == self.trainer.world_size - 1:
            output.register_hook(lambda gradient: gradient * 1e30)
        loss = (output.float() - batch[1]).square().mean() + self.size(output.square()) + self.level(output.mean())
        self.log("loss", loss)
        return loss / 16 * (1 + self.global_step / 10 if self.reads_step else 1)

    def on_train_end(self):
        note("end", [self.global_step, self.trainer.scaler.get_scale(), self.optimizers().param_groups[0]["lr"]])


class Knowing(Callback):
    def on_before_optimizer_step(self, *_):
        """With this hook the host has to know at once whether a step overflowed."""


@pytest.mark.parametrize(
    ("strategy", "reads_step"), [("single", False), ("single", True), ("ddp", False), ("fsdp", False)]
)
def test_an_fp16_overflow_that_is_read_late_changes_nothing_but_the_scale(strategy, reads_step):
    start, results = Overflowing(), []
    start.reads_step = reads_step
    for callbacks in ([], [Knowing()]):
        own = trainer(strategy, precision="16-mixed", callbacks=callbacks, log_every_n_steps=3, sync_batchnorm=True)
        own.fit(model := copy.deepcopy(start), floats())
        results.append([model.state_dict(), dict(own.callback_metrics), own.history["loss"].steps])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert all(row == pytest.approx([8, 65536 / 2**4, 0.03 * 0.9**8]) for row in notes("end"))


def test_sgd_skips_an_overflow_on_the_device_as_a_grad_scaler_would():
    class Spiking(BySGD):
        def loss(self, batch):
            return super().loss(batch) / 256

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx in self.spikes:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            return loss

    batches, model = list(floats()), Spiking().float()
    expected = copy.deepcopy(model)
    model.spikes, expected.spikes = (2, 5), ()
    kept = [batch for index, batch in enumerate(batches) if index not in (2, 5)]
    trainer("single", precision="16-mixed", callbacks=Knowing()).fit(expected, kept)
    (own := trainer("single", precision="16-mixed", max_steps=10)).fit(model, batches + batches)
    assert own.global_step == 10
    assert_same(model, expected, tolerance=1e-5)

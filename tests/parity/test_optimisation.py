"""Optimisers, schedulers, precision, closures and manual optimisation."""

import copy

import pytest
import torch
from kit import (
    STRATEGIES,
    BySGD,
    Regression,
    assert_matches_plain,
    assert_same,
    loader,
    note,
    notes,
    pairs,
    plain,
    trainer,
)
from models import GAN
from torch import nn
from torch.optim import lr_scheduler

import instep

FORMS = {
    "two lists": lambda o, s: ([o], [s]),
    "dict": lambda o, s: {"optimizer": o, "lr_scheduler": s},
    "dicts": lambda o, s: ({"optimizer": o, "lr_scheduler": {"scheduler": s}},),
    "by step": lambda o, s: ([o], [{"scheduler": s, "interval": "step"}]),
    "every second step": lambda o, s: ([o], [{"scheduler": s, "interval": "step", "frequency": 2}]),
    "list": lambda o, s: [o],
}


@pytest.mark.parametrize(("form", "halvings"), list(zip(FORMS, [2, 2, 2, 10, 4, 0], strict=True)))
def test_every_form_of_configure_optimizers(form, halvings):
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return FORMS[form](optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5))

    own = trainer(max_epochs=2)
    own.fit(Scheduled(), loader())
    assert own.optimizers[0].param_groups[0]["lr"] == 0.03 / 2**halvings


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_plateau_scheduler_follows_the_global_metric_through_a_resume(ranks):
    class Plateau(BySGD):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val/loss"}

    model = Plateau()
    optimizer, scheduler, _ = (expected := copy.deepcopy(model)).configure_optimizers().values()
    for _ in range(4):
        for batch in loader():
            optimizer.zero_grad()
            expected.loss(batch).backward()
            optimizer.step()
        scheduler.step(expected.loss(pairs(9).tensors).item())
    assert optimizer.param_groups[0]["lr"] < 0.05
    for epochs in (2, 4):
        trainer(ranks, max_epochs=epochs, enable_checkpointing=True).fit(model, loader(), loader(9), ckpt_path="last")
    assert_same(model, expected)


def test_clipping_by_value_under_fsdp():
    expected = copy.deepcopy(model := BySGD())
    expected.loss(pairs(7).tensors).backward()
    nn.utils.clip_grad_value_(expected.parameters(), 0.02)
    expected.configure_optimizers().step()
    trainer("fsdp", gradient_clip_val=0.02, gradient_clip_algorithm="value").fit(model, loader(7, 7))
    assert_same(model, expected)


class Dual(Regression):
    """The user's own constraint module, with its own optimiser."""

    def __init__(self):
        super().__init__()
        self.multiplier = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def loss(self, batch):
        return super().loss(batch) + self.multiplier * (self(batch[0]).mean() - 0.3)

    def configure_optimizers(self):
        pair = torch.optim.Adam(self.net.parameters(), 0.03), torch.optim.SGD([self.multiplier], 0.1, maximize=True)
        return list(pair), [{"scheduler": lr_scheduler.ExponentialLR(own, 0.9), "interval": "step"} for own in pair]


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_two_optimisers_step_on_one_backward_and_count_as_one_update(strategy):
    expected = copy.deepcopy(model := Dual())
    optimizers, schedulers = expected.configure_optimizers()
    for batch in list(loader(40, 8)) * 2:
        expected.zero_grad()
        expected.loss(batch).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()
            scheduler["scheduler"].step()
    own = trainer(strategy, max_steps=10, max_epochs=None, accumulate_grad_batches=2, gradient_clip_val=0.2)
    own.fit(model, loader(40, 4))
    assert_same(model, expected)
    assert own.global_step == 10
    assert [config.scheduler.last_epoch for config in own.lr_scheduler_configs] == [10, 10]


def floats(count=32, batch=8):
    return [[x.float(), y.float()] for x, y in loader(count, batch)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_fp16_overflow_on_one_rank_is_one_scale_update_and_all_skip(strategy):
    class Overflowing(Dual):
        def __init__(self):
            super().__init__()
            self.bound = instep.Constraint("<=", -1.0, lr=1.0)

        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            assert output.dtype == torch.float16
            if batch_idx == 1 and self.global_rank == 1:
                output.register_hook(lambda gradient: gradient * 1e30)
            return 0.01 * (output.float().square().mean() * self.multiplier + self.bound(output))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            note(
                f"rank{self.global_rank}",
                [self.global_step, self.trainer.scaler.get_scale(), self.bound.multiplier.item()],
            )

    model = Overflowing().float()
    trainer(strategy, precision="16-mixed", enable_checkpointing=True).fit(model, floats())
    seen = notes("rank0")
    assert seen == notes("rank1")
    assert [row[:2] for row in seen] == [[1, 65536], [1, 32768], [2, 32768], [3, 32768]]
    assert 0 < seen[0][2] == seen[1][2] < seen[2][2]
    assert all(tensor.isfinite().all() and tensor.dtype == torch.float32 for tensor in model.state_dict().values())
    trainer(precision="16-mixed", enable_checkpointing=True, max_epochs=2).fit(model, floats(), ckpt_path="last")
    assert notes("rank0")[4][:2] == [4, 32768]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mixed_precision_tracks_a_plain_autocast_loop(strategy):
    class Mixed(BySGD):
        def loss(self, batch):
            output = self(batch[0])
            assert output.dtype == self.half_dtype
            return (output - batch[1]).square().mean() / 8

    for precision, dtype, tolerance in [("bf16-mixed", torch.bfloat16, 3e-4), ("16-mixed", torch.float16, 4e-5)]:
        model = Mixed().float()
        model.half_dtype = dtype
        with torch.autocast("cpu", dtype, cache_enabled=False):
            expected = plain(model, floats())
        trainer(strategy, precision=precision).fit(model, floats())
        assert_same(model, expected, tolerance)  # four steps at the rate 0.05, each rounded to the dtype


def test_a_forward_after_a_manual_step_sees_the_new_weights_under_autocast():
    class Twice(BySGD):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(before := self.loss(batch))
            self.optimizers().step()
            self.losses = before.item(), self.loss(batch).item()

    trainer(precision="bf16-mixed").fit(model := Twice().float(), floats(8))
    assert model.losses[1] < model.losses[0]


def test_the_fused_kernel_is_used_only_where_it_is_safe_and_never_saved():
    class Looking(Regression):
        def on_train_end(self):
            self.fused = self.optimizers().param_groups[0]["fused"]

    strided, usual, off = Looking(), Looking(), Looking()
    strided.net[0].weight = nn.Parameter(torch.randn(4, 6, dtype=torch.float64).T)
    assert_matches_plain(strided, trainer(), loader())
    assert_matches_plain(usual, trainer(enable_checkpointing=True), loader())
    assert_matches_plain(off, trainer(fuse_optimizers=False), loader())
    assert (strided.fused, usual.fused, off.fused) == (None, True, None)
    assert torch.load("checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]["fused"] is None


class Quasi(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class ManualQuasi(Quasi):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure)


@pytest.mark.parametrize(("kind", "strategy"), [(Quasi, "single"), (Quasi, "ddp"), (Quasi, "dp"), (ManualQuasi, "ddp")])
def test_lbfgs(kind, strategy):
    expected = copy.deepcopy(model := kind())
    optimizer = expected.configure_optimizers()
    for batch in loader(21, 11):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := expected.loss(batch)).backward()
            return loss

        optimizer.step(closure)
    trainer(strategy).fit(model, loader(21, 11))
    assert_same(model, expected)


@pytest.mark.parametrize("strategy", ["single", "ddp", "model_parallel_ddp", "compiled_ddp"])
def test_a_gan_under_manual_optimisation(strategy):
    expected = copy.deepcopy(model := GAN())
    generating, judging = expected.configure_optimizers()
    for batch in loader():
        judging.zero_grad()
        expected.critic_loss(*batch).backward()
        nn.utils.clip_grad_norm_(expected.critic.parameters(), 0.1)
        judging.step()
        generating.zero_grad()
        expected.generator_loss(*batch).backward()
        generating.step()
    own = trainer(strategy)
    own.fit(model, loader())
    assert_same(model, expected)
    assert (own.global_step, own.callback_metrics["samples"]) == (5, 29)


def test_manual_optimisation_with_a_global_mean_and_own_accumulation():
    class Manual(BySGD):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.global_mean(self.errors(batch)).square())
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def loss(self, batches):
            return sum(self.errors(batch).mean().square() for batch in batches)

    batches, own = list(loader(22, 7)), trainer(3)
    assert_matches_plain(Manual(), own, loader(22, 7), [batches[:2], batches[2:]])
    assert own.global_step == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (GAN, {"strategy": "dp"}, "dp does not support manual optimisation"),
        (GAN, {"gradient_clip_val": 1.0}, "self.clip_gradients"),
        (Quasi, {"strategy": "fsdp"}, "does not support closure optimisers"),
        (Quasi, {"precision": "16-mixed"}, "cannot skip a step"),
    ],
)
def test_what_a_strategy_cannot_do_is_refused_at_the_start(model, options, message):
    with pytest.raises(instep.ConfigError, match=message):
        trainer(**options).fit(model(), loader())

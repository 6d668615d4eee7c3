"""Activation checkpointing, bf16 gathers and offloading, and the techniques that need more than a shard."""

import copy
import os
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from kit import BySGD, assert_same, loader, note, notes, plain, trainer
from large_kit import Block, Tiny, empty, on_mesh, pretrained, texts
from lightning.pytorch import callbacks
from models import GAN, Normed
from safetensors.torch import load_file, save_model
from torch import nn

import instep
from instep.strategies import DDP, FSDP, CompiledDDP, DataParallel, ModelParallelDDP, Strategy


class Counting(Block):
    @torch.compiler.disable
    def count(self):
        note("runs", 1)

    def forward(self, x):
        self.count()
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "devices", "replicas"),
    [(Strategy, 1, 1), (DataParallel, 2, 2), (DDP, 2, 2), (ModelParallelDDP, 2, 1), (FSDP, 2, 2)],
)
def test_checkpointed_activations_are_computed_again_with_the_same_noise(kind, devices, replicas):
    model = Tiny(dropout=0.2)
    model.net.blocks[1] = Counting(4, 0.2).double()
    options = {"blocks": ["Counting"]} if kind is FSDP else {}
    trainer(kind(**options), devices).fit(expected := copy.deepcopy(model), texts(12, 6))
    assert len(notes("runs")) == 2 * replicas
    trainer(kind(activation_checkpointing=[Counting, "net.blocks.0.mlp"], **options), devices).fit(model, texts(12, 6))
    assert_same(model, expected)
    assert len(notes("runs")) == 6 * replicas
    assert type(model.net.blocks[1]) is Counting


def test_checkpointing_a_compiled_step_and_a_name_that_is_wrong():
    expected = plain(model := BySGD(), loader(14))
    trainer(CompiledDDP(backend="aot_eager", fullgraph=True, activation_checkpointing="net"), 1).fit(model, loader(14))
    assert_same(model, expected)
    with pytest.raises(instep.ConfigError, match=r"activation_checkpointing: `Linaer`.*Did you mean `Linear`"):
        trainer(Strategy(activation_checkpointing=["Linaer"]), 1).fit(model, loader())


@pytest.mark.parametrize(("kind", "devices"), [(Strategy, 1), (DDP, 2)])
def test_batch_norm_counts_a_checkpointed_batch_once(kind, devices):
    expected = plain(model := Normed(), loader(28))
    trainer(kind(activation_checkpointing=["net"]), devices, sync_batchnorm=True).fit(model, loader(28))
    assert_same(model, expected)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.generator = nn.Linear(6, 6).double(), 0, torch.Generator().manual_seed(0)
        self.seen = torchmetrics.SumMetric()

    def forward(self, x):
        self.calls += 1
        self.seen.update(len(x))
        noise = torch.rand(x.shape, generator=self.generator) + random.random() + np.random.rand()
        return (self.layer(x) * noise / self.calls).tanh()


def test_a_checkpointed_modules_own_generators_counters_and_metrics_move_once():
    (model := BySGD()).net.insert(1, Stateful())
    trainer().fit(expected := copy.deepcopy(model), loader())
    trainer(Strategy(activation_checkpointing=Stateful), 1).fit(model, loader())
    assert_same(model, expected)
    assert (model.net[1].calls, model.net[1].seen.compute()) == (5, 29)


class Careless(BySGD):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad.norm().item()
        self.net[0].weight.grad[:2].zero_()

    def on_train_end(self):
        torch.save(self.state_dict(), f"rank{self.global_rank}.pt")
        with self.trainer.whole_model():
            self.net[0].bias.data.fill_(1 + self.global_rank)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["squares"] = checkpoint["state_dict"]["net.0.weight"].square().sum()


def test_code_that_takes_a_shard_for_the_whole_is_named():
    own = trainer("fsdp", enable_checkpointing=True, callbacks=instep.RunCheckpoint(format="sharded"))
    with pytest.warns(UserWarning) as said:
        own.fit(model := Careless(), loader(14))
    for words in ("only this rank's part", "Indexing gives a copy", "`torch.save`, at", "`net.0.bias` differently"):
        assert sum(words in str(own.message) for own in said) == 1, words
    assert model.net[0].bias.tolist() == [1] * 6
    saved = torch.load("checkpoints/last.ckpt/index")["squares"]
    assert saved.item() == pytest.approx(model.net[0].weight.square().sum().item())


class Showing(Tiny):
    def __init__(self):
        super().__init__()
        for layer in (self.net.blocks[0].mlp[0], self.net.blocks[0].norm):
            layer.register_forward_hook(lambda own, *_: note(type(own).__name__, str(own.weight.dtype)))
        self.float()


def test_linear_layers_are_gathered_in_bf16_and_give_ddps_weights():
    trainer("ddp", precision="bf16-mixed").fit(expected := copy.deepcopy(model := Showing()), texts())
    os.remove("Linear.notes")
    on_mesh((1, 2, 1), precision="bf16-mixed").fit(model, texts(), texts(4))
    assert (set(notes("Linear")), set(notes("LayerNorm"))) == ({"torch.bfloat16"}, {"torch.float32"})
    assert_same(model, expected, tolerance=1e-6)


class Clamping(Showing):
    def training_step(self, batch, batch_idx):
        self.net.blocks[0].mlp[0].weight.data.clamp_(-0.2, 0.2)
        return self.loss(batch)


class Exact(Showing):
    def on_validation_end(self):
        note("loss", self.loss(texts(4).dataset).item())


def test_weights_that_the_step_writes_stay_float32_and_a_layer_outside_autocast_works(capsys):
    on_mesh((1, 2, 1), {"blocks": []}, precision="bf16-mixed").fit(Clamping(), texts(7))
    assert set(notes("Linear")) == {"torch.float32"}
    assert "`Clamping.training_step` seems to change weights" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="runs outside autocast"):
        on_mesh((1, 2, 1), precision="bf16-mixed").fit(model := Exact(), texts(7), texts(4))
    assert notes("loss")[0] == pytest.approx(model.loss(texts(4).dataset).item(), rel=0.01)


def test_bf16_true_and_offloading():
    model, whole = pretrained()
    on_mesh((1, 2, 1), {"cpu_offload": True}, gradient_clip_val=0.3).fit(model, texts())
    assert_same(model, expected := plain(whole, texts(), clip=0.3))
    on_mesh((1, 2, 1), precision="bf16-true", gradient_clip_val=0.3).fit(model := pretrained()[0], texts())
    assert {own.dtype for own in model.parameters()} == {torch.bfloat16}
    assert_same(copy.deepcopy(model).double(), expected, tolerance=0.03)


class ByHand(Tiny):
    """It accumulates, clips and clears in the ways of plain torch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.rare = nn.Linear(2, 2).double()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + (self.rare.weight.sum() if batch_idx == 0 else 0)
        if batch_idx == 1:
            loss.backward()
        else:
            self.manual_backward(loss, retain_graph=True)
            self.manual_backward(loss * 0.5 + self.loss(batch.flip(1)))
        if batch_idx % 2:
            self.clip_gradients(self.optimizers(), 0.5)
            self.optimizers().step()
            self.log("after", self.loss(batch))
            self.zero_grad()


@pytest.mark.parametrize(("mesh", "blocks"), [((1, 3, 1), ["Block"]), ((1, 2, 2), [])], ids=str)
def test_manual_optimisation(mesh, blocks):
    (one := trainer()).fit(expected := copy.deepcopy(model := ByHand()), texts())
    (own := on_mesh(mesh, {"blocks": blocks})).fit(model, texts(), texts(4))
    assert_same(model, expected)
    assert own.callback_metrics["after"].item() == pytest.approx(one.callback_metrics["after"].item())
    assert "zero_grad" not in vars(model)


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp_blocks"])
def test_a_gan(strategy):
    trainer().fit(expected := copy.deepcopy(model := GAN()), loader())
    trainer(strategy).fit(model, loader())
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("make", "built_empty", "mesh"),
    [
        (lambda: callbacks.EMAWeightAveraging(decay=0.7), True, (1, 2, 2)),
        (lambda: callbacks.WeightAveraging(), False, (1, 2, 1)),
        (lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1), True, (1, 2, 1)),
    ],
)
def test_weight_averaging_with_a_resume(make, built_empty, mesh):
    def start():
        torch.manual_seed(0)
        return empty() if built_empty else Tiny()

    class Stopping(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            assert trainer.current_epoch < 2, "stopped"

    options = {"max_epochs": 3, "num_sanity_val_steps": 1}
    (one := trainer(callbacks=[make()], **options)).fit(expected := start(), texts(14), texts(4))
    with pytest.raises(AssertionError, match="stopped"):
        on_mesh(mesh, callbacks=[make(), Stopping()], enable_checkpointing=True, **options).fit(
            start(), texts(14), texts(4)
        )
    own = on_mesh((1, 3, 1), callbacks=[averaging := make()], enable_checkpointing=True, **options)
    own.fit(model := start(), texts(14), texts(4), ckpt_path="last")
    assert_same(model, expected)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(one.callback_metrics["val/loss"].item(), abs=1e-10)
    assert_same(averaging._average_model, one.callbacks[0]._average_model)


class Exporting(Tiny):
    def on_train_epoch_end(self):
        with self.trainer.whole_model():
            if self.trainer.is_global_zero:
                save_model(self.net, f"epoch{self.current_epoch}.safetensors")
                note("loss", self.loss(texts(4).dataset).item())
            self.net.blocks[0].mlp[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("mesh", [(1, 2, 1), (1, 2, 2)], ids=str)
def test_a_hook_can_save_run_and_change_the_whole_model(mesh):
    trainer(max_epochs=2).fit(expected := copy.deepcopy(model := Exporting()), texts(14))
    saved = load_file("epoch1.safetensors")
    on_mesh(mesh, max_epochs=2).fit(model, texts(14))
    assert_same(model, expected)
    assert_same(load_file("epoch1.safetensors"), saved)
    assert notes("loss")[2:] == pytest.approx(notes("loss")[:2], abs=1e-10)


def test_the_whole_model_on_one_rank_alone_is_an_error():
    class Alone(Tiny):
        def on_train_end(self):
            if self.trainer.is_global_zero:
                with self.trainer.whole_model():
                    pass

    with pytest.raises(instep.ConfigError, match="Enter it on every rank"):
        on_mesh((1, 2, 1)).fit(Alone(), texts(7))

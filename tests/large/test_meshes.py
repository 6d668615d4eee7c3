"""Hybrid sharding and tensor parallelism change no result."""

import copy
import signal

import pytest
import torch
from kit import assert_same, note, notes, plain, trainer
from large_kit import MESHES, PLAN, Block, Tiny, empty, on_mesh, pretrained, texts
from torch import nn

import instep
from instep.strategies import FSDP


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_mesh_gives_a_plain_loops_weights_and_logs(mesh):
    """The last batch has two samples, so some shares are empty."""
    model, whole = pretrained(heads=3 if mesh[2] == 3 else 4)
    own = on_mesh(mesh, accumulate_grad_batches=2, gradient_clip_val=0.3)
    own.fit(model, texts(), texts(9))
    assert_same(model, expected := plain(whole, texts(23, 14), clip=0.3))
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected.loss(texts(9).dataset).item(), abs=1e-10)
    assert model.net.blocks[0].attention.n_heads == whole.net.blocks[0].attention.n_heads


class InFloat32(nn.Module):
    def forward(self, x):
        return x.float().tanh().to(x.dtype)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_float64_model_with_a_float32_layer_is_exact_at_three_ranks(strategy):
    (model := Tiny()).net.blocks[0].mlp[1] = InFloat32()
    expected = plain(model, texts())
    trainer(strategy, 3).fit(model, texts())
    assert_same(model, expected)


class Limited(Tiny):
    def __init__(self):
        super().__init__(dropout=0.2)
        self.limit, self.signal_at = instep.Constraint("<=", 2.0, lr=0.1, damping=0.5), None

    def training_step(self, batch, batch_idx):
        errors = self.errors(batch)
        self.log("train/loss", errors.mean(), on_step=False, on_epoch=True)
        if (self.global_step, self.global_rank) == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        return {"loss": errors.square().mean() + self.limit(errors), "weight": len(batch)}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)


@pytest.mark.parametrize(("first", "second"), [((1, 2, 2), (2, 2, 1)), ((2, 1, 2), (1, 3, 1))], ids=str)
def test_constraints_and_exact_noise_hold_across_a_resume_on_another_mesh(first, second, recwarn):
    options = {"exact_noise": True, "max_epochs": 2, "gradient_clip_val": 0.5, "micro_batch_size": 3}
    (one := trainer(**options)).fit(expected := empty(Limited), texts())
    (model := empty(Limited)).signal_at = 1, 3
    with pytest.raises(SystemExit):
        on_mesh(first, enable_checkpointing=True, **options).fit(model, texts())
    (own := on_mesh(second, enable_checkpointing=True, **options)).fit(
        model := empty(Limited), texts(), ckpt_path="last"
    )
    assert_same(model, expected)
    assert own.callback_metrics["train/loss"].item() == pytest.approx(
        one.callback_metrics["train/loss"].item(), abs=1e-10
    )
    assert not [own for own in recwarn if "exact_noise" in str(own.message)]


def test_a_whole_model_without_blocks_compiled_or_with_layers_that_stand_alone():
    alone = {"net.blocks.0.mlp.0": "colwise_gather_output", "net.blocks.1.mlp.3": "rowwise_split_input"}
    for strategy in ({"blocks": []}, {"tensor_plan": alone}, {"compile": {"backend": "eager"}}):
        expected = plain(model := Tiny(), texts(16), clip=0.3)
        on_mesh((1, 1, 2), strategy, gradient_clip_val=0.3).fit(model, texts(16))
        assert_same(model, expected)


class WithHeadNorm(Block):
    def __init__(self):
        super().__init__(4, 0.0)
        self.mlp[1] = nn.PReLU()


def test_a_parameter_between_split_layers_is_named_and_then_summed():
    model = Tiny()
    model.net.blocks[0] = WithHeadNorm().double()
    expected, blocks = plain(model, texts()), {"blocks": ["net.blocks"]}
    with pytest.raises(instep.ConfigError, match=r"`net.blocks.0.mlp.1.weight` is used between.*replicated_with_grad"):
        on_mesh((1, 1, 2), blocks).fit(model, texts())
    on_mesh((1, 1, 2), blocks | {"tensor_plan": PLAN | {"net.blocks.0.mlp.1": "replicated_with_grad_allreduce"}}).fit(
        model, texts()
    )
    assert_same(model, expected)


class Noting(nn.Module):
    def forward(self, x):
        self.penalty = x.abs().mean()
        return x


def test_a_later_call_takes_a_model_of_which_only_some_layers_were_split_and_verify_finds_a_difference():
    own = on_mesh((1, 1, 2), {"tensor_plan": {name: style for name, style in PLAN.items() if "mlp" in name}})
    own.fit(model := Tiny(), texts(7))
    torch.testing.assert_close(own.predict(model, texts(7)), [model.predict_step(texts(7).dataset).detach()])
    model.errors = lambda ids, errors=model.errors: errors(ids) * len(ids)
    assert not on_mesh((1, 2, 2)).verify(model, texts(7), steps=1)


def test_what_does_not_divide_or_cannot_be_split_is_refused():
    with pytest.raises(instep.ConfigError, match=r"6 / \(2 × 2\) = 1.5 shards"):
        trainer(FSDP(replicas=2, tensor_parallel=2), 6)
    for bad, message in [
        ({"replicas": 0}, "count of at least 1"),
        ({"tensor_plan": {"a": "colwize"}}, "Did you mean `colwise`"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            FSDP(**bad)
    mixing, noting = Tiny(), Tiny()
    mixing.net.blocks[1].mlp[1], noting.net.blocks[0].mlp[1] = nn.Softmax(-1), Noting()
    for layer in mixing.net.blocks[1].mlp[::3]:
        layer.weight.data.zero_(), layer.bias.data.zero_()
    for model, plan, message in [
        (Tiny(heads=3), PLAN, r"heads of `net.blocks.0.attention`: n_heads is 3, and 3 / 2 = 1.5. Choose from: 1, 3"),
        (Tiny(), "auto", "no plan of its own"),
        (Tiny(), {"blocks.*.mlp.0": "colwise"}, "no submodule"),
        (Tiny(), {"net.head": "colwise"}, "its weight is tied"),
        (Tiny(), {"net.blocks.0.mlp.0": "colwise"}, "no 'rowwise' layer joins them"),
        (mixing, PLAN, "`net.blocks.1.mlp` gives another result"),
        (noting, PLAN, "another result, for its attribute `1.penalty`"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            on_mesh((1, 1, 2), {"tensor_plan": plan}).fit(model, texts())


class Looking(Tiny):
    def on_train_batch_end(self, *_):
        note("messages", self.trainer.strategy.world.exchanges)


def test_a_steady_step_sends_no_message_on_the_host():
    on_mesh((1, 2, 1)).fit(Looking(), texts(48, 6))
    assert len(set(notes("messages")[8:])) == 1


class Skipping(Tiny):
    """Leaves out a block in the steps and on the ranks that it is told."""

    def __init__(self, steps, ranks):
        super().__init__()
        self.skips = steps, ranks

    def training_step(self, batch, batch_idx):
        x = self.net.embedding(batch[:, :-1])
        for block in self.net.blocks[: 2 - (batch_idx in self.skips[0] and self.global_rank in self.skips[1])]:
            x = block(x)
        return x.square().mean()


def test_all_ranks_may_change_their_blocks_and_one_alone_gets_an_error():
    trainer().fit(expected := copy.deepcopy(model := Skipping({3, 4, 6}, {0, 1})), texts(48, 6))
    on_mesh((1, 2, 1)).fit(model, texts(48, 6))
    assert_same(model, expected)
    with pytest.raises(instep.ConfigError, match=r"rank 0 reached `net.blocks.1`, rank 1 reached `the end of"):
        on_mesh((1, 2, 1)).fit(Skipping({5}, {1}), texts(48, 6))

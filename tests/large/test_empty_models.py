"""Models that are built without weights get the values that their constructor, files or checkpoint would give."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from kit import STRATEGIES, BySGD, assert_same, loader, plain, trainer
from large_kit import Pretrained, Tiny, empty, is_mapped, on_mesh, pretrained, texts, weights_of
from safetensors.torch import save_file
from torch import nn

import instep


def initialised(model, strategy="single", replicas=None, **options):
    trainer(strategy, replicas, max_epochs=0, **options).fit(model, loader())
    return model


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pretrained_weights_ties_and_buffers_reach_every_strategy(strategy):
    model, whole = pretrained()
    assert all(own.is_meta for own in model.parameters())
    held, own = model.net.embedding.weight, trainer(strategy)
    own.fit(model, texts())
    assert_same(model, expected := plain(whole, texts()))
    assert model.net.head.weight is model.net.embedding.weight is held
    assert {type(own) for own in model.parameters()} == {nn.Parameter}
    assert torch.equal(model.net.positions, whole.net.positions)
    assert strategy in ("single", "dp") or is_mapped(held)
    if strategy in ("ddp", "fsdp"):  # a second call starts from the file, and the model stays in it
        own.max_epochs = 2
        own.fit(model, texts())
        assert_same(model, plain(whole, texts(), epochs=2))
        assert is_mapped(held)
        assert own.optimizers[0].state[held]["momentum_buffer"].shape == expected.net.head.weight.shape


class Particular(BySGD):
    """Initialised in the ways that `reset_parameters` knows nothing of."""

    def __init__(self):
        super().__init__()
        self.drawn = nn.Parameter(torch.randn(200, 50) * 0.02 + 3)
        self.cut, self.orthogonal, self.zeros = nn.Linear(100, 100), nn.Linear(8, 8), nn.Linear(3, 3)
        nn.init.trunc_normal_(self.cut.weight, std=1.0, a=-0.5, b=0.5)
        nn.init.orthogonal_(self.orthogonal.weight, gain=2)
        self.zeros.apply(lambda own: own.weight.data.zero_())
        self.table = nn.Embedding(5, 4, padding_idx=2)
        self.given = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.twin = copy.deepcopy(self.net)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(5, 3))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))
        self.memory = nn.LSTM(3, 4)
        with torch.no_grad():
            self.memory.bias_ih_l0[4:8].fill_(1)
        self.limit = instep.Constraint("<=", 0.5, init=2.0)
        self.cut.weight.data = self.cut.weight.data + 0
        self.zeros.weight.data = torch.zeros(3, 3)
        start = torch.randn(5)
        self.anchored = nn.Parameter(start.clone())
        self.register_buffer("anchor", start.clone())


def test_the_constructors_own_initialisation_is_run_and_is_the_same_at_any_world_size():
    model = empty(Particular)
    nn.init.constant_(model.cut.bias, 7)  # even after the context
    model.zeros.load_state_dict({"bias": torch.ones(3)}, strict=False)
    others = [copy.deepcopy(model) for _ in range(3)]
    initialised(model)
    assert (model.drawn.mean().item(), model.drawn.std().item()) == pytest.approx((3, 0.02), rel=0.03)
    assert 0.49 < model.cut.weight.abs().max() <= 0.5
    torch.testing.assert_close(
        model.orthogonal.weight @ model.orthogonal.weight.T, 4 * torch.eye(8).double(), atol=1e-5, rtol=0
    )
    assert not model.zeros.weight.any()
    assert (model.zeros.bias.tolist(), model.cut.bias.unique().tolist()) == ([1] * 3, [7])
    assert model.table.weight.any(1).tolist() == [True, True, False, True, True]
    assert (model.given.tolist(), model.limit.multiplier.tolist()) == ([1, 2, 3], [2])
    assert torch.equal(model.anchored, model.anchor)
    assert_same(model.twin, model.net, tolerance=0)
    torch.testing.assert_close(model.normed.weight, model.normed.parametrizations.weight.original1, atol=1e-6, rtol=0)
    assert torch.linalg.matrix_norm(model.spectral.eval().weight, 2).item() == pytest.approx(1, abs=0.05)
    assert (model.memory.bias_ih_l0 == 1).tolist() == [False] * 4 + [True] * 4 + [False] * 8
    assert_same(initialised(others[0], "fsdp", 3), model, tolerance=0)
    assert_same(initialised(others[1], "ddp"), model, tolerance=0)
    assert not torch.equal(initialised(others[2], seed=1).drawn, model.drawn)


def test_models_from_two_contexts_differ_and_torchs_own_meta_device_works_too():
    model = BySGD()
    model.first, model.second = empty(nn.Linear, 9, 9), empty(nn.Linear, 9, 9)
    with torch.device("meta"):
        model.third, model.limit = nn.Sequential(nn.Linear(100, 9), nn.BatchNorm1d(9)), instep.Constraint("<=", 1.0)
    initialised(model, "fsdp")
    assert not torch.equal(model.first.weight, model.second.weight)
    assert 0.09 < model.third[0].weight.abs().max() <= 0.1
    assert model.third[1].running_var.tolist() == [1] * 9
    with torch.device("meta"):
        model.own = nn.ParameterDict({"scale": nn.Parameter(torch.ones(3))})
    with pytest.raises(instep.ConfigError, match=r"Nothing gives `own.scale` any values.*empty_weights"):
        initialised(model)


class Late(Pretrained):
    def __init__(self):
        instep.Module.__init__(self)
        self.limit = instep.Constraint("<=", 1.0, lr=0.1)

    def configure_model(self):
        if not hasattr(self, "net"):
            with self.trainer.init_module(empty_init=True):
                self.net = Tiny().net.to(self.device)

    def training_step(self, batch, batch_idx):
        errors = self.errors(batch)
        return errors.mean() + self.limit(errors)


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp"])
def test_a_model_that_configure_model_builds_empty_with_a_constraint(strategy):
    whole = Late()
    whole.net = pretrained()[1].net
    with pytest.warns(UserWarning, match="`initial_weights` is not used for the model"):
        trainer().fit(whole, texts())
    trainer(strategy).fit(model := Late(), texts())
    assert_same(model, whole)
    assert model.limit.multiplier > 0
    assert model.net.head.weight is model.net.embedding.weight
    assert strategy == "single" or is_mapped(model.net.head.weight)


def test_a_folder_of_shards_and_an_inner_modules_own_file():
    model, whole = pretrained()
    weights, inner = weights_of(whole.net), {"weight": torch.full((12,), 2.0), "bias": torch.zeros(12).bfloat16()}
    Path("folder").mkdir()
    homes = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(homes.values()):
        save_file({name: own for name, own in weights.items() if homes[name] == file}, f"folder/{file}")
    Path("folder/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}), encoding="utf-8-sig")
    save_file(inner, "folder/stray.safetensors")

    class Both(Tiny):
        def initial_weights(self):
            return {"net.blocks.1.norm": Path("folder/stray.safetensors"), "net": "folder"}

    whole.net.blocks[1].norm.load_state_dict(inner)
    on_mesh((1, 2, 2), max_epochs=0).fit(model := empty(Both), texts())
    assert_same(model, whole, tolerance=0)


def test_a_missing_spare_or_misshapen_tensor_is_named():
    model, whole = pretrained()
    weights = weights_of(whole.net)
    del weights["blocks.0.norm.weight"]
    save_file(weights | {"pooler.weight": torch.ones(2)}, "net.safetensors")
    with pytest.warns(UserWarning) as said:
        initialised(model)
    assert "lacks `blocks.0.norm.weight`" in str(said[0].message)
    assert "also holds `pooler.weight`" in str(said[1].message)
    assert_same(model, whole, tolerance=0)
    save_file(weights | {"embedding.weight": torch.ones(10, 12)}, "misshapen.safetensors")
    save_file({"other": torch.ones(1)}, "other.safetensors")
    Path("cut.safetensors").write_bytes(Path("net.safetensors").read_bytes()[:-9])
    Path("bare").mkdir()
    for source, message in {
        "misshapen.safetensors": r"`embedding.weight` is \(10, 12\) there and \(11, 12\) here",
        "other.safetensors": "holds none of its weights: it has `other`",
        "cut.safetensors": "cannot be read as safetensors",
        "gone.safetensors": "no such file or folder",
        "bare": "holds no .safetensors file",
    }.items():
        (model := empty(Pretrained)).source = source
        with pytest.raises(instep.ConfigError, match=message):
            initialised(model)
        model.source = "net.safetensors"  # nothing is lost
        with pytest.warns(UserWarning):
            assert_same(initialised(model), whole, tolerance=0)


def test_evaluation_and_a_prediction_folder_of_an_empty_model():
    model, whole = pretrained()
    (scores,) = on_mesh((1, 2, 1)).validate(model, texts(21), verbose=False)
    assert scores["val/loss"] == pytest.approx(whole.loss(texts(21).dataset).item(), abs=1e-12)
    on_mesh((1, 1, 2)).predict(empty(Pretrained), texts(), output_dir="out")
    torch.testing.assert_close(
        list(instep.load_predictions("out")), [whole.predict_step(own).detach() for own in texts()]
    )
    trainer().predict(model, texts(), output_dir="out")  # it has the same weights, so the folder is its own


class Heavy(BySGD):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(2100, 2100, dtype=torch.float64))

    def loss(self, batch):
        return super().loss(batch) * self.table[::700, ::700].mean()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_large_whole_model_keeps_its_memory_and_its_optimiser_waits_in_a_file(strategy):
    expected, own = plain(model := Heavy(), loader(7), epochs=2), trainer(strategy)
    address = model.table.data_ptr()
    own.fit(model, loader(7))
    assert is_mapped(own._last_fit.state["optimizers"][0]["state"][0]["momentum_buffer"])
    own.max_epochs = 2
    own.fit(model, loader(7))
    assert_same(model, expected)
    assert model.table.data_ptr() == address
    assert not list(Path().iterdir())


def test_a_model_that_is_loaded_inside_the_context_stays_empty_until_the_ranks_read_it():
    on_mesh((1, 2, 1), enable_checkpointing=True).fit(trained := empty(), texts(7))
    with instep.empty_weights():
        model = Tiny.load_from_checkpoint("checkpoints/last.ckpt")
    assert model.net.head.weight.is_meta
    assert trained.net.head.weight.detach().numpy().tobytes()[:64] not in pickle.dumps(model)
    on_mesh((1, 3, 1)).validate(model, texts(7), verbose=False)
    assert_same(model, trained, tolerance=0)


class Distilling(Pretrained):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.starts = [own.detach().clone() for own in self.net.blocks[0].norm.parameters()]


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
def test_what_the_constructor_copies_from_a_submodule_has_its_initial_weights(strategy):
    _, whole = pretrained()
    save_file({name: own + 1 for name, own in weights_of(whole.net).items()}, "net.safetensors")
    model = initialised(empty(Distilling), strategy, precision="32-true")
    assert_same(model.teacher, model.net, tolerance=0)
    assert [own.unique().item() for own in model.starts] == [2, 1]


def test_reading_an_empty_parameter_is_explained():
    with pytest.raises(instep.ConfigError, match=r"no values yet, at .*test_empty_models.py"), instep.empty_weights():
        nn.Linear(2, 2).weight.sum().item()

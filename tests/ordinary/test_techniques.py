"""Techniques that need more of the Trainer than `programs.py` uses: validation, resumes, manual optimisation."""

import copy
import enum

import pytest
import torch
from kit import BySGD, Regression, assert_matches_plain, assert_same, loader, pairs, plain, trainer
from programs import Damaged, Sharp, without_damaged
from torch import nn
from torch.utils.data import DataLoader

import instep


class Averaging(torch.optim.Optimizer):
    """Schedule-free in outline: it trains at one point, and `mode(False)` moves the weights to the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0, "training": True})

    @torch.no_grad()
    def mode(self, training):
        group = self.param_groups[0]
        for p in group["params"]:
            if group["training"] != training and p in self.state:
                fast, mean = self.state[p]["fast"], self.state[p]["mean"]
                p.data.copy_(mean.lerp(fast, 0.1) if training else mean)
        group["training"] = training

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        group["count"] += 1
        for p in group["params"]:
            state = self.state[p] = self.state[p] or {"fast": p.clone(), "mean": p.clone()}
            state["mean"].lerp_(state["fast"].sub_(0.1 * p.grad), 1 / group["count"])
            p.copy_(state["mean"].lerp(state["fast"], 0.1))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_blocks"])
def test_a_schedule_free_optimiser_validates_its_average(strategy):
    class Free(Regression):
        def configure_optimizers(self):
            return Averaging(self.parameters())

        def on_train_batch_start(self, *_):
            self.optimizers().mode(True)

        def on_validation_start(self):
            self.optimizers().mode(False)

    expected = copy.deepcopy(model := Free())
    optimizer = expected.configure_optimizers()
    for batch in list(loader()) * 2:
        optimizer.zero_grad(), expected.loss(batch).backward(), optimizer.step()
    optimizer.mode(False)
    (own := trainer(strategy, max_epochs=2)).fit(model, loader(), loader())
    assert_same(model, expected)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected.loss(pairs(29).tensors).item(), abs=1e-10)


def test_manual_optimisation_with_hooks_on_parameters_and_a_closure():
    class Manual(BySGD):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
            return Sharp(self.parameters(), lr=0.05)

        def two_backwards(self, batch, optimizer, backward):
            optimizer.zero_grad()
            backward(self.loss(batch)), backward(self(batch[0]).square().mean())

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.step(lambda: self.two_backwards(batch, optimizer, self.manual_backward))

    expected = copy.deepcopy(model := Manual())
    optimizer = expected.configure_optimizers()
    for batch in loader():
        optimizer.step(lambda batch=batch: expected.two_backwards(batch, optimizer, torch.Tensor.backward))
    trainer(3).fit(model, loader())
    assert_same(model, expected)


def test_an_optimiser_that_takes_its_first_step_before_its_closure():
    class TwoSteps(torch.optim.SGD):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.data -= 0.05 * p.grad
            closure()
            super().step()

    class Twice(BySGD):
        def configure_optimizers(self):
            return TwoSteps(self.parameters(), lr=0.05)

    class Plain(BySGD):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    (start := Plain()).load_state_dict((model := Twice()).state_dict())
    trainer(2).fit(model, loader())
    assert_same(model, plain(start, [batch for batch in loader() for _ in range(2)]))


def test_logs_count_the_rows_that_the_collate_returned():
    data = DataLoader(Damaged(), 6, collate_fn=without_damaged)
    rows = [torch.cat(column) for column in zip(*data, strict=True)]
    for own in (trainer(), trainer(3)):
        (result,) = own.validate(model := Regression(), data, verbose=False)
        assert result["val/loss"] == pytest.approx(model.loss(rows).item(), abs=1e-10)


def test_lazy_layers_start_as_on_one_device():
    def fitted(strategy):
        torch.manual_seed(0)
        model = Regression()
        model.net[0], model.net[2] = nn.LazyLinear(6), nn.LazyLinear(1)
        trainer(strategy, enable_model_summary=True, fuse_optimizers=False).fit(model, loader())
        return model

    expected = fitted("single")
    for strategy in ("dp", "ddp", "fsdp"):
        assert_same(fitted(strategy), expected)


def test_a_lazy_layer_that_the_step_does_not_reach_is_named():
    model = Regression()
    model.spare = nn.LazyLinear(3)
    with pytest.raises(instep.ConfigError, match=r"`spare\.weight` belongs to a lazy module"):
        trainer("dp").fit(model, loader())


class Split(enum.Enum):
    TRAIN = "train"


def test_enum_keys_come_back_from_a_checkpoint():
    class Keeping(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["counts"] = {Split.TRAIN: 3, "train": 4}

        def on_load_checkpoint(self, checkpoint):
            self.counts = checkpoint["counts"]

    trainer(enable_checkpointing=True).fit(Keeping(), loader())
    trainer().validate(model := Keeping(), loader(), ckpt_path="checkpoints/last.ckpt", verbose=False)
    assert model.counts == {Split.TRAIN: 3, "train": 4}


def test_sparse_embeddings_under_dp():
    class Looking(BySGD):
        def forward(self, x):
            return self.net(x + self.table((x[:, 0] > 0).long()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    model = Looking()
    model.table = nn.Embedding(2, 4, sparse=True).double()
    assert_matches_plain(model, trainer("dp"), loader())


def test_a_model_with_lazy_layers_is_usable_after_its_trial_step_has_failed():
    model = Regression()
    model.net[2] = nn.LazyLinear(1)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        trainer("dp").fit(model, DataLoader(pairs(8, features=3), 4))
    assert model.double()(torch.ones(2, 4).double()).shape == (2, 1)


def test_a_list_that_a_step_shortens_is_named_under_dp():
    class Recent(Regression):
        def loss(self, batch):
            self.recent.append(float(batch[1].mean()))
            self.recent.pop(0)
            self.all.append(len(batch[1]))
            return super().loss(batch)

    model = Recent()
    model.recent, model.all = [0.0, 0.0], []
    with pytest.warns(UserWarning, match="gives `model.recent` another value on each replica"):
        trainer("dp").fit(model, loader(14, 7))
    assert sum(model.all) == 14


def test_a_module_with_two_names_is_placed_once():
    model = Regression()
    model.net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)).double()
    model.body = model.net[1]
    model.head = model.last = nn.Linear(6, 6).double()
    assert_matches_plain(model, trainer("model_parallel_ddp", 1), loader())

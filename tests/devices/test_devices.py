"""Placement on distinct devices, under every strategy."""

import signal
from pathlib import Path

import pytest
import torch
import torchmetrics
from device_kit import COUNT, KIND, REAL, devices_for, indices, name, trainer
from kit import STRATEGIES, BySGD, assert_matches_plain, assert_same, loader, note, notes, pairs, plain
from models import Bounded, Normed, Poisoned, Tokens, by_hand, with_tokens
from resumable import Resumable, fit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.strategies import CompiledDDP, ModelParallelDDP
from instep.strategies.doctor.command import examine, render
from instep.testing import check_strategy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_matches_a_plain_loop(strategy):
    chosen = CompiledDDP(backend="aot_eager") if strategy == "compiled_ddp" else strategy
    assert check_strategy(chosen, devices_for(strategy), KIND) < 1e-10


@pytest.mark.parametrize("strategy", ["single", "dp", "ddp", "model_parallel_ddp", "fsdp"])
def test_tokens_constraints_and_batch_norm_on_devices(strategy):
    assert_matches_plain(Tokens(), trainer(strategy), with_tokens([1, 9, 3, 7, 0, 0, 4, 2, 5], 4))
    assert_matches_plain(Normed(), trainer(strategy, sync_batchnorm=True), loader(16, 7))
    expected = by_hand(model := Bounded(), loader())
    trainer(strategy).fit(model, loader())
    assert_same(model, expected)


def test_dp_splits_five_rows_and_merges_any_output():
    class Varied(BySGD):
        def __init__(self):
            super().__init__()
            self.mean, self.targets = torchmetrics.MeanMetric(), []

        def training_step(self, batch, batch_idx):
            note("places", [str(self.device), str(batch[0].device), str(self.net[0].weight.device), len(batch[0])])
            self.mean(batch[1])
            self.targets.append(batch[1])
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return {
                "loss": self.loss(batch),
                "rows": float(len(batch[0])),
                "tag": "train",
                "maps": [batch[0], batch[1]],
            }

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs = outputs

    model, own, (x, y) = Varied(), trainer("dp"), pairs(5).tensors
    loss = model.loss((x, y)).item()
    assert_matches_plain(model, own, loader(5, 5))
    assert sorted(notes("places"), key=lambda row: -row[3]) == [[name(1)] * 3 + [3], [name(3)] * 3 + [2]]
    assert (model.outputs["loss"].item(), model.outputs["rows"]) == pytest.approx((loss, (3 * 3 + 2 * 2) / 5))
    assert torch.equal(torch.cat(model.targets).cpu(), y)
    assert model.outputs["tag"] == "train"
    torch.testing.assert_close(model.outputs["maps"], [x, y], check_device=False)
    assert own.callback_metrics["mean"].item() == pytest.approx(y.mean().item(), abs=1e-6)


def test_dp_with_permuted_input_a_two_layer_lstm_and_tied_weights():
    class Recurrent(BySGD):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4, num_layers=2, batch_first=True).double()
            self.first, self.second = nn.Linear(4, 4).double(), nn.Linear(4, 4).double()
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.net(self.second(self.lstm(self.first(x))[0][:, -1]))

    x = torch.randn(3, 4, 11, dtype=torch.float64).permute(2, 0, 1)
    batches = list(zip(x.split(5), pairs(11).tensors[1].split(5), strict=True))
    assert not batches[0][0].is_contiguous()
    assert_matches_plain(Recurrent(), trainer("dp"), batches)


class TwoWays(BySGD):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2).double(), nn.ModuleList([nn.Linear(4, 2).double()])

    def forward(self, x):
        return self.net(torch.cat([self.left(x), self.right[0](x)], 1))

    def on_train_start(self):
        note("places", [self.global_rank, *(str(own.weight.device) for own in (self.left, self.right[0], self.net[2]))])


def test_model_parallel_ddp_as_two_ranks_of_two_devices(capsys):
    strategy = ModelParallelDDP(device_map={"right": 1, "net.0": 1, "net.2": 1})
    assert_matches_plain(TwoWays(), trainer(strategy), loader())
    assert sorted(notes("places")) == [[0, name(0), name(1), name(1)], [1, name(2), name(3), name(3)]]
    assert f"device 1 ({name(1)}), 47 parameters: right, net.0, net.2" in capsys.readouterr().out


def test_an_automatic_map_balances_by_size(capsys):
    model = BySGD()
    model.net = nn.Sequential(nn.Linear(4, 8), *(nn.Linear(8, 8) for _ in range(4)), nn.Linear(8, 1)).double()
    assert_matches_plain(model, trainer("model_parallel_ddp"), loader())
    assert "153 parameters: net.3, net.4, net.5" in capsys.readouterr().out


@pytest.mark.skipif(COUNT < 4, reason="needs four distinct devices")
def test_a_module_that_places_itself_keeps_its_placement():
    class Placed(TwoWays):
        def forward(self, x):
            return self.net(torch.cat([self.left(x.to(self.left.weight.device)).to(x.device), self.right[0](x)], 1))

    expected = plain(model := Placed(), loader())
    model.to(name(0)).left.to(name(1))
    trainer("model_parallel_ddp").fit(model, loader())
    assert_same(model, expected)
    assert sorted(notes("places")) == [[0, name(1), name(0), name(0)], [1, name(3), name(2), name(2)]]


@pytest.mark.skipif(COUNT < 2, reason="needs two distinct devices")
def test_a_submodule_that_moves_during_forward_is_named_with_the_fix():
    class Moving(TwoWays):
        def forward(self, x):
            self.left.to(name(1))
            return super().forward(x)

    message = rf"`left.weight` moved from {name(0)} to {name(1)} during forward.*device_map=\{{'left': 1\}}"
    with pytest.raises(instep.ConfigError, match=message):
        trainer(ModelParallelDDP(device_map={}), devices=[0, 1]).fit(Moving(), loader())


def test_bad_placements_are_named():
    tied = TwoWays()
    tied.right[0].weight = tied.left.weight
    for model, options, message in [
        (TwoWays(), {"strategy": ModelParallelDDP(device_map={"rihgt": 1})}, "Did you mean `right`"),
        (tied, {"strategy": ModelParallelDDP(device_map={"right": 1})}, "one tied weight"),
        (tied, {"strategy": "ddp", "devices": COUNT + 1}, f"this machine has {COUNT} {KIND} device"),
        (tied, {"strategy": "model_parallel_ddp", "devices": indices(0, 1, 2)}, "3 is no multiple"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            trainer(**options).fit(model, loader())


@pytest.mark.parametrize("strategy", ["dp", "ddp", "model_parallel_ddp"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_autocast_reaches_every_replica(strategy, precision, dtype):
    class Mixed(BySGD):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            assert output.dtype == dtype
            return (output - batch[1]).square().mean() / 8

        def loss(self, batch):
            return super().loss(batch) / 8

    data = DataLoader(TensorDataset(*(column.float() for column in pairs(32).tensors)), 8)
    expected = plain(model := Mixed().float(), data)
    trainer(strategy, precision=precision).fit(model, data)
    assert_same(model, expected, tolerance=torch.finfo(dtype).eps / 10)


@pytest.mark.parametrize("strategy", ["single", "ddp"])
def test_a_nan_that_is_read_one_step_late_reaches_no_checkpoint(strategy):
    run_checkpoint = instep.RunCheckpoint(every_minutes=0)
    with pytest.raises(instep.NonFiniteError, match=r"loss is not finite at step 1, on rank \d \(batch 1,.* 12"):
        trainer(strategy, enable_checkpointing=True, callbacks=run_checkpoint).fit(Poisoned(), loader())
    assert all(torch.load(path)["global_step"] == 1 for path in Path().glob("checkpoints/*"))


def test_a_signal_saves_and_the_resume_is_bit_for_bit():
    options = {"accelerator": KIND, "devices": indices(1, 3)}
    fit(expected := Resumable(), "ddp", "whole", **options)
    model = Resumable()
    model.signal_at = 3, 1, signal.SIGTERM
    with pytest.raises(SystemExit):
        fit(model, "ddp", "parts", **options)
    fit(model := Resumable(), "ddp", "parts", ckpt_path="last", **options)
    assert_same(model, expected, tolerance=0)


def test_the_doctor_finds_the_machine_ready():
    report = examine(KIND if REAL else "cpu")  # its probes are fresh processes, which know no simulated device
    assert report["ready"], render(report)


@pytest.mark.parametrize(("experiment", "strategy"), [("split_birnn", "model_parallel_ddp"), ("detector", "dp")])
def test_the_experiments_give_the_same_numbers_on_devices(experiment, strategy):
    devices = str(devices_for(strategy)).replace(" ", "")
    overrides = [f"experiment={experiment}", f"strategy={strategy}", f"trainer.devices={devices}", "verify_steps=2"]
    assert instep.run(instep.compose([*overrides, "data.batch_size=5"]), "verify").result

"""Models of a realistic size, in the precisions that people use, against a plain loop on the same device.

The simulated device takes small ones, and has the test backend in place of CUDA graphs.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from device_kit import KIND, REAL, devices_for, distinct, indices, trainer
from graph_backend import OPTIONS
from kit import assert_same, loader, note, notes, pairs
from models import Deep, Hoarding
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.strategies import DDP

pytestmark = pytest.mark.gpu
WIDTH, LAYERS, TOKENS, WORDS, BATCH = (512, 6, 128, 8192, 32) if REAL else (16, 2, 4, 32, 8)
GRAPHS = {"mode": "reduce-overhead"} if REAL else OPTIONS


class Language(instep.Module):
    """27 million parameters, in several of DDP's buckets."""

    def __init__(self):
        super().__init__()
        layers = [nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
        self.net = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]).flatten(0, 1).float(), batch[0].flatten())

    def on_train_start(self):
        note("backend", [dist.get_backend(), dist.get_world_size()] if dist.is_initialized() else None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def update_of(model, start):
    return torch.cat(
        [(new.cpu() - old).flatten() for new, old in zip(model.parameters(), start.parameters(), strict=True)]
    )


def assert_close_to_plain(own, precision, accumulate=1):
    """The whole update may differ by a few of the precision's rounding errors. Summing one rank's half would be 50%."""
    start, tokens = Language(), torch.randint(WORDS, (4 * BATCH, TOKENS))
    expected = copy.deepcopy(start).to(f"{KIND}:0")
    optimizer = expected.configure_optimizers()
    for rows in tokens.split(BATCH * accumulate):
        optimizer.zero_grad()
        with torch.autocast(KIND, torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = expected.training_step([rows.to(f"{KIND}:0")], 0)
        loss.backward()
        optimizer.step()
    own.fit(model := copy.deepcopy(start), DataLoader(TensorDataset(tokens), BATCH))
    theirs = update_of(expected, start)
    assert (update_of(model, start) - theirs).norm() / theirs.norm() < (0.05 if precision == "bf16-mixed" else 1e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gradients_go_through_the_devices_own_backend(strategy, precision):
    assert_close_to_plain(trainer(strategy, devices=distinct(8), precision=precision), precision)
    assert notes("backend")[0] == ["nccl" if REAL else "gloo", len(distinct(8))]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_two_ranks_on_one_device(precision):
    assert_close_to_plain(trainer("ddp", devices=[0, 0], precision=precision), precision)
    assert notes("backend") == [["gloo", 2]] * 2


def test_cuda_graphs_with_accumulation_over_several_buckets():
    own = trainer(DDP(compile=GRAPHS), devices=distinct(), precision="bf16-mixed", accumulate_grad_batches=2)
    assert_close_to_plain(own, "bf16-mixed", accumulate=2)


def test_cuda_graphs_leave_logs_metrics_constraints_and_predictions_whole():
    class Bound(Hoarding):
        def setup(self, stage):
            note("bound", [self.global_rank, torch.accelerator.current_device_index()])

    model, results = Bound(), []
    for strategy in ("single", DDP(compile=GRAPHS)):
        (own := trainer(strategy)).fit(trained := copy.deepcopy(model), loader(48, 8), loader(32, 8))
        results.append([trained.state_dict(), dict(own.callback_metrics)])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=1e-6)  # one metric counts in float32
    assert sorted(notes("bound")[1:]) == [[0, indices(1)[0]], [1, indices(3)[0]]]
    torch.testing.assert_close(torch.cat(own.predict(trained, loader(32, 8))), trained(pairs(32).tensors[0]).detach())


def test_cuda_graphs_around_synchronised_batch_norm_and_a_constraint():
    trainer("single").fit(expected := copy.deepcopy(model := Deep()), loader(40, 8))
    trainer(DDP(compile=GRAPHS | {"fullgraph": True}), sync_batchnorm=True).fit(model, loader(40, 8))
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("experiment", "strategy", "metric", "goal"),
    [
        ("digits", "ddp", "val/accuracy", 0.95),
        ("constrained_vae", "ddp", "train/rate/multiplier", 0),
        ("split_birnn", "model_parallel_ddp", "val/accuracy", 0.95),
        ("detector", "ddp", "val/f1", 0.7),
        ("embed_volumes", "compiled_ddp", None, None),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" not in value else "",
)
def test_the_five_experiments(experiment, strategy, metric, goal, monkeypatch):
    """On a GPU each runs as shipped, and must learn. The simulated device takes two steps."""
    monkeypatch.setattr("instep.metrics.history.History.plot", lambda *_, **__: None)
    devices = str(devices_for(strategy)).replace(" ", "")
    overrides = [f"experiment={experiment}", f"strategy={strategy}", f"trainer.devices={devices}", "callbacks=none"]
    if not REAL:
        overrides += [f"trainer.limit_{stage}_batches=2" for stage in ("train", "val", "predict")]
        overrides += ["trainer.max_epochs=1", *["strategy.compile.backend=aot_eager"] * (metric is None)]
    result = instep.run(instep.compose(overrides), "fit" if metric else "predict")
    if metric is None:
        assert all(own["embedding"].isfinite().all() for own in instep.load_predictions(result.folder / "predictions"))
    else:
        assert result.metrics[metric] > goal if REAL else result.metrics[metric] >= 0

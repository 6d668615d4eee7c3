"""`plan`, against arithmetic and against real runs."""

import copy
import inspect
import json
import os
import random
import shlex
import threading
from pathlib import Path

import numpy as np
import plan_accuracy
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from kit import Regression, Stream, assert_matches_plain, assert_same, drop_in, loader, pairs, trainer, write
from lightning.pytorch import Callback, callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep.plan import search, sizes
from instep.plan.ledger import Memory
from instep.strategies import FSDP, ModelParallelDDP

WIDTH, DEPTH = 256, 4
LAYER = 4 * WIDTH * WIDTH
WEIGHTS = DEPTH * LAYER


class Stack(instep.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width, False), nn.Tanh()) for _ in range(DEPTH)))

    def training_step(self, batch, batch_idx):
        return self.loss(self.layers(batch[0]), batch[1])

    def loss(self, output, target):
        return output.mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def data(batch=8, width=WIDTH):
    return DataLoader(TensorDataset(torch.randn(2 * batch, width), torch.arange(2 * batch) % 3), batch)


def planned(model, strategy="single", devices=1, batch=8, memory=None, **settings):
    own = trainer(**{"precision": "32-true"} | settings)
    where = {"accelerator": "gpu", "devices": devices, "device_memory": memory}
    return own.plan(model, data(batch), strategy=strategy, only=True, **where)


def estimate(*args, **options):
    (found,) = planned(*args, **options).estimates
    assert found.problem is None
    return found


def near(expected):
    """Counters, flags and the loss take a few bytes."""
    return pytest.approx(expected, abs=400)


def line_of(function, offset=1):
    return f"test_plan.py:{inspect.getsourcelines(function)[1] + offset} in {function.__name__}"


def test_the_parts_and_the_traffic_follow_from_the_models_size():
    whole = estimate(Stack(), "ddp", 8)
    assert (whole.memory.weights, whole.memory.optimizer, whole.checkpoint) == (
        WEIGHTS,
        near(2 * WEIGHTS),
        near(3 * WEIGHTS),
    )
    assert whole.memory.gradients >= WEIGHTS
    assert whole.sent == near(2 * 7 / 8 * WEIGHTS)
    assert whole.peak == whole.memory.total
    sharded = estimate(Stack(), FSDP(["layers.*"]), 8)
    assert (sharded.memory.weights, sharded.memory.optimizer) == (WEIGHTS / 8, WEIGHTS / 4)
    assert sharded.memory.buffers >= LAYER
    assert sharded.checkpoint == near(3 * WEIGHTS)
    assert sharded.sent == near(3 * 7 / 8 * WEIGHTS)  # gathered twice, and reduced
    often = estimate(Stack(), FSDP(["layers.*"]), 8, batch=48, micro_batch_size=2, accumulate_grad_batches=5)
    assert often.sent == near(3 * 5 * 3 * 7 / 8 * WEIGHTS)
    assert estimate(Stack(), "ddp", 8, accumulate_grad_batches=5).sent == near(whole.sent)
    assert estimate(Stack(), FSDP(["layers.*"], replicas=4), 8).memory.weights == WEIGHTS / 2
    assert estimate(Stack(), FSDP(["layers.*"], cpu_offload=True), 2).memory.optimizer == 0
    on_cpus = trainer().plan(Stack(), data(), strategy=FSDP(cpu_offload=True), devices=2, device_memory="1kB")
    assert all(own.memory.optimizer >= WEIGHTS // 2 for own in on_cpus.estimates)
    split = estimate(Stack(), ModelParallelDDP(device_map={"layers.3": 1}), 2)
    assert (split.memory.weights, split.sent) == (3 * LAYER, near(4 * 8 * WIDTH * 4))  # there and back, both ways
    assert estimate(Stack(), precision="bf16-true").memory.weights == WEIGHTS / 2


def test_activations_are_those_that_autograd_keeps():
    small, large = (estimate(Stack(), batch=count).peak for count in (2000, 4000))
    kept = 1 + DEPTH  # the input, and each tanh's output
    assert kept <= (large - small) / 2000 / (4 * WIDTH) <= kept + 2.1  # and two gradients under way


@pytest.mark.parametrize("strategy", plan_accuracy.STRATEGIES)
def test_the_peak_is_within_15_percent_of_a_real_runs(strategy):
    planned, real = plan_accuracy.compare(plan_accuracy.transformer, 64, *plan_accuracy.STRATEGIES[strategy])
    assert planned == pytest.approx(real, rel=0.15)


def test_attention_with_dropout_keeps_its_scores_only_on_the_cpu():
    class Attending(Stack):
        def loss(self, output, target):
            heads = output.view(1, 1, -1, 64)  # 2,000 tokens
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, None, 0.1).mean()

    plans = [trainer(precision=32).plan(Attending(), data(500), accelerator=own) for own in ("gpu", "cpu")]
    assert plans[0].estimates[0].peak < 4 * 2000**2 < plans[1].estimates[0].peak / 3


def test_the_largest_micro_batch_fits_and_a_larger_one_does_not():
    plan = planned(Stack(), batch=600, memory="6MB")
    (found,) = plan.estimates
    assert not found.fits
    peaks = [estimate(Stack(), batch=600, micro_batch_size=found.largest_micro_batch + more).peak for more in (0, 3)]
    assert peaks[0] <= plan.budget == 5_400_000 < peaks[1]
    assert plan.overrides == [f"trainer.micro_batch_size={plan.micro_batch_size}"]
    assert plan.micro_batch_size <= found.largest_micro_batch


@pytest.mark.parametrize("first", [1, 7, 500, 60_000])
@pytest.mark.parametrize("budget", [900, 1000, 1003, 5000, 90_000, 10**9])
def test_the_search_on_a_peak_with_a_kink(first, budget):
    def peak_at(samples):
        return max(Memory(weights=1000), Memory(weights=600, activations=3 * samples), key=lambda own: own.total)

    right = max([count for count in range(1, search.MOST_SAMPLES + 1) if max(1000, 600 + 3 * count) <= budget] or [0])
    assert 0.99 * right - 1 <= search.largest_fitting(peak_at, first, budget) <= right


class Masking(Stack):
    def loss(self, output, target):
        return output[target > 0].sum() / (target > 0).sum().item()


class Reading(Stack):
    def loss(self, output, target):
        kept = output[output > 0.9]
        assert not output.isnan().any() and output.isfinite().all()
        self.log("loss", kept.mean().item())
        return kept.mean()


class Impossible(Stack):
    def loss(self, output, target):
        return output.cuda(99).mean()


def test_a_step_that_reads_values_is_named_with_its_line():
    masking = planned(Masking(), memory="1GB")
    assert f"depends on its data's values, at {__file__.rpartition('/')[0]}/{line_of(Masking.loss)}" in str(masking)
    assert str(masking).endswith("It fits as it is.")
    reading = planned(Reading(), "ddp", 2, memory="1GB")
    assert [own.rpartition("/")[2] for own in reading.guessed_at] == [line_of(Reading.loss, at) for at in (1, 2, 3)]
    assert str(reading).endswith("It probably fits as it is.")
    for strategy, shards in (("ddp", 1), ("fsdp", 2)):
        plan = planned(Impossible(), strategy, 2, memory="1GB")
        (found,) = plan.estimates
        assert line_of(Impossible.loss) in found.problem
        assert found.problem in str(plan)
        assert (found.peak, found.fits, bool(plan)) == (None, None, False)
        assert (found.memory.weights, found.memory.gradients) == (WEIGHTS / shards, WEIGHTS / shards)
        assert (found.memory.optimizer, found.checkpoint) == (near(2 * WEIGHTS / shards), near(3 * WEIGHTS))


class Everything(Stack):
    """What models commonly hold and do."""

    def __init__(self):
        super().__init__()
        self.layers[1][0].weight = self.layers[0][0].weight
        self.head, self.norm = nn.LazyLinear(3), nn.BatchNorm1d(WIDTH)
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.bound = instep.Constraint("<=", 1.0)
        self.kept, self.lock, self.calls = [self.layers[2][0].weight], threading.Lock(), 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        hidden = self.norm(self.layers(batch[0]))
        packed = nn.utils.rnn.pack_padded_sequence(hidden[:, None], torch.ones(len(hidden)), batch_first=True)
        logits = self.head(self.recurrent(packed)[1][0][0])
        self.log("accuracy", self.accuracy(logits, batch[1]))
        return nn.functional.cross_entropy(logits, batch[1]) + self.bound(logits.square().mean(1))


def test_every_strategy_is_tried_and_the_users_objects_are_left_as_they_were():
    model, own = Everything(), trainer(precision="16-mixed", sync_batchnorm=True, gradient_clip_val=1.0)
    parameters, before = list(model.parameters()), copy.deepcopy(model.layers)
    batches, noise = data(), torch.get_rng_state()
    plan = own.plan(model, batches, devices=2)
    assert [own.strategy for own in plan.estimates] == ["ddp", "fsdp", "model_parallel_ddp", "dp", "single"]
    assert [own.problem for own in plan.estimates] == [None] * 5
    assert not plan.guessed_at
    assert all(one is other for one, other in zip(parameters, model.parameters(), strict=True))
    assert model.kept[0] is model.layers[2][0].weight
    assert (model.calls, type(model.head), model._trainer, own.lightning_module) == (0, nn.LazyLinear, None, None)
    assert_same(model.layers, before, tolerance=0)
    assert torch.equal(noise, torch.get_rng_state())
    assert not dist.is_initialized()
    regression = Regression()
    trainer().plan(regression, loader(), devices=2, strategy=FSDP(["Linear"]), only=True)
    assert_matches_plain(regression, trainer("fsdp_blocks"), loader())


def test_what_a_callback_holds_and_a_larger_validation_batch_count():
    class Averaging(Callback):
        def on_fit_start(self, trainer, module):
            self.copy = copy.deepcopy(module.layers)

    class Validating(Stack):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.layers(batch[0]).mean())

    assert estimate(Stack(), callbacks=Averaging()).memory.weights == 2 * WEIGHTS
    (found,) = trainer(precision=32).plan(Validating(), data(), data(5000), only=True).estimates
    assert found.memory.activations >= 3 * 5000 * 4 * WIDTH


def test_every_validation_loader_counts():
    class Validating(Stack):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.layers(batch[0] if dataloader_idx == self.plain else batch["x"])

    peaks = []
    for plain, order in enumerate((1, -1)):
        model, named = Validating(), DataLoader([{"x": own} for own in torch.randn(5000, WIDTH)], 5000)
        model.plain = plain
        peaks.append(trainer(precision=32).plan(model, data(), [data(), named][::order], only=True).estimates[0].peak)
    assert min(peaks) > 4 * 5000 * 4 * WIDTH  # the batch, and a layer's input, product and output


def test_a_gather_has_the_rows_of_all_micro_batches():
    class Contrastive(Stack):
        def loss(self, output, target):
            gathered = self.all_gather(output, sync_grads=True)
            return (output @ gathered.T).logsumexp(1).mean()

    found = estimate(Contrastive(), "ddp", 2, batch=8000, micro_batch_size=500)
    assert 3 < found.memory.activations / (500 * 8000 * 4) < 7  # in matrices of scores


def test_the_users_files_are_left_as_they_were():
    class Saving(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            torch.save(module.state_dict(), "latest.pt")
            np.savez("rows.npz", module.layers[0][0].weight.numpy(force=True))
            Path("new.txt").write_text(Path("rows.npz").read_text())
            os.replace("new.txt", "best.txt")
            Path("old.pt").unlink()
            trainer.save_checkpoint("own.ckpt")

    names = ["latest.pt", "rows.npz", "best.txt", "old.pt", "own.ckpt"]
    for name in names:
        write(name, name)
    before = {own: own.read_bytes() for own in Path().glob("*.*")}
    plan = planned(Stack(), callbacks=Saving())
    assert plan.estimates[0].problem is None
    assert "writes or removes `own.ckpt`, `latest.pt`, `rows.npz` and 3 more" in str(plan)
    assert {own: own.read_bytes() for own in Path().glob("*.*")} == before


class Late(Stack):
    def training_step(self, batch, batch_idx):
        return self.layers[: DEPTH if batch_idx > 5 else 1](batch[0]).mean()


class Keeping(Stack):
    def on_fit_start(self):
        self.kept = []

    def loss(self, output, target):
        self.kept.append(output.detach())
        return output.mean()


class KeepingTheLast(Stack):
    def loss(self, output, target):
        self.last = output.detach()
        return output.mean()


class Drawing(Stack):
    def loss(self, output, target):
        return output.repeat(random.choice([1, 9]), 1).mean()


class Unfreezing(Stack):
    def setup(self, stage):
        self.layers[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.layers[0].requires_grad_(self.current_epoch > 0)


def test_what_later_steps_may_add_is_counted_or_named():
    late = planned(Late(), "ddp", 2, memory="1GB")
    assert late.estimates[0].memory.optimizer >= 2 * WEIGHTS
    assert late.estimates[0].memory.gradients >= WEIGHTS
    assert late.estimates[0].checkpoint == near(3 * WEIGHTS)
    for plan, doubt in [
        (late, "`layers.1.0.weight`, `layers.2.0.weight`, `layers.3.0.weight` had no update"),
        (planned(Keeping(), batch=100, memory="1GB"), "Each train batch leaves 102 kB more on the device, or 205 kB"),
        (planned(Drawing(), memory="1GB"), "The step draws from `random`"),
        (planned(Unfreezing(), memory="1GB"), "If `Unfreezing.on_train_epoch_start` unfreezes them"),
        (planned(Stack(), memory="1GB", callbacks=callbacks.StochasticWeightAveraging(0.1)), "was left out"),
    ]:
        assert [doubt in own for own in plan.doubts] == [True], doubt
        assert str(plan).endswith("It probably fits as it is.")
    assert not planned(KeepingTheLast(), batch=100).doubts


def test_a_fixed_batch_size_sparse_gradients_and_lightnings_average():
    class Fixed(Stack):
        def loss(self, output, target):
            return output.view(8, WIDTH).mean()

    class Sparse(Stack):
        def __init__(self):
            super().__init__()
            self.layers = nn.Embedding(WIDTH, WIDTH, sparse=True)

        def training_step(self, batch, batch_idx):
            return self.layers(batch[1]).mean()

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.parameters())

    fixed = planned(Fixed(), memory="1GB")
    assert (fixed.estimates[0].fits, fixed.estimates[0].largest_micro_batch) == (True, 8)
    assert line_of(Fixed.loss) in str(fixed)
    assert estimate(Sparse()).checkpoint == 3 * LAYER
    if hasattr(callbacks, "WeightAveraging"):
        assert estimate(Stack(), callbacks=callbacks.WeightAveraging()).memory.weights == near(2 * WEIGHTS)


def test_manual_optimisation_streams_and_the_drop_ins_batches():
    class Manual(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

    plan = trainer().plan(Manual(), DataLoader(Stream(pairs(4000)), 2000), devices=2, device_memory="60kB")
    rows = {own.label: own for own in plan.estimates}
    assert "does not support manual optimisation" in rows["dp"].problem
    assert (rows["ddp"].share, rows["ddp"].micro_batches, rows["fsdp"].problem) == (1000, "refused", None)
    assert "the model cannot run in micro-batches" in str(plan)
    assert drop_in().plan(Regression(), loader(64, 8), devices=4, only=True).estimates[0].share == 8


def test_the_command_ends_with_overrides_that_run_or_says_by_how_much_nothing_fits(main):
    model = "model={_target_: test_plan.Stack, width: 1024}"
    write(
        "conf/experiment/mine.yaml",
        f"# @package _global_\n{model.replace('=', ': ')}\ndata: {{_target_: test_plan.data, width: 1024}}",
    )
    words = [
        "--config-dir",
        "conf",
        "experiment=mine",
        "trainer.accelerator=cpu",
        "trainer.max_steps=1",
        "trainer.devices=2",
    ]
    *_, verdict, command = main("plan", *words, "--device-memory", "62 MB").out.splitlines()
    assert verdict == "The simplest way that fits:"
    assert shlex.split(command) == ["instep", "fit", *words, "strategy=fsdp"]
    assert "strategy fsdp on 2" in main(*shlex.split(command)[1:]).out
    printed = main(
        "plan", *words, "trainer.num_nodes=4", "trainer.accelerator=gpu", "--device-memory=1MiB", "--json", status=1
    ).out
    found = json.loads(printed)
    nearest = min(own["least_peak"] for own in found["estimates"])
    assert found["overrides"] is None
    assert f"{sizes.show(nearest - found['budget'])} too much" in found["verdict"]
    assert {"replicas": 4} in [own["options"] for own in found["estimates"]]
    assert found["estimates"][-1]["options"] == {"activation_checkpointing": ["layers.*"], "cpu_offload": True}


def test_a_model_without_a_training_step_is_planned_for_prediction(main):
    out = main("plan", "experiment=embed_volumes", "trainer.devices=8", "--only", "--device-memory", "500kB").out
    assert out.startswith("instep plan: predict on 8 GPU(s)")
    assert "instep predict experiment=embed_volumes trainer.devices=8 trainer.micro_batch_size=" in out


def test_mistakes_are_named(main):
    for given, size in {"80GB": 80e9, "1.5 gib": 1.5 * 2**30, "16G": 16e9, 2**20: 2**20, 8e10: 8e10}.items():
        assert sizes.parse(given) == size
    for given in ("80", "1,5GB", "0GB", "-1GB", "much", True):
        with pytest.raises(instep.ConfigError, match="Give an amount with its unit"):
            sizes.parse(given)
    assert "`big` is not key=value" in main("plan", "big", status=2).err
    assert "num_nodes=0 is not valid" in main("plan", "trainer.num_nodes=0", status=2).err
    for devices in (1, 2):
        with pytest.raises(instep.ConfigError, match="has no data"):
            trainer().plan(Stack(), devices=devices)
    own, other = trainer().plan(Stack(), data(), devices=2, strategy=FSDP(["absent"])).estimates[:2]
    assert "absent" in own.problem
    assert other.peak
    assert "Make a new one for the real run" in str(trainer().plan(Stack(), iter(list(data())), only=True))
    with pytest.raises(instep.ConfigError, match=r"Trainer\(\).plan\(model, loader, num_nodes=4"):
        trainer(2, num_nodes=4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_running_out_of_memory_points_to_the_plan(ranks):
    class Greedy(Regression):
        def loss(self, batch):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match=r"(?s)allocate memory.*run `instep plan`"):
        trainer(ranks).fit(Greedy(), loader())

"""`all_gather` in micro-batches, against a plain loop on whole batches."""

import copy

import pytest
import torch
from kit import STRATEGIES, BySGD, assert_matches_plain, assert_same, loader, plain, trainer
from torch import nn
from torch.nn import functional as F

import instep


class Contrastive(BySGD):
    """Every pass scores all gathered rows against each other, at a learned temperature."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def gather(self, rows):
        return self.all_gather(rows, sync_grads=True)

    def loss(self, batch):
        left, right = self.gather((self.net[:2](batch[0]), self.net[:2](batch[0] + batch[1])))
        logits = self.net[2](left) + left @ right.T * self.temperature.exp()
        hardest = logits.topk(min(len(batch[0]), 1) * min(len(left), 5)).values.mean()
        return F.cross_entropy(logits, torch.arange(len(left))) + 0.1 * hardest

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))


class Local(Contrastive):
    """Each pass scores its own rows against all, so the passes' losses differ."""

    def loss(self, batch):
        own, names = self.net[:2](batch[0]), self.gather_objects(map(str, batch[1].tolist()))
        rows, labels = self.gather(own), self.all_gather(batch[1] > 0)
        assert len(names) == len(rows)
        logits = own @ rows.T * self.temperature.exp()
        return (logits.logsumexp(1) - (logits * ((batch[1] > 0) == labels.T)).mean(1)).mean() + self(batch[0]).mean()


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
@pytest.mark.parametrize("kind", [Contrastive, Local])
def test_in_batch_negatives_are_exact_with_uneven_and_empty_shares(kind, strategy):
    model, data = kind(), loader(19, 9)
    if strategy == "compiled_ddp":
        data = loader(8, 8)
    own, expected = trainer(strategy, micro_batch_size=2), plain(model, data)
    own.fit(model, data, loader(9, 9))
    assert_same(model, expected)
    score = expected.loss(next(iter(loader(9, 9)))).item()
    assert own.callback_metrics["val/loss"].item() == pytest.approx(score, abs=1e-12)


@pytest.mark.parametrize("ranks", [1, 3])
def test_accumulated_batches_keep_their_own_negatives_beside_a_mean_over_all(ranks):
    class Both(Local):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.global_mean(self(batch[0])).square().sum()

    model, batches = Both(), list(loader(11, 9))
    expected = copy.deepcopy(model)
    losses = sum(expected.loss(own) * len(own[0]) / 11 for own in batches)
    (losses + torch.cat([expected(own[0]) for own in batches]).mean().square()).backward()
    expected.configure_optimizers().step()
    trainer(ranks, micro_batch_size=2, accumulate_grad_batches=2).fit(model, loader(11, 9))
    assert_same(model, expected)


def test_a_rank_that_runs_out_of_memory_goes_on_in_exact_micro_batches():
    class Large(Local):
        def training_step(self, batch, batch_idx):
            if self.global_rank and len(batch[0]) > 2:
                raise torch.OutOfMemoryError
            return self.loss(batch)

    with pytest.warns(UserWarning, match="Out of memory"):
        assert_matches_plain(Large(), trainer(2, micro_batch_size="auto"), loader(16, 8))


@pytest.mark.parametrize(("kind", "passes"), [(Contrastive, 2), (Local, 3)])
def test_activation_memory_follows_the_micro_batch_and_not_the_batch(kind, passes):
    class Activation:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            note(1, tensor)

        def __del__(self):
            note(-1, self.tensor)

    def note(sign, tensor):
        held.append(held[-1] + sign * tensor.nbytes * (tensor.shape[-1:] == (512,) and len(tensor) != 512))

    def peak(batch, micro_batch_size):
        held[:] = [0]
        model = kind()
        model.net[0] = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 6))
        model.net[0].register_forward_hook(lambda *_: calls.add(next(numbers)))
        with torch.autograd.graph.saved_tensors_hooks(Activation, lambda own: own.tensor):
            trainer(micro_batch_size=micro_batch_size).fit(model, loader(batch, batch))
        return max(held)

    held, calls, numbers = Untouched(), set(), iter(range(10_000))
    assert peak(16, 4) == peak(128, 4) == peak(128, None) / 32 > 0
    before = next(numbers)
    peak(32, 4)
    assert next(numbers) - before - 1 == (8 * passes + 1) * 2  # the first pass of a run is begun twice


class Untouched(list):
    """A list that instep does not put back after a repeated pass, since it takes it for an iterator."""

    __module__ = "queue"


def test_a_queue_of_gathered_rows_and_a_penalty_through_a_gather_are_named():
    class Queue(Contrastive):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(1, dtype=torch.float64))

        def loss(self, batch):
            rows = self.gather(self(batch[0]))
            self.centre = 0.9 * self.centre + 0.1 * rows.detach().mean(0)
            return (rows - self.centre).square().mean()

    class Penalty(Contrastive):
        def loss(self, batch):
            total = self.gather(self(batch[0].requires_grad_())).square().sum()
            return torch.autograd.grad(total, batch[0], create_graph=True)[0].square().mean()

    with pytest.warns(UserWarning, match="gathers and changes `centre`"):
        trainer(micro_batch_size=2).fit(Queue(), loader())
    with pytest.warns(UserWarning, match="divide it by `self.trainer.world_size`"):
        trainer(2).fit(Penalty(), loader(8, 8))
    with pytest.raises(RuntimeError, match=r"under `torch.enable_grad\(\)`"):
        trainer(micro_batch_size=2).fit(Penalty(), loader())


def test_each_replica_may_change_its_gathered_rows():
    class InPlace(Contrastive):
        def loss(self, batch):
            targets = self.all_gather(batch[1] * 1)
            targets += 1
            return (self.gather(self(batch[0])) - targets).square().mean()

    assert_matches_plain(InPlace(), trainer("dp"), loader())


def test_rows_that_depend_on_an_earlier_gather_are_refused():
    class Chained(Contrastive):
        def loss(self, batch):
            own = self(batch[0])
            return self.gather(own - self.gather(own).mean()).square().mean()

    with pytest.raises(instep.ConfigError, match="depend on an earlier `all_gather`"):
        trainer(micro_batch_size=2).fit(Chained(), loader())

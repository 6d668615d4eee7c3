"""Constraints on groups that many updates lack, and which checkpoint or job is then the best."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from kit import STRATEGIES, trainer, write
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from instep import Constraint
from instep.constraints import GECO, PI, Ascent, Rule
from instep.strategies import Strategy


class Grouped(instep.Module):
    def __init__(self, constraint):
        super().__init__()
        self.w, self.limit = nn.Parameter(torch.zeros(())), constraint

    def training_step(self, batch, batch_idx):
        return self.w.square() + self.limit(batch[0] + 0 * self.w, batch[1])

    def validation_step(self, batch, batch_idx):
        self.limit(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Counting(Rule):
    def update(self, multiplier, violation, lr):
        self.state["sum"] = self.state.get("sum", 0) + violation
        multiplier.mul_(0.9).add_(self.state["sum"], alpha=lr)


RULES = {
    "ascent": Ascent(),
    "geco": GECO(0.5),
    "pi": PI(2, 1, 0.5),
    "adam": Ascent(torch.optim.Adam),
    "own": Counting(),
}


def members(samples, groups):
    """A value for each sample, and its weight in each group. The last group is empty, and the first batch is full."""
    generator = torch.Generator().manual_seed(1)
    values, weights = torch.rand(samples, generator=generator), torch.rand(samples, groups, generator=generator)
    weights = weights * (weights > 0.9)
    weights[:, -1] = 0
    return values.double(), weights.double()


def by_hand(rule, values, weights, batch):
    """A scalar constraint for each group, which sees only the batches that hold a member."""
    multipliers = []
    for column in weights.T:
        own = Constraint("<=", 0.3, lr=0.1, rule=rule, init=1.0).double()
        for some, present in zip(values.split(batch), column.split(batch), strict=True):
            if present.any():
                own.step((some @ present / present.sum() - 0.3)[None])
        multipliers.append(own.multiplier)
    return torch.cat(multipliers)


def check(own, model, rule, values, weights, batch):
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-12)
    close(model.limit.multiplier, by_hand(rule, values, weights, batch))
    seen = weights.any(0).nonzero()[:, 0].tolist()
    for name in ("train/limit/value[{}]_epoch", "val/limit/value[{}]"):
        logged = torch.stack([own.callback_metrics[name.format(entry)] for entry in seen])
        close(logged, (values @ weights / weights.sum(0))[seen])
        assert name.format(weights.shape[1] - 1) not in own.callback_metrics


@pytest.mark.parametrize(("strategy", "rule"), [*zip(STRATEGIES, [*RULES, "pi"], strict=True), ("single", "adam")])
def test_an_entry_moves_only_in_updates_that_give_it_weight_even_across_a_resume(strategy, rule):
    values, weights = members(60, 5)
    weights[:4, :-1] = 1
    data, options = DataLoader(TensorDataset(values, weights), 3), {"accumulate_grad_batches": 2}
    first, model = (Grouped(Constraint("<=", 0.3, lr=0.1, rule=RULES[rule], init=1.0, size=5)) for _ in range(2))
    trainer(3 if strategy == "ddp" else 1, max_steps=4, enable_checkpointing=True, **options).fit(first, data)
    (own := trainer(strategy, enable_checkpointing=True, **options)).fit(model, data, data, ckpt_path="last")
    check(own, model, RULES[rule], values, weights, 6)


def test_an_optimiser_goes_on_from_its_state_when_an_entry_is_first_absent():
    values, weights = members(24, 3)
    weights[:12] = 1
    model = Grouped(Constraint("<=", 0.3, lr=0.1, rule=RULES["adam"], init=1.0, size=3))
    trainer().fit(model, DataLoader(TensorDataset(values, weights), 4))
    torch.testing.assert_close(model.limit.multiplier, by_hand(RULES["adam"], values, weights, 4), rtol=0, atol=1e-12)


def test_groups_compile_to_one_graph_at_any_batch_size():
    values, weights = members(21, 3)
    model = Grouped(Constraint("<=", 0.3, lr=0.1, init=1.0, damping=1.0, size=3))
    strategy = Strategy(compile={"backend": "eager", "fullgraph": True})
    trainer(strategy, 1).fit(model, DataLoader(TensorDataset(values, weights), 8))
    torch.testing.assert_close(model.limit.multiplier, by_hand("ascent", values, weights, 8), rtol=0, atol=1e-12)


def test_a_thousand_entries_are_exact_and_stay_out_of_tables_and_figures(capsys):
    values, weights = members(32, 1000)
    model = Grouped(Constraint("<=", 0.3, lr=0.1, rule=RULES["pi"], init=1.0, size=1000))
    data = DataLoader(TensorDataset(values, weights), 8)
    (own := trainer(2, log_every_n_steps=2)).fit(model, data, data)
    check(own, model, RULES["pi"], values, weights, 8)
    out = capsys.readouterr().out
    assert "of 1000 entries met, and " in out
    assert len(out.splitlines()) < 25
    assert len(own.history.plot().axes) == 8


@pytest.mark.parametrize("where", ["single", "dp", "ddp"])
@pytest.mark.parametrize("by_selection", [False, True])
def test_a_rare_group_is_reported_as_not_met(where, by_selection, capsys):
    class Selecting(Grouped):
        def training_step(self, batch, batch_idx):
            return self.w.square() + self.limit((batch[0] + 0 * self.w)[batch[1] > 0])

    model = (Selecting if by_selection else Grouped)(Constraint("<=", 0.5, lr=0.1))
    trainer(where).fit(model, DataLoader(TensorDataset(torch.ones(64), torch.arange(64) % 32 == 0), 8))
    assert model.limit.multiplier.item() == pytest.approx(0.1, abs=1e-14)
    assert "constraint limit <= 0.5: NOT met, by 0.5" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"damping": 2.0}, {"op": "==", "damping": 2.0}])
def test_an_entry_without_weight_adds_nothing_to_the_loss(options):
    def term(size, *arguments):
        return Constraint(**{"op": "<=", "bound": 0.5, "init": 1.0, "size": size} | options)(*arguments)

    values = torch.tensor([[1.0, torch.nan], [3.0, 7.0]], requires_grad=True)
    both = term(2, values, torch.tensor([[1.0, 0], [3, 0]]))
    assert both == term(1, torch.tensor(2.5)) == term(2, torch.tensor([[2.5, 9]]), torch.tensor([[4, 0]]))
    assert torch.autograd.grad(both, values)[0][:, 1].tolist() == [0, 0]
    assert term(1, torch.ones(3), torch.zeros(3)) == term(1, torch.ones(0)) == 0


def test_entries_have_names_and_mistakes_are_named(capsys):
    model = Grouped(Constraint("<=", [0.5, 2, 1], names=["a/b", "é [x]", 3]))
    (own := trainer()).fit(model, DataLoader(TensorDataset(torch.ones(4), torch.eye(3)[[0, 0, 1, 1]]), 4))
    assert own.callback_metrics["train/limit/violation[é [x]]"] == -1
    out = capsys.readouterr().out
    assert all(own in out for own in ("limit[a/b] <= 0.5: NOT met", "[é [x]] <= 2: met", "[3]: never had any weight"))
    for options, message in [
        ({"names": "ab"}, "a list"),
        ({"names": [1, 1]}, "same"),
        ({"names": [1], "size": 2}, "is 2"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            Constraint("<=", 1, **options)
    with pytest.raises(instep.ConfigError, match=r"got weights of shape \(4, 2\)"):
        model.limit(torch.ones(4, 3), torch.ones(4, 2))
    with pytest.raises(instep.ConfigError, match=r"got weights of shape \(3,\)"):  # three samples, or three means?
        model.limit(torch.ones(3), torch.ones(3))
    assert Constraint("<=", 0, init=1, names=["a"])(torch.tensor([1.0, 3]), torch.tensor([[0], [1]])) == 3


class Scripted(Grouped):
    """Each epoch's loss and constrained value come from `script`. In training the bound of 1 always holds."""

    def __init__(self, script, **options):
        super().__init__(Constraint("<=", 1.0, **options))
        self.script = script

    def training_step(self, batch, batch_idx):
        return self.w.square() + self.limit(torch.tensor(0.0 if self.trainer.val_dataloaders else self.now[1]))

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.now[0])
        self.limit(torch.tensor(self.now[1]))

    @property
    def now(self):
        return self.script[self.current_epoch]


def best_epoch(script, validates=True, tolerance=None, ckpt_path=None, **options):
    own, data = trainer(max_epochs=len(script), enable_checkpointing=True, **options), DataLoader(torch.ones(2))
    own.fit(Scripted(script, tolerance=tolerance), data, data if validates else None, ckpt_path=ckpt_path)
    return torch.load(own.checkpoint_callback.best_model_path)["epoch"]


def test_the_best_checkpoint_meets_its_constraints_or_breaks_them_least(capsys):
    script = [(1.0, 2.0), (5.0, 0.5), (4.0, 0.9), (3.0, 1.02), (0.5, 1.5), (6.0, 0.1), (0.1, 3.0)]
    assert best_epoch(script, default_root_dir="a") == 3
    assert best_epoch(script, tolerance=0, default_root_dir="b") == 2
    assert best_epoch(script, validates=False, default_root_dir="c") == 5
    assert best_epoch(script, check_val_every_n_epoch=3, default_root_dir="d") == 2
    assert "No checkpoint meets" not in capsys.readouterr().out
    assert best_epoch([(1.0, 2.0), (5.0, 1.5), (0.1, 3.0)], default_root_dir="e") == 1
    assert "breaks them least: in epoch001-step000004.ckpt, `limit` <= 1 is 1.5 on the val" in capsys.readouterr().out


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("first", "best"), [((2.0, 0.5), 0), ((1.0, 2.0), 2)])
def test_a_resume_knows_whether_its_best_checkpoint_was_feasible(released, first, best):
    script = [first, (9.0, 4.0), (3.0, 0.5), (0.1, 2.0)]
    best_epoch(script[:2])
    if released:  # its callback kept no constraint values
        saved = torch.load("checkpoints/last.ckpt")
        del saved["callbacks"]["RunCheckpoint"]["constraint_values"]
        torch.save(saved, "checkpoints/last.ckpt")
    assert best_epoch(script, ckpt_path="checkpoints/last.ckpt") == best


@pytest.mark.parametrize("absent", [0, 1])
def test_an_epoch_that_lacks_a_broken_group_does_not_pass_for_feasible(absent, capsys):
    class Lacking(Grouped):
        def training_step(self, batch, batch_idx):
            weights = torch.tensor([[1, self.current_epoch != absent]])
            return self.w.square() + self.limit(torch.tensor([[0.0, 9]]), weights)

    trainer(max_epochs=3, enable_checkpointing=True).fit(Lacking(Constraint("<=", 0.5, size=2)), DataLoader([1.0]))
    assert "No checkpoint meets" in capsys.readouterr().out


def test_lightnings_checkpoint_callback_is_said_to_ignore_constraints():
    with pytest.warns(UserWarning, match="ModelCheckpoint goes by `val/loss` alone"):
        best_epoch([(1.0, 2.0)], callbacks=ModelCheckpoint(monitor="val/loss"))


MINE = """
import torch, instep

class Model(instep.Module):
    def __init__(self, value=0, sign=1):
        super().__init__()
        self.w, self.value, self.sign = torch.nn.Parameter(torch.zeros(())), float(value), sign
        self.limit, self.unused = instep.Constraint("<=", [1, 9], names=["a", "b"]), instep.Constraint("<=", 0)
    def training_step(self, batch, batch_idx):
        self.log("score", -self.sign * self.value)
        return self.w.square() + self.limit(torch.full((2,), self.value))
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    def train_dataloader(self): return torch.utils.data.DataLoader(torch.ones(1))
"""


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_sweep_is_not_won_by_breaking_a_constraint(main, direction, sign, monkeypatch):
    monkeypatch.setattr("instep.metrics.figures.draw", lambda *_: None)
    write("mine.py", MINE)
    write("conf/experiment/mine.yaml", "# @package _global_\nmodel: {_target_: mine.Model, value: 0}\nmetric: score\n")
    sweep = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=6",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=0",
    ]
    job = [
        "-cd",
        "conf",
        "experiment=mine",
        f"+model.sign={sign}",
        "trainer.max_epochs=1",
        "trainer.default_root_dir=sweep",
    ]
    out = main("fit", "-m", *sweep, f"hydra.sweeper.direction={direction}", *job, "model.value=choice(0,1,3)").out
    assert yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_params"] == {"model.value": 1}
    assert "`limit[a]` <= 1 is 3 on the training data, so the sweeper gets" in out
    for path in Path("sweep").glob("*/summary.json"):
        summary = json.loads(path.read_text())
        met = abs(summary["score"]) <= 1
        assert [summary[f"constraint/limit/met{own}"] for own in ("", "[a]", "[b]")] == [met, met, True]
        assert (summary["constraints_met"], summary["constraint/unused/met"]) == (met, None)
    assert "constraints_met" in out


@pytest.mark.parametrize("by_resume", [False, True])
def test_an_optimiser_of_multipliers_follows_a_changed_rate(by_resume):
    rule, multiplier, violation = Ascent(torch.optim.SGD), torch.zeros(1), torch.ones(1)
    rule.update(multiplier, violation, 0.5)
    if by_resume:
        state, rule = rule.state_dict(), Ascent(torch.optim.SGD)
        rule.load_state_dict(state)
    rule.update(multiplier, violation, 2.0)
    assert multiplier.item() == 2.5

"""Constraints and `global_mean`, against arithmetic, Cooper and one process."""

import copy
import gc
import math
from functools import partial

import cooper
import pytest
import torch
from kit import STRATEGIES, BySGD, assert_matches_plain, assert_same, loader, note, notes, pairs, trainer
from models import Bounded, Normed, Tokens, by_hand, with_tokens
from torch import nn
from torch.utils.data import DataLoader

import instep
from instep import Constraint
from instep.constraints import GECO, PI, Ascent


class Problem(instep.Module):
    def __init__(self, objective, term, constraint, start, lr=0.05):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))
        self.objective, self.term, self.constraint, self.lr = objective, term, constraint, lr

    def training_step(self, batch, batch_idx):
        return self.objective(self.x) + self.constraint(self.term(self.x, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def solve(problem, steps, strategy="single", offsets=(0.0,)):
    own = trainer(strategy, max_steps=steps, max_epochs=None)
    own.fit(problem, DataLoader(torch.tensor(offsets).repeat(steps), len(offsets)))
    return problem.x.tolist(), problem.constraint.multiplier.tolist()


def parabola(x):
    return (x - 2).square()


def itself(x, batch):
    return x


@pytest.mark.parametrize(
    ("objective", "term", "constraint", "start", "solution", "multiplier"),
    [
        (parabola, itself, Constraint("<=", 1, lr=0.1), 0.0, 1, 2),
        (parabola, itself, Constraint("<=", 3, lr=0.1), 0.0, 2, 0),
        (parabola, itself, Constraint(">=", 3, lr=0.1), 0.0, 3, 2),
        (lambda x: x.square().sum(), lambda x, _: x.sum(), Constraint("==", 1, lr=0.1), [0.0, 2.0], [0.5, 0.5], -1),
        (torch.sum, lambda x, _: x.square().sum(), Constraint("<=", 2, lr=0.02), [0.0, 0.5], [-1, -1], 0.5),
        (lambda x: -x.square() / 2, itself, Constraint("==", 1, lr=0.1, damping=2), 0.0, 1, 1),
        (parabola, itself, Constraint("<=", 1, lr=0.05, rule=GECO(0.5)), 0.0, 1, 2),
        (parabola, itself, Constraint("<=", 1, lr=0.1, rule="pi"), 0.0, 1, 2),
    ],
)
def test_small_problems_reach_their_known_solutions(objective, term, constraint, start, solution, multiplier):
    x, found = solve(Problem(objective, term, constraint, start), 900)
    assert x == pytest.approx(solution, abs=1e-6)
    assert found == pytest.approx([multiplier], abs=1e-6)


def test_a_concave_problem_diverges_undamped():
    x, _ = solve(Problem(lambda x: -x.square() / 2, itself, Constraint("==", 1, lr=0.1), 0.0), 400)
    assert abs(x) > 100


def test_damping_acts_on_the_global_mean_and_not_on_each_ranks():
    problem = Problem(parabola, lambda x, b: x - b, Constraint("<=", 0, lr=0.3, damping=2), 0.0, lr=0.15)
    assert solve(problem, 250, "ddp", (-2.0, 4.0)) == (pytest.approx(1, abs=1e-6), pytest.approx([2], abs=1e-6))


def test_a_vector_constraint_has_a_multiplier_for_each_element_and_an_upper_limit():
    constraint = Constraint("<=", [1.0, 3.0, 0.0], lr=0.3, size=3, max_multiplier=3.0)
    x, multipliers = solve(
        Problem(lambda x: parabola(x).sum(), itself, constraint, [0.0] * 3, 0.2), 200, "dp", (0, 0, 0.0)
    )
    assert (x, multipliers) == (pytest.approx([1, 2, 0.5], abs=1e-6), pytest.approx([2, 0, 3], abs=1e-6))


@pytest.mark.parametrize(
    ("options", "expected"),
    [  # x starts at 3 and the bound is 1, so g = 2; the objective is flat, and x moves at the rate 0.1
        ({"init": 1.0}, (2.7, 1 + 0.5 * 2 + 0.5 * 1.9)),
        ({"init": 1.0, "damping": 2.0}, (3 - 0.5 - 0.1 * (2 + 2 * 1.5), 2 + 0.5 * 1.5)),
        ({"rule": GECO(0.75)}, (2.9 - 0.1 * math.exp(0.25), math.exp(0.5 * 0.5 + 0.5 * (0.375 + 0.25 * 1.9)))),
        ({"rule": PI(kp=2, ki=1, nu=0.5)}, (2.8, 0.5 * (2 + 2 * 1) + 0.5 * (2 + 2 * (1.5 - 1)))),
        ({"rule": Ascent(partial(torch.optim.SGD, momentum=0.5))}, (2.9, 0.5 * 2 + 0.5 * (0.5 * 2 + 2))),
    ],
)
def test_each_rules_first_two_steps_as_worked_by_hand(options, expected):
    x, multiplier = solve(Problem(lambda x: 0 * x, itself, Constraint("<=", 1, lr=0.5, **options), 3.0, 0.1), 2)
    assert (x, *multiplier) == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("kind", ["plain", "damped equality", "pi"])
def test_the_rules_agree_with_cooper(kind):
    damped, x = kind == "damped equality", nn.Parameter(torch.tensor([3.0], dtype=torch.float64))

    class Theirs(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            penalty = cooper.penalty_coefficients.DensePenaltyCoefficient(torch.tensor([2.0], dtype=torch.float64))
            self.own = cooper.Constraint(
                cooper.ConstraintType.EQUALITY if damped else cooper.ConstraintType.INEQUALITY,
                cooper.formulations.AugmentedLagrangian if damped else cooper.formulations.Lagrangian,
                cooper.multipliers.DenseMultiplier(num_constraints=1, dtype=torch.float64),
                penalty if damped else None,
            )

        def compute_cmp_state(self):
            return cooper.CMPState(parabola(x).sum(), {self.own: cooper.ConstraintState(x.square() - 1)})

    theirs, zeros = Theirs(), cooper.optim.nuPIInitType.ZEROS
    pi = partial(cooper.optim.nuPI, Kp=torch.tensor(2.0), Ki=torch.tensor(0.5), ema_nu=0.25, init_type=zeros)
    dual = (pi if kind == "pi" else torch.optim.SGD)(theirs.dual_parameters(), lr=0.05, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(theirs, torch.optim.SGD([x], lr=0.01), dual)
    for _ in range(40):
        optimizer.roll()
    options = {"damping": 2.0} if damped else {"rule": PI(2, 0.5, 0.25)} if kind == "pi" else {}
    constraint = Constraint("==" if damped else "<=", 1, lr=0.05, **options)
    ours = solve(Problem(parabola, lambda x, _: x.square(), constraint, 3.0, 0.01), 40)
    assert ours == (pytest.approx(x.item(), abs=1e-12), pytest.approx(theirs.own.multiplier.weight.tolist(), abs=1e-12))


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "micro_batch_size": 3}])
def test_weights_and_multipliers_are_exact_and_survive_a_resume(strategy, options):
    model, batch = Bounded(), 7 * options.get("accumulate_grad_batches", 1)
    expected = by_hand(model, list(loader(29, batch)) * 2)
    trainer(enable_checkpointing=True, **options).fit(copy.deepcopy(model), loader())
    own = trainer(strategy, enable_checkpointing=True, max_epochs=2, **options)
    own.fit(model, loader(), loader(), ckpt_path="last")
    assert_same(model, expected)
    value = expected(pairs(29).tensors[0]).square().mean().item()
    assert own.callback_metrics["val/size/value"].item() == pytest.approx(value, abs=1e-12)
    assert own.callback_metrics["val/size/violation"].item() == pytest.approx(value - 0.001, abs=1e-12)


def test_constraints_stay_exact_when_one_rank_runs_out_of_memory():
    class Both(Bounded):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx and self.global_rank and len(batch[0]) > 2:
                raise torch.OutOfMemoryError
            return loss

    expected = by_hand(model := Both(), loader(29, 8))
    with pytest.warns(UserWarning, match="Out of memory"):
        trainer(2, micro_batch_size="auto").fit(model, loader(29, 8))
    assert_same(model, expected)


def test_there_is_one_ddp_with_model_and_constraints_inside():
    class Looking(Bounded):
        def on_train_end(self):
            wrappers = [own for own in gc.get_objects() if type(own) is nn.parallel.DistributedDataParallel]
            inside = {self.net, self.size, self.deep["level"]} <= set(wrappers[0].modules())
            note("ddp", [len(wrappers), inside, wrappers[0].process_group is torch.distributed.group.WORLD])

    trainer(2).fit(Looking(), loader())
    assert notes("ddp") == [[1, True, True]] * 2


class Mixed(Tokens):
    """A function of a mean beside a token-weighted loss; optionally the variance, which mixes a mean back in."""

    variance = False

    def term(self, batch, mean):
        output = self(batch[0])[:, 0]
        centre = mean(output)
        return (mean((output - centre).square()) if self.variance else centre.square()) * 3 + centre

    def loss(self, batch):
        return super().loss(batch) + self.term(batch, torch.mean)

    def training_step(self, batch, batch_idx):
        return {"loss": Tokens.loss(self, batch) + self.term(batch, self.global_mean), "weight": batch[2].sum()}


COUNTS = [1, 9, 3, 7, 2, 8, 8, 1, 4, 4, 6, 1, 0, 0, 0, 0, 5]


@pytest.mark.parametrize("strategy", ["dp", "ddp", "fsdp"])
def test_global_mean_beside_tokens_with_a_share_of_no_tokens(strategy):
    model = Mixed()
    model.variance = True
    assert_matches_plain(model, trainer(strategy), with_tokens(COUNTS, 8))
    assert_matches_plain(
        Mixed(), trainer(strategy, accumulate_grad_batches=2), with_tokens(COUNTS, 8), with_tokens(COUNTS, 16)
    )


def test_global_mean_with_synchronised_batch_norm_under_accumulation():
    class Both(Normed):
        def training_step(self, batch, batch_idx):
            return self.global_mean(self.errors(batch), batch[0][:, 0].abs()).square()

    model = Both()
    expected = copy.deepcopy(model)
    batches = list(loader(9, 7))
    errors, weights = torch.cat([expected.errors(b) for b in batches]), torch.cat([b[0][:, 0].abs() for b in batches])
    ((errors * weights).sum() / weights.sum()).square().backward()
    expected.configure_optimizers().step()
    trainer(3, accumulate_grad_batches=2, sync_batchnorm=True).fit(model, loader(9, 7))
    assert_same(model, expected)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("nested", "message"), [(True, "depend on another"), (False, "mixed back into per-sample")])
def test_what_cannot_be_exact_in_several_passes_is_refused(ranks, nested, message):
    class Variance(BySGD):
        def training_step(self, batch, batch_idx):
            errors = self.errors(batch)
            squares = (errors - self.global_mean(errors)).square()
            return self.global_mean(squares) if nested else squares.mean()

    with pytest.raises(instep.ConfigError, match=message):
        trainer(ranks, accumulate_grad_batches=2).fit(Variance(), loader())


@pytest.mark.parametrize(("strategy", "step"), [("ddp", 0), ("ddp", 2), ("dp", 2)])
def test_replicas_that_disagree_on_a_call_get_an_error_and_no_hang(strategy, step):
    class Uneven(BySGD):
        def training_step(self, batch, batch_idx):
            calls = batch_idx == step and len(batch[0]) == 4
            return self.global_mean(self.errors(batch)) if calls else self.loss(batch)

    with pytest.raises(instep.ConfigError, match="must make the same calls"):
        trainer(strategy).fit(Uneven(), loader())


@pytest.mark.parametrize(("strategy", "accumulate"), [("ddp", 1), ("ddp", 2), ("dp", 1)])
def test_a_replica_that_returns_none_is_left_out_of_the_mean(strategy, accumulate):
    class Skipping(Bounded):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 0 and len(batch[0]) == 3 else super().training_step(batch, batch_idx)

    data, rows = pairs(28), [range(4), range(7, 14), range(14, 21), range(21, 25)]
    windows = [[row for own in rows[start : start + accumulate] for row in own] for start in range(0, 4, accumulate)]
    expected = by_hand(model := Skipping(), [data[window] for window in windows])
    trainer(strategy, accumulate_grad_batches=accumulate).fit(model, loader(28, 7))
    assert_same(model, expected)


@pytest.mark.parametrize("strategy", ["single", "dp", "ddp", "fsdp_blocks"])
def test_all_gather_carries_gradients_and_takes_uneven_shares(strategy):
    class Contrastive(BySGD):
        def loss(self, batch, gather=lambda rows, **_: rows):
            own = self(batch[0])
            return (own * gather(own, sync_grads=True).T).logsumexp(1).mean()

        def training_step(self, batch, batch_idx):
            return self.loss(batch, self.all_gather)

    assert_matches_plain(Contrastive(), trainer(strategy, 3), loader(16, 7))


def test_a_constraint_that_is_not_called_keeps_its_multiplier_and_evaluation_changes_nothing(capsys):
    class Late(Bounded):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.deep["level"](self(batch[0]))

    trainer(2).fit(model := Late(), loader(), loader())
    assert model.size.multiplier.item() == 0.3
    assert "constraint size: never called" in (out := capsys.readouterr().out)
    assert "constraint deep.level == 0.4: NOT met" in out


def test_multipliers_keep_full_precision():
    constraint = Constraint("<=", 0.1, init=0.1)
    assert constraint.bfloat16().multiplier.dtype == torch.float32
    assert (constraint.double().multiplier.item(), constraint.bound.item()) == (0.1, 0.1)


def test_an_infeasible_constraint_gets_one_warning():
    problem = Problem(parabola, lambda x, _: x.square(), Constraint("<=", -1, lr=0.005), 1.0)
    with pytest.warns(UserWarning, match=r"`constraint` has kept growing.*may be infeasible") as caught:
        solve(problem, 1100)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "<"}, r"Constraint\('<', 1\): unknown operator"),
        ({"rule": "gecko"}, "Did you mean `geco`"),
        ({"op": "==", "rule": "geco"}, r"Constraint\('==', 1\).*cannot hold an equality"),
        ({"init": -1}, "cannot start below 0"),
        ({"bound": [1, 2]}, "`bound` must be"),
    ],
)
def test_bad_constraints_are_named(arguments, message):
    with pytest.raises(instep.ConfigError, match=message):
        Constraint(**({"op": "<=", "bound": 1} | arguments))


def test_constrained_bounds_a_term_by_name_and_names_what_is_wrong():
    class Terms(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.Parameter(torch.zeros(()))

        def forward(self, batch):
            return {"loss": parabola(self.x), "x": self.x.expand(len(batch)), "wide": self.x.expand(len(batch), 2)}

    def fit(name, steps=1):
        model = instep.Constrained(Terms(), {name: Constraint("<=", 1, lr=0.3)}, partial(torch.optim.SGD, lr=0.2))
        trainer().fit(model, DataLoader(torch.zeros(3 * steps), 3))
        return model

    assert fit("x", 200).model.x.item() == pytest.approx(1, abs=1e-6)
    with pytest.raises(instep.ConfigError, match="`rate` is on a term that the model does not return"):
        fit("rate")
    with pytest.raises(instep.ConfigError, match=r"`wide` got shape \(3, 2\)"):
        fit("wide")

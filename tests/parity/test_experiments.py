"""The bundled experiments really learn, and any of them moves between strategies with one override."""

import json

import numpy as np
import pytest
import torch
from kit import STRATEGIES, assert_same

import instep
from instep.examples.volumes import SlidingWindows


def run(*overrides, command="fit"):
    quiet = [
        "trainer.accelerator=cpu",
        "trainer.enable_progress_bar=false",
        "callbacks=none",
        "trainer.enable_checkpointing=false",
    ]
    return instep.run(instep.compose([*quiet, *overrides]), command)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("instep.metrics.history.History.plot", lambda *_, **__: None)


def test_digits_reaches_95_percent_under_ddp():
    assert run("strategy=ddp", "trainer.devices=2").metrics["val/accuracy"] >= 0.95


def test_one_override_moves_digits_between_all_six_strategies():
    models = []
    for strategy in STRATEGIES:
        backend = ["strategy.compile.backend=aot_eager"] * (strategy == "compiled_ddp")
        models.append(run(f"strategy={strategy}", "trainer.precision=64-true", "trainer.max_epochs=1", *backend).model)
        assert_same(models[-1], models[0])


@pytest.mark.parametrize(("constraint", "bound"), [("rate", 5.0), ("distortion", 22.0)])
def test_the_constrained_vae_ends_within_five_percent_of_its_bound(constraint, bound, capsys):
    metrics = run("experiment=constrained_vae", f"constraint={constraint}").metrics
    assert metrics[f"train/{constraint}/value"] == pytest.approx(bound, rel=0.05)
    assert metrics[f"train/{constraint}/multiplier"] > 0
    assert f"constraint {constraint} <= {bound:g}: met" in capsys.readouterr().out


def test_constraints_are_added_changed_and_removed_by_overrides():
    def constraints(*overrides):
        model = run("experiment=constrained_vae", "trainer.max_steps=1", *overrides).model
        return {name: (own.op, own.bound.item()) for name, own in model.constraints.items()}

    assert constraints("constraint.rate.bound=8", "+constraint.loss={op:'>=',bound:3}") == {
        "rate": ("<=", 8),
        "loss": (">=", 3),
    }
    assert constraints("~constraint.rate") == constraints("constraint=none") == {}
    with pytest.raises(instep.ConfigError, match=r"The constraint `rate`.*unknown rule"):
        constraints("constraint.rate.rule=gecko")


def test_the_fairness_experiment_ends_feasible_where_the_unconstrained_run_does_not():
    bounded, free = run("experiment=fairness"), run("experiment=fairness", "constraint.group_loss.lr=0")
    assert [json.loads((own.folder / "summary.json").read_text())["constraints_met"] for own in (bounded, free)] == [
        True,
        False,
    ]
    assert bounded.metrics["val/group_loss/value[rare]"] < 0.63 < 1.5 < free.metrics["val/group_loss/value[rare]"]


def test_split_birnn_learns():
    assert run("experiment=split_birnn", "trainer.max_epochs=4").metrics["val/accuracy"] > 0.95


def test_the_detector_learns():
    assert run("experiment=detector", "trainer.max_epochs=5").metrics["val/f1"] > 0.7


def test_embed_volumes_streams_every_window_of_a_mapped_file():
    volume = np.random.default_rng(0).normal(size=(20, 33, 16)).astype(np.float32)
    np.save("my volume é.npy", volume)
    overrides = ["experiment=embed_volumes", "data.path=my volume é.npy", "data.batch_size=3"]
    result = run(*overrides, "strategy.compile.backend=aot_eager", command="predict")
    batches, windows = instep.load_predictions(result.folder / "predictions"), SlidingWindows(volume, 16, 8)
    assert torch.cat([batch["index"] for batch in batches]).tolist() == list(range(2 * 4 * 1))
    assert windows.corner(7) == [4, 17, 0]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = result.model(torch.stack([windows[index][0]["volume"] for index in range(8)]))
    torch.testing.assert_close(torch.cat([batch["embedding"] for batch in batches]), expected, atol=2**-7, rtol=0)

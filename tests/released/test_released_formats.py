"""Checkpoints and prediction folders of the release open whole, and today's are written in the same format."""

import csv
import shutil
from pathlib import Path

import pytest
import released_programs
import torch
from kit import RELEASED, Regression, assert_same, plain, trainer

import instep


def rows(path):
    table = csv.DictReader(Path(path).read_text().splitlines())
    return [{name: float(text) for name, text in row.items() if text} for row in table]


def assert_ends_as_the_release_did(model, folder):
    assert_same(model, torch.load(RELEASED / "final-weights.pt"))
    expected = rows(RELEASED / "final-metrics.csv")
    assert rows(f"{folder}/metrics.csv") == [pytest.approx(row, rel=1e-6) for row in expected]  # a metric is float32


def test_a_mid_epoch_checkpoint_of_two_ranks_resumes_to_the_releases_weights():
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(RELEASED / "mid-epoch.ckpt", "run/checkpoints/last.ckpt")
    shutil.copy(RELEASED / "mid-epoch-metrics.csv", "run/metrics.csv")
    own, model = released_programs.fit("run", ckpt_path="last", seed=99)  # the checkpoint's seed counts
    assert own.global_step == 21
    assert_ends_as_the_release_did(model, "run")


def test_a_seeded_run_gives_the_releases_weights():
    assert_ends_as_the_release_did(released_programs.fit("run")[1], "run")


def assert_alike(actual, expected, at="checkpoint"):
    """The same keys, types and values, at every depth."""
    assert type(actual) is type(expected), at
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), at
        for key in expected:
            assert_alike(actual[key], expected[key], f"{at}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), at
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_alike(*pair, f"{at}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-10, msg=at)
    else:
        assert actual == expected, at


def test_todays_checkpoint_is_the_releases_key_for_key():
    def without_place_and_time(path):
        checkpoint = torch.load(path, weights_only=True)
        ours = checkpoint["instep"]
        checkpoint["pytorch-lightning_version"] = checkpoint["callbacks"]["RunCheckpoint"]["dirpath"] = ""
        ours["progress"]["seconds"] *= 0
        for added in ("constraint_values", "validated_step"):
            checkpoint["callbacks"]["RunCheckpoint"].pop(added, None)
        for owner in (ours, ours["progress"], *ours["ranks"]):  # the format allows keys that a reader can do without
            for added in ("run", "settings", "loaders_built", "val_steps", "seeds", "bookmark", "exact_noise"):
                owner.pop(added, None)
        ours["tables"] = {Path(table).name: count for table, count in ours["tables"].items()}
        return checkpoint

    with pytest.raises(SystemExit):
        released_programs.fit("run", stop_at=9)
    assert_alike(*map(without_place_and_time, ["run/checkpoints/last.ckpt", RELEASED / "mid-epoch.ckpt"]))


def test_a_version_1_checkpoint_still_resumes():
    """Saved at 2 ranks after 3 steps, from the weights in its `start` key. Never regenerate it."""
    path = shutil.copy(RELEASED / "version-1.ckpt", ".")
    start = Regression()
    start.load_state_dict(torch.load(path, weights_only=True)["start"])
    batches = [list(batch) for batch in torch.load(path, weights_only=True)["batches"]]
    trainer(max_epochs=2).fit(model := Regression(), batches, ckpt_path=path)
    assert_same(model, plain(start, batches, epochs=2))


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
def test_a_version_2_checkpoint_still_resumes(strategy):
    """Saved after an epoch of 3 steps, on 2 shards × 2 tensor-parallel ranks. Never regenerate it."""
    path = shutil.copytree(RELEASED / "version-2.ckpt", "version-2.ckpt")
    extras, start = torch.load(f"{path}/index", weights_only=True), Regression()
    start.load_state_dict(extras["start"])
    trainer(strategy, max_epochs=2).fit(model := Regression(), extras["batches"], ckpt_path=path)
    assert_same(model, plain(start, extras["batches"], epochs=2))


def test_a_version_1_folder_still_opens():
    """The identity on 0..10, written by 3 ranks. Never regenerate it."""
    assert torch.cat(list(instep.load_predictions(RELEASED / "predictions-1"))).tolist() == list(range(11))

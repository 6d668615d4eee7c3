"""A program written against the release keeps working: its names, arguments, config keys, commands and plugins."""

import importlib
import inspect
import json

import pytest
import released_programs
from kit import RELEASED, Regression, loader, trainer
from omegaconf import OmegaConf
from record_release import composed, parameters

import instep
import instep.cli
from instep.testing import check_strategy

INTERFACE = json.loads((RELEASED / "interface.json").read_text())
CONFIG_KEYS = json.loads((RELEASED / "config-keys.json").read_text())


def assert_takes(function, released, name):
    """Every call that fitted the released parameters means the same today."""
    today = parameters(function)
    by_position = [own for own in released if own[1].startswith("POSITIONAL")]
    assert today[: len(by_position)] == by_position, name
    assert all(own in today for own in released), name
    assert all(own[2] is not None or own[1].startswith("VAR") for own in today if own not in released), name


@pytest.mark.parametrize("path", INTERFACE)
def test_a_released_name_keeps_its_arguments_members_and_bases(path):
    (module, name), released = path.split(":"), INTERFACE[path]
    value = getattr(importlib.import_module(module), name)
    assert getattr(importlib.import_module(released["home"]), name) is value  # as a pickle or a `_target_` finds it
    if "parameters" in released:
        assert_takes(value, released["parameters"], path)
    for member, taken in released.get("members", {}).items():
        inspect.getattr_static(value, member)
        if taken is not None:
            assert_takes(getattr(value, member), taken, f"{path}.{member}")
    assert set(released.get("bases", ())) <= {base.__name__ for base in getattr(value, "__mro__", ())}


def test_what_a_trainer_shows_after_a_fit():
    (own := trainer(enable_checkpointing=True)).fit(model := Regression(), data := loader(), data)
    expected = {
        "lightning_module": model,
        "datamodule": None,
        "train_dataloader": data,
        "val_dataloaders": data,
        "callbacks": [own.checkpoint_callback],
        "loggers": [],
        "ckpt_path": None,
        "should_stop": False,
        "num_training_batches": 5,
        "num_val_batches": [5],
        "estimated_stepping_batches": 5,
        "log_dir": own.default_root_dir,
    }
    assert {name: getattr(own, name) for name in expected} == expected
    assert (own.state.fn, own.state.finished, own.strategy.name) == ("fit", True, "single")


@pytest.mark.parametrize("choice", CONFIG_KEYS)
def test_a_released_config_choice_keeps_its_keys_and_values(choice):
    today = composed(choice)
    assert {key: today.get(key, "missing") for key in CONFIG_KEYS[choice]} == CONFIG_KEYS[choice]


def test_a_saved_config_runs_again_to_the_releases_metrics():
    result = instep.run(OmegaConf.load(RELEASED / "config.yaml"))
    assert result.metrics == pytest.approx(json.loads((RELEASED / "config-summary.json").read_text()), rel=1e-6)
    assert (result.folder.name, result.trainer.world_size, result.model.objective) == ("run", 2, "rate")


def test_the_released_commands_and_flags(main):
    common = ["trainer.accelerator=cpu", "trainer.default_root_dir=run", "trainer.max_steps=1", "logger=none"]
    for command, overrides, shown in [
        ("fit", ["seed=1", "metric=val/loss"], "finished at step 1"),
        ("validate", ["ckpt_path=last"], "val/accuracy"),
        ("test", ["ckpt_path=best"], "test/accuracy"),
        ("predict", ["output_dir=predicted"], "predicted"),
        ("verify", ["verify_steps=1", "strategy=dp"], "verdict: the same"),
    ]:
        assert shown in main(command, *common, *overrides).out
    assert main("--version").out == f"instep {instep.__version__}\n"
    assert "usage: instep" in main("--help").out
    flags = main("doctor", "--help").out
    assert all(flag in flags for flag in ("--accelerator", "--devices", "--timeout", "--json"))


@pytest.mark.parametrize("name", ["TakesTurns", "Extended", "WithCollectivesInForward"])
def test_a_released_plugin_gives_a_plain_loops_numbers(name):
    assert check_strategy(getattr(released_programs, name)()) < 1e-10

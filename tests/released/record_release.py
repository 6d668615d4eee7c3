"""Writes what a release promises into a folder: `python tests/released/record_release.py FOLDER`.

Run it once, on the released code. The tests read what it wrote, and use its descriptions on today's code.
"""

import importlib
import inspect
import json
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import resources
from pathlib import Path

import kit
import released_programs
import torch
from lightning.pytorch import Trainer as LightningTrainer
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import instep

EXPORTING = ["instep", "instep.constraints", "instep.optim", "instep.strategies", "instep.testing"]
EXAMPLES = ["birnn", "classifier", "detector", "digits", "shapes", "vae", "volumes"]
OTHERS = ["instep.cli:main", "instep.verify:Verdict", "instep.metrics.history:History"]
OWN_TRAINER_MEMBERS = {"verify", "unwatched", "history"}


def parameters(function):
    """Each parameter's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("instep")


def _members(kind):
    """What instep's own classes define: a method's parameters, or None for any other member."""
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base) if not name.startswith("_")}
    if kind is instep.Trainer:
        names &= {*dir(LightningTrainer), *vars(LightningTrainer(logger=False)), *OWN_TRAINER_MEMBERS}
    found = {name: getattr(kind, name) for name in sorted(names)}
    return {name: parameters(value) if inspect.isroutine(value) else None for name, value in found.items()}


def interface():
    paths = [f"{name}:{own}" for name in EXPORTING for own in importlib.import_module(name).__all__] + OTHERS
    for module in (importlib.import_module(f"instep.examples.{name}") for name in EXAMPLES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        paths += [f"{module.__name__}:{name}" for name in own if not name.startswith("_")]
    described = {}
    for path in paths:
        module, name = path.split(":")
        value = getattr(importlib.import_module(module), name)
        described[path] = {"home": value.__module__}
        if not (inspect.isclass(value) and issubclass(value, BaseException)):
            described[path]["parameters"] = parameters(value)
        if inspect.isclass(value):
            described[path]["bases"] = [base.__name__ for base in value.__mro__[1:] if not _is_ours(base)]
            described[path]["members"] = _members(value)
    return described


def flat(node, prefix=""):
    """A config's leaves by their dotted keys."""
    if not isinstance(node, dict) or not node:
        return {prefix.rstrip("."): node}
    return {key: leaf for name, part in node.items() for key, leaf in flat(part, f"{prefix}{name}.").items()}


def composed(choice):
    """The keys of one choice: all of an experiment's config, or else those of its own group."""
    group = choice.partition("=")[0]
    config = flat(OmegaConf.to_container(instep.compose([choice])))
    return {key: value for key, value in config.items() if group == "experiment" or key.split(".")[0] == group}


def config_keys():
    groups = [group for group in resources.files("instep.conf").iterdir() if group.is_dir() and group.name[0] != "_"]
    choices = sorted(f"{group.name}={file.name.removesuffix('.yaml')}" for group in groups for file in group.iterdir())
    return {choice: composed(choice) for choice in choices}


def _lines(entries):
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()) + "\n}\n"


def folders(target):
    """A run folder after one epoch with the weights after two, and predictions that a kill left unfinished."""
    overrides = ["experiment=constrained_vae", "model.model.hidden=4", "constraint.rate.bound=8"]
    overrides += ["trainer.accelerator=cpu", "trainer.precision=64-true", "trainer.limit_train_batches=3"]
    with tempfile.TemporaryDirectory() as folder:
        for epochs in (1, 2):
            own = [f"trainer.max_epochs={epochs}", f"trainer.default_root_dir={folder}/{epochs}"]
            model = instep.run(instep.compose([*overrides, *own])).model
        torch.save(model.state_dict(), target / "run-folder-weights.pt")
        shutil.copytree(f"{folder}/1", target / "run-folder", ignore=shutil.ignore_patterns("*.png", "epoch*"))
    with suppress(instep.RankDiedError):
        own, out = kit.trainer("ddp", 1), target / "predictions-1-unfinished"
        own.predict(released_programs.Scaled(dies_at=9), DataLoader(range(40), 2), output_dir=out)


def main(target):
    folders(target)
    (target / "interface.json").write_text(_lines(interface()))
    (target / "config-keys.json").write_text(_lines(config_keys()))
    with tempfile.TemporaryDirectory() as folder:
        _, model = released_programs.fit(f"{folder}/whole")
        torch.save(model.state_dict(), target / "final-weights.pt")
        shutil.copy(f"{folder}/whole/metrics.csv", target / "final-metrics.csv")
        with suppress(SystemExit):
            released_programs.fit(f"{folder}/stopped", stop_at=9)
        shutil.copy(f"{folder}/stopped/checkpoints/last.ckpt", target / "mid-epoch.ckpt")
        shutil.copy(f"{folder}/stopped/metrics.csv", target / "mid-epoch-metrics.csv")
        instep.run(instep.compose([*released_programs.CONFIG_OVERRIDES, f"trainer.default_root_dir={folder}/run"]))
        config = Path(folder, "run/config.yaml").read_text()
        (target / "config.yaml").write_text(config.replace(folder, "outputs"))
        shutil.copy(f"{folder}/run/summary.json", target / "config-summary.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

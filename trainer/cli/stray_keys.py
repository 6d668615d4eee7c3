"""Finds the settings in a user's files that nothing would read."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from omegaconf import DictConfig, OmegaConf

from instep.folders.starts import flattened
from instep.strategies.errors import ConfigError

from .user_files import GROUPS, Reading, mentions

_OWN_KEYS = (*GROUPS, "experiment", "hydra", "seed", "ckpt_path", "metric", "output_dir", "overwrite", "verify_steps")
_LABELS = (".name", ".version", ".tags", ".project", ".notes")
_OTHER_WORDS = {"optim": "optimizer", "lr_scheduler": "scheduler", "datamodule": "data", "training": "trainer"}


def check(config: DictConfig, reading: Reading, overrides: list[str], refuse: bool) -> None:
    """Name each setting of `config` that has no effect, among those from the files of `reading` and from `overrides`.

    With `refuse`, one that is surely a mistake is an error. Without it, the caller may read that key itself.
    """
    plain: Any = OmegaConf.to_container(config)
    added = [own.lstrip("+").partition("=")[0].partition(".")[0] for own in overrides if own.startswith("+")]
    given = [key for path, own in reading.contents.items() if path.parent not in reading.folders for key in own]
    for key in dict.fromkeys(str(own) for own in (*given, *added) if own in plain and own not in _OWN_KEYS):
        meant, sure = _meant_by(key, plain)
        texts = (own.read_text("utf-8", "replace") for own in reading.files())
        if meant is None or mentions(str(plain), key, parts=True) or any(mentions(own, key, True) for own in texts):
            continue
        problem = f"{reading.place_of(key)} has no effect, since nothing refers to ${{{key}}}. Did you mean `{meant}`?"
        if sure and refuse:
            raise ConfigError(f"{problem} Write that instead, or give your own key another name.")
        warnings.warn(problem, stacklevel=1)
    for problem in (*_unexpanded(plain, "", reading), *_shadowed(reading)):
        warnings.warn(problem, stacklevel=1)


def _meant_by(key: str, config: Mapping[str, Any]) -> tuple[str | None, bool]:
    """The setting that the top-level `key` seems to stand for, and whether that is sure."""
    value, names = config[key], [own for own in _OWN_KEYS if own != "experiment"]
    settings = flattened({group: config[group] for group in GROUPS if isinstance(config.get(group), dict)})
    by_name = {own.rpartition(".")[2]: own for own in reversed(settings) if not own.endswith(_LABELS)}
    by_name |= {own.partition(".")[2]: own for own in settings if own.startswith("trainer.")}
    word = key.lower().replace("-", "_")
    if word in by_name and not isinstance(value, dict):
        is_label = isinstance(value, str) and not isinstance(settings[by_name[word]], str)  # as in `benchmark: cifar`
        differs = value != settings[by_name[word]]
        return by_name[word] if differs else None, by_name[word].startswith("trainer.") and not is_label
    if near := difflib.get_close_matches(_OTHER_WORDS.get(word, word), names, n=1, cutoff=0.8):
        return near[0], near[0] in GROUPS and isinstance(value, dict)
    near = difflib.get_close_matches({"learning_rate": "lr"}.get(word, word), by_name, n=1, cutoff=0.85)
    return by_name[near[0]] if near and not isinstance(value, dict) else None, False


def _unexpanded(node: Any, prefix: str, reading: Reading) -> Iterator[str]:
    """Deep in a config a key may have dots of its own, as a layer's name has."""
    for key, value in node.items() if isinstance(node, dict) else ():
        first, dot, rest = str(key).partition(".")
        if dot and isinstance(node.get(first), dict):
            yield f"{reading.place_of(prefix + key)} is one key, with a dot in it. Write `{rest}` under `{first}:`."
        yield from _unexpanded(value, f"{prefix}{key}.", reading)


def _shadowed(reading: Reading) -> Iterator[str]:
    for path in reading.files():
        ours = resources.files("instep.conf") / path.parent.name / f"{path.stem}.yaml"
        unread = path.parent.parent in reading.folders and path not in reading.contents
        if unread and ours.is_file() and ours.read_bytes() != path.read_bytes():
            yield f"{path} is never read, since instep has a {path.parent.name} `{path.stem}` too. Rename the file."

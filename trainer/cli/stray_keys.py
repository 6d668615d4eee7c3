"""Finds the settings in a user's files that nothing would read."""

import difflib
import re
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
_OTHER_WORDS = {
    **dict.fromkeys(("opt", "optim"), "optimizer"),
    **dict.fromkeys(("sched", "lr_scheduler"), "scheduler"),
    **dict.fromkeys(("epochs", "num_epochs", "n_epochs"), "max_epochs"),
    "datamodule": "data",
    "dataset": "data",
    "training": "trainer",
    "gpus": "devices",
    "learning_rate": "lr",
}
_NOTES = re.compile(r"_.*|x-.*|(.*_)?(name|notes?|tags?|description|comments?|version|project|author|group|id)")


def check(config: DictConfig, reading: Reading, overrides: list[str], refuse: bool) -> None:
    """Name each setting of `config` that has no effect, among those from the files of `reading` and from `overrides`.

    With `refuse`, one that is surely a mistake is an error, and any other key that nothing uses gets a warning, unless
    it reads as a note. Without it, the caller may read such keys itself.
    """
    plain: Any = OmegaConf.to_container(config)
    added = [own.lstrip("+").partition("=")[0].partition(".")[0] for own in overrides if own.startswith("+")]
    given = [key for path, own in reading.contents.items() if path.parent not in reading.folders for key in own]
    for key in dict.fromkeys(str(own) for own in (*given, *added) if own in plain and own not in _OWN_KEYS):
        meant, sure = _meant_by(key, plain)
        is_used = mentions(str(plain), key, parts=True) or reading.refers_to(key, parts=True)
        if is_used or (meant is None and (not refuse or _NOTES.fullmatch(key) or reading.anchors(key))) or meant == key:
            continue
        problem = f"{reading.place_of(key)} has no effect, since nothing refers to ${{{key}}}. "
        problem += f"Did you mean `{meant}`?" if meant else "Put it under the group that takes it, such as `model:`."
        if sure and refuse:
            raise ConfigError(f"{problem} Write that instead, or give your own key another name.")
        warnings.warn(problem, stacklevel=1)
    for problem in (*_unexpanded(plain, "", reading), *_shadowed(reading)):
        warnings.warn(problem, stacklevel=1)


def _meant_by(key: str, config: Mapping[str, Any]) -> tuple[str | None, bool]:
    """The setting that the top-level `key` seems to mean, and whether that is sure. `key` if their values match."""
    value, names = config[key], [*(own for own in _OWN_KEYS if own != "experiment"), "defaults"]
    settings = flattened({group: config[group] for group in GROUPS if isinstance(config.get(group), dict)})
    by_name = {own.rpartition(".")[2]: own for own in reversed(settings) if not own.endswith(_LABELS)}
    by_name |= {own.partition(".")[2]: own for own in settings if own.startswith("trainer.")}
    word = key.lower().replace("-", "_")
    word = _OTHER_WORDS.get(word, word)
    if not isinstance(value, dict) and (near := difflib.get_close_matches(word, by_name, n=1, cutoff=0.85)):
        meant = by_name[near[0]]  # a text may be a label, as in `benchmark: cifar`
        return key if value == settings[meant] else meant, meant == f"trainer.{key}" and not isinstance(value, str)
    if near := difflib.get_close_matches(word, names, n=1, cutoff=0.8):
        theirs = config.get(near[0])
        return near[0], isinstance(value, dict) and isinstance(theirs, dict) and value.keys() <= theirs.keys()
    return None, False


def _unexpanded(node: Any, prefix: str, reading: Reading) -> Iterator[str]:
    """Warnings about dotted keys that look like a path into a sibling. Other dots are fine, as in a layer's name."""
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

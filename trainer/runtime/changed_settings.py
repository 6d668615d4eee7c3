"""Which settings of a resumed fit differ from those of its checkpoint, and whether each takes effect.

A setting has no effect if restoring the checkpoint has overwritten it. That is found by evidence: some value of the
user's objects was the new setting before, and is the old one afterwards.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import timedelta
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor, nn

from instep.checkpoints import files
from instep.checkpoints.registry import State
from instep.constraints import multipliers
from instep.core.settings import Settings
from instep.folders import starts
from instep.lightning.facade import Facade
from instep.optim import options
from instep.optim.optimizers import Optimizers
from instep.strategies.errors import ConfigError

from .request import Request

_UNSET = "(not set)"
_LONGEST_LIST = 16
_RESTORED = ("optimizer", "scheduler")

Overwritten = dict[tuple[int, str], tuple[Any, Any]]
"""By an object's id and an attribute's name: its values before and after a checkpoint was restored."""


@dataclass
class Change:
    """The setting `key` was `old` and is `new`."""

    key: str
    old: Any
    new: Any
    overruled: bool = False

    def __str__(self) -> str:
        verdict = f"has no effect: the run keeps {starts.shown(self.old)}" if self.overruled else "takes effect"
        return f"  {self.key.removesuffix('._target_')}: {starts.shown(self.old)} → {starts.shown(self.new)}, {verdict}"


def _plain(value: Any, inside: bool = False) -> Any:
    """`value` as JSON can hold it, or Ellipsis."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, PurePath | Enum | timedelta):
        return str(value)
    if isinstance(value, list | tuple | ListConfig) and len(value) <= _LONGEST_LIST and not inside:
        items = [_plain(item, inside=True) for item in value]
        return ... if any(item is ... for item in items) else items
    return ...


def _only_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain for key, value in values.items() if (plain := _plain(value)) is not ...}


def _hyperparameters(given: Any, prefix: str) -> dict[str, Any]:
    def unpacked(node: Any) -> Any:
        if isinstance(node, DictConfig):
            return OmegaConf.to_container(node)
        return {key: unpacked(part) for key, part in node.items()} if isinstance(node, Mapping) else node

    return _only_plain(starts.flattened(unpacked(given or {}), prefix))


def _of_objects(trainer: Facade) -> dict[str, Any]:
    values = {f"trainer.{own.name}": getattr(trainer, own.name) for own in fields(Settings) if own.name != "seed"}
    values |= {"seed": trainer.run_seed if trainer.seed is None else trainer.seed, "strategy": trainer.strategy.name}
    values |= {"trainer.devices": sum(map(len, trainer.layout.ranks))}
    for name, own in multipliers.find(trainer.lightning_module).items():
        bound = [float(f"{number:.7g}") for number in own.bound.tolist()]
        values[f"constraint.{name}.bound"] = bound[0] if own.size == 1 else bound
        values |= {f"constraint.{name}.{key}": getattr(own, key) for key in ("op", "lr", "damping", "max_multiplier")}
    for name, owner in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
        values |= _hyperparameters(getattr(owner, "hparams", None), name)
    return _only_plain(values)


@contextmanager
def noting_overwrites(trainer: Facade) -> Iterator[Overwritten]:
    """What it gives is filled when the context ends, with the values that have changed in the objects of `trainer`."""
    before, overwritten = _held_values(trainer), {}  # type: ignore[var-annotated]
    yield overwritten
    after = _held_values(trainer)
    overwritten |= {key: (own, after[key]) for key, own in before.items() if not _equal(own, after.get(key, own))}


def _held_values(trainer: Facade) -> dict[tuple[int, str], Any]:
    """The single numbers and words that the objects of `trainer` hold now, by their owner's id and their name."""
    modules = list(trainer.lightning_module.modules())
    owners = [*modules, *trainer.callbacks, *filter(None, [trainer.datamodule])]
    held = {(id(own), name): value for own in owners for name, value in _only_plain(vars(own)).items()}
    for module in modules:
        for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if type(own) in (Tensor, nn.Parameter) and own.numel() == 1 and not own.is_meta:
                held[id(module), "init" if name == "multiplier" else name] = own.item()
    return held


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if type(one) in (int, float) and type(other) in (int, float):
        tolerance = 1e-6 if float in (type(one), type(other)) else 0  # a value may have been through a float32
        return math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
    return type(one) is type(other) and one == other


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], keys: Any) -> list[Change]:
    pairs = [Change(key, old.get(key, _UNSET), new.get(key, _UNSET)) for key in keys if key not in starts.OF_THE_CALL]
    return [own for own in pairs if not _equal(own.old, own.new)]


def _same_change(one: Change, other: Change) -> bool:
    return _equal(one.old, other.old) and _equal(one.new, other.new)


@dataclass
class RunSettings:
    """A fit's settings as they are in effect. `state` is what a checkpoint keeps of them."""

    values: dict[str, Any] = field(default_factory=dict)
    """By dotted names. Those of optimisers and schedulers are as they were built, before any step."""
    groups: options.Groups = field(default_factory=list)
    config: dict[str, Any] | None = None
    """It may hold secrets, so it stays in the run folder and goes into no checkpoint."""
    changes: list[Change] = field(default_factory=list)

    def state(self) -> dict[str, Any]:
        """As plain values."""
        return {"values": self.values, "groups": self.groups}

    def shown(self) -> dict[str, Any]:
        """The `values` that a user would know, without a scheduler's private ones."""
        return {key: value for key, value in self.values.items() if "._" not in key}

    def take_in(self, of_objects: list[Change], of_config: list[Change] | None) -> None:
        """Put back what was overruled among the changes `of_objects` and `of_config`, and choose those to show."""
        self.values |= {own.key: own.old for own in of_objects if own.overruled}
        self.changes = [own for own in of_objects if "._" not in own.key]
        if of_config is not None and self.config is not None:
            causes = [own for own in of_config if not own.key.startswith("trainer.")]
            derived = [own for own in self.changes if own.key.startswith(_RESTORED) and "." in own.key]
            self.changes = of_config + [own for own in derived if not any(_same_change(own, one) for one in causes)]
            _put_back(self.config, {own.key: own.old for own in of_config if own.overruled})

    def report(self, can_adopt: bool) -> str:
        """The `changes`, for the user. If `instep resume` `can_adopt` an optimiser's option, it says so."""
        lines = ["settings that differ from those that the run had:", *map(str, self.changes)]
        if any(own.overruled and own.key.startswith("optimizer") for own in self.changes):
            way = "`instep resume RUN KEY=VALUE`" if can_adopt else "`on_train_start`, in `trainer.optimizers`"
            lines.append(f"An optimiser's options come from the checkpoint. To change one, use {way}.")
        return "\n".join(lines)


def settle(
    trainer: Facade,
    request: Request,
    optimizers: Optimizers,
    saved: State,
    checkpoint: Mapping[str, Any] | None,
    before: Overwritten,
) -> RunSettings:
    """The settings of a fit whose optimisers have just been built. For `instep resume`, it edits their `saved` state.

    Args:
        trainer: Holds the user's objects.
        request: The fit.
        optimizers: As `configure_optimizers` made them.
        saved: The state that the fit goes on from. It is empty for a new run.
        checkpoint: The file that it came from, if any.
        before: What restoring the user's objects has overwritten.
    """
    groups = options.of_groups(optimizers)
    built = _only_plain(options.named(optimizers, groups) | options.of_schedulers(optimizers))
    now = RunSettings(_of_objects(trainer) | built, groups, copy.deepcopy(request.origin.config))
    if not saved:
        return now
    record, folder = saved.get("settings", {}), trainer.default_root_dir
    earlier = _start_of(request.ckpt_path, folder) if request.ckpt_path else None
    move = {"old": "" if earlier is None else earlier.folder, "new": folder}
    old = record.get("values") or _hyperparameters((checkpoint or {}).get("hyper_parameters"), "model")
    old = {key: starts.moved(value, **move) for key, value in (old | {"seed": trainer.run_seed}).items()}
    of_objects = _differences(old, now.values, [key for key in now.values if key in old])
    of_config = _config_changes(earlier and now.config and earlier.config(), now.config, move)
    _refuse_other_optimizer(of_objects, saved, groups)

    old_groups = record.get("groups") or _groups_before(groups, [*of_objects, *(of_config or ())])
    if request.origin.adopts:
        options.adopt(optimizers, old_groups, groups, saved["optimizers"], saved["schedulers"])
    else:
        now.groups = old_groups
    pairs = [pair for own in zip(old_groups, groups, strict=False) for pair in zip(*own, strict=False)]
    evidence = _Evidence(
        before,
        of_groups=[own for one, other in pairs for own in _differences(one, other, one.keys() & other.keys())],
        of_schedules=[own for own in of_objects if own.key.startswith("scheduler") and "." in own.key],
        adopted=request.origin.adopts,
        recorded=bool(record),
    )
    for change in (*of_objects, *(of_config or ())):
        change.overruled = evidence.overrules(change)
    now.take_in(of_objects, of_config)
    return now


@dataclass
class _Evidence:
    """What a resume has restored, from which follows whether a setting has any effect."""

    overwritten: Overwritten
    of_groups: list[Change]
    """In the options of the optimisers' groups, which the checkpoint overwrites unless the new ones were `adopted`."""
    of_schedules: list[Change]
    """In the schedulers' state, which it always overwrites. Only a checkpoint that has `recorded` it can show them."""
    adopted: bool
    recorded: bool

    def overrules(self, change: Change) -> bool:
        if change.key == "seed" or change.key.startswith(("trainer.", "strategy")):
            return change.key == "seed"
        name = change.key.rpartition(".")[2]
        for (_, attribute), (was, became) in self.overwritten.items():
            if _equal(was, change.new) and (_equal(became, change.old) or attribute == name):
                return True
        if any(_same_change(change, own) for own in self.of_groups):
            return not self.adopted
        is_argument = change.key.startswith("scheduler.scheduler.") and name != "_target_"
        if is_argument and _UNSET not in (change.old, change.new) and (self.of_schedules or not self.recorded):
            return True
        return any(_same_change(change, own) for own in self.of_schedules)


def _start_of(path: str, root: str) -> starts.Start | None:
    """The start during which the checkpoint `path` was written, if its folder or the run folder `root` knows of it."""
    run, saved = files.run_of(path), files.saved_at(Path(path))
    for folder in (Path(path).parent.parent, root):
        if own := [start for start in starts.read(folder) if start.run == run]:
            return next((start for start in reversed(own) if start.time_ns <= saved), own[0])
    return None


def _config_changes(old: Any, new: Any, move: dict[str, str]) -> list[Change] | None:
    """None unless there are two configs. Under a `_target_` that has changed, keys that only one has are no news."""
    if not (old and new):
        return None
    old, new = {key: starts.moved(own, **move) for key, own in starts.flattened(old).items()}, starts.flattened(new)
    changes = _differences(old, new, new | old)
    swapped = tuple(own.key.removesuffix("_target_") for own in changes if own.key.endswith("._target_"))
    return [
        own
        for own in changes
        if own.key.endswith("._target_") or not (own.key.startswith(swapped) and _UNSET in (own.old, own.new))
    ]


def _groups_before(groups: options.Groups, changes: list[Change]) -> options.Groups:
    """For a checkpoint that does not say how its optimisers were built: `groups` with the `changes` undone."""

    def undone(key: str, value: Any) -> Any:
        name = "lr" if key in options.RATES else key
        same = [own for own in changes if own.key.endswith(name) and _equal(own.new, value) and own.old != _UNSET]
        return same[0].old if same else value

    return [[{key: undone(key, value) for key, value in group.items()} for group in own] for own in groups]


def _refuse_other_optimizer(changes: list[Change], saved: State, groups: options.Groups) -> None:
    pairs = zip(saved.get("optimizers", ()), groups, strict=False)
    lacks = any(own[0].keys() - state["param_groups"][0].keys() - set(options.RATES) for state, own in pairs if own)
    for change in changes:
        if lacks and change.key.startswith("optimizer") and "." not in change.key:
            raise ConfigError(
                f"The run's optimiser is {change.old}, and {change.new} cannot go on from its state. Keep "
                f"{change.old}, or start anew from the weights with `load_from_checkpoint`."
            )


def _put_back(node: dict[str, Any], values: Mapping[str, Any], prefix: str = "") -> None:
    for key, part in list(node.items()):
        if isinstance(part, dict):
            _put_back(part, values, f"{prefix}{key}.")
        elif values.get(f"{prefix}{key}", part) == _UNSET:
            del node[key]
        else:
            node[key] = values.get(f"{prefix}{key}", part)

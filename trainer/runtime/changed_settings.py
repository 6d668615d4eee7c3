"""Which settings of a resumed fit differ from those of its checkpoint, and whether each takes effect.

A setting has no effect if restoring the checkpoint has overwritten it. That is found by evidence: some value of the
user's objects was the new setting before, and is the old one afterwards.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep.checkpoints import files
from instep.checkpoints.registry import State
from instep.facade.facade import Facade
from instep.folders import starts
from instep.optim import adoption, options
from instep.optim.optimizers import Optimizers
from instep.strategies.errors import ConfigError, listed

from . import setting_values
from .request import Request
from .setting_values import Restored, equal

_UNSET = "(not set)"
_OPTIMISATION = ("optimizer", "scheduler")
_OF_THE_JOB = ("trainer.", "strategy", "logger", "callbacks", "hydra", "seed", "metric", *starts.OF_THE_CALL)


@dataclass
class Change:
    """The setting `key` was `old` and is `new`."""

    key: str
    old: Any
    new: Any
    overruled: bool = False
    except_on: list[str] = field(default_factory=list)
    """Tensors and options that this setting may have changed, but that the checkpoint overwrites."""

    @property
    def name(self) -> str:
        """The last part of the key."""
        return self.key.rpartition(".")[2]

    def is_like(self, other: "Change") -> bool:
        """Whether `other` is the same change under another key."""
        return equal(self.new, other.new) and (self.name == other.name or equal(self.old, other.old))

    def __str__(self) -> str:
        old, verdict = starts.shown(self.old), "takes effect"
        if self.overruled:
            verdict = "has no effect" + f": the run keeps {old}" * (old != _UNSET)
        elif self.except_on:
            verdict = f"has no effect on {listed(self.except_on, most=3)}, which the checkpoint overwrites"
        return f"  {self.key.removesuffix('._target_')}: {old} → {starts.shown(self.new)}, {verdict}"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], keys: Any) -> list[Change]:
    pairs = [Change(key, old.get(key, _UNSET), new.get(key, _UNSET)) for key in keys if key not in starts.OF_THE_CALL]
    return [own for own in pairs if not equal(own.old, own.new)]


@dataclass
class RunSettings:
    """A fit's settings as they are in effect. `state` is what a checkpoint keeps of them."""

    values: dict[str, Any] = field(default_factory=dict)
    """The settings, by dotted names. Those of optimisers and schedulers are as they were built, before any step."""
    groups: options.Groups = field(default_factory=list)
    tensors: dict[str, int] = field(default_factory=dict)
    """Checksums of the tensors that a setting may decide. See `Restored.tensors`."""
    config: dict[str, Any] | None = None
    """The command line's config. It may hold secrets, so it stays in the run folder and goes into no checkpoint."""
    changes: list[Change] = field(default_factory=list)
    unchanged: bool = False
    """Whether the checkpoint says what its settings were, and they are these."""

    def state(self) -> dict[str, Any]:
        """The settings that a checkpoint keeps, as plain values."""
        return {"values": self.values, "groups": self.groups, "tensors": self.tensors}

    def shown(self) -> dict[str, Any]:
        """The `values` that a user would know, without a scheduler's private ones."""
        return {key: value for key, value in self.values.items() if "._" not in key}

    def take_in(self, of_objects: list[Change], of_config: list[Change] | None) -> None:
        """Put back what was overruled among the changes `of_objects` and `of_config`, and choose those to show."""
        self.values |= {own.key: own.old for own in of_objects if own.overruled}
        self.changes = [own for own in of_objects if "._" not in own.key]
        if of_config is not None and self.config is not None:
            causes = [own for own in of_config if not own.key.startswith("trainer.")]
            derived = [own for own in self.changes if own.key.startswith(_OPTIMISATION) and "." in own.key]
            self.changes = of_config + [own for own in derived if not any(map(own.is_like, causes))]
            _put_back(self.config, {own.key: own.old for own in of_config if own.overruled})

    def report(self, can_adopt: bool) -> str:
        """The `changes`, for the user. If `instep resume` `can_adopt` an optimiser's option, it says so."""
        lines = ["settings that differ from those that the run had:", *map(str, self.changes)]
        if any(own.overruled and own.key.startswith(_OPTIMISATION) for own in self.changes):
            way = "use `instep resume RUN KEY=VALUE`" if can_adopt else "set it in `on_train_start`"
            lines.append(f"The options of optimisers and schedulers come from the checkpoint. To change one, {way}.")
        return "\n".join(lines)


def reconcile(
    trainer: Facade,
    request: Request,
    optimizers: Optimizers,
    saved: State,
    checkpoint: Mapping[str, Any] | None,
    restored: Restored,
) -> RunSettings:
    """The settings of a fit whose optimisers have just been built. For `instep resume`, it edits their `saved` state.

    Args:
        trainer: Holds the user's objects.
        request: The fit.
        optimizers: The optimisers as `configure_optimizers` made them.
        saved: The state that the fit goes on from. It is empty for a new run.
        checkpoint: The file that it came from, if any.
        restored: What loading that file has done to the user's objects.
    """
    groups = options.of_groups(optimizers)
    built = options.named(optimizers, groups) | options.of_schedulers(optimizers, optimizers.scheduler_states())
    values = setting_values.of_objects(trainer) | setting_values.only_json(built)
    now = RunSettings(values, groups, restored.tensors, copy.deepcopy(request.origin.config))
    if "optimizers" not in saved:
        return now
    earlier = _start_of(request.ckpt_path, trainer.default_root_dir) if request.ckpt_path else None
    move = {"old": "" if earlier is None else earlier.folder, "new": trainer.default_root_dir}
    of_config = _config_changes(earlier and now.config and earlier.config(), now.config, move)
    record = saved.get("settings") or _guess_record(optimizers, now, saved, checkpoint or {}, of_config or [])
    old = {key: starts.moved(own, **move) for key, own in (record["values"] | {"seed": trainer.run_seed}).items()}
    of_objects = _differences(old, values, [key for key in values if key in old])
    pairs = [pair for own in zip(record["groups"], groups, strict=False) for pair in zip(*own, strict=False)]
    of_groups = [own for one, other in pairs for own in _differences(one, other, one.keys() & other.keys())]
    of_schedules = [own for own in of_objects if own.key.startswith("scheduler") and "." in own.key]

    asked = [*(request.origin.overrides or ()), *(own.key for own in of_config or ())]
    adopts = request.origin.overrides is not None and bool(
        of_schedules or [key for key in asked if not key.startswith(_OF_THE_JOB)]
    )
    _refuse_other_classes(of_objects, saved, groups, adopts)
    if adopts:
        adoption.adopt(optimizers, saved, record["groups"], old, trainer.run_progress)
    else:
        now.groups = record["groups"]
    rebuilt = [name for name, own in record.get("tensors", {}).items() if now.tensors.get(name, own) != own]
    kept = [] if adopts else [*of_groups, *of_schedules]
    for changes in (of_objects, of_config or []):
        _mark_overruled(changes, restored, kept, rebuilt if request.ckpt_path else [], adopts)
    now.take_in(of_objects, of_config)
    now.tensors = record.get("tensors", now.tensors) if any(own.overruled for own in now.changes) else now.tensors
    now.unchanged = "settings" in saved and not now.changes
    return now


def _mark_overruled(
    changes: list[Change], restored: Restored, kept: list[Change], rebuilt: list[str], adopted: bool
) -> None:
    """Mark each of `changes` that the checkpoint overrules, wholly or in part.

    Args:
        changes: The changes in the objects' settings, or in the config.
        restored: What the checkpoint has overwritten in the user's objects.
        kept: The changes in optimisers and schedulers that the checkpoint overwrites.
        rebuilt: The names of the tensors whose initial values differ from the earlier run's.
        adopted: Whether the optimisers and schedulers take their new options.
    """
    swapped = tuple(own.key.removesuffix("_target_") for own in changes if own.name == "_target_")
    for change in changes:
        is_option = change.key.startswith(("optimizer.", "scheduler.scheduler.")) and not change.key.startswith(swapped)
        if change.key == "seed" or (is_option and not adopted and change.name not in ("fused", "foreach")):
            change.overruled = True
        elif not change.key.startswith(("trainer.", "strategy")):
            change.overruled = any(map(change.is_like, kept)) or _was_overwritten(change, restored)
    of_model = [own for own in changes if own.key.startswith("model.")]
    if rebuilt and not any(own.overruled or own.key.startswith("constraint.") for own in changes):
        named = [own for own in of_model if any(own.name in name for name in rebuilt)]
        for change in named or of_model:
            change.except_on = rebuilt
    for change in of_model:
        change.except_on += [own.name for own in kept if not change.overruled and change.name in own.name]


def _was_overwritten(change: Change, restored: Restored) -> bool:
    """Whether the restore undid `change`. Counters and flags often match by chance, so their name must match too."""
    telling = isinstance(change.new, list) or (isinstance(change.new, float) and change.new not in (0, 1))
    return any(
        equal(was, change.new) and (name == change.name or (telling and equal(became, change.old)))
        for name, was, became in restored.overwritten
    )


def _start_of(path: str, root: str) -> starts.Start | None:
    """The start during which the checkpoint `path` was written, if its folder or the run folder `root` knows of it."""
    if not files.is_checkpoint(path):  # a plugin has it
        return None
    run, saved = files.run_of(path), files.saved_at(path)
    for folder in (Path(path).parent.parent, root):
        if own := [start for start in starts.read(folder) if start.run == run]:
            return next((start for start in reversed(own) if start.time_ns <= saved), own[0])
    return None


def _config_changes(old: Any, new: Any, move: dict[str, str]) -> list[Change] | None:
    """The differences between two configs, or None if one is missing.

    Under a `_target_` that has changed, keys that only one config has are left out.
    """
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


def _guess_record(
    optimizers: Optimizers, now: RunSettings, saved: State, checkpoint: Mapping[str, Any], changes: list[Change]
) -> dict[str, Any]:
    """Infer the settings of a checkpoint that has no record of them, from its state and the `changes`."""
    old = setting_values.hyperparameters(checkpoint.get("hyper_parameters"), "model")
    changes = changes + _differences(old, now.values, old.keys() & now.values.keys())
    numbers = [own for own in changes if {type(own.old), type(own.new)} <= {int, float} and own.new]
    ratio = next((own.old / own.new for own in numbers if own.name.endswith(("lr", "learning_rate"))), 1)

    def before(key: str, group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        if key == "lr" and "initial_lr" in state.keys() & group.keys() and group["initial_lr"]:
            return group["lr"] * (state["initial_lr"] / group["initial_lr"])
        if key == "lr":  # a scheduler that follows a metric has not kept the first one
            return group["lr"] * ratio if optimizers.schedulers else float(state["lr"])
        is_known = key in options.RATES or any(own.name == key for own in changes)
        return state.get(key, group[key]) if is_known else group[key]

    groups = [
        [{key: before(key, *pair) for key in pair[0]} for pair in zip(built, state["param_groups"], strict=False)]
        for built, state in zip(now.groups, saved.get("optimizers", ()), strict=False)
    ]
    schedules = options.of_schedulers(optimizers, saved.get("schedulers", ()))
    asked = {own.name for own in changes} | {"T_max", "total_steps"}
    old |= {key: own for key, own in schedules.items() if key.rpartition(".")[2] in asked}
    return {"values": old | setting_values.only_json(options.named(optimizers, groups)), "groups": groups}


def _refuse_other_classes(changes: list[Change], saved: State, groups: options.Groups, adopts: bool) -> None:
    """Refuse a new class of optimiser or scheduler if the saved state lacks some of its options."""
    pairs = zip(saved.get("optimizers", ()), groups, strict=False)
    missing = {key for state, own in pairs if own for key in own[0].keys() - state["param_groups"][0].keys()}
    for change in (own for own in changes if "." not in own.key):
        if change.key.startswith("optimizer") and missing - {*options.RATES, "max_momentum", "base_momentum"}:
            way = "start anew from the weights with `load_from_checkpoint`"
        elif change.key.startswith("scheduler") and missing - {"initial_lr"} and not adopts:
            way = "change it with `instep resume`"
        else:
            continue
        raise ConfigError(
            f"The run used {change.old}, and {change.new} cannot go on from its state. Keep {change.old}, or {way}."
        )


def _put_back(node: dict[str, Any], values: Mapping[str, Any], prefix: str = "") -> None:
    for key, part in list(node.items()):
        if isinstance(part, dict):
            _put_back(part, values, f"{prefix}{key}.")
        elif values.get(f"{prefix}{key}", part) == _UNSET:
            del node[key]
        else:
            node[key] = values.get(f"{prefix}{key}", part)

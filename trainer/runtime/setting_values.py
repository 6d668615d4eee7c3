"""The settings that a run's objects hold, as plain values, and which of them a checkpoint overwrites."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor, nn

from instep.constraints import multipliers
from instep.core.settings import Settings
from instep.data.batches import digest
from instep.facade.facade import Facade
from instep.folders import starts

_LONGEST_LIST = 16


def _to_json(value: Any, inside: bool = False) -> Any:
    """`value` as JSON can hold it, or Ellipsis."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, PurePath | Enum | timedelta):
        return str(value)
    if isinstance(value, list | tuple | ListConfig) and len(value) <= _LONGEST_LIST and not inside:
        items = [_to_json(item, inside=True) for item in value]
        return ... if any(item is ... for item in items) else items
    return ...


def only_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `values` that JSON can hold."""
    return {key: plain for key, value in values.items() if (plain := _to_json(value)) is not ...}


def hyperparameters(given: Any, prefix: str) -> dict[str, Any]:
    """The hyperparameters in `given` that JSON can hold, by dotted names that start with `prefix`."""

    def unpacked(node: Any) -> Any:
        if isinstance(node, DictConfig):
            return OmegaConf.to_container(node)
        return {key: unpacked(part) for key, part in node.items()} if isinstance(node, Mapping) else node

    return only_json(starts.flattened(unpacked(given or {}), prefix))


def of_objects(trainer: Facade) -> dict[str, Any]:
    """The settings of `trainer`, and of its model, constraints and data module."""
    values = {f"trainer.{own.name}": getattr(trainer, own.name) for own in fields(Settings) if own.name != "seed"}
    values |= {"seed": trainer.run_seed if trainer.seed is None else trainer.seed, "strategy": trainer.strategy.name}
    values |= {"trainer.devices": sum(map(len, trainer.rank_layout.ranks))}
    for name, own in multipliers.find(trainer.lightning_module).items():
        bound = [float(f"{number:.7g}") for number in own.bound.tolist()]
        values[f"constraint.{name}.bound"] = bound[0] if own.size == 1 else bound
        values |= {f"constraint.{name}.{key}": getattr(own, key) for key in ("op", "lr", "damping", "max_multiplier")}
    for name, owner in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
        values |= hyperparameters(getattr(owner, "hparams", None), name)
    return only_json(values)


def equal(one: Any, other: Any) -> bool:
    """Whether the plain values `one` and `other` are the same."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(equal, one, other))
    if type(one) in (int, float) and type(other) in (int, float):
        tolerance = 1e-6 if float in (type(one), type(other)) else 0  # a value may have been through a float32
        return math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
    return type(one) is type(other) and one == other


@dataclass
class Restored:
    """What a fit's objects were like as they were built, and what a checkpoint has then done to them."""

    tensors: dict[str, int] = field(default_factory=dict)
    """Checksums of the buffers, and of parameters other than weights and biases. A setting may decide those."""
    overwritten: list[tuple[str, Any, Any]] = field(default_factory=list)
    """The name of each attribute that has changed, with its values before and after."""


@contextmanager
def noting_restore(trainer: Facade, resumes: bool) -> Iterator[Restored]:
    """A context for restoring the objects of `trainer`. If the fit `resumes`, it records what is overwritten."""
    model = trainer.lightning_module
    named = [pair for pair in model.named_parameters() if not any(own in pair[0] for own in ("weight", "bias"))]
    restored = Restored(
        {name: digest(own, most=64) for name, own in (*named, *model.named_buffers()) if _is_plain(own)}
    )
    before = _held_values(trainer) if resumes else {}
    yield restored
    after = _held_values(trainer) if resumes else {}
    changed = [key for key, own in before.items() if not equal(own, after.get(key, own))]
    restored.overwritten = [(key[1], before[key], after[key]) for key in changed]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_sparse or tensor.is_quantized)


def _held_values(trainer: Facade) -> dict[tuple[int, str], Any]:
    """The numbers, strings and short lists that the objects of `trainer` hold now, by owner's id and name."""
    modules = list(trainer.lightning_module.modules())
    owners = [*modules, *trainer.callbacks, *filter(None, [trainer.datamodule])]
    held = {(id(own), name): value for own in owners for name, value in only_json(vars(own)).items()}
    for module in modules:
        for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if _is_plain(own) and own.numel() <= _LONGEST_LIST:
                value = own.item() if own.numel() == 1 else own.reshape(-1).tolist()
                held[id(module), "init" if name == "multiplier" else name] = value
    return held

"""For `trainable_only`: frozen weights are left out of a checkpoint, which holds a fingerprint of each instead."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from instep.strategies import regions, tree
from instep.strategies.checksums import FINGERPRINTS, fingerprint
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, listed

from .schema import KEY
from .weights import with_plain_names

BASE = "base"


def _fingerprints(tensors: Mapping[str, Tensor], world: World) -> dict[str, int]:
    """A collective: the fingerprint of each of `tensors`. It does not depend on how the tensor is sharded."""
    sums = world.reduce(
        {name: fingerprint(own) for name, own in tensors.items()},
        lambda parts: {name: sum(theirs[name] for theirs in parts) for name in tensors},
        "the comparison of the base",
    )
    return {name: sums[name] // regions.copies_of(own, world.size) % FINGERPRINTS for name, own in tensors.items()}


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    named = with_plain_names(dict(model.named_parameters(remove_duplicate=False)))
    return {name: own for name, own in named.items() if not nn.parameter.is_lazy(own)}


def as_built(model: nn.Module, restored: Collection[str], world: World) -> dict[str, int]:
    """A collective of `world`: the fingerprints of the frozen parameters of `model`, but for `restored` ones."""
    named = _parameters(model).items()
    return _fingerprints({name: own for name, own in named if not (own.requires_grad or name in restored)}, world)


def leave_out(checkpoint: dict[str, Any], built: Mapping[str, int], world: World) -> None:
    """A collective of `world`: remove from `checkpoint` the weights whose fingerprints still match `built`."""
    weights = checkpoint.get("state_dict", {})
    names = world.broadcast([name for name in built if name in weights], tag="the comparison of the base")
    now = _fingerprints({name: weights[name] for name in names}, world)
    base = checkpoint.setdefault(KEY, {})[BASE] = {name: own for name, own in now.items() if own == built[name]}
    for name in base:
        del weights[name]


def left_out(checkpoint: Mapping[str, Any]) -> dict[str, int]:
    """The fingerprints of the weights that `checkpoint` lacks, by their names."""
    return dict(checkpoint.get(KEY, {}).get(BASE, {}))


def fill_in(checkpoint: dict[str, Any], model: nn.Module, source: str) -> None:
    """Complete `checkpoint`, read from `source`, by taking the weights that it left out from `model`."""
    own, base = _parameters(model), left_out(checkpoint)
    if lacking := [name for name in base if name not in own]:
        raise ConfigError(f"{source} is for another base model, which has {listed(lacking)}. Build it as it was then.")
    if base:
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = tree.rebuild(weights, {**weights, **{name: own[name] for name in base}})


def check(model: nn.Module, base: Mapping[str, int], world: World, source: str) -> None:
    """A collective of `world`: refuse a `model` whose weights are not the `base` that `source` has left out."""
    own = _parameters(model)
    now = _fingerprints({name: own[name] for name in base if name in own}, world)
    if other := [name for name in base if now.get(name) != base[name]]:
        raise ConfigError(
            f"{source} holds only trainable weights, and was saved on another base model: {listed(other, most=3)} "
            "had other values. Build the model from the same weights, in the same precision."
        )

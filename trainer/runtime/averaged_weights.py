"""Lightning's callbacks for weight averaging keep a copy of the model. Where the model is sharded, so is that copy.

An average works element by element. So the copy holds plain tensors of this rank's values, and during those
callbacks' hooks the model shows its own in the same way. Only the copy's `state_dict` knows that they are shards.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.core import lightning_compat
from instep.strategies import gathering, regions, torch_compat
from instep.strategies.distributed.world import World


def averages_weights(callback: Any) -> bool:
    """Whether `callback` is a WeightAveraging or a StochasticWeightAveraging."""
    return any(lightning_compat.is_callback(callback, own) for own in ("WeightAveraging", "StochasticWeightAveraging"))


def copies_in(callbacks: Iterable[Any]) -> list[nn.Module]:
    """The copies of the model that the weight-averaging `callbacks` have made."""
    copies = [lightning_compat.average_of(own) for own in callbacks if averages_weights(own)]
    return [own for own in copies if own is not None]


def with_fsdp_hidden(callback: Any, call: Callable[[], Any]) -> Any:
    """`call` the `setup` of `callback` with `FSDPStrategy` hidden, since StochasticWeightAveraging refuses FSDP."""
    home = vars(
        sys.modules[next(own for own in type(callback).__mro__ if lightning_compat.is_lightnings(own)).__module__]
    )
    hidden = {name: home[name] for name in home.keys() & {"FSDPStrategy"}}
    home.update(dict.fromkeys(hidden, type(None)))
    try:
        return call()
    finally:
        home.update(hidden)


class ShardedCopy:
    """Cuts `copy` down to the parts that this rank holds of `model`. Empty parameters are read from `sources`."""

    def __init__(self, copy: nn.Module, model: nn.Module, sources: Mapping[Tensor, Tensor]) -> None:
        self._copy = copy
        pairs = zip(copy.parameters(), model.parameters(), strict=True)
        self._shards: dict[Tensor, Tensor] = {own: shard for own, shard in pairs if isinstance(shard, DTensor)}
        for own, shard in self._shards.items():
            torch_compat.give_data(own, regions.local(regions.shard_of(sources.get(own, own), shard)))
        self._hooks = [
            copy.register_state_dict_post_hook(
                lambda _, state, prefix, __: self._convert(state, prefix, self._as_shard)
            ),
            copy.register_load_state_dict_pre_hook(
                lambda _, state, prefix, *__: self._convert(state, prefix, self._part)
            ),
        ]

    def _convert(self, state: dict[str, Any], prefix: str, convert: Callable[[Tensor, Tensor], Tensor]) -> None:
        for name, own in self._copy.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if own in self._shards and name in state:
                state[name] = convert(state[name], self._shards[own])

    @staticmethod
    def _as_shard(values: Tensor, like: Tensor) -> Tensor:
        return regions.as_shard(values.detach(), like)

    @staticmethod
    def _part(saved: Tensor, like: Tensor) -> Tensor:
        return regions.local(saved) if isinstance(saved, DTensor) else saved[regions.region_of(like)]

    def make_whole(self, world: World, always_mapped: bool) -> None:
        """A collective of `world`: gather the copy's weights after the run. `always_mapped` goes to `gather`."""
        for hook in self._hooks:
            hook.remove()
        shards = [self._as_shard(own, like) for own, like in self._shards.items()]
        for own, whole in zip(self._shards, gathering.gather(shards, world, world.joined, always_mapped), strict=True):
            if not whole.is_meta:
                own.data = whole

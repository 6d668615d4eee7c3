"""A sharded model as an ordinary one, for a while: with whole weights, or with just this rank's values."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from instep.strategies import gathering, regions
from instep.strategies.checksums import checksum
from instep.strategies.errors import ConfigError, listed

from .half import Converted
from .model import ShardedModel


@contextmanager
def _as_plain(model: ShardedModel, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """A context in which the model has these `tensors` as its weights, and none of the strategy's hooks."""
    shown: list[Tensor] = []
    tables = [(table, dict(table)) for table, _ in model.own_hooks]
    for own, tensor in zip(model.weights, tensors, strict=True):
        shown.append(nn.Parameter(tensor, own.shard.requires_grad))
        own.show(shown[-1])
    for table, keys in model.own_hooks:
        for key in keys:
            table.pop(key, None)
    model.is_plain = True
    try:
        yield shown
    finally:
        model.is_plain = False
        for table, before in tables:
            added = {key: hook for key, hook in table.items() if key not in before}
            table.clear()
            table.update(before | added)
        for own in model.weights:
            own.show(own.shard)


@contextmanager
def local(model: ShardedModel) -> Iterator[None]:
    """A collective: in this context, each weight of `model` is a plain tensor of this rank's values."""
    with model.as_shards(), _as_plain(model, [regions.local(own.shard) for own in model.weights]):
        yield


@contextmanager
def whole(model: ShardedModel) -> Iterator[None]:
    """A collective: in this context `model` has its whole weights. On an accelerator they go there layer by layer."""
    world, weights = model.world, model.weights
    if model.in_step:
        raise ConfigError("`trainer.whole_model()` works in hooks, and not inside a step.")
    if skipped := world.rendezvous("`whole_model`"):
        raise ConfigError(
            f"Rank {skipped[0]} has gone past a `trainer.whole_model()` that rank {world.rank} has entered. "
            "Enter it on every rank, and put `if trainer.is_global_zero:` inside it."
        )
    world.advance()
    with model.as_shards(), ExitStack() as stack:
        wholes = gathering.gather([own.shard for own in weights], world, everywhere=True)
        shown = stack.enter_context(_as_plain(model, wholes))
        if model.tensor_parallel is not None:
            model.tensor_parallel.show_heads()
        for module in {module for own in weights for module, _ in own.homes} if model.device.type != "cpu" else ():
            for handle in Converted(module, lambda own: own.to(model.device), lambda: True).handles:
                stack.enter_context(handle)
        yield
        _take_rank_zeros(model, shown)
        for own, values in zip(weights, shown, strict=True):
            regions.local(own.shard).copy_(values.detach()[regions.region_of(own.shard)])


def _take_rank_zeros(model: ShardedModel, wholes: Sequence[Tensor]) -> None:
    """A collective: where the ranks' `wholes` differ, take rank 0's. Each keeps only a part, so they must agree."""
    everyone = model.world.gather([int(checksum(own)) for own in wholes], "the end of `whole_model`")
    if differing := [number for number, own in enumerate(zip(*everyone, strict=True)) if len(set(own)) > 1]:
        names = listed([model.weights[number].name for number in differing], most=3)
        warnings.warn(f"The ranks changed {names} differently in `whole_model`. All take rank 0's.", stacklevel=1)
        model.world.broadcast_tensors(wholes[number] for number in differing)

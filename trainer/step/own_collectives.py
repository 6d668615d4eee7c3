"""Finds code in a model that calls torch.distributed itself, by the names that it uses."""

from collections.abc import Iterator
from types import FunctionType

from torch import nn

from instep.core.model_code import functions_of
from instep.strategies.own_code import names_in

_COLLECTIVES = {"all_reduce", "all_gather_into_tensor", "all_gather_object", "all_to_all", "reduce_scatter"}
_ALSO_METHODS = {"all_gather", "broadcast", "barrier"}
"""Collectives with the names of the module's or the strategy's methods."""
_OUTSIDE_STEPS = ("on_", "setup", "prepare_data", "teardown")
_HANDLED = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "instep")


def find(model: nn.Module) -> str | None:
    """The name of a function that `model` can reach and that seems to call a collective, if there is one."""
    for own in (*functions_of(model), *_near_forwards(model)):
        if type(own) is FunctionType and str(own.__module__).partition(".")[0] not in _HANDLED:
            names = set() if own.__name__.startswith(_OUTSIDE_STEPS) else set(names_in(own.__code__))
            if names & _COLLECTIVES or (names & {"dist", "distributed"} and names & _ALSO_METHODS):
                return own.__qualname__
    return None


def _near_forwards(model: nn.Module) -> Iterator[object]:
    """Each layer's `forward` and what it names. `functions_of` follows only the user's code, and not a library's."""
    for kind in dict.fromkeys(type(own) for own in model.modules()):
        if type(forward := kind.forward) is FunctionType:
            yield forward
            for name in names_in(forward.__code__):
                yield from (vars(kind).get(name), forward.__globals__.get(name))

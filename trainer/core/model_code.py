"""Finds the user's functions that a model can reach, for checks that search their code for certain names."""

from types import FunctionType

from torch import Tensor

from instep.strategies.object_graph import ObjectGraph

from .settings import Settings


def functions_of(model: object) -> list[FunctionType]:
    """The functions that can be reached from `model`, without going through its Trainer."""
    graph = ObjectGraph({"model": model}, lambda own: issubclass(type(own), Tensor | Settings), code=True, longest=256)
    return [own for own in graph.objects if type(own) is FunctionType]

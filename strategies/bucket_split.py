"""Under DDP, dynamo cuts a compiled step at the borders of the gradient buckets, so that their averages can overlap.

It fails where a number crosses a border, such as a size or a factor computed from the batch's index.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from . import compile_compat

_FIRST_BUCKET_BYTES = 1 << 20
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool, torch.Size)


def compile_in_pieces(graph: fx.GraphModule, in_pieces: Callable[[], Any], whole: Callable[[], Any]) -> Any:
    """Compile `graph` with `in_pieces`, or with `whole` if that fails. It is passed to `around_bucket_split`."""
    _compute_numbers_where_used(graph)
    try:
        if _has_changing_float(graph) and _parameter_bytes(graph) > _FIRST_BUCKET_BYTES:
            raise NotImplementedError("a Python float changes between steps: keep it in a tensor")
        return in_pieces()
    except Exception as error:
        if compile_compat.restarts_compilation(error):
            raise
        compiled = whole()
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"torch could not cut the compiled step at DDP's buckets ({reason}), so it runs as one graph. The result "
            "is the same, but gradients are averaged after the backward and not during it.",
            stacklevel=1,
        )
        return compiled


def _has_changing_float(module: fx.GraphModule) -> bool:
    """Whether the graph reads a Python float that varies. torch would recompile the pieces for each value."""
    reads = [node for node in module.graph.nodes if node.target == "item" and _is_computed_number(node)]
    return any(isinstance(node.meta["example_value"], torch.SymFloat) for node in reads)


def _parameter_bytes(module: fx.GraphModule) -> int:
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return sum(own.numel() * own.element_size() for own in inputs if isinstance(own, torch.nn.Parameter))


def _is_computed_number(node: fx.Node) -> bool:
    """Whether `node` computes a number from the graph's inputs or from shapes, and so can be repeated.

    Reading the value of a computed tensor does not count, since that cannot be repeated.
    """
    if node.op not in ("call_function", "call_method") or not isinstance(node.meta.get("example_value"), _NUMBERS):
        return False
    return node.target != "item" or node.all_input_nodes[0].op == "placeholder"


def _compute_numbers_where_used(module: fx.GraphModule) -> None:
    graph = module.graph

    def beside(user: fx.Node, number: fx.Node) -> fx.Node:
        inputs = {own: beside(user, own) if own in numbers else own for own in number.all_input_nodes}
        with graph.inserting_before(user):
            return graph.node_copy(number, inputs.__getitem__)

    numbers = dict.fromkeys(filter(_is_computed_number, graph.nodes))
    for user in [node for node in graph.nodes if node not in numbers]:
        for number in [own for own in user.all_input_nodes if own in numbers]:
            user.replace_input_with(number, beside(user, number))
    for number in reversed(numbers):
        if not number.users:
            graph.erase_node(number)
    module.recompile()

"""Whether weights may be gathered in bf16. What a step or an evaluation's hook wrote to them would be rounded."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from instep.core.model_code import functions_of
from instep.strategies.own_code import is_own, names_in

_READS = {"parameters", "named_parameters", "weight", "bias"}
_WRITES = {"data", "copy_", "mul_", "add_", "sub_", "lerp_", "clamp_", "_foreach_lerp_", "_foreach_copy_"}
_WITH_SHARDS = ("on_train_", "on_fit_", "on_before_", "on_after_", "on_save_", "on_load_", "setup", "configure_")


def writer_of_weights(model: nn.Module, callbacks: Sequence[Any]) -> str | None:
    """The name of a function in `model` or `callbacks` that seems to write to weights while they are gathered."""
    for function in filter(is_own, functions_of([model, *callbacks])):
        name, names = function.__name__, set(names_in(function.__code__))
        at_start = "init" in name or "reset" in name
        if names & _READS and names & _WRITES and not (at_start or name.startswith(_WITH_SHARDS)):
            return function.__qualname__
    return None

"""The module that holds the user's model and runs its steps. Strategies compile and wrap this module."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn

Arguments = tuple[Any, ...]


class Bundle(nn.Module):
    """Holds the user's model, with its constraint modules inside it. Its forward runs a step.

    Args:
        model: The user's module.
        precision: Makes the autocast context of a step.
    """

    def __init__(self, model: nn.Module, precision: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self.compiled: Callable[[str, Arguments], Any] | None = None
        self.in_graphs: Callable[[str, Callable[[], Any]], Any] | None = None
        """`GraphMemory.run`, if the step uses CUDA graphs."""
        self.noise: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Makes the context in which a step's noise is keyed, under `exact_noise`."""
        self.skips_none = False
        """Whether to skip `training_step` for a batch that is None, and output None."""

    def forward(self, step: str, calls: Sequence[Arguments], replica: nn.Module | None = None) -> list[Any]:
        """Returns an output for each call.

        Args:
            step: The name of the model's method, such as "training_step".
            calls: Its arguments, for each replica in this process that has samples. With none, the user's code does
                not run, but the wrappers around this module still do, which keeps a rank in step with the others.
            replica: A copy of the model, to run in its place.
        """
        outputs: list[Any] = []
        for arguments in calls:
            if self.skips_none and arguments[0] is None and step == "training_step":
                outputs.append(None)
                continue
            if self.compiled is None:
                call = partial(getattr(self.model if replica is None else replica, step), *arguments)
            else:
                call = partial(self.compiled, step, arguments)
            with self.precision(), self.noise():
                outputs.append(call() if self.in_graphs is None else self.in_graphs(step, call))
        return outputs

"""The one wrapper module: what a strategy compiles and wraps."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

Arguments = tuple[Any, ...]


class Bundle(nn.Module):
    """Holds the user's model, with its constraint modules inside it. Its forward runs a step.

    `calls` has one tuple of arguments for each replica in this process that has samples. With none,
    the forward does nothing, which lets a rank stay in step without running the user's code.
    """

    def __init__(self, model: nn.Module, precision: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self.compiled: Callable[[str, Arguments], Any] | None = None

    def forward(self, step: str, calls: Sequence[Arguments]) -> list[Any]:
        return [self.run(self.model, step, arguments) for arguments in calls]

    def run(self, model: nn.Module, step: str, arguments: Arguments) -> Any:
        with self.precision():
            return getattr(model, step)(*arguments) if self.compiled is None else self.compiled(step, arguments)

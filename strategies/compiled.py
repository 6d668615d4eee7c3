"""Compiling the whole step, under any strategy, and the preset that does so under DDP."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from . import compile_compat
from .base import compile_options
from .bundle import Arguments
from .ddp import DDP
from .submodules import Names

_TOO_MANY_RECOMPILES = 6  # short batches, one-sample shares, two-pass updates and a changing float account for fewer


class CompiledDDP(DDP):
    """`DDP(compile=options)`. Options of `torch.compile` may be given directly or under `compile`."""

    name = "compiled_ddp"

    def __init__(
        self,
        *,
        compile: bool | str | Mapping[str, Any] | None = None,
        activation_checkpointing: Names | None = None,
        **torch_compile_options: Any,
    ) -> None:
        options = {**(compile_options(compile) or {}), **torch_compile_options}
        super().__init__(compile=options, activation_checkpointing=activation_checkpointing)


class CompiledSteps:
    """The model's steps, each compiled on first use, so that each has torch's recompile limit to itself."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.model, self.options = model, options
        self.steps: dict[str, Callable[..., Any]] = {}
        self.index_names: dict[str, str] = {}
        self.earlier = {code: len(own) for code, own in compile_compat.recompile_reasons().items()}
        self.warned = False

    def __call__(self, step: str, arguments: Arguments) -> Any:
        method = getattr(self.model, step)
        if step not in self.steps:
            self.steps[step] = torch.compile(method, **self.options)
            self.index_names[step] = "".join(
                f",L['{name}']" for name in list(inspect.signature(method).parameters)[1:2]
            )
        # The batch index is dynamic from the first step. Otherwise the second step would compile again.
        config = torch.compiler.config
        sources = config.dynamic_sources
        config.dynamic_sources = (sources + self.index_names[step]).strip(",")
        try:
            output = self.steps[step](*arguments)
        finally:
            config.dynamic_sources = sources
        if not self.warned:
            self._watch_recompiles(step)
        return output

    def _watch_recompiles(self, step: str) -> None:
        for code, reasons in compile_compat.recompile_reasons().items():
            if len(reasons) - self.earlier.get(code, 0) >= sum(range(_TOO_MANY_RECOMPILES + 1)):
                self.warned = True
                warnings.warn(
                    f"`{step}` keeps being compiled again, and past torch's limit it will run uncompiled. The last "
                    f"reason: {str(reasons[-1]).splitlines()[0]}. Keep changing values in tensors, or use a hook.",
                    stacklevel=2,
                )
                return

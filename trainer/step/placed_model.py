"""The model as a strategy has placed and wrapped it, and what must hold around each call of its steps."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from torch import Tensor, nn

from instep.core.context import StepContext
from instep.core.precision import Precision
from instep.core.rng import Key, seed_all
from instep.strategies.base import Strategy
from instep.strategies.bundle import Arguments
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from . import own_collectives
from .replicas import Buffers


def takes_batch_index(step: Any) -> bool:
    """Whether the method `step` has an argument for the batch's index."""
    parameters = inspect.signature(step).parameters.values()
    named = [p for p in parameters if p.name != "dataloader_idx" and p.kind != p.VAR_KEYWORD]
    return len(named) > 1 or any(p.kind == p.VAR_POSITIONAL for p in named)


class PlacedModel:
    """The user's `module`, ready to run: `strategy` calls its steps through `wrapped`, in `precision` and `context`."""

    def __init__(
        self, module: Any, wrapped: nn.Module, strategy: Strategy, precision: Precision, context: StepContext
    ) -> None:
        self.module = module
        self.wrapped = wrapped
        self.strategy = strategy
        self.precision = precision
        self.context = context
        self.device = strategy.replica_devices[0]
        """Where the first replica takes its input."""
        self.keep_gradients: Callable[[], None] = lambda: None
        """Call it after a backward, before any hook: `GraphMemory.copy_gradients`, if there are CUDA graphs."""
        self.one_graph = bool((strategy.compile or {}).get("fullgraph"))
        self.parameters: set[Tensor] = set(module.parameters())
        """The parameters whose gradients the strategy averages."""
        self.buffers = Buffers(module, strategy.world)
        self.last_key: Key = ()
        """The RNG key of the latest forward pass. `verify` uses it to tell whether the pass drew any noise."""
        self._homes = [(name, p, p.device) for name, p in module.named_parameters() if self.device.type != "cpu"]
        self._takes_index: dict[str, bool] = {}

    @cached_property
    def own_collective(self) -> str | None:
        """The name of a function that a step may reach, and that calls a collective of torch's."""
        return own_collectives.find(self.module)

    def arguments(self, step: str, batch: Any, index: int, loader_index: int | None) -> Arguments:
        """The arguments of the method `step`: `batch`, its `index` if the method takes one, and any `loader_index`."""
        if step not in self._takes_index:
            self._takes_index[step] = takes_batch_index(getattr(self.module, step))
        arguments = (batch, index) if self._takes_index[step] else (batch,)
        return arguments if loader_index is None else (*arguments, loader_index)

    def in_step(self, key: Key) -> Self:
        """The context of one forward pass. Its noise depends on `key` alone, so the pass can be repeated."""
        self.last_key = key
        return self

    def __enter__(self) -> None:  # not a generator, since this runs in every step
        self.strategy.world.heartbeat.enter(Phase.FORWARD)
        seed_all(self.last_key, self.strategy.devices)
        self.context.in_step = True
        self._default_dtype = self.precision.default_dtype()
        self._default_dtype.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._default_dtype.__exit__(None, None, None)
        self.context.in_step = False
        if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
            error.add_note("This replica's share is one sample. Set sync_batchnorm=True, or drop_last=True.")
        if self._homes:
            self._check_nothing_moved()

    def _check_nothing_moved(self) -> None:
        for name, parameter, home in self._homes:
            if parameter.device != home:
                owner, devices = name.rpartition(".")[0] or name, self.strategy.devices
                index = devices.index(parameter.device) if parameter.device in devices else 1
                raise ConfigError(
                    f"`{name}` moved from {home} to {parameter.device} during forward. Place it once, with "
                    f"strategy=model_parallel_ddp and `device_map={{'{owner}': {index}}}`."
                )

"""What a Trainer keeps of its last fit, for a second one and for `trainer.optimizers`."""

import weakref
from typing import Any

from instep.checkpoints.registry import Kind, State, StateRegistry
from instep.optim.optimizers import Optimizers
from instep.strategies.base import Strategy
from instep.strategies.distributed.world import World

from .state import add_optimizers


class LastFit:
    """The `state` in which a fit of `model` ended, and its `optimizers` if it ran in this process."""

    def __init__(self, model: Any, state: State, optimizers: Optimizers | None) -> None:
        self.state = state
        self._model = model
        self._optimizers = optimizers
        self._trainable = [weakref.ref(parameter) for parameter in model.parameters() if parameter.requires_grad]

    def has_same_parameters(self) -> bool:
        """Whether the model's trainable parameters are still those that the optimisers' state belongs to."""
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        return list(map(id, trainable)) == [id(parameter()) for parameter in self._trainable]

    def optimizers(self) -> Optimizers:
        """The fit's optimisers. If it ran in other processes, they are first rebuilt here, with their state."""
        if self._optimizers is None:
            returned, automatic = self._model.configure_optimizers(), self._model.automatic_optimization
            self._optimizers = Optimizers(returned, automatic, Strategy(), fuse=False, sparse=set())
            self._registry().load(self.state, Kind.TRAINING)
        return self._optimizers

    def for_next_fit(self, anew: bool = False) -> State:
        """The state, with any changes that the user has made to the optimisers since. The log files just go on.

        With `anew`, the optimisers, schedulers and metrics are left out, so that the next fit starts them afresh.
        """
        state = self.state | self._registry().save(Kind.TRAINING)
        left_out = ("csv_rows", *("optimizers", "schedulers", "callback_metrics") * anew)
        return {name: own for name, own in state.items() if name not in left_out}

    def _registry(self) -> StateRegistry:
        registry = StateRegistry(World())
        if self._optimizers is not None:
            add_optimizers(registry, self._optimizers)
        return registry

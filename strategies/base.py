"""The Strategy interface, and its simplest case: one device."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import gradients
from .bundle import Bundle
from .distributed.world import World
from .errors import ConfigError, suggest
from .launch.job import Job, Layout, Supervision
from .launch.start import run
from .lightning_calls import LightningCalls

T = TypeVar("T")


class Strategy(LightningCalls):
    """Runs a job on one device. Subclasses override only what differs.

    On each rank the order is: bind the device, `place`, bundle, compile, `wrap`, build optimisers, restore.
    Cutting batches, weighting, precision and clipping belong to the loop, not to a strategy.
    """

    name = "single"
    multiprocess: ClassVar[bool] = False
    """True for one process per `devices_per_rank` devices; False to run in the caller's process."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Features that are refused at the start, each with its reason."""
    lockstep = False
    """True if every forward holds collectives, so that a rank with no samples must run a stand-in."""
    alters_model: ClassVar[bool] = False
    """True if `place` or `wrap` changes the model for good. A caller that is itself a rank then trains a copy."""
    backend: str | None = None

    def __init__(self, *, compile: bool | Mapping[str, Any] | None = None) -> None:
        self.compile = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
        options = list(inspect.signature(torch.compile).parameters)[1:]
        for option in self.compile or ():
            if option not in options:
                raise ConfigError(f"`{option}` is not an option of torch.compile.{suggest(option, options)}")
        if self.compile is not None:
            self.require("compile")
        self.world = World()
        self.devices = [torch.device("cpu")]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def require(self, feature: str) -> None:
        if feature in self.unsupported:
            raise ConfigError(f"strategy={self.name} does not support {feature}: {self.unsupported[feature]}")

    @property
    def devices_per_rank(self) -> int:
        return 1

    def assign(self, devices: list[torch.device]) -> list[list[torch.device]]:
        """Deal this machine's devices out to its ranks."""
        each = self.devices_per_rank
        if len(devices) % each:
            raise ConfigError(
                f"strategy={self.name} gives each rank {each} devices, and {len(devices)} is no multiple of that. "
                "`devices` counts the devices of all ranks: change it, or `devices_per_replica`."
            )
        ranks = [devices[start : start + each] for start in range(0, len(devices), each)]
        return ranks if self.multiprocess else ranks[:1]

    @property
    def replica_devices(self) -> list[torch.device]:
        """Where each of this rank's replicas takes its input."""
        return self.devices[:1]

    def launch(self, job: Job[T], layout: Layout, supervision: Supervision) -> list[T]:
        """Run `job` on every rank. Returns the results of the ranks that this process started, or its own."""
        return run(job, layout, supervision, self.backend, self.multiprocess)

    def place(self, model: nn.Module) -> str | None:
        """Move the model to this rank's `devices`. May return a plan to show the user."""
        model.to(self.devices[0])
        return None

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        """The module through which every step is called, with the arguments of `Bundle.forward`."""
        return bundle

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """Every step runs in this context, and so leaves the backward that follows it local to the rank."""
        return nullcontext()

    def synchronize(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        """Run an update's last `backward`, and average the gradients and the `control` vector over the ranks.

        A parameter that no rank has a gradient for keeps None.
        """
        backward()
        return gradients.average(self.world, wrapped, control)

    def weightless(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """Under `lockstep`, the context for the backward of a share of no weight: NaN must become zero."""
        return nullcontext()

    def evaluating(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """The context around a whole evaluation, hooks included."""
        return nullcontext()

    def state_dict(self, owner: nn.Module | Optimizer) -> dict[str, Any]:
        """The whole state of the model or an optimiser, as one process would have it. Called on every rank."""
        return owner.state_dict()

    def load_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load an optimiser's whole state, saved under any strategy. The weights are loaded before `place`."""
        optimizer.load_state_dict(state)

"""The Strategy interface, and its simplest case: one device."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import gradients, regions, submodules, torch_compat
from .bundle import Arguments, Bundle
from .distributed.mesh import Mesh
from .distributed.world import World
from .errors import ConfigError, suggest
from .launch.job import Job, Layout, Supervision
from .launch.start import run
from .lightning_calls import LightningCalls
from .schedule import Lockstep, Schedule
from .submodules import Names

T = TypeVar("T")

FEATURES = (
    "compile",
    "manual optimisation",
    "closure optimisers",
    "weight averaging",
    "pruning",
    "the Tuner's searches",
    "micro_batch_size='auto'",
)
"""The features that a strategy may refuse. The Trainer calls `Strategy.require` before it uses one."""

_COMPILE_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile_options(given: bool | str | Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The options of `torch.compile` that a strategy's `compile` argument, `given`, stands for. None for no compile."""
    if isinstance(given, Mapping):
        return dict(given)
    if given in _COMPILE_MODES:
        return {"mode": given}
    if given and isinstance(given, str):
        warnings.warn(
            f"compile={given!r} is no mode of torch.compile, so it counts as True.{suggest(given, _COMPILE_MODES)} "
            "Other options go in a dict, such as {'backend': 'aot_eager'}.",
            stacklevel=3,
        )
    return {} if given else None


class Strategy(LightningCalls):
    """Runs a job on one device. Subclasses override only what differs.

    A strategy places the model, runs its forward and backward, and averages gradients. Cutting batches, weighting,
    precision and clipping are the same under every strategy, and belong to the loop.

    Args:
        compile: True, or a mode or the options of `torch.compile`, to compile each step.
        activation_checkpointing: Submodules, by name, class or class name, that keep only their inputs for the
            backward, and run again in it.
    """

    name = "single"
    multiprocess: ClassVar[bool] = False
    """True for one process per `devices_per_rank` devices; False to run in the caller's process."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """The `FEATURES` that this strategy refuses at the start, each with the reason."""
    lockstep = False
    """True if every forward runs collectives, so that a rank with no samples must run a dummy batch."""
    alters_model: ClassVar[bool] = False
    """True if `place` or `wrap` swaps out parts of the model. The user's own are put back after the run."""
    shards_weights: ClassVar[bool] = False
    """True if a rank holds only a part of each parameter."""
    backend: str | None = None
    activation_checkpointing: Sequence[str] = ()
    may_round_weights = False
    """Whether a step may hold weights in bf16 if autocast rounds them anyway. Set in each rank, before `place`."""

    def __init__(
        self, *, compile: bool | str | Mapping[str, Any] | None = None, activation_checkpointing: Names | None = None
    ) -> None:
        if activation_checkpointing is not None:
            self.activation_checkpointing = submodules.as_names(activation_checkpointing, "activation_checkpointing")
        self.compile = compile_options(compile)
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
        """Raise ConfigError if `feature` is among the keys of `unsupported`."""
        if feature in self.unsupported:
            raise ConfigError(f"strategy={self.name} does not support {feature}: {self.unsupported[feature]}")

    # Before the ranks start.

    @property
    def devices_per_rank(self) -> int:
        """How many devices one process works with."""
        return 1

    def assign(self, devices: list[torch.device]) -> list[list[torch.device]]:
        """Deal this machine's `devices` out to its ranks. Returns a list for each rank."""
        each = self.devices_per_rank
        if len(devices) % each:
            raise ConfigError(
                f"strategy={self.name} gives each rank {each} devices, and {len(devices)} is no multiple of that. "
                "`devices` counts the devices of all ranks: change it, or `devices_per_replica`."
            )
        ranks = [devices[start : start + each] for start in range(0, len(devices), each)]
        return ranks if self.multiprocess else ranks[:1]

    def check_ranks(self, count: int) -> None:
        """Raise ConfigError if the strategy cannot work with `count` ranks, counted over all machines."""

    def launch(self, job: Job[T], layout: Layout, supervision: Supervision) -> list[T]:
        """Run a job on every rank. Returns the results of the ranks that this process started, or its own.

        Args:
            job: Called once in each rank.
            layout: Each rank's devices, and the cluster if the ranks exist already.
            supervision: The watchdog's limits, the run folder, and where progress is shown.
        """
        return run(job, layout, supervision, self.backend, self.multiprocess)

    # In each rank, in this order. By now `self.world` and `self.devices` are the rank's own.

    def build_mesh(self) -> Mesh:
        """The mesh, which says what share of each batch this rank takes. By default no two ranks take the same."""
        return Mesh(self.world.rank, self.world.size)

    @property
    def replica_devices(self) -> list[torch.device]:
        """Where each of this rank's replicas takes its input."""
        return self.devices[:1]

    def materialise(self, sources: Mapping[Tensor, Tensor]) -> None:
        """Fill each empty (meta) tensor from its entry in `sources`. A source reads only the slices asked of it."""
        for tensor, source in sources.items():
            self.world.heartbeat.count_collective()  # a large model takes long, and this is progress
            torch_compat.give_data(tensor, source[regions.everything(source)].contiguous())

    def place(self, model: nn.Module) -> str | None:
        """Move `model` to this rank's `devices`. May return a plan to show the user."""
        model.to(self.devices[0])
        return None

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        """Return the module through which every step is called. The other methods get it as `wrapped`.

        Args:
            bundle: Holds the user's model. The returned module takes the arguments of `Bundle.forward`.
            training: Whether `synchronize` will be called: in a fit under automatic optimisation.
        """
        return bundle

    def build_schedule(self) -> Schedule:
        """Which passes a rank runs when the shares are uneven."""
        return Lockstep(self.world, self.replica_devices[0]) if self.lockstep else Schedule()

    # In each step.

    def run_forward(self, wrapped: nn.Module, step: str, calls: Sequence[Arguments]) -> list[Any]:
        """Call the model's method `step` through `wrapped`, with each of `calls`. Returns an output for each."""
        with self.no_sync(wrapped):
            outputs: list[Any] = wrapped(step, calls)
        return outputs

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """The context of every forward through `wrapped`. It leaves the backward that follows local to the rank."""
        return nullcontext()

    def run_backward(self, wrapped: nn.Module, loss: Tensor, backward: Callable[[Tensor], None], counts: bool) -> None:
        """Run `backward(loss)` for one pass through `wrapped`. If `counts` is False, the pass adds zero gradients."""
        if counts:
            backward(loss)
        else:
            with self.weightless(wrapped):
                backward(loss)

    def weightless(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """The context of a zero-weight backward through `wrapped`, under `lockstep`. It must turn NaN into zero."""
        return nullcontext()

    def synchronize(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        """A collective: run an update's last backward, and average the gradients and `control` over the ranks.

        Returns the averaged `control`. A parameter that no rank has a gradient for keeps None.

        Args:
            wrapped: What `wrap` returned.
            backward: Runs the backward. Call it once; communication may overlap it.
            control: A short vector from the loop, such as the loss and the stop flag. Sending it with the
                gradients saves a collective.
        """
        backward()
        return gradients.average(self.world, wrapped, control)

    def synchronize_with_statistics(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        """`synchronize` of `wrapped` and `control`, for a `backward` that runs collectives, as a constraint's does.

        Ranks may reach those collectives and the gradients in different orders, so by default the average comes last.
        Override this if your `synchronize` never waits for another rank while `backward` runs.
        """
        backward()
        return self.synchronize(wrapped, lambda: None, control)

    def recompute_own_gradients(self, recompute: Callable[[], object]) -> bool:
        """Call `recompute` if it leaves this rank's own gradients, unaveraged, in the model. Returns whether it did."""
        if not self.alters_model:
            recompute()
        return not self.alters_model

    # In a step under manual optimisation.

    def weigh_in_backward(self, weigh: Callable[[Tensor], Tensor]) -> bool:
        """Return True if gradients are reduced during the backward, and if so pass each through `weigh` first."""
        return False

    def before_manual_backward(self) -> None:
        """A collective: make the weights ready for a backward."""

    def average_manual(self, model: nn.Module, control: Tensor, others: Sequence[Tensor]) -> Tensor:
        """A collective: average the gradients of `model` and `others`. Returns `control`, averaged."""
        return gradients.average(self.world, model, control, others)

    # In evaluations and hooks.

    def evaluating(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """The context around a whole evaluation of `wrapped`, hooks included."""
        return nullcontext()

    def refresh(self, wrapped: nn.Module) -> None:
        """A collective, within `evaluating` or a manual step: pick up any change to the weights in `wrapped`."""

    def whole_model(self) -> AbstractContextManager[Any]:
        """A collective: a context in which the model has its whole weights."""
        return nullcontext()

    def local_weights(self) -> AbstractContextManager[Any]:
        """A collective: a context in which each parameter is a plain tensor of just the values that this rank holds."""
        return nullcontext()

    def explain(self, error: BaseException) -> str | None:
        """A clearer message for `error`, if torch raised it over something that this strategy cannot do. Else None."""
        return None

    # After the run.

    def unwrap(self) -> list[tuple[Tensor, Tensor]]:
        """Undo what `wrap` has done outside the model. Returns pairs of a temporary tensor and its parameter."""
        return []

    # For checkpoints.

    def keeping_shards(self) -> AbstractContextManager[Any]:
        """A context in which `state_dict` gives any shards as they are, as DTensors."""
        return nullcontext()

    def state_dict(self, owner: nn.Module | Optimizer) -> dict[str, Any]:
        """A collective: the whole state of `owner`, the model or an optimiser, as one process would have it."""
        return owner.state_dict()

    def load_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load into `optimizer` a whole `state`, saved under any strategy. The weights are loaded before `place`."""
        optimizer.load_state_dict(state)

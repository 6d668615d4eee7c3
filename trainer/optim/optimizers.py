"""The run's optimisers and schedulers: stepping them, and their state."""

import copy
import inspect
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from instep.checkpoints.stored import StoredTensor
from instep.core import lightning_compat
from instep.strategies import torch_compat, tree
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError, suggest

from .forms import parse


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether `optimizer` cannot step without a closure, as LBFGS cannot."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def takes_closure(optimizer: Optimizer) -> bool:
    """Whether `optimizer` may use a closure. Those of torch's own that do not need one only call it first."""
    step = type(optimizer).step
    is_torchs = step.__module__.startswith("torch.optim.")
    return needs_closure(optimizer) or (not is_torchs and "closure" in inspect.signature(step).parameters)


class Optimizers:
    """A fit's optimisers and schedulers.

    Args:
        returned: What `configure_optimizers` returned.
        automatic: Whether the module uses automatic optimisation.
        strategy: Gathers and shards the optimisers' state.
        fuse: Whether to choose the fused Adam kernel where that is safe.
        sparse: The parameters that get sparse gradients.
        replacements: The shards that have taken the place of parameters which the user's code has kept.
    """

    def __init__(
        self,
        returned: Any,
        automatic: bool,
        strategy: Strategy,
        fuse: bool,
        sparse: set[Tensor],
        replacements: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self.strategy = strategy
        self._fuse, self._sparse, self._replacements = fuse, sparse, replacements
        self.ours: dict[int, tuple[str, bool]] = {}
        """The implementation option that we set, by the `id` of a group's list of parameters."""
        self.on_replace: list[Callable[[], None]] = []
        self.schedulers_come_later = False
        """Whether a callback will make and restore a scheduler of its own, as StochasticWeightAveraging does."""
        self._stepper: Any = None
        self._after_step: Callable[[], None] | None = None
        self._wrappers: dict[int, Any] = {}
        optimizers, self.schedulers = parse(returned, automatic)
        self.replace(optimizers)

    def replace(self, optimizers: Sequence[Optimizer]) -> None:
        """Use `optimizers` from now on. A hook may put others in the place of the first."""
        self.all = list(optimizers)
        for listener in self.on_replace:
            listener()
        for optimizer in self.all:
            if self._replacements:
                self._point_at(optimizer, self._replacements)
            for group in optimizer.param_groups:
                kinds = {p.device_mesh if isinstance(p, DTensor) else None for p in group["params"]}
                if group.get("fused") is None and group.get("foreach", False) is None:
                    if len(kinds) > 1:  # torch's grouped kernels cannot mix meshes, or shards with plain tensors
                        self._choose(group, "foreach", False)
                    elif self._fuse and type(optimizer) in (Adam, AdamW) and _fusable(group, self._sparse):
                        self._choose(group, "fused", True)

    def step_through(self, stepper: Any, after_step: Callable[[], None] | None = None) -> None:
        """Send the `step` of each `wrapper_of` to `stepper.optimizer_step`, and then call `after_step`."""
        self._stepper, self._after_step, self._wrappers = stepper, after_step, {}

    def wrapper_of(self, optimizer: Optimizer) -> Any:
        """`optimizer` in a LightningOptimizer. By default the strategy steps it."""
        if id(optimizer) not in self._wrappers:
            stepper = self._stepper or self.strategy
            self._wrappers[id(optimizer)] = lightning_compat.hooked_optimizer(optimizer, stepper, self._after_step)
        return self._wrappers[id(optimizer)]

    def _point_at(self, optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
        """Swap the parameters of `optimizer` for their shards, if it was built before sharding. Its state is kept."""
        state = optimizer.state_dict() if any(own in replacements for own in getattr(optimizer, "state", ())) else None
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(own, own) for own in group["params"]]
        if state is not None:
            self.strategy.load_state_dict(optimizer, state)

    def beyond(self, known: Container[Tensor]) -> list[Tensor]:
        """What the optimisers train beyond the `known` parameters, such as a bare tensor or a callback's probe."""
        return [p for own in self.all for group in own.param_groups for p in group["params"] if p not in known]

    def zero_grad(self, optimizer: Optimizer) -> None:
        """`optimizer.zero_grad()`, without its profiling if it is torch's own."""
        if type(optimizer).zero_grad is not Optimizer.zero_grad:
            return optimizer.zero_grad()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    def _choose(self, group: dict[str, Any], option: str, value: bool) -> None:
        group[option] = value
        self.ours[id(group["params"])] = option, value

    def step(self, optimizer: Optimizer, overflow: Tensor | None = None) -> None:
        """`optimizer.step()`, with least overhead. If it `can_skip`, it does nothing where `overflow` is 1."""
        ours = self.ours.get(id(optimizer.param_groups[0]["params"])) == ("fused", True)
        if overflow is not None:
            unfused = [(group, group["fused"]) for group in optimizer.param_groups if not group["fused"]]
            for group, _ in unfused:
                group["fused"] = True
            torch_compat.step_unless(optimizer, overflow)
            for group, before in unfused:
                group["fused"] = before
        elif not (ours and torch_compat.fused_adam_step(optimizer)):
            optimizer.step()

    def can_skip(self, optimizer: Optimizer) -> bool:
        """Whether the device can decide that the next step of `optimizer` is dropped. Only fused kernels can.

        SGD is fused for such steps alone: its kernel cannot start the momentum of some parameters and not of others.
        """
        if type(optimizer) not in (Adam, AdamW, SGD) or torch_compat.has_step_hooks(optimizer):
            return False
        for group in optimizer.param_groups:
            stepping = [p for p in group["params"] if p.grad is not None]
            may_fuse = self._fuse and type(optimizer) is SGD and group["fused"] is group["foreach"] is None
            if not (group["fused"] or (may_fuse and _fusable(group, self._sparse))):
                return False
            if not group["fused"] and not all(p.grad.is_contiguous() for p in stepping):
                return False
            if group.get("momentum", True) and not all(map(optimizer.state.get, stepping)):
                return False
        return True

    def follow_parameters(self) -> None:
        """Move the optimisers' state off an accelerator that its parameters have left."""
        for optimizer in self.all:
            for parameter, state in getattr(optimizer, "state", {}).items():
                if isinstance(parameter, Tensor) and parameter.is_cpu and isinstance(state, dict):
                    held = [key for key, own in state.items() if any(_is_away(leaf) for leaf in tree.leaves(own))]
                    state.update({key: tree.map_tensors(Tensor.cpu, state[key]) for key in held})

    def states(self) -> list[dict[str, Any]]:
        """A collective: each optimiser's whole state, without our choice of kernel, which may not suit its reader."""
        states = [self.strategy.state_dict(optimizer) for optimizer in self.all]
        for optimizer, state in zip(self.all, states, strict=True):
            for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
                if id(group["params"]) in self.ours:
                    saved[self.ours[id(group["params"])][0]] = None
        return states

    def load_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Load each optimiser's entry of `states`."""
        _check_count("optimiser", len(states), len(self.all))
        for optimizer, state in zip(self.all, states, strict=True):
            state = self._own_copy(optimizer, state)
            sizes = [[len(group["params"]) for group in own] for own in (optimizer.param_groups, state["param_groups"])]
            if sizes[0] != sizes[1]:
                raise ConfigError(
                    f"The checkpoint's optimiser has groups of {sizes[1]} parameters, but the model's has {sizes[0]}. "
                    "To start anew from its weights, use `load_from_checkpoint`."
                )
            for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
                saved.update({option: group[option] for option in ("fused", "foreach") if option in group})
            self.strategy.load_state_dict(optimizer, state)

    def _own_copy(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """Copy `state`, since an optimiser keeps the tensors that it loads. Sharded ones are the strategy's to copy."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        sharded = {("state", number) for number, own in enumerate(parameters) if isinstance(own, DTensor)}
        tensors = [(at, own) for at, own in tree.places(state) if isinstance(own, Tensor)]
        given = {id(own): own for at, own in tensors if at[:-1] in sharded}
        read = {
            id(own): own.load().clone() for _, own in tensors if isinstance(own, StoredTensor) and id(own) not in given
        }
        return copy.deepcopy(state, given | read)

    def scheduler_states(self) -> list[dict[str, Any]]:
        """Each scheduler's state."""
        return [_state_of(config.scheduler) for config in self.schedulers]

    def load_scheduler_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Load each scheduler's entry of `states`."""
        if not self.schedulers_come_later:
            _check_count("scheduler", len(states), len(self.schedulers))
        for config, state in zip(self.schedulers, states, strict=False):
            _load_into(config.scheduler, state)

    def step_schedulers(
        self, interval: str, plateau: bool, count: int, metrics: Mapping[str, Tensor], hook: Any
    ) -> None:
        """Step the schedulers that are due.

        Args:
            interval: "step" or "epoch".
            plateau: Whether to step those that watch a metric, or the others. They step at different points.
            count: The batches of this epoch, or the epochs, so far. A scheduler's `frequency` divides it.
            metrics: Where the watched metrics are.
            hook: The module's `lr_scheduler_step`.
        """
        for config in self.schedulers:
            if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
                continue
            value = metrics.get(config.monitor or "") if plateau else None
            if plateau and value is None:
                problem = f"The scheduler monitors {config.monitor!r}, which was not logged."
                problem += suggest(config.monitor, metrics)
                if config.strict:
                    raise ConfigError(problem)
                warnings.warn(problem, stacklevel=1)
            elif _is_used_up(config.scheduler, hook):
                raise ConfigError(
                    "OneCycleLR has come to the end of its `total_steps`, and the run goes on. "
                    "A resume keeps the checkpoint's schedule; `instep resume` stretches it to the new length."
                )
            else:
                hook(config.scheduler, value)


def _is_used_up(scheduler: Any, hook: Any) -> bool:
    """Whether torch would raise at the next step. A `hook` of the user's may hold that step back."""
    is_stock = getattr(hook, "__module__", "").startswith(("lightning.", "pytorch_lightning."))
    return type(scheduler) is OneCycleLR and scheduler.last_epoch >= scheduler.total_steps and is_stock


def _check_count(kind: str, saved: int, built: int) -> None:
    if saved != built:
        raise ConfigError(
            f"The checkpoint has {saved} {kind}(s), but the model has {built}. "
            "For its weights alone, use `load_from_checkpoint`."
        )


def _state_of(scheduler: Any) -> dict[str, Any]:
    """The state of `scheduler`, in which a nested scheduler, as in a warm-up, is replaced by its own state."""
    state = (scheduler.state_dict() or {}).items()
    return {key: _state_of(value) if hasattr(value, "load_state_dict") else value for key, value in state}


def _load_into(scheduler: Any, state: Mapping[str, Any]) -> None:
    live = scheduler.state_dict() or {}
    inner = {
        key: own for key, own in live.items() if hasattr(own, "load_state_dict") and isinstance(state.get(key), dict)
    }
    for key, own in inner.items():
        _load_into(own, state[key])
    scheduler.load_state_dict(copy.deepcopy(dict(state)) | inner)


def _is_away(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _fusable(group: dict[str, Any], sparse: set[Tensor]) -> bool:
    """Whether `group` may use a fused kernel, which silently gives wrong weights for a non-contiguous parameter."""
    plain = not (group.get("capturable") or group["differentiable"] or isinstance(group["lr"], Tensor))
    return plain and all(
        (type(p) in torch_compat.PLAIN_PARAMETERS or (type(p) is DTensor and not p.is_cpu))
        and p.dtype in (torch.float32, torch.float64)
        and torch_compat.has_fused_optimizers(p.device.type)
        and p.is_contiguous()
        and p not in sparse
        for p in group["params"]
    )

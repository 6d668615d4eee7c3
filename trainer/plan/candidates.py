"""Which strategies and meshes are worth trying for a model on a cluster, simplest first."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from instep import strategies
from instep.strategies import submodules
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError
from instep.strategies.fsdp import FSDP
from instep.strategies.model_parallel import ModelParallelDDP
from instep.strategies.names import CLASSES
from instep.strategies.sharding import tensor_plans

_MOST_TENSOR_PARALLEL = 16


@dataclass(frozen=True)
class Candidate:
    """A strategy by its `name`, with those `options` that differ from its defaults."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Strategy:
        """A new instance."""
        return getattr(strategies, CLASSES[self.name])(**self.options)  # type: ignore[no-any-return]

    def plus(self, **options: Any) -> "Candidate":
        """This candidate with further `options`."""
        return Candidate(self.name, self.options | options)


def described(strategy: Strategy) -> Candidate:
    """The user's own `strategy` as a candidate, with only the options that affect memory."""
    options: dict[str, Any] = {}
    if isinstance(strategy, FSDP):
        options = {name: vars(strategy)[name] for name in ("blocks", "tensor_plan") if vars(strategy)[name] is not None}
        options |= {name: own for name in ("replicas", "tensor_parallel") if (own := vars(strategy)[name]) > 1}
        options |= {"cpu_offload": True} if strategy.cpu_offload else {}
    if isinstance(strategy, ModelParallelDDP):
        options = {"devices_per_replica": strategy.devices_per_replica}
        options |= {"device_map": strategy.device_map} if strategy.device_map else {}
    if strategy.activation_checkpointing:
        options["activation_checkpointing"] = list(strategy.activation_checkpointing)
    return Candidate(strategy.name, options)


@dataclass(frozen=True)
class Structure:
    """How a model can be checkpointed and split. It needs the model after `setup`, which may add layers."""

    layers: list[str]
    """Patterns for the repeated submodules, which are worth checkpointing."""
    tensor_parallel: list[int]
    """The tensor-parallel sizes that its layers allow."""

    @classmethod
    def of(cls, model: nn.Module, own: Candidate) -> "Structure":
        """The structure of `model`, for which the user has set the strategy `own`."""
        modules = dict(model.named_modules())
        members = {
            name: module
            for name, module in modules.items()
            if name and isinstance(modules[name.rpartition(".")[0]], nn.ModuleList | nn.Sequential)
            if any(True for _ in module.children())
            if not isinstance(module, submodules.CONTAINERS) and any(True for _ in module.parameters())
        }
        counts = []
        for count in range(2, _MOST_TENSOR_PARALLEL + 1):
            with suppress(ConfigError):
                tensor_plans.resolve(model, own.options.get("tensor_plan"), count)
                counts.append(count)
        return cls(list(dict.fromkeys(re.sub(r"\.\d+$", ".*", name) for name in submodules.outermost(members))), counts)


def usual(own: Candidate, structure: Structure, devices: int, nodes: int) -> Iterator[Candidate]:
    """The usual candidates for `nodes` machines with `devices` each. They keep the model-specific options of `own`."""
    common = {name: own.options[name] for name in own.options.keys() & {"activation_checkpointing"}}
    if devices * nodes == 1:
        yield Candidate("single", common)
        return
    yield Candidate("ddp", common)
    sharded = Candidate("fsdp", {name: own.options[name] for name in own.options.keys() & {"blocks"}} | common)
    yield sharded
    if nodes > 1 and devices > 1:
        yield sharded.plus(replicas=nodes)
    counts = [count for count in structure.tensor_parallel if devices % count == 0]
    for count in dict.fromkeys([*counts[:1], *counts[-1:]]):
        yield sharded.plus(
            tensor_parallel=count, **{name: own.options[name] for name in own.options.keys() & {"tensor_plan"}}
        )
    if devices % 2 == 0:
        yield Candidate("model_parallel_ddp", {"devices_per_replica": 2} | common)
    if nodes == 1:
        yield Candidate("dp", common)
        yield Candidate("single", common)


def last_resorts(tried: list[Candidate], structure: Structure, devices: int, on_gpus: bool) -> Iterator[Candidate]:
    """Candidates that trade time for memory, for when none of `tried` fits on machines with `devices` each.

    Offloading saves something only `on_gpus`.
    """
    sharded = [own for own in tried if own.name == "fsdp" and "replicas" not in own.options] or [Candidate("fsdp")]
    sharded = [sharded[0], *sharded[1:][-1:]]
    recomputing = {"activation_checkpointing": structure.layers} if structure.layers else {}

    def lean(candidate: Candidate) -> Candidate:
        return Candidate(candidate.name, candidate.options | (recomputing | candidate.options))

    yield from map(lean, [tried[0], *sharded])
    if devices > 2:
        yield lean(Candidate("model_parallel_ddp", {"devices_per_replica": devices}))
    if on_gpus:
        yield lean(sharded[-1]).plus(cpu_offload=True)

"""Parameters, gradients and optimiser state sharded over the ranks, with FSDP2."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from . import gathering, gradients, mapped, regions, submodules, system
from .base import Strategy
from .bundle import Bundle
from .devices import is_host
from .distributed.mesh import Mesh
from .errors import ConfigError
from .own_code import at_own_line
from .sharding import fsdp_compat, half, tensor_plans, views
from .sharding.guards import Guards
from .sharding.layout import Layout
from .sharding.model import ShardedModel
from .submodules import Names

AUTO_BLOCK_PARAMETERS = 1_000_000
_FREED = ("setStorage", "data is not allocated", "storage of size 0")
_STEP_WHOLE = "it needs whole parameters, and each rank holds a shard. Use strategy=ddp."


class FSDP(Strategy):
    """One process for each device, each with a shard of the parameters, gradients and optimiser state.

    The devices of all machines are `replicas` × shards × `tensor_parallel`.

    Args:
        blocks: The submodules that are gathered one at a time, by name, class or class name. "auto" takes the members
            of each `ModuleList` and `Sequential` that have a million parameters or more. The rest is gathered once per
            update.
        replicas: How many copies of the sharded model there are. Weights are gathered only within one.
        tensor_parallel: Over how many ranks the layers of `tensor_plan` are split. They work on the same samples.
        tensor_plan: A style for each such layer, as in {"layers.*.up": "colwise", "layers.*.down": "rowwise"}. "auto"
            takes a transformers model's own.
        cpu_offload: Keep the shards, their gradients and the optimiser's state on the host, and step there.
        backend: As for `DDP`.
        compile: As for `DDP`.
        activation_checkpointing: As for `Strategy`.
    """

    name = "fsdp"
    multiprocess = True
    alters_model = True
    shards_weights = True
    unsupported: ClassVar[Mapping[str, str]] = {
        "closure optimisers": _STEP_WHOLE,
        "pruning": _STEP_WHOLE,
        "the Tuner's searches": "they put whole weights back afterwards. Search under strategy=ddp.",
        "micro_batch_size='auto'": "a pass holds collectives, so one rank cannot retry it. Give a number.",
    }
    _guards: Guards | None = None
    _sources: Mapping[Tensor, Tensor] | None = None
    _blocks: Sequence[nn.Module] = ()
    _keeps_shards = False

    def __init__(
        self,
        blocks: Names = "auto",
        *,
        replicas: int = 1,
        tensor_parallel: int = 1,
        tensor_plan: str | Mapping[str, str] = "auto",
        cpu_offload: bool = False,
        backend: str | None = None,
        compile: bool | Mapping[str, Any] | None = None,
        activation_checkpointing: Names | None = None,
    ) -> None:
        super().__init__(compile=compile, activation_checkpointing=activation_checkpointing)
        for option, count in {"replicas": replicas, "tensor_parallel": tensor_parallel}.items():
            if type(count) is not int or count < 1:
                raise ConfigError(f"FSDP({option}={count!r}) must be a count of at least 1.")
        if not isinstance(cpu_offload, bool):
            raise ConfigError(f"FSDP(cpu_offload={cpu_offload!r}) must be True or False.")
        self.blocks = None if blocks == "auto" else submodules.as_names(blocks, "blocks")
        self.replicas, self.tensor_parallel, self.cpu_offload = replicas, tensor_parallel, cpu_offload
        self.tensor_plan, self.backend = tensor_plans.checked(tensor_plan), backend

    def check_ranks(self, count: int) -> None:
        if count % (group := self.replicas * self.tensor_parallel):
            raise ConfigError(
                f"FSDP's devices are replicas × shards × tensor_parallel, but {count} / ({self.replicas} × "
                f"{self.tensor_parallel}) = {count / group:g} shards. Use a multiple of {group} devices, or change "
                "those two."
            )

    def build_mesh(self) -> Mesh:
        return Mesh(self.world.rank, self.world.size, self.tensor_parallel)

    def materialise(self, sources: Mapping[Tensor, Tensor]) -> None:
        self._sources = {own: source for own, source in sources.items() if isinstance(own, nn.Parameter) and own.ndim}
        super().materialise({own: source for own, source in sources.items() if own not in self._sources})

    def place(self, model: nn.Module) -> str | None:
        blocks, columns = self._find_blocks(model), self.tensor_parallel
        self.lockstep, self._blocks = bool(blocks), list(blocks.values())
        if blocks and (self.compile or {}).get("fullgraph"):
            raise ConfigError("FSDP gathers each block between graphs, so it cannot compile with fullgraph=True.")
        if gradients.sparse_parameters(model):
            raise ConfigError("FSDP cannot shard sparse gradients. Build embeddings with sparse=False, or use ddp.")
        self._layout = layout = Layout(
            mesh=(self.replicas, self.world.size // (self.replicas * columns), columns),
            device=self.devices[0],
            blocks=blocks,
            tensor_plan=tensor_plans.resolve(model, self.tensor_plan, columns) if columns > 1 else {},
            checks_plan=self.tensor_plan is not None and not (self.compile or {}).get("fullgraph"),
            in_half=half.rounding_layers(model) if self.may_round_weights else {},
            cpu_offload=self.cpu_offload,
            sources=self._sources or {},
        )
        if is_host(self.devices[0]) and not mapped.is_small(list(model.parameters())):
            system.return_freed_memory()
        plan = [f"sharding {len(blocks)} block(s) one at a time, and the rest together"]
        if layout.mesh[1] < self.world.size:
            plan.append("{} replica(s) × {} shard(s) × {} tensor-parallel".format(*layout.mesh))
        plan += [f"{len(layout.tensor_plan)} layer(s) are split"] * bool(layout.tensor_plan)
        plan += [f"{len(layout.in_half)} layer(s) are gathered in bf16"] * bool(layout.in_half)
        return " | ".join(plan)

    def _find_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        modules = dict(list(model.named_modules())[1:])
        if self.blocks is not None:
            wanted = submodules.named(model, self.blocks, "FSDP's blocks")
        else:
            wanted = {
                name: module
                for name, module in modules.items()
                if isinstance(modules.get(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
                and not isinstance(module, submodules.CONTAINERS)
                and sum(p.numel() for p in module.parameters()) >= AUTO_BLOCK_PARAMETERS
            }

        def uses_in(module: nn.Module) -> Counter[int]:
            return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

        uses = uses_in(model)
        untied = {name: own for name, own in wanted.items() if all(uses[p] == n for p, n in uses_in(own).items())}
        return submodules.outermost({name: own for name, own in untied.items() if uses_in(own)})

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        self._sharded = ShardedModel(bundle, self._layout, self.world)
        self._guards = Guards()
        return self._sharded

    def unwrap(self) -> list[tuple[Tensor, Tensor]]:
        if self._guards is None:
            fsdp_compat.release(self._blocks)
            return []
        self._guards.remove()
        self._guards = None
        self._sharded.root.reshard()
        fsdp_compat.release(self._blocks)
        if self._sharded.tensor_parallel is not None:
            self._sharded.tensor_parallel.show_heads()
        return [(own.whole, own.shard) for own in self._sharded.weights if own.memory is not None]

    def explain(self, error: BaseException) -> str | None:
        text = str(error).partition("\n")[0]
        if not isinstance(error, RuntimeError | AssertionError | NotImplementedError):
            return None
        frames = list(traceback.walk_tb(error.__traceback__))
        homes = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        is_freed = any(sign in text for sign in _FREED)
        if self.lockstep and is_freed and any(home.startswith("torch.autograd") for home in homes):
            return (
                "The backward needs a block's whole weights after FSDP has freed them. A gradient penalty does that, "
                "and any other backward of a backward. Use `FSDP(blocks=[])`, which keeps them for the update, or "
                "strategy=ddp."
            )
        if is_freed and homes[-1].endswith("utilities.grads"):
            return (
                "Lightning's `grad_norm` cannot read shards. Log `torch.nn.utils.get_total_norm(gradients)` or a "
                "gradient's own `norm()`, which are exact, or use strategy=ddp."
            )
        if "FSDP does not support deepcopy" in text:
            return (
                "Your code copies a module that holds one of FSDP's blocks, which torch cannot do. Make the copy in "
                "`__init__` or `setup`, as a submodule, or use `FSDP(blocks=[])`."
            )
        of_shards = "DTensor" in text or any(home.startswith("torch.distributed.tensor") for home in homes)
        if not (of_shards or is_freed or "invalid python storage" in text):
            return None
        if any(home.startswith("torch.optim") for home in homes):
            return (
                f"The optimiser cannot step on shards ({text}). One that works element by element can, such as AdamW "
                "or SGD. Otherwise use strategy=ddp."
            )
        split = " Weights that tensor parallelism splits are never whole." * (self.tensor_parallel > 1)
        return (
            f"Your code used a parameter where each rank holds only a shard of it{at_own_line(reversed(frames))} "
            f"({text}). Under FSDP, weights are whole only in the steps and in an evaluation's hooks, and a block's "
            f"weights only during its own forward.{split} Elsewhere, use `with trainer.whole_model():` or call "
            "`parameter.full_tensor()` on every rank, make copies of the weights in `on_fit_start` so that they are "
            "shards too, or use strategy=ddp."
        )

    def synchronize(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        backward()
        return self.average_manual(wrapped, control, ())

    @contextmanager
    def weightless(self, wrapped: nn.Module) -> Iterator[None]:
        self._sharded.weightless = True
        try:
            yield
        finally:
            self._sharded.weightless = False

    def weigh_in_backward(self, weigh: Callable[[Tensor], Tensor]) -> bool:
        self._sharded.weigh = weigh
        return True

    def before_manual_backward(self) -> None:
        self._sharded.prepare_backward()

    def average_manual(self, model: nn.Module, control: Tensor, others: Sequence[Tensor]) -> Tensor:
        assert self._guards is not None
        self._guards.check()
        return self._sharded.reduce(control, others)

    @contextmanager
    def evaluating(self, wrapped: nn.Module) -> Iterator[None]:
        was_gathered = self._sharded.gathered
        wrapped("", ())  # hooks, too, may now call the model
        self._sharded.gather()
        yield
        if not was_gathered:
            self._sharded.release()

    def refresh(self, wrapped: nn.Module) -> None:
        self._sharded.release()
        self._sharded.gather()

    def whole_model(self) -> AbstractContextManager[Any]:
        is_whole = self._guards is None or self._sharded.is_plain
        return super().whole_model() if is_whole else views.whole(self._sharded)

    def local_weights(self) -> AbstractContextManager[Any]:
        return views.local(self._sharded)

    @contextmanager
    def keeping_shards(self) -> Iterator[None]:
        self._keeps_shards = True
        try:
            yield
        finally:
            self._keeps_shards = False

    def state_dict(self, owner: nn.Module | Optimizer) -> dict[str, Any]:
        with self._sharded.as_shards():
            state = owner.state_dict()
        if self._keeps_shards:
            return state
        return gathering.with_wholes(state, self.world, self.world.joined, always_mapped=bool(self._sources))

    def load_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        def like(target: Any, value: Any) -> Any:
            if not isinstance(target, DTensor) or not isinstance(value, Tensor):
                return value
            return regions.shard_of(value, target) if value.shape == target.shape else value.clone()

        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        shards = {i: {key: like(parameters[i], v) for key, v in own.items()} for i, own in state["state"].items()}
        optimizer.load_state_dict({**state, "state": shards})

"""Parameters, gradients and optimiser state sharded over the ranks, with FSDP2."""

import inspect
import os
import traceback
import warnings
from collections import UserList
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from . import gradients, shards, torch_compat, tree
from .base import Strategy
from .bundle import Arguments, Bundle
from .distributed.host_channel import Message
from .distributed.world import World
from .errors import ConfigError, suggest
from .own_code import at_own_line

AUTO_BLOCK_PARAMETERS = 1_000_000
_COMPARE_EVERY = 100
_FREED = ("setStorage", "data is not allocated", "storage of size 0")
_STEP_WHOLE = "it needs whole parameters, and each rank holds a shard. Use strategy=ddp."


class FSDP(Strategy):
    """One process for each device, each with a shard of the parameters, gradients and optimiser state.

    Args:
        blocks: The submodules that are gathered one at a time, by name, class or class name. "auto" takes the members
            of each `ModuleList` and `Sequential` that have a million parameters or more. The rest is gathered once per
            update.
        backend: As for `DDP`.
        compile: As for `DDP`.
    """

    name = "fsdp"
    multiprocess = True
    alters_model = True
    unsupported: ClassVar[Mapping[str, str]] = {
        "manual optimisation": "shards cannot be stepped in the middle of a forward. Use strategy=ddp.",
        "closure optimisers": _STEP_WHOLE,
        "weight averaging": _STEP_WHOLE,
        "pruning": _STEP_WHOLE,
        "the Tuner's searches": "they put whole weights back afterwards. Search under strategy=ddp.",
        "micro_batch_size='auto'": "a pass holds collectives, so one rank cannot retry it. Give a number.",
    }
    _undo_patch: Callable[[], None] | None = None

    def __init__(
        self,
        blocks: str | Sequence[str | type] = "auto",
        *,
        backend: str | None = None,
        compile: bool | Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(compile=compile)
        given = [blocks] if isinstance(blocks, str) else blocks
        self.blocks = None if blocks == "auto" else [own.__name__ if isinstance(own, type) else own for own in given]
        self.backend = backend

    def place(self, model: nn.Module) -> str | None:
        blocks = self._find_blocks(model)
        self.lockstep = bool(blocks)
        if blocks and (self.compile or {}).get("fullgraph"):
            raise ConfigError("FSDP gathers each block between graphs, so it cannot compile with fullgraph=True.")
        if gradients.sparse_parameters(model):
            raise ConfigError("FSDP cannot shard sparse gradients. Build embeddings with sparse=False, or use ddp.")
        return f"sharding {len(blocks)} block(s) one at a time, and the rest together"

    def _find_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        modules = dict(list(model.named_modules())[1:])
        if self.blocks is not None:
            known = [*modules, *{type(module).__name__ for module in modules.values()}]
            for name in self.blocks:
                if name not in known:
                    raise ConfigError(f"FSDP's blocks name `{name}`, no submodule or class.{suggest(name, known)}")
        blocks: dict[str, nn.Module] = {}
        uses = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
        for name, module in modules.items():
            if self.blocks is not None:
                wanted = name in self.blocks or type(module).__name__ in self.blocks
            else:
                listed = isinstance(modules.get(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
                wanted = listed and sum(p.numel() for p in module.parameters()) >= AUTO_BLOCK_PARAMETERS
            if wanted and not isinstance(module, nn.ModuleList | nn.ModuleDict):
                own = [id(p) for _, p in module.named_parameters(remove_duplicate=False)]
                tied_outside = any(uses.count(key) > own.count(key) for key in own)
                if own and not tied_outside and not any(name.startswith(f"{outer}.") for outer in blocks):
                    blocks[name] = module
        return blocks

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        self._sharded = _Sharded(bundle, self._find_blocks(bundle.model), self.world, self.devices[0])
        self._undo_patch = shards.allow_assigning_data()
        return self._sharded

    def unwrap(self) -> list[tuple[Tensor, Tensor]]:
        if self._undo_patch is None:
            return []
        self._undo_patch = self._undo_patch()
        self._sharded.root.reshard()
        return [(whole, self._sharded.shards[name]) for name, whole in self._sharded.wholes.tensors.items()]

    def explain(self, error: BaseException) -> str | None:
        text = str(error).partition("\n")[0]
        if not isinstance(error, RuntimeError | AssertionError | NotImplementedError):
            return None
        if self.lockstep and any(sign in text for sign in _FREED):
            return (
                "The backward needs a block's whole weights after FSDP has freed them. A gradient penalty does that, "
                "and any other backward of a backward. Use `FSDP(blocks=[])`, which keeps them for the update, or "
                "strategy=ddp."
            )
        if "FSDP does not support deepcopy" in text:
            return (
                "Your code copies a module that holds one of FSDP's blocks, which torch cannot do. Make the copy in "
                "`__init__` or `setup`, as a submodule, or use `FSDP(blocks=[])`."
            )
        frames = list(traceback.walk_tb(error.__traceback__))
        files = [frame.f_code.co_filename for frame, _ in frames]
        if "DTensor" in text or any(file.startswith(os.path.dirname(inspect.getfile(DTensor))) for file in files):
            return (
                f"Your code used a parameter where each rank holds only a shard of it{at_own_line(reversed(frames))} "
                f"({text}). Under FSDP, weights are whole in the steps and in the hooks of an evaluation, and a "
                "block's only in its own forward. Elsewhere, call `parameter.full_tensor()` on every rank, make copies "
                "of the weights in `on_fit_start` so that they are shards too, or use strategy=ddp."
            )
        return None

    def synchronize(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        backward()
        return self._sharded.finish_update(control)

    @contextmanager
    def weightless(self, wrapped: nn.Module) -> Iterator[None]:
        self._sharded.weightless = True
        try:
            yield
        finally:
            self._sharded.weightless = False

    @contextmanager
    def evaluating(self, wrapped: nn.Module) -> Iterator[None]:
        was_gathered = self._sharded.gathered
        wrapped("", ())  # hooks, too, may now call the model
        yield
        if not was_gathered:
            self._sharded.release()

    def refresh(self, wrapped: nn.Module) -> None:
        self._sharded.release()
        wrapped("", ())

    def state_dict(self, owner: nn.Module | Optimizer) -> dict[str, Any]:
        def whole(value: Tensor) -> Tensor:
            if not isinstance(value, DTensor):
                return value
            tensor = value.full_tensor()
            return tensor.cpu() if self.world.rank == 0 or self.world.joined else tensor.to("meta")

        with self.world.heartbeat.waiting, torch.no_grad():
            was_gathered = self._sharded.gathered
            self._sharded.release()
            state: dict[str, Any] = tree.map_tensors(whole, owner.state_dict())
            if was_gathered:
                self._sharded("", ())
        return state

    def load_state_dict(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        def like(target: Any, value: Any) -> Any:
            if not isinstance(target, DTensor) or not isinstance(value, Tensor) or value.shape != target.shape:
                return value
            return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)

        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        shards = {i: {key: like(parameters[i], v) for key, v in own.items()} for i, own in state["state"].items()}
        optimizer.load_state_dict({**state, "state": shards})


def _add_handle(device: torch.device, bundle: nn.Module, arguments: Any, outputs: list[Any]) -> Any:
    """A forward hook that adds a scalar to the outputs. A backward from that scalar reaches FSDP's own hooks."""
    return outputs, torch.zeros((), device=device, requires_grad=True) * 1


class _Sharded(nn.Module):
    """Wraps the sharded bundle. Blocks reduce their gradients in every backward, and the rest in `finish_update`."""

    def __init__(self, bundle: Bundle, blocks: dict[str, nn.Module], world: World, device: torch.device) -> None:
        super().__init__()
        self.world, self.weightless, self.gathered = world, False, False
        self.used: set[str] = set()
        self.watched: set[Tensor] = set()
        self.root: Any = bundle
        self.scalars = [p for p in bundle.parameters() if p.ndim == 0]  # FSDP2 cannot shard them
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (world.size,)),
            "ignored_params": set(self.scalars),
        }
        for name, block in blocks.items():
            fully_shard(block, **options)  # also moves the block, so the whole model never sits on one device
            block.register_forward_pre_hook(partial(self._announce, name), prepend=True)
            block.register_forward_pre_hook(partial(self._enter_block, name))
            block.register_forward_hook(partial(self._prepare_backward, name), prepend=True)
        bundle.register_forward_hook(partial(_add_handle, device))
        fully_shard(bundle, reshard_after_forward=False, **options)
        for scalar in self.scalars:
            scalar.data = scalar.data.to(device)
            if scalar.requires_grad:
                scalar.register_hook(lambda g: g.nan_to_num(0.0, 0.0, 0.0) if self.weightless else g)
        bundle.model.to(device)
        self.block_prefixes = tuple(f"{name}." for name in blocks)
        self.shards = {name: p for name, p in bundle.model.named_parameters() if p.ndim}
        self.trainable = {name: p for name, p in self.shards.items() if p.requires_grad}
        self.wholes = shards.Wholes(self.shards, world)
        self.updates = 0
        self._root_shards = {name: p for name, p in self.shards.items() if not name.startswith(self.block_prefixes)}
        self._versions: list[int] = []
        self._hold(True)
        with world.heartbeat.waiting, torch.no_grad():
            bundle("", ())  # FSDP adds the last of its hooks in the first forward
        bundle.reshard()  # type: ignore[operator]
        self._in_step = False

        def before_state_dict(*_: Any) -> None:
            if not self._in_step:
                self.release()

        torch_compat.replace_resharding_hooks(bundle, before_state_dict)

    def _hold(self, holding: bool) -> None:
        """While `holding`, the parameters in no block stay whole, and their gradients add up locally."""
        self.root.set_requires_gradient_sync(not holding, recurse=False)
        self.root.set_reshard_after_backward(not holding, recurse=False)

    def forward(self, step: str, calls: Sequence[Arguments]) -> list[Any]:
        if self.gathered and self._changed_shards():  # through an optimiser, as a schedule-free one does
            self.release()
        if not self.gathered:
            self._gather()
        self._in_step = True
        outputs: list[Any] = self.root(step, UserList(calls))[0]  # FSDP would take a plain list apart, and move it
        self._in_step = False
        if changed := self._changed_shards():
            warnings.warn(
                f"`{step}` changes the shard of `{changed[0]}` through the optimiser, after FSDP has gathered the "
                "weights, so this pass ran with the old ones. Do that in `on_train_batch_start`.",
                stacklevel=1,
            )
        self._watch(self._rest())
        if self.block_prefixes and calls:
            self._announce("the end of the step")
        return outputs

    def _gather(self) -> None:
        self.gathered = True
        self.world.heartbeat.count_collective()
        self.root.unshard()
        named = self.root.model.named_parameters()
        self.wholes.gathered({name: p for name, p in named if name in self._root_shards}, for_long=True)
        self._versions = [torch_compat.version_of(shard) for shard in self._root_shards.values()]

    def _changed_shards(self) -> list[str]:
        pairs = zip(self._root_shards.items(), self._versions, strict=True)
        return [name for (name, shard), version in pairs if torch_compat.version_of(shard) != version]

    def _write_back(self) -> None:
        if self.gathered:
            self.wholes.write_back(self._root_shards)
        self.gathered = False

    def release(self) -> None:
        """Free the whole parameters that are in no block. What has been written to them goes to their shards."""
        self._write_back()
        self.root.reshard()

    def _rest(self) -> dict[str, Tensor]:
        """The trainable parameters that are in no block."""
        named = self.root.model.named_parameters()
        return {name: p for name, p in named if name in self.trainable and not name.startswith(self.block_prefixes)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _announce(self, name: str, *_: Any) -> None:
        """A collective: check that all ranks are at the block `name`. Otherwise they would pair the wrong gathers."""
        places = self.world.exchange(Message("an FSDP block", name))
        if len({(place.tag, place.subject) for place in places}) > 1:
            where = ", ".join(f"rank {rank} reached `{own.subject or own.tag}`" for rank, own in enumerate(places))
            line = at_own_line(traceback.walk_stack(None))
            raise ConfigError(
                f"Under FSDP every rank must run the same blocks in the same order, but {where}. "
                + f"Rank {self.world.rank} is in your code{line}. " * bool(line)
                + "A step that skips a block or returns None early on some ranks does this, and so does a forward on "
                "one rank alone. Run it on every rank, leave such modules out of `FSDP(blocks=[...])` "
                "(strategy.blocks on the command line), or use strategy=ddp."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_block(self, name: str, block: nn.Module, args: Any) -> None:
        self.wholes.gathered({key: p for key, p in block.named_parameters(name) if p.ndim}, for_long=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare_backward(self, name: str, block: nn.Module, args: Any, output: Any) -> None:
        self.wholes.write_back([key for key, p in block.named_parameters(name) if p.ndim])
        whole = {key: p for key, p in block.named_parameters(name) if key in self.trainable}
        self._watch(whole)
        for tensor in tree.leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: _fill_gradients(whole))

    def _watch(self, whole: Mapping[str, Tensor]) -> None:
        for name, parameter in whole.items():
            if parameter not in self.watched:
                self.watched.add(parameter)
                parameter.register_hook(partial(self._note_gradient, name))

    def _note_gradient(self, name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if self.weightless:
            return gradient.nan_to_num(0.0, 0.0, 0.0)
        self.used.add(name)
        return gradient

    def finish_update(self, control: Tensor) -> Tensor:
        """A collective: reduce the gradients that were held back. Returns `control`, averaged."""
        for name, shard in self.shards.items():
            if shard.requires_grad != (name in self.trainable):
                raise ConfigError(f"`{name}` was frozen or thawed after sharding. Do that in `setup`, or use ddp.")
        with self.world.heartbeat.waiting, torch.enable_grad():
            self._write_back()
            _, handle = self.root("", ())
            _fill_gradients(self._rest())
            self._hold(False)
            handle.backward()
            self._hold(True)
        self.release()
        if self.wholes.comparing:
            self.wholes.compare()
        self.updates += 1
        self.wholes.comparing = self.updates < 2 or self.updates % _COMPARE_EVERY == 0
        used = [name in self.used for name in self.trainable]
        self.used.clear()
        averaged = gradients.average(self.world, nn.ParameterList(self.scalars), gradients.with_usage(control, used))
        return gradients.drop_unused(self.world, list(self.trainable.values()), used, averaged)


def _fill_gradients(whole: Mapping[str, Tensor]) -> None:
    """FSDP reduces only the gradients that exist, and every rank must reduce the same ones."""
    for parameter in whole.values():
        if parameter.grad is None:
            parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)

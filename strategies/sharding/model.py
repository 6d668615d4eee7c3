"""The wrapper around a sharded model. It decides when weights are gathered, and when gradients are reduced."""

import warnings
import weakref
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.strategies import gradients, torch_compat, tracing_compat
from instep.strategies.bundle import Arguments, Bundle
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from . import fsdp_compat, half
from .block_order import BlockOrder
from .layout import Layout, device_mesh, shard
from .split import split
from .wholes import Weight, Wholes

_COMPARE_EVERY = 100


class ShardedModel(nn.Module):
    """Shards `bundle` over `world`. Blocks reduce their gradients in every backward, and the rest in `reduce`."""

    def __init__(self, bundle: Bundle, layout: Layout, world: World) -> None:
        super().__init__()
        self.root: Any = bundle
        self.world, self.device, self.order = world, layout.device, BlockOrder(world)
        self.weightless = self.gathered = self.in_step = self.is_plain = False
        self.weigh: Callable[[Tensor], Tensor] | None = None
        """What a manual step does to each gradient before it is reduced."""
        self.scalars = [p for p in bundle.parameters() if p.ndim == 0]
        self._has_blocks, self._updates = bool(layout.blocks), 0
        self._used: set[str] = set()
        self._reduced: dict[str, weakref.ref[Tensor]] = {}
        """In a manual step, the gradients that earlier backwards have left, which must not be dropped as unused."""
        self._shard_versions: list[int] = []
        self._flags: dict[Weight, bool] = {}
        tables = [table for module in bundle.model.modules() for table in torch_compat.hook_tables(module)]
        users = [set(table) for table in tables]
        mesh = device_mesh(layout, world)
        bundle.register_forward_hook(self._before_leaving)  # first, so that it runs before FSDP's own
        self.weights, self.tensor_parallel = shard(bundle, layout, mesh, world)
        self.wholes = Wholes(world, mesh.get_local_rank("shard"), layout.mesh[1], self._watch)
        self._add_hooks(bundle.model, layout)
        self.own_hooks = [(table, table.keys() - keys) for table, keys in zip(tables, users, strict=True)]
        """Each table of the model's hooks, with the keys of those that sharding has added."""

    def _add_hooks(self, model: nn.Module, layout: Layout) -> None:
        self._rest = [own for own in self.weights if not own.name.startswith(tuple(f"{n}." for n in layout.blocks))]
        self._trainable = {own for own in self.weights if own.shard.requires_grad}
        for name, block in layout.blocks.items():
            weights = [own for own in self.weights if own.name.startswith(f"{name}.")]
            block.register_forward_pre_hook(partial(self._before_block, name), prepend=True)
            block.register_forward_pre_hook(partial(self._enter_block, weights))
            block.register_forward_hook(partial(self._leave_block, weights), prepend=True)
            fsdp_compat.reduce_alike(block, is_root=False)
        fsdp_compat.reduce_alike(self.root, is_root=True)
        fsdp_compat.hold(self.root, True)
        fsdp_compat.replace_resharding_hooks(self.root, lambda *_: None if self.in_step else self.release())
        for name, scalar in model.named_parameters():
            if scalar.ndim == 0 and scalar.requires_grad:
                scalar.register_hook(partial(self._on_gradient, name))
        for rnn in [own for own in model.modules() if isinstance(own, nn.RNNBase)]:
            torch_compat.follow_weights(rnn)
            rnn.register_forward_pre_hook(torch_compat.follow_weights)  # undoing a pass may put shards in its lists
        named: list[str] = []
        for name, layer in layout.in_half.items():
            half.widen_outside_autocast(name, layer, self.device.type, named)
        if self.tensor_parallel is not None:
            self.tensor_parallel.watch_parts()
        self._is_manual = not getattr(model, "automatic_optimization", True)
        if self._is_manual:
            for module in {module for own in self._rest for module, _ in own.homes}:
                module.register_forward_pre_hook(self._gather_in_step, prepend=True)
            for module in model.modules():
                vars(module)["zero_grad"] = partial(self._zero_grad, module)

    # A forward.

    def forward(self, step: str, calls: Sequence[Arguments]) -> list[Any]:
        if self.gathered and self._changed_shards():  # through an optimiser, as a schedule-free one does
            self.release()
        self.gather()
        self.in_step, split.output = True, None  # a pass that failed may have left it open
        self.order.begin(step)
        try:
            outputs: list[Any] = self.root(step, UserList(calls))  # FSDP would take a plain list apart, and move it
            if self._has_blocks and calls:
                self.order.end(step)
        finally:
            self.in_step = False
            self.order.leave()
        if self.gathered and (changed := self._changed_shards()):
            warnings.warn(
                f"`{step}` changes the shard of `{changed[0]}` through the optimiser, after FSDP has gathered the "
                "weights, so this pass ran with the old ones. Do that in `on_train_batch_start`.",
                stacklevel=1,
            )
        return outputs

    def gather(self) -> None:
        """A collective, unless they are whole already: gather the parameters that are in no block."""
        if not self.gathered:
            self.gathered = True
            self.world.heartbeat.count_collective()
            fsdp_compat.gather_root(self.root)
            self.wholes.gathered(self._rest, for_long=True)
            self._shard_versions = [torch_compat.version_of(own.shard) for own in self._rest]
            self._flags = {own: own.shard.requires_grad for own in self._rest}

    def release(self) -> None:
        """Free the whole parameters that are in no block. What has been written to them goes to their shards."""
        self._write_back()
        fsdp_compat.free_root(self.root)

    def _write_back(self) -> None:
        if self.gathered:
            self._follow_freezing()
            self.wholes.write_back(self._rest)
        self.gathered = False

    def _changed_shards(self) -> list[str]:
        pairs = zip(self._rest, self._shard_versions, strict=True)
        return [own.name for own, version in pairs if torch_compat.version_of(own.shard) != version]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_block(self, name: str, *_: Any) -> None:
        if not tracing_compat.in_backward():  # that repeats a forward which has been checked
            self.order.reach(name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_block(self, weights: Sequence[Weight], *_: Any) -> None:
        self.wholes.gathered(weights, for_long=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave_block(self, weights: Sequence[Weight], *_: Any) -> None:
        self.wholes.write_back(weights)

    # A manual step, which reduces and steps in the middle of the forward.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _gather_in_step(self, *_: Any) -> None:
        if self.in_step:
            self.prepare_backward()

    def prepare_backward(self) -> None:
        """A collective: gather the weights again, for a graph that was built before they were last freed."""
        self.gather()
        self._follow_freezing()

    def _follow_freezing(self) -> None:
        """Keep `requires_grad` in sync: `toggle_optimizer` sets it on the shards, `requires_grad_` on the wholes."""
        for own, was in self._flags.items() if self._is_manual else ():
            if own.shard.requires_grad != was or own.whole.requires_grad != was:
                self._flags[own] = own.shard.requires_grad = own.whole.requires_grad = not was

    def _zero_grad(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Run the `zero_grad` of `module`, and also clear the shards, which it misses while it holds whole weights."""
        type(module).zero_grad(module, *args, **kwargs)
        shown = set(module.parameters())
        nn.ParameterList(own.shard for own in self._rest if own.shown() in shown).zero_grad(*args, **kwargs)

    def _before_leaving(self, *_: Any) -> None:
        if self._is_manual and torch.is_grad_enabled():  # FSDP no longer knows that it is in a forward, and frees them
            self.release()

    # Gradients.

    def _watch(self, weight: Weight) -> None:
        whole, wanted = weight.whole, weight.whole.requires_grad
        if wanted or (self._is_manual and whole.is_floating_point()):
            whole.requires_grad_().register_hook(partial(self._on_gradient, weight.name))
            whole.requires_grad_(wanted)

    def _on_gradient(self, name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if self.tensor_parallel is not None:
            gradient = self.tensor_parallel.complete(name, gradient)
        if self.weightless:
            return gradient.nan_to_num(0.0, 0.0, 0.0)
        self._used.add(name)
        return gradient if self.weigh is None else self.weigh(gradient)

    def reduce(self, control: Tensor, others: Sequence[Tensor] = ()) -> Tensor:
        """A collective: reduce the held-back gradients, and those of `others`. Returns `control`, averaged."""
        for own in () if self._is_manual else self.weights:
            if own.shard.requires_grad != (own in self._trainable):
                raise ConfigError(f"`{own.name}` was frozen or thawed after sharding. Do that in `setup`, or use ddp.")
        self._write_back()
        with self.world.heartbeat.waiting:
            fsdp_compat.reduce_root(self.root)
            if self.tensor_parallel is not None:
                self.tensor_parallel.keep_alike(self.weights, self.wholes.comparing)
        if self.wholes.comparing:
            self.wholes.compare()
        self._updates += 1
        self.wholes.comparing = self._updates < 2 or self._updates % _COMPARE_EVERY == 0
        weights = [own for own in self.weights if own.shard.requires_grad]
        used = [own.name in self._used or self._was_reduced(own) for own in weights]
        self._used.clear()
        control = gradients.with_usage(control, used)
        averaged = gradients.average(self.world, nn.ParameterList(self.scalars), control, others)
        averaged = gradients.drop_unused(self.world, [own.shard for own in weights], used, averaged)
        if self._is_manual:
            self._reduced = {
                own.name: weakref.ref(own.shard.grad) for own in self.weights if own.shard.grad is not None
            }
        return averaged

    def _was_reduced(self, weight: Weight) -> bool:
        return weight.name in self._reduced and self._reduced[weight.name]() is weight.shard.grad is not None

    @contextmanager
    def as_shards(self) -> Iterator[None]:
        """A collective: in this context the model's parameters are its shards."""
        was_gathered = self.gathered
        self.release()
        yield
        if was_gathered:
            self.gather()

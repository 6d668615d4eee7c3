"""Splits layers over the ranks of one share. Between a colwise and a rowwise layer, each has some of the features."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from instep.strategies import regions, torch_compat, tracing_compat, tree
from instep.strategies.errors import ConfigError
from instep.strategies.recompute import without_caches

from . import fsdp_compat
from .split import split
from .tensor_plans import COLUMNS, COLUMNS_ALONE, HEAD_COUNTS, ROWS, ROWS_ALONE, SUMMED
from .wholes import Weight

_STYLES: dict[str, Any] = {
    COLUMNS: ColwiseParallel,
    ROWS: RowwiseParallel,
    COLUMNS_ALONE: partial(ColwiseParallel, output_layouts=Replicate()),
    ROWS_ALONE: partial(RowwiseParallel, input_layouts=Replicate()),
}
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 3e-3}
_COARSE = 0.05


def _opened(module: nn.Module, args: Any, output: Tensor) -> None:
    split.output = tuple(output.shape)


def _closed(module: nn.Module, args: Any) -> None:
    split.output = None


class TensorParallel:
    """Splits `model` over `mesh` by `plan`. If it is to `check` that, each part first runs both split and whole."""

    def __init__(
        self, model: nn.Module, plan: Mapping[str, str], mesh: DeviceMesh, check: bool, compiled: bool
    ) -> None:
        self._mesh, self._group, self._ranks = mesh, mesh.get_group(), mesh.size()
        self._layers = {name: (model.get_submodule(name), style) for name, style in plan.items()}
        self._summed = tuple(f"{name}." for name, style in plan.items() if style == SUMMED)
        self._split = tuple(f"{name}." for name, style in plan.items() if style != SUMMED)
        self._heads: list[tuple[nn.Module, str, int]] = []
        """Counts of heads that modules hold, and that have been divided."""
        self._checking = False
        split.place, split.output = mesh.get_local_rank(), None
        for layer, style in self._layers.values():
            if style != SUMMED:
                parallelize_module(layer, mesh, _STYLES[style](), src_data_rank=None)
                layer.register_forward_hook(fsdp_compat.waited)
            if style == COLUMNS and not compiled:
                layer.register_forward_hook(_opened)
            if style == ROWS and not compiled:
                layer.register_forward_pre_hook(_closed)
        self._unchecked = self._parts(model) if check else {}

    def _parts(self, model: nn.Module) -> dict[str, nn.Module]:
        """The smallest modules that hold both a colwise layer and a rowwise one."""
        parts, rows = {}, [name for name, (_, style) in self._layers.items() if style == ROWS]
        for name in [name for name, (_, style) in self._layers.items() if style == COLUMNS]:
            outer = [".".join(name.split(".")[:end]) for end in reversed(range(name.count(".") + 1))]
            outer = [own for own in outer if not isinstance(model.get_submodule(own), nn.ModuleList | nn.ModuleDict)]
            part = next((own for own in outer if any(_is_in(row, own) for row in rows)), None)
            if part is None:
                raise ConfigError(
                    f"tensor_plan splits the outputs of `{name}`, and no 'rowwise' layer joins them again. Name the "
                    f"layer that follows it, or use '{COLUMNS_ALONE}'."
                )
            parts[part] = model.get_submodule(part)
        return parts

    def watch_parts(self) -> None:
        """Call it after FSDP has added its hooks, so that the checks find gathered weights."""
        for name, part in self._unchecked.items():
            part.register_forward_pre_hook(partial(self._before_part, name), with_kwargs=True)

    def _before_part(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        if name in self._unchecked and not self._checking:
            self._check(name, part, *without_caches((args, kwargs)))
        if not self._checking:  # each time, since a pass that does not count is undone
            self._set_heads([own for own in self._heads if own[0] is part], self._ranks)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        """Code that holds its count of heads gets this rank's count, if that is what makes it right."""
        del self._unchecked[name]
        heads = [(part, key, own) for key in HEAD_COUNTS if type(own := vars(part).get(key)) is int]
        self._checking, modes = True, {own: own.training for own in part.modules()}
        part.eval()
        try:
            with self._joined(name):
                expected = _run(part, args, kwargs)
            if (problem := self._difference(expected, part, args, kwargs)) and heads:
                self._heads += heads
                self._set_heads(heads, self._ranks)
                problem = self._difference(expected, part, args, kwargs)
        finally:
            self._checking, split.output = False, None
            for own, training in modes.items():
                own.training = training
        if problem:
            raise ConfigError(
                f"`{name or type(part).__name__}` {problem} when tensor_plan splits it. Between a colwise and a "
                "rowwise layer a rank has only some features, so that code must treat each feature or head by itself, "
                "and reshape with -1. A fused qkv layer or a norm over all features cannot: leave such layers out."
            )

    def _difference(self, expected: list[Tensor], part: nn.Module, args: Any, kwargs: Any) -> str | None:
        try:
            outputs = _run(part, args, kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            return f"fails ({str(error).partition(chr(10))[0]})"
        pairs = [(own, right) for own, right in zip(outputs, expected, strict=True) if own.shape == right.shape]
        precise = not torch.is_autocast_enabled(self._mesh.device_type)
        differs = torch.tensor([float(not pairs or any(_differ(*pair, precise) for pair in pairs))])
        dist.all_reduce(differs := differs.to(self._mesh.device_type), group=self._group)
        return "gives another result" if differs.item() else None

    @contextmanager
    def _joined(self, part: str) -> Iterator[None]:
        """In this context, the code between the split layers of `part` sees all features."""

        def join(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
            return DTensor.from_local(output, self._mesh, [Shard(output.ndim - 1)], run_check=False).full_tensor()

        def cut(layer: nn.Module, args: Any) -> Tensor:
            return args[0].chunk(self._ranks, -1)[split.place].contiguous()  # type: ignore[no-any-return]

        with ExitStack() as hooks:
            for layer, style in [own for name, own in self._layers.items() if _is_in(name, part)]:
                if style == COLUMNS:
                    hooks.enter_context(layer.register_forward_hook(join))
                elif style == ROWS:
                    hooks.enter_context(layer.register_forward_pre_hook(cut, prepend=True))
            yield

    @staticmethod
    def _set_heads(heads: Sequence[tuple[nn.Module, str, int]], ranks: int) -> None:
        for module, key, count in heads:
            setattr(module, key, count // ranks)

    def show_heads(self, whole: bool) -> None:
        """Give modules their `whole` counts of heads, or else this rank's."""
        self._set_heads(self._heads, 1 if whole else self._ranks)

    def complete(self, name: str, gradient: Tensor) -> Tensor:
        """A collective, if the parameter `name` serves split features: its `gradient`, summed over them."""
        if name.startswith(self._summed):
            dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format), group=self._group)
        return gradient

    def keep_alike(self, weights: Sequence[Weight], comparing: bool) -> None:
        """A collective: average the gradients of the `weights` that are not split, since kernels may round them apart.

        On the CPU they do not, so there it is only done for `comparing` them.
        """
        weights = [own for own in weights if own.shard.grad is not None and not own.name.startswith(self._split)]
        gradients = [regions.local(own.shard.grad) for own in weights]
        if not any(own.numel() for own in gradients) or (self._mesh.device_type == "cpu" and not comparing):
            return
        before = [own.clone() for own in gradients] if comparing else []
        for dtype in dict.fromkeys(own.dtype for own in gradients):
            alike = [own for own in gradients if own.dtype == dtype]
            flat = torch_compat.flatten(alike).to(self._mesh.device_type, torch.promote_types(dtype, torch.float32))
            dist.all_reduce(flat := flat.clone(), group=self._group)
            if self._mesh.device_type == "cpu":  # a resumed run compares in other updates, so nothing may change
                alike = [own for own in before if own.dtype == dtype]
            torch_compat.copy_from_flat(alike, flat.div_(self._ranks).to(alike[0]))
        floor = 1e-3 * max((float(own.abs().max()) for own in before if own.numel()), default=0.0)
        for weight, one, other in zip(weights, gradients, before, strict=False):
            if one.numel() and (one - other).abs().max() > _COARSE * other.abs().max() + floor:
                raise ConfigError(
                    f"`{weight.name}` is used between a colwise and a rowwise layer, so each rank has only a part of "
                    f"its gradient. Give its module the style '{SUMMED}' in tensor_plan."
                )


def _is_in(name: str, part: str) -> bool:
    return not part or name.startswith(f"{part}.")


def _run(part: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    """With no trace in the generators, and with the same noise each time."""
    args, kwargs = tree.replaced((args, kwargs), lambda _, own: own.clone() if isinstance(own, Tensor) else own)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), tracing_compat.without_torch_function():
        outputs = tree.leaves(part.forward(*args, **kwargs))
    return [own for own in outputs if isinstance(own, Tensor) and own.is_floating_point()]


def _differ(actual: Tensor, expected: Tensor, precise: bool) -> bool:
    tolerance = _TOLERANCES.get(expected.dtype, _COARSE) if precise else _COARSE
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    return bool(actual.numel() and (actual - expected).abs().max() > tolerance * expected.abs().max())

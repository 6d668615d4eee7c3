"""Splits layers over the ranks of one share. Between a colwise and a rowwise layer, each has some of the features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from instep.strategies import regions, torch_compat
from instep.strategies.errors import ConfigError

from . import fsdp_compat
from .plan_check import PlanCheck
from .split import split
from .tensor_plans import COLUMNS, COLUMNS_ALONE, ROWS, ROWS_ALONE, SUMMED
from .wholes import Weight

_STYLES: dict[str, Any] = {
    COLUMNS: ColwiseParallel,
    ROWS: RowwiseParallel,
    COLUMNS_ALONE: partial(ColwiseParallel, output_layouts=Replicate()),
    ROWS_ALONE: partial(RowwiseParallel, input_layouts=Replicate()),
}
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
        self._heads: dict[nn.Module, dict[str, int]] = {}
        """The original head counts of the modules whose counts have been divided among the ranks."""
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
        """Add the hooks that check the plan. Call it after FSDP has added its own, so they see gathered weights."""
        for name, part in self._unchecked.items():
            part.register_forward_pre_hook(partial(self._before_part, name), with_kwargs=True)

    def _before_part(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        if self._checking:
            return
        if name in self._unchecked:
            self._check(name, part, args, kwargs)
        for key, count in self._heads.get(part, {}).items():  # each time, since a pass that does not count is undone
            setattr(part, key, count // self._ranks)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        del self._unchecked[name]
        layers = {own: pair for own, pair in self._layers.items() if _is_in(own, name)}
        self._checking = True
        try:
            self._heads[part] = PlanCheck(name, part, layers, self._mesh).run(args, kwargs)
        finally:
            self._checking, split.output = False, None

    def show_heads(self) -> None:
        """Give modules their whole counts of heads, until their next forward with split layers."""
        for part, heads in self._heads.items():
            vars(part).update(heads)

    def complete(self, name: str, gradient: Tensor) -> Tensor:
        """A collective, if the parameter `name` serves split features: its `gradient`, summed over them."""
        if name.startswith(self._summed):
            dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format), group=self._group)
        return gradient

    def keep_alike(self, weights: Sequence[Weight], comparing: bool) -> None:
        """A collective: average the gradients of the `weights` that are not split, since kernels may round them apart.

        CPU kernels round alike, so there it runs only when `comparing`, to check that the ranks' gradients agree.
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

"""Checks a user's plan: the module that holds a colwise and a rowwise layer runs both split and whole."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from instep.strategies import tracing_compat, tree
from instep.strategies.errors import ConfigError, listed
from instep.strategies.module_state import ModuleState, without_caches

from .tensor_plans import COLUMNS, HEAD_COUNTS, ROWS

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 3e-3}
_COARSE = 0.05

_Seen = dict[str, Tensor]
"""The tensors that a forward computed, by the names that messages use."""


class PlanCheck:
    """Checks the module `part` at the path `name`. Its `layers`, each with its style, are split over `mesh`."""

    def __init__(self, name: str, part: nn.Module, layers: Mapping[str, tuple[nn.Module, str]], mesh: DeviceMesh):
        self._name, self._part, self._layers, self._mesh = name or type(part).__name__, part, layers, mesh

    def run(self, args: Any, kwargs: Any) -> dict[str, int]:
        """A collective: raise unless the split and the whole module give the same result for `args` and `kwargs`.

        Returns the module's head counts if they must be divided among the ranks for the results to agree.
        """
        arguments = without_caches((args, kwargs))
        heads: dict[str, int] = {}
        expected = self._forward(arguments, heads, whole=True)
        if problem := self._difference(expected, arguments, heads):
            heads = {key: own for key in HEAD_COUNTS if type(own := vars(self._part).get(key)) is int}
            problem = self._difference(expected, arguments, heads) if heads else problem
        if problem:
            raise ConfigError(
                f"`{self._name}` {problem} when tensor_plan splits it. Between a colwise and a rowwise layer a rank "
                "has only some features, so that code must treat each feature or head by itself, and reshape with -1. "
                "A fused qkv layer, or a norm or mean over all features, cannot: leave such layers out."
            )
        return heads

    def _difference(self, expected: _Seen, arguments: Any, heads: Mapping[str, int]) -> str | None:
        try:
            seen = self._forward(arguments, heads, whole=False)
        except (RuntimeError, ValueError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            return f"fails ({reason})"
        partial_ones = [name for name in expected if name not in seen or seen[name].shape != expected[name].shape]
        differs = [name not in partial_ones and self._differ(seen[name], expected[name]) for name in expected]
        flags = torch.tensor(differs, dtype=torch.float32, device=self._mesh.device_type)
        dist.all_reduce(flags, group=self._mesh.get_group())
        if wrong := [name for name, flag in zip(expected, flags.tolist(), strict=True) if flag]:
            return f"gives another result, for {wrong[0]},"
        if partial_ones:
            warnings.warn(
                f"tensor_plan splits `{self._name}`, so {listed(partial_ones, quoted=False)} has only this rank's "
                "features or heads. A loss or a log that uses it differs from one process's.",
                stacklevel=1,
            )
        return None

    def _differ(self, actual: Tensor, expected: Tensor) -> bool:
        is_rounded = torch.is_autocast_enabled(self._mesh.device_type)
        tolerance = _COARSE if is_rounded else _TOLERANCES.get(expected.dtype, _COARSE)
        actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
        return bool(actual.numel() and (actual - expected).abs().max() > tolerance * expected.abs().max())

    def _forward(self, arguments: Any, heads: Mapping[str, int], whole: bool) -> _Seen:
        """Run the module, split or `whole`, without side effects and with the same noise each time."""
        part, seen = self._part, _Seen()
        args, kwargs = tree.replaced(arguments, lambda _, own: own.clone() if isinstance(own, Tensor) else own)
        with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
            stack.enter_context(tracing_compat.without_torch_function())
            stack.enter_context(ModuleState(part).again())
            vars(part.eval()).update({key: count // self._mesh.size() for key, count in heads.items()})
            for name, (layer, style) in self._layers.items():
                if style == COLUMNS:
                    stack.enter_context(layer.register_forward_hook(partial(self._after_columns, whole)))
                elif style == ROWS:
                    before = partial(self._before_rows, whole, f"the input of `{name}`", seen)
                    stack.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            outputs = tree.leaves(part.forward(*args, **kwargs))
            found = {f"its output {number}": own for number, own in enumerate(outputs)}
            for path, module in part.named_modules():
                found |= {f"its attribute `{f'{path}.{key}'.lstrip('.')}`": own for key, own in vars(module).items()}
        return seen | {name: own for name, own in found.items() if type(own) is Tensor and own.is_floating_point()}

    def _own(self, features: Tensor) -> Tensor:
        return features.chunk(self._mesh.size(), -1)[self._mesh.get_local_rank()].contiguous()

    def _after_columns(self, whole: bool, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        """A forward hook that adds a distinct offset to each feature, so that weights of zero hide no error."""
        offsets = torch.arange(output.shape[-1] * self._mesh.size(), device=output.device).sin().to(output.dtype)
        output = output + self._own(offsets)
        return DTensor.from_local(output, self._mesh, [Shard(output.ndim - 1)]).full_tensor() if whole else output

    def _before_rows(self, whole: bool, name: str, seen: _Seen, layer: nn.Module, args: Any) -> Tensor:
        seen[name] = self._own(args[0]) if whole else args[0]
        return seen[name]

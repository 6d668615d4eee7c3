"""Rescaling, checking and clipping gradients, whether they are whole, sparse or sharded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from instep.core.settings import clip_algorithm
from instep.strategies import regions, torch_compat
from instep.strategies.distributed.world import World

_CHECKED = (torch.float16, torch.float32, torch.float64)


class Gradients:
    """The gradients that some optimisers hold now, as this rank's plain tensors."""

    def __init__(self, optimizers: Iterable[Optimizer], world: World) -> None:
        self.world = world
        self.whole: list[Tensor] = []
        self.shards: list[Tensor] = []
        self._copies: list[int] = []
        """For each shard, how many ranks hold it."""
        parameters = {p: group for own in optimizers for group in own.param_groups for p in group["params"]}
        for parameter, group in parameters.items():
            gradient = parameter.grad
            if gradient is None:
                continue
            if isinstance(gradient, DTensor):
                self.shards.append(regions.local(gradient))
                self._copies.append(regions.copies_of(gradient, world.size))
            elif gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                self.whole.append(parameter.grad.values())
            else:
                if not gradient.is_contiguous() and group.get("fused") and parameter.is_contiguous():
                    parameter.grad = gradient = gradient.contiguous()  # the kernel assumes the parameter's layout
                self.whole.append(gradient)

    def _by_device(self) -> Iterable[tuple[torch.device, list[Tensor]]]:
        groups: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor in self.whole + self.shards:
            groups[tensor.device].append(tensor)
        return groups.items()

    def scale(self, factor: float | Tensor) -> None:
        """Multiply the gradients by `factor`, in place."""
        for device, tensors in self._by_device():
            torch_compat.scale_all(tensors, factor.to(device) if isinstance(factor, Tensor) else factor)

    def nonfinite(self, home: torch.device, flag: Tensor | None = None) -> Tensor:
        """A flag on `home`, above 0 if any gradient is not finite. A collective if sharded. The host does not wait.

        An earlier `flag` that is still 0 may be passed, to be used again.
        """
        flag = torch.zeros(1, dtype=torch.float32, device=home) if flag is None else flag
        for device, tensors in self._by_device():
            own = flag if device == home else torch.zeros_like(flag, device=device)
            torch_compat.flag_nonfinite([t for t in tensors if t.dtype in _CHECKED and t.numel()], own)
            for tensor in [tensor for tensor in tensors if tensor.dtype not in _CHECKED]:
                own += ~tensor.isfinite().all()
            if own is not flag:
                flag += own.to(home)
        if self.shards:
            self.world.all_reduce(flag)
        return flag

    def clip(self, limit: float, algorithm: Any) -> None:
        """Clip the gradients to `limit`, by their joint norm or by value. It is a collective if they are sharded.

        Args:
            limit: The largest norm, or the largest absolute value.
            algorithm: As the Trainer's `gradient_clip_algorithm`.
        """
        if clip_algorithm(algorithm) == "value":
            for tensor in self.whole + self.shards:
                tensor.clamp_(-limit, limit)
        elif self.whole or self.shards:
            norm = self._norm_with_shards() if self.shards else torch.nn.utils.get_total_norm(self.whole)
            self.scale((limit / (norm + 1e-6)).clamp(max=1.0))

    def _norm_with_shards(self) -> Tensor:
        """A collective: the norm of all gradients. A value that several ranks hold counts once."""
        groups: dict[int, list[Tensor]] = defaultdict(list, {self.world.size: list(self.whole)} if self.whole else {})
        for shard, copies in zip(self.shards, self._copies, strict=True):
            groups[copies].append(shard)
        norms = {copies: torch.nn.utils.get_total_norm(own).to(self.world.device) for copies, own in groups.items()}
        wide = torch.promote_types(self.shards[0].dtype, torch.float32)
        squares = torch.stack([norm.to(wide).square() / copies for copies, norm in norms.items()]).sum(0, keepdim=True)
        self.world.all_reduce(squares)
        return squares[0].sqrt()


def names_of_nonfinite(named: Sequence[tuple[str, Tensor]]) -> list[str]:
    """The names of the `named` parameters whose gradient holds a NaN or an infinity."""
    local = [(name, p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad) for name, p in named]
    return [name for name, gradient in local if gradient is not None and not gradient.to_dense().isfinite().all()]

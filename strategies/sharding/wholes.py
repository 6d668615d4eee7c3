"""Under FSDP a parameter is sometimes a shard and sometimes whole. This carries the user's writes between the two."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.strategies import torch_compat
from instep.strategies.checksums import checksum
from instep.strategies.distributed.world import World
from instep.strategies.errors import DivergenceError
from instep.strategies.regions import local

_OF_TORCH = ("_is_param", "_fsdp")


@dataclass(eq=False)
class Weight:
    """The parameter `name`: its `shard`, and the whole that FSDP gathers from it."""

    name: str
    shard: Tensor
    homes: list[tuple[nn.Module, str]]
    """The modules that hold it, each with its key there."""
    whole: Tensor = field(init=False)
    """The gathered parameter, set at the first gather. Under tensor parallelism it is still split."""
    memory: Tensor | None = None
    """The memory that FSDP gathers into, even if the user has pointed `whole.data` elsewhere."""
    as_gathered: Tensor | None = None
    version: int = 0
    is_written: bool = False
    """Whether a forward has been seen to change it."""

    def shown(self) -> Tensor:
        """The tensor that the model holds for this parameter now."""
        module, key = self.homes[0]
        return torch_compat.own_parameters(module)[key]  # type: ignore[no-any-return]

    def show(self, tensor: Tensor | None) -> None:
        """Have the model hold `tensor`."""
        for module, key in self.homes:
            setattr(module, key, tensor)


class Wholes:
    """Tracks writes to whole parameters on the ranks of `world`. This rank has shard number `place` of `count`."""

    def __init__(self, world: World, place: int, count: int, on_first: Callable[[Weight], None]) -> None:
        self.world, self._place, self._count, self._on_first = world, place, count, on_first
        self.comparing = True
        """Whether `write_back` takes checksums for `compare`."""
        self._checksums: dict[str, Tensor] = {}

    def _own_part(self, memory: Tensor) -> Tensor:
        rows = -(-len(memory) // self._count)
        return memory[self._place * rows : (self._place + 1) * rows]

    def gathered(self, weights: Iterable[Weight], for_long: bool) -> None:
        """Record that `weights` have been gathered. With `for_long`, the shards may also change before `write_back`."""
        for own in weights:
            if own.memory is None:
                own.whole = own.shown()
                own.memory = local(own.whole)
                vars(own.whole).update({key: v for key, v in vars(own.shard).items() if not key.startswith(_OF_TORCH)})
                self._on_first(own)
            own.version = torch_compat.version_of(own.whole)
            if for_long:
                own.as_gathered = self._own_part(own.memory).clone()

    def write_back(self, weights: Iterable[Weight]) -> None:
        """Copy this rank's part of the whole `weights` to their shards. Call it before they are freed."""
        for own in weights:
            whole, memory, values, before = own.whole, own.memory, local(own.shard), own.as_gathered
            assert memory is not None
            if moved := type(whole) is not DTensor and whole.data_ptr() != memory.data_ptr():
                whole.data = memory.copy_(whole.data)
            part, own.as_gathered = self._own_part(memory), None
            if before is None and (part.dtype, part.device) == (values.dtype, values.device):
                values.copy_(part)
            elif part.numel() and (before is not None or moved or self.comparing or self._may_be_written(own)):
                changed = part != (values.to(part) if before is None else before)
                values.copy_(torch.where(changed.to(values.device), part.to(values), values))
                if self.comparing and not own.is_written and changed.any():
                    own.is_written = True
                    _warn_if_rounded(own.name, part, values)
            if self.comparing:
                self._checksums[own.name] = checksum(memory)

    @staticmethod
    def _may_be_written(weight: Weight) -> bool:
        """Whether `weight` may have been written to. Comparing across dtypes or devices in every forward is slow."""
        return weight.is_written or torch_compat.version_of(weight.whole) != weight.version

    def compare(self) -> None:
        """A collective: raise if the ranks have written different values. Each has kept only its own part of them."""
        own, self._checksums = {name: int(value) for name, value in self._checksums.items()}, {}
        everyone = self.world.gather_shares(own, "the comparison of the replicas")
        for name in everyone[0]:
            if len({theirs.get(name) for theirs in everyone} - {None}) > 1:
                raise DivergenceError(
                    f"`{name}` differs between the ranks: the step changes it in place, from a rank's own batch or "
                    "noise. Take the new value from `self.global_mean` or `self.all_gather`."
                )


def _warn_if_rounded(name: str, part: Tensor, values: Tensor) -> None:
    if part.dtype != values.dtype:
        warnings.warn(
            f"Your code changes `{name}` while FSDP has gathered it in bf16, so its new values are rounded. Change it "
            "in `on_train_batch_end`, where it is a float32 shard, or inside `trainer.whole_model()`.",
            stacklevel=1,
        )

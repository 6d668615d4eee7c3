"""Under FSDP a parameter is now a shard and now whole. What the user's code writes to either must reach the other."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .checksums import checksum
from .distributed.world import World
from .errors import DivergenceError

_OF_TORCH = ("_is_param", "_fsdp")


def own_part(whole: Tensor, shard: DTensor) -> Tensor:
    """The rows of `whole` that this rank's `shard` holds."""
    mesh = shard.device_mesh
    rows = -(-len(whole) // mesh.size())
    return whole[mesh.get_local_rank() * rows : (mesh.get_local_rank() + 1) * rows]


def _values(shard: Any) -> Tensor:
    """Through `data`, so that writing to them leaves version counters alone."""
    values: Tensor = shard._local_tensor.data
    return values


def allow_assigning_data() -> Callable[[], None]:
    """torch drops `shard.data = value` without a word. Make it copy the values. Returns what undoes that."""

    def assign(shard: DTensor, value: Tensor) -> None:
        if (value.shape, value.dtype) != (shard.shape, shard.dtype):
            raise RuntimeError("`.data` of a DTensor was given a tensor of another shape or dtype")
        if isinstance(value, DTensor):
            _values(shard).copy_(value.redistribute(shard.device_mesh, shard.placements).to_local().detach())
        else:
            sharded = any(placement.is_shard() for placement in shard.placements)
            _values(shard).copy_(own_part(value.detach(), shard) if sharded else value.detach())

    DTensor.data = property(Tensor.data.__get__, assign)  # type: ignore[assignment,attr-defined]
    return lambda: delattr(DTensor, "data")


class Wholes:
    """The whole parameters that FSDP gathers from `shards`, by name, on the ranks of `world`."""

    def __init__(self, shards: Mapping[str, Any], world: World) -> None:
        self.shards = shards
        self.world = world
        self.tensors: dict[str, Tensor] = {}
        self.comparing = True
        """Whether `write_back` takes checksums for `compare`."""
        self._memory: dict[str, Tensor] = {}
        """FSDP gathers into this, wherever the whole parameter's `data` points."""
        self._as_gathered: dict[str, Tensor] = {}
        self._checksums: dict[str, Tensor] = {}

    def gathered(self, wholes: Mapping[str, Tensor], for_long: bool) -> None:
        """Call it when `wholes` have been gathered. If that is `for_long`, the shards may change meanwhile too."""
        for name, whole in wholes.items():
            if name not in self.tensors:
                self.tensors[name], self._memory[name] = whole, whole.data
                held = vars(self.shards[name]).items()
                vars(whole).update({key: own for key, own in held if not key.startswith(_OF_TORCH)})
            if for_long:
                self._as_gathered[name] = _values(self.shards[name]).clone()

    def write_back(self, names: Any) -> None:
        """Copy this rank's part of the wholes with these `names` to their shards. Call it before they are freed."""
        for name in names:
            whole, memory, shard = self.tensors[name], self._memory[name], self.shards[name]
            if whole.data_ptr() != memory.data_ptr():
                whole.data = memory.copy_(whole.data)
            part, values, before = own_part(memory, shard), _values(shard), self._as_gathered.pop(name, None)
            values.copy_(part if before is None else torch.where(part != before, part, values))
            if self.comparing:
                self._checksums[name] = checksum(memory)

    def compare(self) -> None:
        """A collective: raise if the ranks have written different values. Each has kept only its own part of them."""
        own, self._checksums = {name: int(value) for name, value in self._checksums.items()}, {}
        everyone = self.world.gather(own, "the comparison of the replicas")
        for name in everyone[0]:
            if len({theirs.get(name) for theirs in everyone} - {None}) > 1:
                raise DivergenceError(
                    f"`{name}` differs between the ranks: the step changes it in place, from a rank's own batch or "
                    "noise. Take the new value from `self.global_mean` or `self.all_gather`."
                )

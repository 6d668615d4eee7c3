"""Checkpoint format 2: a folder in which each rank has written its own part.

    index                    a file as in format 1, with None in the place of each large tensor
    <save>-<rank>.part       the bytes of that rank's pieces of those tensors, and a seal

`instep.shards` in the index says where the pieces are:

    stamp      the time of the save, which each part's seal repeats
    parts      [(path from the folder, bytes)]
    tensors    [{"places": [keys that lead to it], "shape", "dtype", "pieces": [(part, offset, starts, sizes)]}]

A tied weight has several places. A folder is a checkpoint once it has an index, and that is written last. Parts are
named after their save, so a new one never touches those that the old index needs.
"""

import io
import math
import os
import posixpath
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from instep.folders import atomic, locations
from instep.strategies import gathering, regions, tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError
from instep.strategies.launch.transport import bytes_at

from . import seals
from .schema import KEY, LARGE
from .stored import StoredTensor

VERSION = 2
INDEX = "index"
SHARDS = "shards"

_OUR_FILE = re.compile(r"[0-9a-f]{16}-\d+\.part|\..*\.partial")
_TAG = "the saving of the state"
_SECONDS_TO_SHOW = 60.0  # a network file system may be slow to show what another machine has written


def is_sharded(path: str) -> bool:
    """Whether `path` is the folder of a sharded checkpoint."""
    return locations.is_file(f"{path}/{INDEX}")


def _goes_to_a_part(at: tree.Place, value: Any) -> bool:
    if isinstance(value, DTensor):
        return True
    is_plain = type(value) in (Tensor, torch.nn.Parameter, StoredTensor) and value.layout == torch.strided
    return is_plain and at[0] in LARGE and value.ndim > 0 and not (value.is_meta or value.is_quantized)


class Save:
    """One sharded save of `checkpoint` to `path`. Its constructor, a collective of `world`, settles who writes what.

    Each rank then calls `write_part`, and rank 0 `commit`. `copies` copies the tensors, so that training can go on.
    """

    def __init__(self, checkpoint: dict[str, Any], path: str, world: World, copies: bool) -> None:
        found = {at: own for at, own in tree.places(checkpoint) if _goes_to_a_part(at, own)}
        ties: dict[object, list[tree.Place]] = {}
        for at, own in found.items() if world.rank == 0 else ():
            ties.setdefault(gathering.identity(own), []).append(at)
        wanted = [(places, _outline(found[places[0]])) for places in ties.values()]
        stamp, wanted = world.broadcast((time.time_ns(), wanted), tag=_TAG)
        lacking = [at for (at, *_), outline in wanted if outline[-1] and _outline(found.get(at)) != outline]
        if lacking := [at for some in world.gather(lacking[:1], _TAG) for at in some]:
            raise ConfigError(
                f"Only some ranks have put a shard of `{'.'.join(map(str, lacking[0]))}` into the checkpoint. "
                "`on_save_checkpoint` must do the same on every rank."
            )
        tensors = [found.get(places[0]) if outline[-1] or not world.rank else None for places, outline in wanted]
        table, sizes = _lay_out([places for places, _ in wanted], tensors, world.rank)
        self.path, self._stamp = path, stamp
        names = {rank: f"{stamp:016x}-{rank:05d}.part" for rank in sorted(sizes)}
        self._names, self._own_name = list(names.values()), names.get(world.rank)
        self._folder = path if locations.is_remote(path) else atomic.partial_path(path, f"{stamp:016x}")
        mine = [found[entry["places"][0]] for entry in table if any(own[0] == world.rank for own in entry["pieces"])]
        self._pieces = [regions.local(own) if isinstance(own, DTensor) else own for own in mine]
        if copies:
            self._pieces = [own.detach().to("cpu", copy=True) for own in self._pieces]
        number = {rank: place for place, rank in enumerate(names)}
        for entry in table:
            entry["pieces"] = [(number[rank], *rest) for rank, *rest in entry["pieces"]]
        parts = [(name, sizes[rank] + seals.SEAL_BYTES) for rank, name in names.items()]
        self.shards = {"stamp": stamp, "parts": parts, "tensors": table}
        """The table of pieces for the index. It is complete only on rank 0: other ranks list just their own."""
        self.rest = tree.replaced(checkpoint, lambda at, own: None if at in found else own)
        """The checkpoint without its large tensors, which goes into the index."""

    def write_part(self) -> None:
        """Write this rank's pieces."""
        if self._own_name is not None:
            with locations.writing(f"{self._folder}/{self._own_name}") as file:
                checksum = 0
                while self._pieces:
                    checksum = _write(self._pieces.pop(0), file, checksum)
                file.write(seals.seal(checksum, self._stamp))

    def commit(self, index: bytes, others_have_written: Callable[[float], bool]) -> None:
        """Wait for all parts, and make them a checkpoint with this `index`.

        `others_have_written` waits up to the given seconds for all ranks to report success. It raises if one failed.
        """
        try:
            deadline, pause = math.inf, 0.01
            while missing := set(self._names) - set(locations.names_in(self._folder)):
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"Rank 0 cannot see {min(missing)}, which another rank has written for {self.path}. A sharded "
                        "checkpoint needs a folder that all machines share, or a URL."
                    )
                if deadline < math.inf:
                    time.sleep(pause)
                elif others_have_written(pause):
                    deadline = time.monotonic() + _SECONDS_TO_SHOW
                pause = min(2 * pause, 1.0)
            _publish(self._folder, self.path, index, self._names)
        finally:
            if self._folder != self.path:
                atomic.remove(self._folder)

    def is_committed(self) -> bool:
        """Whether rank 0 has made the parts a checkpoint."""
        has_index = is_sharded(self.path) and (self._folder == self.path or not os.path.exists(self._folder))
        return has_index and set(self._names) <= set(locations.names_in(self.path))


def _outline(tensor: Any) -> tuple[Any, ...]:
    """The shape, dtype and placements of a DTensor, on which the ranks must agree. `("",)` for anything else."""
    return (tuple(tensor.shape), tensor.dtype, str(tensor.placements)) if isinstance(tensor, DTensor) else ("",)


def _lay_out(places: Sequence[Any], tensors: Sequence[Any], rank: int) -> tuple[list[dict[str, Any]], Counter[int]]:
    """Who writes which piece, and how many bytes in all. Rank 0 finds all pieces, and another `rank` just its own."""
    table, sizes = [], Counter[int]()
    for number, tensor in enumerate(tensors):
        if tensor is None:
            continue
        pieces, item_bytes = [], tensor.dtype.itemsize
        for holder, region in regions.holders(tensor, number, rank or None).items() if tensor.numel() else ():
            pieces.append((holder, sizes[holder], tuple(axis.start for axis in region), regions.sizes_of(region)))
            sizes[holder] += math.prod(pieces[-1][3]) * item_bytes
        table.append({"places": places[number], "shape": tuple(tensor.shape), "dtype": tensor.dtype, "pieces": pieces})
    return table, sizes


def _write(tensor: Any, file: IO[bytes], checksum: int) -> int:
    values = tensor.load() if isinstance(tensor, StoredTensor) else tensor.detach()
    values = values.to("cpu").resolve_conj().resolve_neg().contiguous()
    file.write(data := bytes_at(values.data_ptr(), values.nbytes))
    return zlib.crc32(data, checksum)


def _publish(folder: str, path: str, index: bytes, parts: Sequence[str]) -> None:
    """Make the `parts` in `folder` the checkpoint at `path`. After a kill, the old or the new one is whole."""
    if folder != path and (os.path.islink(path) or not os.path.isdir(path)):
        with atomic.writing(f"{folder}/{INDEX}") as file:
            file.write(index)
        return atomic.replace(folder, path)
    for name in parts if folder != path else ():
        os.replace(f"{folder}/{name}", f"{path}/{name}")
    with locations.writing(f"{path}/{INDEX}") as file:
        file.write(index)
    for name in set(locations.names_in(path)) - set(parts):
        if _OUR_FILE.fullmatch(name):
            locations.remove(f"{path}/{name}")
    return None


def link(source: str, target: str, written: bytes) -> None:
    """Make `target` the same checkpoint as `source`, in the same folder. `written` is the bytes of its index.

    The parts are hard links. Where there are none, the new index points into `source`.
    """
    index = torch.load(io.BytesIO(written), weights_only=False)  # not from the folder, where others may write
    shards = index[KEY][SHARDS]
    folder = target if locations.is_remote(target) else atomic.partial_path(target)
    names = [name for name, _ in shards["parts"]]
    if folder != target:
        os.mkdir(folder)
        with suppress(OSError):
            for name in names:
                os.link(f"{source}/{name}", f"{folder}/{name}")
    if set(names) - set(locations.names_in(folder)):
        shards["parts"] = [(f"../{os.path.basename(source)}/{name}", size) for name, size in shards["parts"]]
        names = []
    _publish(folder, target, seals.dumps(index), names)
    if folder != target:
        atomic.remove(folder)


def _parts(path: str, shards: Mapping[str, Any]) -> list[str]:
    """The paths of a checkpoint's parts. An index may point into a sibling of its folder, and nowhere else."""
    found = []
    for name, _ in shards["parts"]:
        *outside, last = name.split("/")
        if outside and (len(outside) != 2 or outside[0] != ".." or outside[1] == ".."):
            raise seals.Damaged.at(path, f"its index names {name}, which is not beside it")
        found.append(posixpath.join(os.path.dirname(path), outside[1], last) if outside else f"{path}/{last}")
    return found


def verify_parts(path: str, shards: Mapping[str, Any], which: slice) -> None:
    """Raise unless the parts `which` of the checkpoint `path`, whose index has these `shards`, are whole."""
    for part, (name, size) in list(zip(_parts(path, shards), shards["parts"], strict=True))[which]:
        if not locations.is_file(part):
            raise seals.Damaged.at(path, f"its part {name} is missing")
        with locations.reading(part) as file:
            if file.seek(0, os.SEEK_END) != size or seals.stamp_of(file) != shards["stamp"] or not seals.is_whole(file):
                raise seals.Damaged.at(path, f"its part {name} is cut short, or its checksum is wrong")


def with_tensors(checkpoint: dict[str, Any], path: str) -> dict[str, Any]:
    """The `checkpoint` from the index at `path`, with its tensors in their places. They are read when they are used."""
    shards = checkpoint[KEY].pop(SHARDS)
    parts = _parts(locations.full(path), shards)
    tensors: dict[tree.Place, Tensor] = {}
    for entry in shards["tensors"]:
        pieces = [(parts[number], *rest) for number, *rest in entry["pieces"]]
        tensor = StoredTensor.of(entry["shape"], entry["dtype"], partial(_read, pieces, entry["dtype"]))
        tensors |= dict.fromkeys(map(tuple, entry["places"]), tensor)
    return tree.replaced(checkpoint, tensors.get)


def _read(pieces: Sequence[Any], dtype: torch.dtype, region: regions.Region) -> Tensor:
    """Assemble `region` of a tensor from its `pieces`, reading only the rows that lie in it."""
    values = torch.empty(regions.sizes_of(region), dtype=dtype, device="cpu")
    for part, offset, starts, sizes in pieces:
        common = [(max(a.start, b), min(a.stop, b + n)) for a, b, n in zip(region, starts, sizes, strict=True)]
        if any(start >= stop for start, stop in common):
            continue
        target = values[
            tuple(slice(a - axis.start, b - axis.start) for (a, b), axis in zip(common, region, strict=True))
        ]
        inner = [slice(a - start, b - start) for (a, b), start in zip(common, starts, strict=True)]
        shape = (*target.shape[:1], *sizes[1:])
        rows = target if target.shape == shape and target.is_contiguous() else values.new_empty(shape)
        with locations.reading(part) as file:
            file.seek(offset + (inner[0].start * math.prod(sizes[1:]) * dtype.itemsize if inner else 0))
            if file.readinto(bytes_at(rows.data_ptr(), rows.nbytes)) != rows.nbytes:  # type: ignore[attr-defined]
                raise seals.Damaged.at(part, "it is cut short")
        if rows is not target:
            target.copy_(rows[(slice(None), *inner[1:])])
    return values

"""Syncs what a run changed in the ranks back to the caller's own objects, and warns of what cannot come back."""

import io
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.strategies import regions
from instep.strategies.changes import CLASS, ITEMS, STATE, VALUES, Change
from instep.strategies.distributed.world import World
from instep.strategies.errors import listed
from instep.strategies.object_graph import ObjectGraph, Step
from instep.strategies.own_code import is_own

from .job import Belongings
from .reducers import written_files
from .tracker import Tracker
from .transport import Packer, Payload, Unpacker, checksum_of

MOST_DATA_BYTES = 1 << 30
"""New data beyond this, such as a data set that `setup` has loaded, stays in the ranks."""

_SAMPLED_WEIGHTS = 256
_LONGEST_RUN = 90 * 24 * 3600
_TAG = "the end of the run"
_WHOLE = (CLASS, ITEMS, STATE, VALUES)
_EXACT_WAY = (
    "To get all of it, join the parts in the run with `self.all_gather` or `self.gather_objects`, or use torchmetrics."
)

Place = tuple[int, Step | None]
"""An object's index, and one of its attributes or entries if only that is meant."""


@dataclass
class _Piece:
    """A part of a change that comes back or stays as a whole: one attribute, or all else."""

    change: Change
    place: Place
    checksum: int | None = None
    shards: list[DTensor] = field(default_factory=list)
    problem: str | None = None
    """Why it cannot come back."""


class _Measurer(Packer):
    """Finds the checksum and the size of a value, and the sharded tensors in it."""

    def __init__(
        self, places: dict[int, int], substitutes: Mapping[int, object], sharded: set[int], most: float
    ) -> None:
        super().__init__(None, substitutes=substitutes)
        self.shared, self.most, self.size = places, most, 0
        self.shards: list[DTensor] = []
        self.sharded = sharded

    def store(self, data: memoryview) -> tuple[int, int]:
        self.size += len(data)
        if self.size > self.most:
            raise ValueError(f"more than {self.most / (1 << 30):g} GiB of data")
        return super().store(data)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), DTensor) and id(value) not in self.substitutes:
            self.shards.append(value)
            return tuple, (tuple(value.shape),)
        if id(value) in self.sharded:
            return tuple, ()
        return super().reducer_override(value)


class Sender:
    """Collects a rank's changes to the job's objects, and packs them for the caller.

    Args:
        objects: The objects that `source` has unpacked, in the caller's order.
        roots: The name of each one's root. Those with None are only referred to, and not followed.
        unopened: The indices of the containers whose items are not in `objects`.
        data: `Belongings.data`.
        source: The job's Unpacker, which still has the original bytes of large data.
    """

    def __init__(
        self,
        objects: Sequence[Any],
        roots: Sequence[Any],
        unopened: Sequence[int],
        data: Sequence[str],
        source: Unpacker,
    ) -> None:
        self.objects, self.roots, self.data = objects, roots, data
        pairs = list(zip(objects, roots, strict=True))
        self.tracker = Tracker([None if root is None else own for own, root in pairs], unopened, source)
        self.places = self.tracker.places | {id(own): i for i, (own, root) in enumerate(pairs) if root is None}
        self.payload: Payload | None = None

    def finish(self, world: World, bulk: int, substitutes: Mapping[int, object]) -> set[str]:
        """A collective: pack rank 0's changes into `payload`. Returns the roots that do not come back in full.

        Args:
            world: The ranks, whose changes are compared.
            bulk: The file for large data.
            substitutes: The caller's objects that a strategy has replaced, by the `id` of each replacement.
        """
        _flush_files(world)
        self._sharded = set(map(id, substitutes.values()))  # only rank 0 has these parameters whole
        pieces, incomplete = [], set()
        for change, complete in self.tracker.changes(substitutes):
            pieces += [self._measured(piece, substitutes) for piece in self._pieces(change)]
            incomplete |= set() if complete else {(self.places[id(change.target)], None)}
        compared = {own.place: own.checksum for own in pieces if id(own.change.target) not in self._sharded}
        everyone = world.gather_shares(compared, _TAG)
        differing = list(dict.fromkeys(p for own in everyone for p in own if own[p] != everyone[0].get(p, -1)))
        wholes = _gather_shards(pieces, world)
        stuck = {own.place: own.problem for own in pieces if own.problem is not None}
        failed = {*stuck, *(place for place in (*differing, *incomplete) if self.roots[place[0]] in self.data)}
        staying = self._staying(failed)
        if world.rank == 0:
            packer = Packer(bulk, substitutes={**substitutes, **wholes})
            packer.shared = self.places
            changes = [own.change for own in pieces if own.place not in failed and own.place[0] not in staying]
            packer.dump([change for change in changes if isinstance(change.target, nn.Parameter)])
            others = [change for change in changes if not isinstance(change.target, nn.Parameter)]
            self.payload = packer.pack((others, differing, stuck))
        return world.broadcast({self.roots[index] for index, _ in failed | incomplete}, tag=_TAG)

    def _pieces(self, change: Change) -> Iterator[_Piece]:
        index, parts = self.places[id(change.target)], change.parts
        rest = {step: value for step, value in parts.items() if isinstance(step, tuple) or step in _WHOLE}
        if rest:
            entry = next(iter(rest)) if len(rest) == 1 else None
            named = isinstance(entry, tuple) and isinstance(entry[0], str)
            yield _Piece(Change(change.target, rest), (index, entry if named else None))
        for name in parts:
            if name not in rest and name != "_device":  # Lightning's and torchmetrics' note of the rank's device
                yield _Piece(Change(change.target, {name: parts[name]}), (index, name))

    def _measured(self, piece: _Piece, substitutes: Mapping[int, object]) -> _Piece:
        if isinstance(piece.change.target, nn.Parameter) and VALUES in piece.change.parts:
            values = piece.change.parts[VALUES].reshape(-1)  # all of them would take long, and a fit has compared them
            piece.checksum = checksum_of(values[:: 1 + len(values) // _SAMPLED_WEIGHTS].tolist())
            return piece
        if all(type(own) is float and 0 <= time.time() - own < _LONGEST_RUN for own in piece.change.parts.values()):
            piece.checksum = 0  # a time of day, which is as good from any rank
            return piece
        is_data = self.roots[piece.place[0]] in self.data
        measurer = _Measurer(self.places, substitutes, self._sharded, MOST_DATA_BYTES if is_data else float("inf"))
        try:
            piece.checksum, piece.shards = measurer.checksum(piece.change.parts), measurer.shards
        except Exception as error:
            piece.problem = str(error)
        return piece

    def _staying(self, failed: set[Place]) -> set[int]:
        """The objects that stay as they were, since half of a change could leave a flag set and its handle missing.

        Models and callbacks still get their other changes. A data module stays whole, and is set up again.
        """
        staying = set()
        for index in {index for index, _ in failed}:
            root = self.roots[index]
            is_root = self.roots.index(root) == index and root != ""
            if is_root and root in self.data:
                staying |= {other for other, own in enumerate(self.roots) if own == root}
            elif not is_root and not isinstance(self.objects[index], nn.Module):
                staying.add(index)
        return staying


def _flush_files(world: World) -> None:
    for file, position in written_files:
        if not file.closed:
            file.flush()
            if world.rank and file.tell() != position:
                warnings.warn(
                    f"Every rank has written to the open file {file.name!r}, so what one process would write once is "
                    "there several times, and in no fixed order. Write under `if trainer.is_global_zero`.",
                    stacklevel=1,
                )


def _gather_shards(pieces: Sequence[_Piece], world: World) -> dict[int, Tensor]:
    """A collective: the whole of each sharded tensor in `pieces`, by the shard's `id`. Only rank 0 keeps them."""
    layouts = world.gather({own.place: [tuple(t.shape) for t in own.shards] for own in pieces if own.shards}, _TAG)
    wholes: dict[int, Tensor] = {}
    for piece in pieces:
        if piece.shards and any(own.get(piece.place) != layouts[world.rank][piece.place] for own in layouts):
            piece.problem = "it holds shards that not every rank has"
            continue
        for shard in piece.shards:
            with torch.no_grad():
                whole = regions.whole_of(shard).cpu()
            if world.rank == 0:
                is_parameter = isinstance(shard, nn.Parameter)
                wholes[id(shard)] = nn.Parameter(whole, shard.requires_grad) if is_parameter else whole
    return wholes


def receive(payload: Payload, bulk: int, objects: Sequence[Any], graph: ObjectGraph, belongings: Belongings) -> None:
    """In the caller: apply rank 0's changes, and warn of what does not come back whole.

    Args:
        payload: From `Sender.finish`, with its large data in the file `bulk`.
        bulk: A file descriptor.
        objects: The caller's own, in the order in which they were sent.
        graph: Gives the objects' names, for warnings.
        belongings: What the job was started with.
    """
    unpacker = Unpacker(payload, bulk, objects)
    for change in unpacker.load():
        change.apply()
    try:
        changes, differing, stuck = unpacker.load()
    except Exception as error:
        warnings.warn(f"Only the weights came back from the ranks. The rest cannot be unpickled: {error}", stacklevel=2)
        return

    def name(place: Place) -> str:
        index, step = place
        return graph.path_of(objects[index]) if step is None else graph.path_of(objects[index], step)

    first: list[str] = []
    stays: list[str] = []
    for place in differing:
        target = objects[place[0]]
        root = graph.root_of(target)
        if place in stuck or root in belongings.quiet or belongings.compared_elsewhere(target):
            continue
        if root not in belongings.data:
            first += [name(place)] * _concerns_user(target, place[1])
        elif is_own(graph.owner_of(target)):  # a library's transform keeps its last random draw, to no one's harm
            stays.append(name(place))
    problems = [f"`{name(place)}` ({problem})" for place, problem in stuck.items()]
    for change in changes:
        _keep_devices(change)
        change.apply()
    for file in graph.objects:
        if issubclass(type(file), io.IOBase) and not file.closed and file.writable() and not file.readable():
            with suppress(OSError):
                file.seek(0, io.SEEK_END)  # past what the ranks wrote
    if first or stays:
        outcomes = [f"{listed(first)} now has rank 0's value, which may cover only that rank's data."] * bool(first)
        outcomes += [f"{listed(stays)} stayed as it was."] * bool(stays)
        warnings.warn(f"The ranks ended with different values. {' '.join(outcomes)} {_EXACT_WAY}", stacklevel=2)
    if problems:
        warnings.warn(
            f"The run changed what cannot come back from the ranks: {listed(problems, quoted=False)}. Here it is as "
            "before the run. If you need it, keep it in a form that pickles, or start the script with torchrun. If "
            "not, leave it out in `__getstate__`.",
            stacklevel=2,
        )


def _concerns_user(target: Any, step: Step | None) -> bool:
    """Whether a difference here deserves a warning. A library's private attributes, such as a timer's, do not."""
    private = isinstance(step, str) and step.startswith("_") and not isinstance(target, ModuleType)
    stock = type(target).__module__.startswith(("lightning", "pytorch_lightning", "torchmetrics", "instep."))
    return not (stock or (private and (not is_own(target) or step in ("_forward_cache", "_computed"))))


def _keep_devices(change: Change) -> None:
    """Move each new tensor in `change` to the device of the caller's old one. A rank may only have moved a buffer."""
    held = change.target if isinstance(change.target, dict) else getattr(change.target, "__dict__", {})
    for step, value in change.parts.items():
        old = dict.get(held, step[0] if isinstance(step, tuple) else step) if isinstance(held, dict) else None
        if type(value) is Tensor and isinstance(old, Tensor) and not old.is_meta:
            change.parts[step] = value.to(old.device)

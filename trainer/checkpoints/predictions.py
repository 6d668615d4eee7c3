"""Prediction folders: each rank writes its own shards, and a reader puts the batches back in order.

`manifest.json` says what wrote the folder and whether it is finished. `loaderN/NAME.pt` holds some
batches' outputs by index. `loaderN/NAME.json` lists those indices; it is written last, and a shard
without it does not count.
"""

import json
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

import torch

from instep.strategies import tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from . import files, serialization

VERSION = 1
SHARD_BYTES, SHARD_BATCHES, SHARD_SECONDS = 16 << 20, 1024, 30.0


def _write_json(content: Any, path: Path) -> None:
    files.write_atomically(path, lambda file: file.write(json.dumps(content).encode()))


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text())
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder} is not a folder of predictions: it has no readable manifest.json.") from None
    if version > VERSION:
        raise ConfigError(f"{folder} has format version {version}, and this instep reads up to {VERSION}. Upgrade it.")
    return manifest


def _shards(folder: Path) -> dict[int, Path]:
    """Each batch's shard."""
    lists = [path for path in sorted(folder.glob("*.json")) if path.with_suffix(".pt").exists()]
    shards = [(path.with_suffix(".pt"), json.loads(path.read_text())) for path in lists]
    return {index: shard for shard, indices in shards for index in indices}


def saved_seeds(path: str) -> tuple[int, int] | None:
    """The seeds of the noise and of the set-up in the job that began the folder `path`, if one did."""
    if not Path(path, "manifest.json").exists():
        return None
    manifest = _read_manifest(Path(path))
    return manifest["seed"], manifest.get("setup_seed", manifest["seed"])


class Folder:
    """A folder of predictions while it is written. Its constructor and methods are collectives.

    Args:
        path: New, empty, or left unfinished by the same job.
        identity: Fingerprints of the model, precision and data, which an unfinished folder must match.
        seeds: As from `saved_seeds`, kept so that a job which finishes the folder can use the same.
        world: The ranks that write.
    """

    def __init__(self, path: str, identity: dict[str, Any], seeds: tuple[int, int], world: World) -> None:
        self.path, self.world = Path(path), world
        self.manifest = {"version": VERSION, "identity": identity, "seed": seeds[0], "batches": None}
        self.manifest |= {"setup_seed": seeds[1]} if seeds[1] != seeds[0] else {}
        self.writers: list[ShardWriter] = []
        if world.rank == 0:
            self._claim()
        world.barrier()

    def _claim(self) -> None:
        if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            if not (self.path / "manifest.json").exists():
                raise ConfigError(f"{self.path} holds other files. Give `output_dir` an empty or new folder.")
            theirs, ours = _read_manifest(self.path)["identity"], self.manifest["identity"]
            names = {
                "model": "another model's weights",
                "data": "other data or batches",
                "precision": "another precision",
            }
            if differing := [text for key, text in names.items() if theirs[key] != ours[key]]:  # type: ignore[index]
                raise ConfigError(f"{self.path} was written with {' and '.join(differing)}. Use a new `output_dir`.")
        _write_json(self.manifest, self.path / "manifest.json")

    def writer(self, loader: int) -> "ShardWriter":
        """This rank's writer for the loader with the index `loader`."""
        folder = self.path / f"loader{loader}"
        self.writers.append(
            ShardWriter(folder, self.world.broadcast(set(_shards(folder)) if self.world.rank == 0 else set()))
        )
        return self.writers[-1]

    def finish(self) -> None:
        """Mark the folder as whole."""
        everyone = self.world.gather([writer.written for writer in self.writers], "the end of a prediction")
        if self.world.rank == 0:
            counts = [len(writer.done) + sum(own[n] for own in everyone) for n, writer in enumerate(self.writers)]
            _write_json(self.manifest | {"batches": counts}, self.path / "manifest.json")
        self.world.barrier()


def _own_copy(node: Any) -> Any:
    """On the host, and not a view, which would save all of the tensor that it looks into."""
    return tree.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), node)


class ShardWriter:
    """Collects one rank's outputs into shards in `folder`. `done` are the batches that an earlier job wrote."""

    def __init__(self, folder: Path, done: set[int]) -> None:
        self.folder, self.done, self.written = folder, done, 0
        self._begin_shard()

    def _begin_shard(self) -> None:
        self.batches: dict[int, tuple[Any, list[serialization.Note]]] = {}
        self.bytes, self.since = 0, time.monotonic()

    def add(self, index: int, output: Any) -> None:
        """Add the `output` of the batch `index`. A full shard is written."""
        notes: list[serialization.Note] = []
        encoded = serialization.encode(_own_copy(output), notes, ())
        for at, kind, detail in notes:
            if kind == serialization.DROPPED:
                raise ConfigError(
                    f"`{serialization.describe(('output', *at))}` of `predict_step` is a {detail}, and saving it "
                    "would mean pickling code. Return tensors, arrays, numbers and strings, in lists, dicts or "
                    "dataclasses."
                )
        self.batches[index] = encoded, notes
        self.bytes += sum(getattr(leaf, "nbytes", 64) for leaf in tree.leaves(encoded))
        if (
            self.bytes >= SHARD_BYTES
            or len(self.batches) >= SHARD_BATCHES
            or time.monotonic() - self.since > SHARD_SECONDS
        ):
            self.flush()

    def flush(self) -> None:
        """Write the open shard."""
        if self.batches:
            shard = self.folder / f"{min(self.batches):010d}.pt"
            files.save_sealed(self.batches, shard)
            _write_json(list(self.batches), shard.with_suffix(".json"))
            self.written += len(self.batches)
        self._begin_shard()


class Predictions(Sequence[Any]):
    """One loader's outputs, a batch at a time and in order, as `predict` would return them."""

    def __init__(self, folder: Path, count: int) -> None:
        shards = _shards(folder)
        if len(shards) != count:
            raise ConfigError(f"{folder} holds {len(shards)} of its {count} batches. Run the same `predict` again.")
        self._places = sorted(shards.items())
        self._checked: set[Path] = set()
        self._open = lru_cache(maxsize=16)(self._load)  # consecutive batches lie in as many shards as there were ranks

    def _load(self, shard: Path) -> Any:
        if shard not in self._checked:
            try:
                files.verify(shard)
            except files.Damaged:
                raise ConfigError(f"{shard} is damaged. Delete it, and run the same `predict` again.") from None
            self._checked.add(shard)
        return torch.load(shard, weights_only=True, mmap=True)

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, position: int) -> Any: ...
    @overload
    def __getitem__(self, position: slice) -> list[Any]: ...
    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self[index] for index in range(len(self))[position]]
        index, shard = self._places[position]
        encoded, notes = self._open(shard)[index]
        return serialization.decode(_own_copy(encoded), notes)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))


def load_predictions(folder: files.FilePath) -> Any:
    """What `predict(..., output_dir=folder)` wrote, read lazily: the batches' outputs, or a list of them per loader."""
    path = Path(folder)
    counts = _read_manifest(path)["batches"]
    if counts is None:
        raise ConfigError(f"{folder} is unfinished. Run the same `predict` again: it goes on where it stopped.")
    loaders = [Predictions(path / f"loader{number}", count) for number, count in enumerate(counts)]
    return loaders[0] if len(loaders) == 1 else loaders

"""Prediction folders: each rank writes its own shards, and a reader puts the batches back in order.

`manifest.json` says what wrote the folder and whether it is finished. `loaderN/NAME.pt` holds some batches' outputs by
index, and `NAME.inputs` the fingerprints of their inputs. `NAME.json` lists the indices; it is written last, and a
shard without it does not count.
"""

import json
import os
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn, overload

import numpy as np
import torch

from instep.folders import atomic, locks
from instep.strategies import tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from . import files, seals, serialization

VERSION = 2
SHARD_BYTES, SHARD_BATCHES, SHARD_SECONDS = 16 << 20, 1024, 30.0

_MANIFEST = "manifest.json"
_WAY_OUT = "Pass overwrite=True to replace its predictions, or use a new `output_dir`."
_OTHER = {"model": "another model's weights", "data": "other data or batches", "precision": "another precision"}
_UNKNOWN = -1

Encoded = tuple[Any, list[serialization.Note]]
"""A batch's output as a shard holds it."""


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_text())
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(f"{folder} is not a folder of predictions: it has no readable {_MANIFEST}.") from None
    if version > VERSION:
        raise ConfigError(f"{folder} has format version {version}, and this instep reads up to {VERSION}. Upgrade it.")
    return manifest


def _manifest_if_any(path: str) -> dict[str, Any]:
    return _read_manifest(Path(path)) if Path(path, _MANIFEST).exists() else {}


def saved_seeds(path: str) -> tuple[int, int] | None:
    """The noise seed and the set-up seed of the job that began the folder `path`. None for a new folder."""
    manifest = _manifest_if_any(path)
    return (manifest["seed"], manifest.get("setup_seed", manifest["seed"])) if manifest else None


def saved_version(path: str) -> int:
    """The format version of the folder `path`. A folder keeps its version until it is overwritten."""
    return int(_manifest_if_any(path).get("version", VERSION))


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other jobs out of the folder `path`, which must be new, empty, or one of predictions."""
    if reason := locks.why_unwritable(path):
        raise ConfigError(f"Nothing can be written in {path} ({reason}). Choose another `output_dir`.")
    if not _manifest_if_any(path) and any(not own.name.startswith(".") for own in Path(path).glob("*")):
        raise ConfigError(
            f"{path} holds other files, which instep never deletes. Give `output_dir` an empty or new folder."
        )
    with ExitStack() as held:
        try:
            held.enter_context(locks.locked(Path(path, ".lock"), patience=2.0))
        except locks.Busy as holder:
            raise ConfigError(
                f"A live job is writing {path}, in {holder}. Wait for it, or use a new `output_dir`."
            ) from None
        yield


class Contents:
    """An index of the batches in the shards of one loader's `folder`. It takes 20 bytes a batch."""

    def __init__(self, folder: Path) -> None:
        lists = [path for path in sorted(folder.glob("*.json")) if path.with_suffix(".pt").exists()]
        self.shards = [path.with_suffix(".pt") for path in lists]
        indices, inputs, firsts = [np.empty(0, np.int64)], [np.empty(0, np.int64)], {}  # type: ignore[var-annotated]
        for path in lists:
            indices.append(np.array(json.loads(path.read_text()), np.int64))
            record = _record_of(path)
            inputs.append(np.array(record.get("inputs", [_UNKNOWN] * len(indices[-1])), np.int64))
            firsts.setdefault(record.get("job"), int(indices[-1][0]))
        self.indices, order = np.unique(np.concatenate(indices), return_index=True)
        self.inputs = np.concatenate(inputs)[order]
        self.homes = np.repeat(np.arange(len(lists), dtype=np.int32), [len(own) for own in indices[1:]])[order]
        self.witnesses = set(firsts.values())
        """The index of one batch from each job that has written here."""

    def __len__(self) -> int:
        return len(self.indices)

    def position(self, index: int) -> int | None:
        """Where the batch `index` stands in the arrays, if it is there."""
        position = int(self.indices.searchsorted(index))
        return position if position < len(self) and self.indices[position] == index else None

    def load(self, home: int) -> dict[int, Encoded]:
        """Verify and load shard number `home`."""
        try:
            files.verify(self.shards[home])
        except seals.Damaged:
            raise ConfigError(f"{self.shards[home]} is damaged. Delete it, and run the same `predict` again.") from None
        return torch.load(self.shards[home], weights_only=True, mmap=True)  # type: ignore[no-any-return]


def _record_of(shard: Path) -> dict[str, Any]:
    """The `.inputs` record of `shard`: its job and its input fingerprints. Empty for version 1, which kept none."""
    path = shard.with_suffix(".inputs")
    return json.loads(path.read_text()) if path.exists() else {}


class Folder:
    """A folder of predictions while it is written. Its constructor, `writer` and `finish` are collectives.

    Args:
        path: New, empty, or written by the same job before.
        manifest: With the `version`, the seeds, and the `identity` of model, precision and data that must match.
        overwrite: Whether to remove the predictions that it holds.
        world: The ranks that write.
    """

    def __init__(self, path: str, manifest: dict[str, Any], overwrite: bool, world: World) -> None:
        self.path, self.world = Path(path), world
        self.manifest: dict[str, Any] = manifest | {"batches": None}
        self.writers: list[ShardWriter] = []
        earlier = self._claim(overwrite) if world.rank == 0 else {}
        self.job = world.broadcast(os.urandom(6).hex())
        """A random id that tells this job's shards from those of earlier jobs."""
        self.doubtful = world.broadcast(earlier.get("settings", manifest["settings"]) != manifest["settings"])
        """Whether the model's arguments have changed, so that every batch must be predicted again to be trusted."""

    def _claim(self, overwrite: bool) -> dict[str, Any]:
        """Check or clear the folder's earlier predictions. Returns their manifest if they are kept."""
        earlier, loaders = _manifest_if_any(str(self.path)), list(self.path.glob("loader[0-9]*/"))
        if earlier and overwrite:  # first, so that no kill can leave old shards under a manifest that fits them
            atomic.write_json(self.path / _MANIFEST, self.manifest | {"identity": {}})
            for folder in loaders:
                shutil.rmtree(folder)
        elif earlier:
            theirs, ours = (dict(own["identity"]) for own in (earlier, self.manifest))
            if differing := [text for key, text in _OTHER.items() if theirs.get(key) != ours[key]]:
                raise ConfigError(f"{self.path} was written with {' and '.join(differing)}. {_WAY_OUT}")
        for marker in self.path.glob(".rejected-*"):
            for shard in (own for folder in loaders for own in list(folder.glob("*.inputs"))):
                if marker.name == f".rejected-{_record_of(shard)['job']}":
                    for suffix in (".json", ".pt", ".inputs"):
                        shard.with_suffix(suffix).unlink(missing_ok=True)
            marker.unlink()
        for folder in loaders:
            atomic.remove_partial_files(folder)
        if overwrite or not earlier:
            atomic.write_json(self.path / _MANIFEST, self.manifest)
        return {} if overwrite else earlier

    def writer(self, loader: int) -> "ShardWriter":
        """This rank's writer for the loader with the index `loader`."""
        folder = self.path / f"loader{loader}"
        done = Contents(folder) if self.world.rank == 0 else None
        if done is not None and (unchecked := int((done.inputs == _UNKNOWN).sum())):
            warnings.warn(
                f"{unchecked} batches in {folder} were written without a record of their inputs, so only a sample of "
                "the data can be checked. If any of it has changed since, pass overwrite=True.",
                stacklevel=1,
            )
        self.writers.append(ShardWriter(folder, self.world.broadcast(done), self.job))  # type: ignore[arg-type]
        return self.writers[-1]

    def refuse(self, cause: str) -> NoReturn:
        """Raise because the folder does not match this job, naming `cause`. The next job removes this one's shards."""
        (self.path / f".rejected-{self.job}").touch()
        raise ConfigError(f"{self.path} was written with {cause}. {_WAY_OUT}")

    def finish(self) -> None:
        """Check the counts of batches, and mark the folder as complete."""
        everyone = self.world.gather_shares(
            [(own.reused, own.written) for own in self.writers], "the end of a prediction"
        )
        counts = []
        for writer, own in zip(self.writers, zip(*everyone, strict=True), strict=True):
            reused, written = map(sum, zip(*own, strict=True))
            if reused < len(writer.done):
                self.refuse(
                    f"{_OTHER['data']}: it holds {len(writer.done)} batches, and the data has {reused + written}"
                )
            counts.append(reused + written)
        if self.world.rank == 0:
            sizes = [own.first_size for own in self.writers]
            atomic.write_json(self.path / _MANIFEST, self.manifest | {"batches": counts, "first_sizes": sizes})
        self.world.barrier()


def _own_copy(node: Any) -> Any:
    """`node` with each tensor copied to the host. Saving a view would save its whole storage."""
    return tree.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), node)


def encode(output: Any) -> Encoded:
    """A batch's `output`, as a shard holds it."""
    notes: list[serialization.Note] = []
    encoded = serialization.encode(_own_copy(output), notes, ())
    for at, kind, detail in notes:
        if kind == serialization.DROPPED:
            raise ConfigError(
                f"`{serialization.describe(('output', *at))}` of `predict_step` is a {detail}, and saving it would "
                "mean pickling code. Return tensors, arrays, numbers and strings, in lists, dicts or dataclasses."
            )
    return encoded, serialization.for_file(notes)


class ShardWriter:
    """Collects one rank's outputs into shards in `folder`, for `job`. `done` is what earlier jobs wrote."""

    def __init__(self, folder: Path, done: Contents, job: str) -> None:
        self.folder, self.done, self.job = folder, done, job
        self.written = self.reused = 0
        self.first_size = 0
        """The number of samples in this rank's first batch."""
        self._begin_shard()

    def _begin_shard(self) -> None:
        self.batches: dict[int, Encoded] = {}
        self.inputs: list[int] = []
        self.bytes, self.since = 0, time.monotonic()

    def had_other_inputs(self, position: int, inputs: int) -> bool:
        """Whether the batch at `position` in `done` has a recorded fingerprint that differs from `inputs`."""
        return self.done.inputs[position] not in (_UNKNOWN, inputs)

    def add(self, index: int, output: Any, inputs: int) -> None:
        """Add the `output` of the batch `index`, whose fingerprint is `inputs`. A full shard is written."""
        self.batches[index] = encode(output)
        self.inputs.append(inputs)
        self.bytes += sum(getattr(leaf, "nbytes", 64) for leaf in tree.leaves(self.batches[index][0]))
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
            shard.with_suffix(".json").unlink(missing_ok=True)  # of a shard that the user has deleted
            seals.save_sealed(self.batches, shard)
            atomic.write_json(shard.with_suffix(".inputs"), {"job": self.job, "inputs": self.inputs})
            atomic.write_json(shard.with_suffix(".json"), list(self.batches))
            self.written += len(self.batches)
        self._begin_shard()


class Predictions(Sequence[Any]):
    """One loader's outputs, a batch at a time and in order, as `predict` would return them."""

    def __init__(self, folder: Path, count: int, first_size: int | None) -> None:
        self.first_size = first_size
        """The number of samples in the first batch. Version 1 did not record it."""
        self._contents = Contents(folder)
        if len(self._contents) != count:
            raise ConfigError(
                f"{folder} holds {len(self._contents)} of its {count} batches. Run the same `predict` again."
            )
        self._open = lru_cache(maxsize=16)(self._contents.load)  # neighbours lie in as many shards as there were ranks

    def __len__(self) -> int:
        return len(self._contents)

    @overload
    def __getitem__(self, position: int) -> Any: ...
    @overload
    def __getitem__(self, position: slice) -> list[Any]: ...
    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self[index] for index in range(len(self))[position]]
        shard = self._open(int(self._contents.homes[position]))
        return _decoded(shard[int(self._contents.indices[position])])

    def __iter__(self) -> Iterator[Any]:
        """Yield the outputs in order, freeing each shard after its last batch so that memory stays flat."""
        shards: dict[int, dict[int, Encoded]] = {}
        for index, home in zip(map(int, self._contents.indices), map(int, self._contents.homes), strict=True):
            if home not in shards:
                shards[home] = self._contents.load(home)
            yield _decoded(shards[home].pop(index))
            if not shards[home]:
                del shards[home]


def _decoded(saved: Encoded) -> Any:
    return serialization.decode(_own_copy(saved[0]), saved[1])


def load_predictions(folder: atomic.FilePath) -> Any:
    """What `predict(..., output_dir=folder)` wrote, read lazily: the batches' outputs, or a list of them per loader."""
    path = Path(folder).expanduser()
    manifest = _read_manifest(path)
    counts = manifest["batches"]
    if counts is None:
        raise ConfigError(f"{folder} is unfinished. Run the same `predict` again: it goes on where it stopped.")
    pairs = enumerate(zip_longest(counts, manifest.get("first_sizes", ())))
    loaders = [Predictions(path.absolute() / f"loader{number}", count, size) for number, (count, size) in pairs]
    return loaders[0] if len(loaders) == 1 else loaders

"""Where a Trainer's checkpoints go, and in which form: sealed files, sharded folders, or a CheckpointIO plugin."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from instep.folders import locations
from instep.folders.atomic import FilePath
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from . import files, seals, sharded
from .background import Saving
from .encoder import Encoder
from .schema import VERSION


class Storage:
    """Writes, reads and removes checkpoints.

    Args:
        plugin: One of Lightning's CheckpointIO plugins, to do that in place of instep.
        saves_objects: Whether Python objects are saved as they are. Otherwise a file holds plain values.
        on_a_cluster: Whether every rank is its own caller. They then share the work of checking a checkpoint's parts.
    """

    def __init__(self, plugin: Any, saves_objects: bool, on_a_cluster: bool = False) -> None:
        self.in_background = self.trainable_only = False
        """How to save now. `RunCheckpoint` sets them for its own saves."""
        self._on_a_cluster = on_a_cluster
        self._checked: set[tuple[str, int]] = set()
        self._saving: Saving | None = None
        self._indexes: dict[str, bytes] = {}
        """The index bytes of each sharded save since the latest `saving`, by path."""
        self.plugin = plugin
        self._encoder = Encoder(saves_objects)

    def any_plugin(self) -> Any:
        """The user's CheckpointIO plugin, or else Lightning's default."""
        return self.plugin or TorchCheckpointIO()

    # Reading.

    def begin_call(self) -> None:
        """Forget which checkpoints were verified. A Trainer call verifies each once, however often it opens it."""
        self._checked = set()

    def verify(self, path: str) -> None:
        """`files.verify` of `path`, unless this call has done so. On a cluster, `verify_together` must follow."""
        if not files.is_checkpoint(path) or (key := (path, files.saved_at(path))) not in self._checked:
            files.verify(path, slice(0) if self._on_a_cluster else slice(None))
            self._checked.add(key)

    def verify_together(self, path: str, world: World) -> None:
        """A collective of `world`: `verify` `path`, with each rank of a cluster reading some of its parts."""
        self.verify(path)
        if self._on_a_cluster and sharded.is_sharded(path):
            problem = None
            try:
                files.verify(path, slice(world.rank, None, world.size))
            except seals.Damaged as error:
                problem = str(error)
            if problem := next(filter(None, world.gather(problem, "the check of a checkpoint")), None):
                raise seals.Damaged(problem)

    def checked(self, path: FilePath) -> str:
        """The absolute `path`. Raises if the checkpoint is missing or damaged, unless a plugin is to read it."""
        if self.plugin is None:
            self.verify(locations.full(path))
        return locations.full(path)

    def read(self, path: FilePath, weights_only: bool | None) -> dict[str, Any]:
        """The checkpoint at `path`, for a run. `weights_only` is that of `torch.load`."""
        if (plugin := self.plugin) is None:
            return files.read(path, weights_only, needs_hyperparameters=False, check=self.verify)
        takes_it = "weights_only" in inspect.signature(plugin.load_checkpoint).parameters
        return files.decoded(plugin.load_checkpoint(path, **{"weights_only": weights_only} if takes_it else {}), path)

    # Writing.

    @contextmanager
    def saving(self, in_background: bool, trainable_only: bool) -> Iterator[None]:
        """A context that sets `in_background` and `trainable_only` for the saves made in it."""
        self.in_background, self.trainable_only = in_background and self.plugin is None, trainable_only
        self._indexes = {}
        try:
            yield
        finally:
            self.in_background = self.trainable_only = False

    def write(
        self, checkpoint: dict[str, Any], path: FilePath, owners: tuple[Any, Any], options: Any, first: bool
    ) -> None:
        """Write `checkpoint` to the file `path`, if this rank is the `first`. Every rank must call it.

        `owners` are the model and the data module, and `options` are for the plugin.
        """
        if self.plugin is None and options is not None:
            raise ConfigError(
                "`storage_options` are for a CheckpointIO plugin, and this Trainer's `plugins` hold none."
            )
        encoded = self._encoder.encode(checkpoint, *owners, {"version": VERSION}) if first else {}
        if self.in_background:
            work = partial(seals.save_sealed, copy.deepcopy(encoded), path)
            self._saving = Saving(str(path), work if first else lambda: None)
        elif first and self.plugin is None:
            seals.save_sealed(encoded, path)
        elif first:
            self.plugin.save_checkpoint(encoded, path, storage_options=options)

    def write_sharded(self, checkpoint: dict[str, Any], path: FilePath, owners: tuple[Any, Any], world: World) -> None:
        """A collective of `world`: write `checkpoint` to the folder `path`. `owners` are as in `write`."""
        save = sharded.Save(checkpoint, locations.full(path), world, copies=self.in_background)
        ours = {"version": sharded.VERSION, sharded.SHARDS: save.shards}
        index = seals.dumps(self._encoder.encode(save.rest, *owners, ours)) if world.rank == 0 else b""
        self._indexes[save.path] = index
        self._saving = saving = Saving(save.path, save.write_part, save.is_committed)
        if world.rank == 0:
            saving.then(partial(save.commit, index, saving.others_have_written))
        if not self.in_background:
            self.wait(world)

    def link(self, source: str, target: str) -> None:
        """Make `target` the same checkpoint as `source`, which rank 0 has just written in the same folder."""
        index = self._indexes.pop(locations.full(source), None)
        files.link(source, target) if index is None else sharded.link(source, target, index)

    def after_save(self, work: Callable[[], object]) -> None:
        """Do `work` once the latest save is whole: now, or else in the background."""
        work() if self._saving is None else self._saving.then(work)

    def wait(self, world: World) -> None:
        """A collective of `world`: wait for a save in the background, and raise if it has failed."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.finish(world)

    def remove(self, path: FilePath) -> None:
        """Delete the checkpoint at `path`, if there is one."""
        if self.plugin is not None:
            return self.plugin.remove_checkpoint(path)  # type: ignore[no-any-return]
        if locations.is_remote(path):  # first, so that what a kill leaves is no checkpoint
            locations.remove(f"{path}/{sharded.INDEX}")
        return locations.remove(path)

    def finish(self) -> None:
        """At the end of a call, even one that has failed: wait for any saves in the background."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait_alone()
        if self.plugin is not None:
            self.plugin.teardown()

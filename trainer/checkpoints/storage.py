"""Where a Trainer's checkpoints go, and in which form: to sealed files, or through a CheckpointIO plugin."""

import inspect
import warnings
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from instep.core import lightning_compat
from instep.folders import atomic
from instep.folders.atomic import FilePath
from instep.strategies import tree
from instep.strategies.errors import ConfigError

from . import files, objects, schema, serialization
from .schema import KEY, VERSION

_READ_BY_THE_TRAINER = {own.path[0] for own in schema.ENTRIES.values()} - {"state_dict"}


def is_remote(path: FilePath) -> bool:
    """Whether `path` is a URL for fsspec, such as one of S3's."""
    return "://" in str(path)


class Storage:
    """Writes, reads and removes checkpoints.

    Args:
        plugin: One of Lightning's CheckpointIO plugins, to do that in place of instep. URLs get Lightning's default.
        saves_objects: Whether Python objects are saved as they are. Otherwise a file holds plain values.
    """

    def __init__(self, plugin: Any, saves_objects: bool) -> None:
        self.plugin = plugin
        self._saves_objects = saves_objects
        self._named: set[str] = set()

    def any_plugin(self) -> Any:
        """The user's, or else Lightning's default."""
        return self.plugin or TorchCheckpointIO()

    def plugin_for(self, path: FilePath) -> Any:
        """The plugin that serves `path`. None if instep does."""
        return self.any_plugin() if is_remote(path) else self.plugin

    def checked(self, path: FilePath) -> str:
        """`path` in full. Raises unless it is a whole file, where that can be told without a plugin."""
        if self.plugin_for(path) is not None:
            return str(path) if is_remote(path) else atomic.absolute(path)
        files.verify(path := atomic.absolute(path))
        return path

    def write(self, checkpoint: dict[str, Any], path: FilePath, model: Any, datamodule: Any, options: Any) -> None:
        """Write the `checkpoint` of `model` and `datamodule` to `path`, with the plugin's storage `options`."""
        plugin = self.plugin_for(path)
        if plugin is None and options is not None:
            raise ConfigError(
                "`storage_options` are for a CheckpointIO plugin, and this Trainer's `plugins` hold none."
            )
        notes: list[serialization.Note] = []
        if self._saves_objects:
            encoded = self._as_it_is(checkpoint) | {KEY: serialization.encode(checkpoint.get(KEY, {}), notes, (KEY,))}
        else:
            encoded = serialization.encode(checkpoint, notes)
        self._name_losses(notes, model, datamodule)
        encoded[KEY] = {**encoded.get(KEY, {}), "version": VERSION, "types": serialization.for_file(notes)}
        if plugin is None:
            files.save_sealed(encoded, path)
        else:
            plugin.save_checkpoint(encoded, path, storage_options=options)

    def read(self, path: FilePath, weights_only: bool | None) -> dict[str, Any]:
        """The checkpoint at `path`, for a run. `weights_only` is that of `torch.load`."""
        if (plugin := self.plugin_for(path)) is None:
            return files.read(path, weights_only, needs_hyperparameters=False)
        takes_it = "weights_only" in inspect.signature(plugin.load_checkpoint).parameters
        return files.decoded(plugin.load_checkpoint(path, **{"weights_only": weights_only} if takes_it else {}), path)

    def remove(self, path: FilePath) -> None:
        """Delete the checkpoint at `path`, if there is one."""
        self.any_plugin().remove_checkpoint(path)

    def finish(self) -> None:
        """Wait for any saves that the plugin makes in the background."""
        if self.plugin is not None:
            self.plugin.teardown()

    def _as_it_is(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """With its weights on the host, and without the hyperparameters that cannot be pickled."""
        kept = dict(checkpoint)
        for key in kept.keys() & {"state_dict", "optimizer_states"}:
            kept[key] = tree.to_device(kept[key], torch.device("cpu"))
        for key in [key for key in objects.HYPERPARAMETERS if isinstance(kept.get(key), dict)]:
            lost = [name for name, value in kept[key].items() if not objects.can_be_saved(value)]
            kept[key] = {name: value for name, value in kept[key].items() if name not in lost}
            for name in lost:
                self._name(f"{key}.{name}", f"cannot be pickled, so it is left out of checkpoints. {_pass_again(name)}")
        return kept

    def _name_losses(self, notes: list[serialization.Note], model: Any, datamodule: Any) -> None:
        for at, kind, detail in notes:
            what, is_argument = detail.rpartition(":")[2] or kind, at[0] in objects.HYPERPARAMETERS
            what = kind if kind in ("deque", "set") else what
            fix = _pass_again(at[1]) if is_argument and len(at) > 1 else "Save it as tensors, numbers, lists and dicts."
            if kind == serialization.DROPPED:
                problem = f"({what}) is left out of checkpoints, because loading it would run code. {fix}"
            elif _loses_type(at, kind, model, datamodule):
                problem = f"({what}) is saved as plain values, and `load_from_checkpoint` gives it back as those. {fix}"
            else:
                continue
            self._name(serialization.describe(at), problem + " instep.lightning.Trainer saves objects as they are.")

    def _name(self, place: str, problem: str) -> None:
        if place not in self._named:
            self._named.add(place)
            warnings.warn(f"`{place}` {problem}", stacklevel=1)


def _pass_again(name: object) -> str:
    return f"Pass it again: `load_from_checkpoint(path, {name}=...)`."


def _loses_type(at: serialization.Location, kind: str, model: Any, datamodule: Any) -> bool:
    """A Trainer turns values back by their notes. Lightning's `load_from_checkpoint` knows nothing of those."""
    if at[0] in _READ_BY_THE_TRAINER:
        return False
    if at[0] == "hyper_parameters" and kind != serialization.PLAINED:
        return lightning_compat.override(model, "load_from_checkpoint") is None
    return at[0] != type(datamodule).__qualname__ or kind == serialization.PLAINED

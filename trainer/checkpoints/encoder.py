"""Turns a checkpoint into what its file holds, and warns of each value that will not come back as it was."""

import warnings
from typing import Any

from torch import Tensor

from instep.core import lightning_compat
from instep.strategies import gathering, tree

from . import objects, schema, serialization
from .schema import KEY

_READ_BY_THE_TRAINER = {own.path[0] for own in schema.ENTRIES.values()} - {"state_dict"}


class Encoder:
    """Prepares checkpoints for writing. Unless it `saves_objects` as they are, a file holds only plain values."""

    def __init__(self, saves_objects: bool) -> None:
        self._saves_objects = saves_objects
        self._warned: set[str] = set()

    def encode(self, checkpoint: dict[str, Any], model: Any, datamodule: Any, ours: dict[str, Any]) -> dict[str, Any]:
        """The `checkpoint` of `model` and `datamodule`, ready to write, with `ours` added under instep's own key."""
        notes: list[serialization.Note] = []
        checkpoint = _on_host(checkpoint)
        if self._saves_objects:
            encoded = self._as_it_is(checkpoint) | {KEY: serialization.encode(checkpoint.get(KEY, {}), notes, (KEY,))}
        else:
            encoded = serialization.encode(checkpoint, notes)
        self._warn_of_losses(notes, model, datamodule)
        encoded[KEY] = {**encoded.get(KEY, {}), **ours, "types": serialization.for_file(notes)}
        return encoded

    def _as_it_is(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """`checkpoint` with its objects kept, except for the hyperparameters that cannot be pickled."""
        kept = dict(checkpoint)
        for key in [key for key in objects.HYPERPARAMETERS if isinstance(kept.get(key), dict)]:
            lost = [name for name, value in kept[key].items() if not objects.can_be_saved(value)]
            kept[key] = {name: value for name, value in kept[key].items() if name not in lost}
            for name in lost:
                self._warn_once(
                    f"{key}.{name}", f"cannot be pickled, so it is left out of checkpoints. {_pass_again(name)}"
                )
        return kept

    def _warn_of_losses(self, notes: list[serialization.Note], model: Any, datamodule: Any) -> None:
        for at, kind, detail in notes:
            what, is_argument = detail.rpartition(":")[2] or kind, at[0] in objects.HYPERPARAMETERS
            what = kind if kind in ("deque", "set", "defaultdict") else what
            fix = _pass_again(at[1]) if is_argument and len(at) > 1 else "Save it as tensors, numbers, lists and dicts."
            if kind == serialization.DROPPED:
                problem = f"({what}) is left out of checkpoints, because loading it would run code. {fix}"
            elif kind == serialization.PLAINED and at[0] in _READ_BY_THE_TRAINER:
                problem = f"({what}) is saved as plain values, and a resume gives it back as those. {fix}"
            elif _loses_type(at, kind, model, datamodule):
                problem = f"({what}) is saved as plain values, and `load_from_checkpoint` gives it back as those. {fix}"
            else:
                continue
            self._warn_once(
                serialization.describe(at), problem + " instep.lightning.Trainer saves objects as they are."
            )

    def _warn_once(self, place: str, problem: str) -> None:
        if place not in self._warned:
            self._warned.add(place)
            warnings.warn(f"`{place}` {problem}", stacklevel=1)


def _on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`checkpoint` with its weights and optimiser state moved to the host. A tied weight stays one tensor."""
    moved: dict[object, Tensor] = {}

    def move(at: tree.Place, value: Any) -> Any:
        if at[0] not in schema.LARGE or not isinstance(value, Tensor):
            return value
        if value.device.type not in ("cpu", "meta") and gathering.identity(value) not in moved:
            moved[gathering.identity(value)] = value.cpu()
        return moved.get(gathering.identity(value), value) if moved else value

    return tree.replaced(checkpoint, move)


def _pass_again(name: object) -> str:
    return f"Pass it again: `load_from_checkpoint(path, {name}=...)`."


def _loses_type(at: serialization.Location, kind: str, model: Any, datamodule: Any) -> bool:
    """Whether the value `at` this path stays plain under Lightning's `load_from_checkpoint`, which ignores notes."""
    if at[0] in _READ_BY_THE_TRAINER or kind == serialization.NARROW:
        return False
    if at[0] == "hyper_parameters" and kind != serialization.PLAINED:
        return lightning_compat.override(model, "load_from_checkpoint") is None
    return at[0] != type(datamodule).__qualname__ or kind == serialization.PLAINED

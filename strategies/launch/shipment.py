"""Packs a job for the ranks, with the state of the modules that it uses and a list of its objects, and unpacks it."""

import logging
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from instep.strategies import mapped
from instep.strategies.object_graph import ATOMS, ObjectGraph
from instep.strategies.own_code import is_own_module

from .imported import carry
from .imported.follower import Follower
from .job import Belongings
from .tracker import can_change
from .transport import Packer, Payload, Unpacker, explain
from .way_back import Sender

_FOLLOWED_ITEMS = 1000
"""The items of a longer container are compared all together, and come back as new objects if any has changed."""
_OF_THE_PROCESS = (logging.Logger, threading.Thread)


class Shipment:
    """In the caller: packs `job`, which holds `belongings`, with its large data in the file `bulk`, or near `folder`.

    Each variable of a module is pickled by itself. Most are as a fresh import has them, and one that cannot make the
    trip must not stop the run.
    """

    def __init__(self, job: Any, belongings: Belongings, bulk: int, folder: str) -> None:
        self.belongings = belongings
        apart = {id(own): own for own in belongings.apart}
        self.graph = graph = ObjectGraph(
            belongings.roots,
            stop=lambda own: id(own) in apart or issubclass(type(own), belongings.foreign + _OF_THE_PROCESS),
            code=True,
            longest=_FOLLOWED_ITEMS,
        )
        modules = [own for own in graph.objects if type(own) is ModuleType and is_own_module(own.__name__)]
        modules = [own for own in modules if own.__name__ != "__main__"]
        self.objects: list[Any] = []
        """The objects that the ranks may refer to by index. `unpack` builds the same list there."""
        self._candidates = [*filter(can_change, graph.objects), *apart.values()]
        self._places = {id(own): place for place, own in enumerate(self._candidates)}
        surveys, packer = carry.Surveys(modules, graph), Packer(bulk)
        packer.watched = self._places
        self._on_disk = packer.copies = _on_disk(belongings.weights, folder)
        packer.dump(([own.__name__ for own in modules], surveys.data, surveys.mentioned))
        try:
            packer.dump((job, [own.placeholder() for own in surveys.variables]))
        except Exception as error:
            raise explain(job, error) from None
        packer.dump(self._new_objects(packer))
        packer.shared |= {id(own): index for index, own in enumerate(self.objects)}
        parcels = [self._parcel(own.value, packer) for own in surveys.variables]
        self.objects += modules
        self.classes, self.local_classes = list(packer.classes), packer.local_classes
        roots = [graph.root_of(own) if own in graph else None for own in self.objects]
        bulk_places = [place for place, own in enumerate(self.objects) if id(own) in graph.unopened]
        self.payload = packer.pack(
            (parcels, roots, bulk_places, belongings.data, [packer.shared[id(own)] for own in self.local_classes])
        )

    def _new_objects(self, packer: Packer) -> list[Any]:
        """Add to `objects` those that `packer` has just pickled, if their identity matters."""
        found = [self._candidates[place] for place in sorted(map(self._places.__getitem__, packer.packed))]
        by_value = [
            own for own in (*packer.local_classes, *packer.globals_ref.values()) if id(own) not in packer.shared
        ]
        new = {id(own): own for own in (*found, *by_value)}
        self.objects += new.values()
        return list(new.values())

    def _parcel(self, value: Any, main: Packer) -> tuple[Payload | None, int]:
        """The pickle of a variable's `value`, if it needs and has one, and the count of new objects in it."""
        if type(value) in ATOMS:
            return None, 0
        packer, known, classes = main.branch(), len(self.objects), len(main.classes)
        try:
            packer.dump(value)
        except Exception:
            del main.classes[classes:]
            return None, 0
        payload = packer.pack(self._new_objects(packer))
        main.shared |= {id(own): index for index, own in enumerate(self.objects[known:], known)}
        return payload, len(self.objects) - known


def _on_disk(weights: Sequence[Tensor], folder: str) -> dict[tuple[int, int], Tensor]:
    """Copies of large `weights`, by the address and size of the originals."""
    weights = [own for own in weights if mapped.can_move(own) and own.is_cpu and not own.is_shared()]
    weights = [own for own in weights if own.nbytes == own.untyped_storage().nbytes()]
    copies = [] if mapped.is_small(weights) else mapped.on_disk(weights, folder)
    return {(own.data_ptr(), own.nbytes): copy for own, copy in zip(weights, copies, strict=False)}


def unpack(source: Unpacker) -> tuple[Any, list[type], Sender]:
    """In a rank: the job in `source`, the classes that came by value, and what will send the job's changes back."""
    names, surveys, mentioned = source.load()
    modules = carry.import_all(names)
    job, variables = source.load()  # before any patch, so that names lead to what they led to at first
    source.shared = objects = source.load()
    parcels, roots, bulk_places, data, class_places = source.load()
    for variable, (payload, count) in zip(variables, parcels, strict=True):
        if payload is not None:
            try:
                parcel = Unpacker(payload, source.bulk, objects, source.devices, source)
                variable.value, new = parcel.load(), parcel.load()
            except Exception:
                new = [None] * count
            objects += new
    carry.install(variables)
    carry.show_in_main([own for own in objects if type(own) is dict and str(own.get("__name__")) == "__main__"])
    Follower(surveys, mentioned, [own for own in variables if own.module in names])
    return (
        job,
        [objects[place] for place in class_places],
        Sender([*objects, *modules], roots, bulk_places, data, source),
    )

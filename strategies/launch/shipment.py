"""A job on its way to the ranks, with the state of the modules that it runs, and a list of the objects in it."""

import logging
import threading
from types import ModuleType
from typing import Any

from instep.strategies.object_graph import ObjectGraph
from instep.strategies.own_code import is_own_module

from .imported import carry
from .job import Belongings
from .tracker import can_change
from .transport import Packer, Unpacker, explain
from .way_back import Sender


class Shipment:
    """In the caller: packs `job`, which holds `belongings`, with its large data in the file `bulk`."""

    def __init__(self, job: Any, belongings: Belongings, bulk: int) -> None:
        self.belongings = belongings
        apart = {id(own) for own in belongings.apart}
        self.graph = graph = ObjectGraph(
            belongings.roots,
            stop=lambda own: id(own) in apart or issubclass(type(own), belongings.foreign + _OF_THE_PROCESS),
            code=True,
        )
        modules = [own for own in graph.objects if type(own) is ModuleType and is_own_module(own.__name__)]
        modules = [own for own in modules if own.__name__ != "__main__"]
        surveys, packer = carry.Surveys(modules), Packer(bulk)
        packer.dump(([own.__name__ for own in modules], surveys.data, surveys.mentioned))
        try:
            packer.dump((job, surveys.variables))
        except Exception as error:
            raise explain(job, error) from None
        self.classes, self.local_classes = list(packer.classes), packer.local_classes
        packed = packer.packed_ids()
        followed = [own for own in graph.objects if id(own) in packed and can_change(own)]
        others = [own for own in [*belongings.apart, *self.local_classes] if id(own) in packed]
        self.objects = [*followed, *modules, *others]
        """What the ranks may refer to. `unpack` makes the same list there."""
        roots = [graph.root_of(own) for own in [*followed, *modules]]
        self.payload = packer.pack((followed, others, roots, belongings.data, self.local_classes))


_OF_THE_PROCESS = (logging.Logger, threading.Thread)


def unpack(source: Unpacker) -> tuple[Any, list[type], Sender]:
    """In a rank: the job in `source`, the classes that came by value, and what will send the job's changes back."""
    names, surveys, mentioned = source.load()
    modules = carry.import_all(names)
    job, variables = source.load()  # before any patch, so that names lead to what they led to at first
    followed, others, roots, data, classes = source.load()
    carry.install(variables)
    carry.Follower(surveys, mentioned, [own for own in variables if own.module in names])
    return job, classes, Sender([*followed, *modules, *others], roots, data, source)

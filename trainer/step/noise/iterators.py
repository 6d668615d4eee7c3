"""A step may take items from an iterator of its own, such as a second loader's. A probe must not use them up."""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instep.step.snapshot import can_be_restored
from instep.strategies.changes import Change
from instep.strategies.object_graph import ObjectGraph, Step, attributes_of, items_of


class Ahead:
    """Stands in for `iterator`, and first gives the items that have been read from it `ahead`."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.ahead: deque[Any] = deque()
        self.seen: int | None = None
        """During a probe, how many items of `ahead` it has been given. They stay there for the real pass."""

    def __iter__(self) -> "Ahead":
        return self

    def __next__(self) -> Any:
        if self.seen is None:
            return self.ahead.popleft() if self.ahead else next(self.iterator)
        if self.seen == len(self.ahead):
            self.ahead.append(next(self.iterator))
        self.seen += 1
        return self.ahead[self.seen - 1]


class Iterators:
    """Puts an `Ahead` in the place of each iterator during a probe, and leaves it there until it has caught up."""

    def __init__(self) -> None:
        self._placed: list[tuple[Any, Step, Ahead]] = []

    @contextmanager
    def kept(self, graph: ObjectGraph) -> Iterator[None]:
        """The context of a probe of the model whose objects are in `graph`."""
        proxies = {id(own.iterator): own for *_, own in self._placed}
        for holder in filter(can_be_restored, graph.objects):
            for step, value in _parts(holder).items():
                if hasattr(type(value), "__next__") and not isinstance(value, io.IOBase | Ahead):
                    self._placed.append((holder, step, proxies.setdefault(id(value), Ahead(value))))
                    Change(holder, {step: proxies[id(value)]}).apply()
        for own in proxies.values():
            own.seen = 0
        try:
            yield
        finally:
            for own in proxies.values():
                own.seen = None
            self.put_back()

    def put_back(self) -> None:
        """Put each original iterator back, once its `Ahead` has no items left."""
        for holder, step, own in self._placed:
            if not own.ahead and _parts(holder).get(step) is own:
                Change(holder, {step: own.iterator}).apply()
        self._placed = [each for each in self._placed if each[2].ahead]


def _parts(holder: Any) -> dict[Step, Any]:
    items = items_of(holder)
    entries = {(key,): value for key, value in items.items()} if isinstance(items, dict) else {}
    entries |= {(index,): value for index, value in enumerate(items or ())} if type(holder) is list else {}
    return {**attributes_of(holder), **entries}  # type: ignore[dict-item]

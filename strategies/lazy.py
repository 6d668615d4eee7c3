"""Exports that load on first use, so that `instep --help` and the watchdog never import torch."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_MANY_OBJECTS = 100_000
_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, for work that makes many objects and little garbage, such as importing torch."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _skip_young_collections() -> None:
    """Move the objects of a large import to the collector's oldest generation. It would walk them twice on the way."""
    if gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # or it would thaw the user's
        gc.freeze()
        gc.unfreeze()


def lazy_exports(
    package: str, homes: Mapping[str, str], before: Callable[[str], None] | None = None
) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that imports a name from its module in `homes` on first use.

    If that module lacks the name, the module itself is the value. `before` is called with the name first.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if before is not None:
            before(name)
        with collector_paused():
            home = importlib.import_module(homes[name], package)
            _skip_young_collections()
        value = getattr(home, name, home)
        setattr(sys.modules[package], name, value)
        return value

    return load

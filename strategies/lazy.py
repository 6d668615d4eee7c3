"""Exports that load on first use, so that `instep --help` and the watchdog never import torch."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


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
        value = getattr(home, name, home)
        setattr(sys.modules[package], name, value)
        return value

    return load

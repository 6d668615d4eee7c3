"""Exports that load on first use, so that `instep --help` and the watchdog never import torch."""

import gc
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(
    package: str, homes: Mapping[str, str], before: Callable[[str], None] | None = None
) -> Callable[[str], Any]:
    """A module `__getattr__` that finds each name in its home, or is that submodule itself."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if before is not None:
            before(name)
        collecting = gc.isenabled()
        gc.disable()  # importing torch and Lightning makes many objects and little garbage
        try:
            home = importlib.import_module(homes[name], package)
        finally:
            if collecting:
                gc.enable()
        value = getattr(home, name, home)
        setattr(sys.modules[package], name, value)
        return value

    return load

"""Where in the code a draw is made. Two draws have one site only if a loop comes back to it."""

import sys
from collections.abc import Hashable
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

from instep.strategies import tracing_compat
from instep.strategies.bundle import Bundle
from instep.strategies.own_code import is_own_module

Line = tuple[str, int, str]
"""A file, a line and a function."""

_STEP = Bundle.forward.__code__


class Site(NamedTuple):
    """The calls that lead from the step to a draw."""

    lines: tuple[Hashable, ...]
    modules: tuple[Hashable, ...]
    """The module instances among them. They tell apart the layers of a stack, which share their lines."""
    shown: Line | None
    """The line to name in a message: the innermost in the user's code, or else in a library."""
    compiled: bool = False

    def inside(self, outer: "Site") -> "Site":
        """This site of compiled code, which runs at `outer`."""
        return Site(self.lines + outer.lines, self.modules + outer.modules, self.shown or outer.shown, True)


def at(shown: Line | None) -> str:
    """A site's `shown` line, as words for a message."""
    return "in the step" if shown is None else "at {}:{} in {}".format(*shown)


@cache
def _counts(module: object) -> bool:
    """Whether `module` is part of a site. Code that calls, wraps or compiles a model is not: it differs by strategy."""
    if not isinstance(module, str) or module.startswith("instep."):
        return str(module).startswith("instep.examples")
    is_layer = module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module"
    return is_layer or not module.startswith(("torch.", "contextlib"))


def running() -> Site:
    """The site of the running draw, read from the call stack."""
    lines, modules, own, library = [], [], None, None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not _STEP:
        if code is tracing_compat.MODULE_CALL:
            module = frame.f_locals["self"]
            modules += [] if isinstance(module, torch.fx.GraphModule) else [id(module)]
        elif _counts(name := frame.f_globals.get("__name__")):
            lines.append((code.co_filename, frame.f_lineno))
            if own is None and is_own_module(name):
                own = code.co_filename, frame.f_lineno, code.co_name
            elif library is None and not name.startswith("torch."):  # type: ignore[union-attr]
                library = code.co_filename, frame.f_lineno, code.co_name
        frame = frame.f_back
    return Site(tuple(lines), tuple(modules), own or library)


def traced() -> tuple[object, Site]:
    """While `torch.compile` traces a draw: what stands for its graph, and its site within that."""
    graph, frames, modules = tracing_compat.traced_frames()
    counted = [own for own in frames if _counts(own[0])]
    shown = [own for own in counted if is_own_module(own[0])] or [own for own in counted if "torch." not in own[0]]
    return graph, Site(tuple(own[1:3] for own in counted), tuple(modules), shown[0][1:] if shown else None)

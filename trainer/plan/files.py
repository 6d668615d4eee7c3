"""Keeps a step or hook that saves something from putting fake values in the place of the user's files."""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .fake_compat import replaced, saving_replaced

_REMOVERS = [(os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")]
_MOVERS = [(os, "rename"), (os, "replace"), (shutil, "move"), (shutil, "copy"), (shutil, "copy2")]
_LINKERS = [(os, "link"), (os, "symlink")]


@contextmanager
def left_alone(paths: dict[str, None]) -> Iterator[None]:
    """In this context, what Python or `torch.save` would write or remove is only added to `paths`.

    The caches of downloads are exempt.
    """
    homes = [Path.home() / ".cache", torch.hub.get_dir(), os.getenv("XDG_CACHE_HOME"), os.getenv("HF_HOME")]
    caches, real_open = [os.path.abspath(str(own)) for own in homes if own], io.open

    def is_kept(path: Any) -> bool:
        if not isinstance(path, str | os.PathLike) or any(map(Path(path).absolute().is_relative_to, caches)):
            return False
        paths[str(path)] = None
        return True

    def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if {*mode} & {*"wax+"} and "opener" not in kwargs and is_kept(file):
            file, mode = os.path.join(scratch, "written"), "w" + mode.translate(dict.fromkeys(map(ord, "rwax")))
        return real_open(file, mode, *args, **kwargs)

    def changed(function: Any, target: int, *args: Any, **kwargs: Any) -> Any:
        path = [*args, *kwargs.values()][target]
        return path if kwargs.get("dir_fd") is None and is_kept(path) else function(*args, **kwargs)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for owner in (builtins, io):
            stack.enter_context(replaced(owner, "open", opened))
        for target, functions in enumerate([_REMOVERS, _MOVERS + _LINKERS]):
            for owner, name in functions:
                stack.enter_context(replaced(owner, name, partial(changed, getattr(owner, name), target)))
        stack.enter_context(saving_replaced(lambda file: nullcontext(is_kept(file))))
        yield

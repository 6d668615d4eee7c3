"""A rank's warnings and log records, shown in the caller's process, where the user's filters and handlers are."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from instep.strategies import system

_Destination = tuple[str, str, str | None]
"""The name of a logger, the class of one of its handlers, and that handler's file."""


class RankWarning(NamedTuple):
    """A warning that a rank has raised. Its class travels by name, since the caller may never have imported it."""

    text: str
    classes: tuple[tuple[str, str], ...]
    """The module and name of its class, and then those of each base."""
    file: str
    line: int

    @classmethod
    def of(cls, message: object, category: type[Warning], file: str, line: int) -> "RankWarning":
        """Build one from the `message`, `category`, `file` and `line` that `warnings.showwarning` gets."""
        bases = [kind for kind in category.__mro__ if issubclass(kind, Warning)]
        return cls(str(message), tuple((kind.__module__, kind.__qualname__) for kind in bases), file, line)

    def warn(self, rank: int) -> None:
        """Raise the warning of `rank` again in this process, so that filters by class and by module apply."""
        modules = list(sys.modules.items())
        names = (name for name, own in modules if getattr(own, "__dict__", {}).get("__file__") == self.file)
        module = next(names, self.file.removesuffix(".py"))
        try:
            warnings.warn_explicit(self._instance(), None, self.file, self.line, module)
        except Warning as error:  # an "error" filter
            error.add_note(f"Raised in rank {rank}, at {self.file}:{self.line}.")
            raise

    def _instance(self) -> Warning:
        """An instance of the nearest class that this process has, and that can be made from the text alone."""
        for module, name in self.classes:
            with suppress(Exception):
                warning: Warning = reduce(getattr, name.split("."), sys.modules[module])(self.text)  # type: ignore[operator]
                if str(warning) == self.text:
                    return warning
        return Warning(self.text)


class RankRecord(NamedTuple):
    """A log record from a rank."""

    record: logging.LogRecord
    written: frozenset[_Destination]
    """The handlers that wrote it in the rank. A module that adds a handler on import does so in both processes."""

    @classmethod
    def of(cls, record: logging.LogRecord) -> "RankRecord":
        """Wrap a `record` that has passed through this process's handlers."""
        handlers = _handlers_of(logging.getLogger(record.name))
        return cls(record, frozenset(place for place, own in handlers if isinstance(own, logging.StreamHandler)))

    def log(self) -> None:
        """Pass the record to this process's handlers, except those whose counterparts in the rank wrote it."""
        logger = logging.getLogger(self.record.name)
        done = [handler for place, handler in _handlers_of(logger) if place in self.written]

        def is_another(record: logging.LogRecord) -> bool:
            return record is not self.record

        for handler in done:
            handler.addFilter(is_another)
        if logger.hasHandlers() or not self.written:  # or logging's last resort would show it again
            logger.handle(self.record)
        for handler in done:
            handler.removeFilter(is_another)


def all_loggers() -> list[logging.Logger]:
    """The root logger, and every other that this process has made."""
    return [logging.root, *(own for own in logging.root.manager.loggerDict.values() if isinstance(own, logging.Logger))]


def share_log_files() -> set[str]:
    """In the caller: the paths of its open log files. From now on it appends to them, as the ranks will."""
    paths = set()
    for handler in [handler for own in all_loggers() for handler in own.handlers]:
        if isinstance(handler, logging.FileHandler) and handler.stream and not handler.stream.closed:
            system.always_append(handler.stream.fileno())
            paths.add(handler.baseFilename)
    return paths


def append_to_log_files(paths: set[str]) -> None:
    """In a rank: a module that is imported again must not empty the caller's log files at `paths`, by mode "w"."""
    create = logging.FileHandler.__init__

    def appending(self: Any, filename: Any, mode: str = "a", *args: Any, **kwargs: Any) -> None:
        create(self, filename, "a" if os.path.abspath(filename) in paths else mode, *args, **kwargs)

    if paths:
        logging.FileHandler.__init__ = appending  # type: ignore[method-assign]


def _handlers_of(logger: logging.Logger | None) -> Iterator[tuple[_Destination, logging.Handler]]:
    while logger is not None:
        for handler in logger.handlers:
            yield (logger.name, type(handler).__name__, getattr(handler, "baseFilename", None)), handler
        logger = logger.parent if logger.propagate else None

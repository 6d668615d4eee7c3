"""Files that are written whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

FilePath = str | os.PathLike[str]


def absolute(path: FilePath) -> str:
    """`path` as a user means it: with `~` for their home, and from the working folder."""
    return os.path.abspath(os.path.expanduser(path))


@contextmanager
def writing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the context ends. After a kill or a full disk, `path` is as it was before."""
    path = Path(path).expanduser()
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")  # others may write `path` too
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps the error of a write
        if isinstance(cause, OSError) and not isinstance(error, ValueError):
            raise OSError(cause.errno, f"Could not write {path}: {cause.strerror}. Earlier files are whole.") from None
        raise
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: FilePath, text: str) -> None:
    """Write `text` to `path`."""
    with writing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: FilePath, content: Any, indent: int | None = None) -> None:
    """Write `content` to `path`, with `indent` as in `json.dumps`."""
    write_text(path, json.dumps(content, indent=indent) + "\n" * bool(indent))


def remove_partial_files(folder: FilePath) -> None:
    """Remove what killed writers have left in `folder`. Only the holder of its lock may."""
    for path in Path(folder).glob(".*.partial"):
        path.unlink(missing_ok=True)

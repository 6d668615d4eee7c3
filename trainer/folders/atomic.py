"""Files that are written whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

FilePath = str | os.PathLike[str]


def absolute(path: FilePath) -> str:
    """The absolute form of `path`, with `~` expanded."""
    return os.path.abspath(os.path.expanduser(path))


@contextmanager
def writing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the context ends. After a kill or a full disk, `path` is as it was before."""
    path = Path(path).expanduser()
    partial = Path(partial_path(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace(partial, path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps the error of a write
        if isinstance(cause, OSError) and not isinstance(error, ValueError):
            raise OSError(cause.errno, f"Could not write {path}: {cause.strerror}. Earlier files are whole.") from None
        raise


def partial_path(path: FilePath, token: str | None = None) -> str:
    """The temporary path for a file that will replace `path`. `token`, random by default, keeps writers apart."""
    return str(Path(path).with_name(f".{Path(path).name[:100]}.{token or os.urandom(4).hex()}.partial"))


def replace(new: FilePath, path: FilePath) -> None:
    """Move the file or folder `new` to `path`. It is atomic, unless a folder replaces something or is replaced."""
    was_folder = str(path).endswith(".ckpt") and os.path.isdir(path) and not os.path.islink(path)
    aside = partial_path(path) if was_folder or (os.path.isdir(new) and os.path.lexists(path)) else None
    if aside is not None:
        os.replace(path, aside)
    os.replace(new, path)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(Path(path).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    if aside is not None:
        remove(aside)


def remove(path: FilePath) -> None:
    """Delete the file or folder `path`, if any. A folder is renamed first, so a kill leaves no half of it at `path`."""
    if os.path.isdir(path) and not os.path.islink(path):
        os.replace(path, aside := partial_path(path))
        shutil.rmtree(aside, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def link(source: FilePath, path: FilePath) -> None:
    """Make `path` a second name of the file `source`. OSError where the file system has no hard links."""
    os.link(source, partial := partial_path(path))
    replace(partial, path)
    Path(partial).unlink(missing_ok=True)  # it stays if `path` was that file already


def write_text(path: FilePath, text: str) -> None:
    """Write `text` to `path`."""
    with writing(path) as file:
        file.write(text.encode())


def write_json(path: FilePath, content: Any, indent: int | None = None) -> None:
    """Write `content` to `path`, with `indent` as in `json.dumps`."""
    write_text(path, json.dumps(content, indent=indent) + "\n" * bool(indent))


def remove_partial_files(folder: FilePath) -> None:
    """Remove the partial files of killed writers from `folder`. The caller must hold the folder's lock."""
    for path in Path(folder).glob(".*.partial"):
        remove(path)

"""Files by their path, or by a URL that fsspec knows, such as one of S3's."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any

from instep.strategies import system
from instep.strategies.errors import ConfigError

from . import atomic
from .atomic import FilePath


def is_remote(path: FilePath) -> bool:
    """Whether `path` is a URL."""
    return "://" in str(path)


def full(path: FilePath) -> str:
    """The absolute form of the local `path`, or the URL without a trailing slash."""
    return str(path).rstrip("/") if is_remote(path) else atomic.absolute(path)


def _remote(url: FilePath) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path in it. Its cache is cleared, since other processes write there."""
    import fsspec

    try:
        files, path = fsspec.core.url_to_fs(str(url))
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url} cannot be opened: {error}") from None
    files.invalidate_cache()
    return files, path


def is_file(path: FilePath) -> bool:
    """Whether there is a file at `path`."""
    if not is_remote(path):
        return os.path.isfile(path)
    files, own = _remote(path)
    return bool(files.isfile(own))


def exists(path: FilePath) -> bool:
    """Whether there is a file or a folder at `path`."""
    return is_file(path) or bool(names_in(path)) if is_remote(path) else os.path.exists(path)


def names_in(folder: FilePath) -> list[str]:
    """The names of what lies in `folder`, if there is one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_remote(folder):
            return os.listdir(folder)
        files, own = _remote(folder)
        return [os.path.basename(name.rstrip("/")) for name in files.ls(own, detail=False) if name.rstrip("/") != own]
    return []


def reading(path: FilePath) -> IO[bytes]:
    """Open the file `path` for reading. A remote one is not read ahead."""
    if not is_remote(path):
        return open(path, "rb")
    files, own = _remote(path)
    return files.open(own, "rb", cache_type="none")  # type: ignore[no-any-return]


@contextmanager
def writing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the context ends, and not before. A remote one is uploaded then."""
    if not is_remote(path):
        with atomic.writing(path) as file:
            yield file
        return
    files, own = _remote(path)
    file, name = system.temporary_file()
    with file:
        yield file
        file.flush()
        files.makedirs(os.path.dirname(own), exist_ok=True)
        files.put_file(name, own)


def local_copy(path: FilePath) -> str:
    """A local path with the contents of the file `path`. A download lasts until another file is downloaded."""
    if not is_remote(path):
        return os.fspath(path)
    files, own = _remote(path)
    return _downloaded(str(path), repr(files.info(own)))[1]


@lru_cache(maxsize=1)
def _downloaded(url: str, version: str) -> tuple[IO[bytes], str]:
    file, name = system.temporary_file()
    with reading(url) as source:
        shutil.copyfileobj(source, file, 1 << 25)
    file.flush()
    return file, name


def copy(source: FilePath, target: FilePath) -> None:
    """Replace the file `target` by a copy of `source`. Both are local, or both in one remote store."""
    if is_remote(source):
        files, own = _remote(source)
        files.cp_file(own, _remote(target)[1])
    else:
        with open(source, "rb") as old, atomic.writing(target) as new:
            shutil.copyfileobj(old, new)


def remove(path: FilePath) -> None:
    """Delete the file or folder `path`, if there is one."""
    if not is_remote(path):
        return atomic.remove(path)
    files, own = _remote(path)
    for name in files.find(own):
        files.rm_file(name)
    with suppress(OSError):  # most stores have no folders of their own
        files.rmdir(own)
    return None

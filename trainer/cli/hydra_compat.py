"""Our hooks into Hydra: a reader for users' files, and a callback before a job's folder is made.

The reader takes the place of Hydra's own in a private registry. Tests of the command line pin that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from .user_files import SUFFIXES, Reading

_reading: ContextVar[Reading] = ContextVar("reading")
_before_start: ContextVar[Callable[[DictConfig], None]] = ContextVar("before_start")


def current_reading() -> Reading:
    """The `Reading` of the enclosing `reading_users_files`, or else an empty one."""
    return _reading.get(Reading())


class FileConfigSource(file_config_source.FileConfigSource):
    """Reads a config folder of the user's. Hydra insists that a source for its scheme has this name."""

    def _file(self, config_path: str) -> Path | None:
        names = [config_path] if config_path.endswith(SUFFIXES) else [config_path + own for own in SUFFIXES]
        return next((path for name in names if (path := Path(self.path, name)).is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def available(self) -> bool:
        current_reading().folders.add(Path(self.path))
        return super().available()

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self._file(config_path)) is None:
            return super().load_config(config_path)
        (reading := current_reading()).folders.add(Path(self.path))
        content, package = reading.load(path, config_path.rpartition("/")[0])
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})


@contextmanager
def reading_users_files() -> Iterator[Reading]:
    """In this context Hydra reads config folders with our reader, which notes what it has read."""
    Plugins.instance()  # it registers Hydra's own sources
    sources, reading = SourcesRegistry.instance().types, Reading()
    theirs, token = sources["file"], _reading.set(reading)
    sources["file"] = FileConfigSource
    try:
        yield reading
    finally:
        sources["file"] = theirs
        _reading.reset(token)


def remember(config: DictConfig, reading: Reading) -> None:
    """Keep with `config`, and with its copies, the `reading` that it came from."""
    OmegaConf.get_cache(config)[__name__][()] = reading


@contextmanager
def recalling(config: DictConfig) -> Iterator[None]:
    """In this context, `current_reading` is the one that `config` came from, so that messages can name its files."""
    token = _reading.set(OmegaConf.get_cache(config).get(__name__, {}).get((), Reading()))
    try:
        yield
    finally:
        _reading.reset(token)


class BeforeStart(Callback):
    """Hands the whole config to the function given to `before_start`. It may still change the run's folder."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        _before_start.get(lambda _: None)(config)

    on_multirun_start = on_run_start


@contextmanager
def before_start(function: Callable[[DictConfig], None]) -> Iterator[str]:
    """Yield an override that makes Hydra call `function` before a run or a sweep. Hydra only warns if it raises."""
    token = _before_start.set(function)
    try:
        yield f"++hydra.callbacks.instep._target_={__name__}.{BeforeStart.__name__}"
    finally:
        _before_start.reset(token)

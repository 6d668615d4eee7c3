"""Runs one of Lightning's profilers over a call. It wraps the run's parts, so that a run without one pays nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import proxy

from lightning.pytorch import profilers

from instep.core import lightning_compat
from instep.core.hooks import Around
from instep.data.share import Share, Source
from instep.facade.facade import Facade
from instep.strategies.errors import ConfigError, suggest

_BY_NAME = {"simple": profilers.SimpleProfiler, "advanced": profilers.AdvancedProfiler}
_BY_NAME |= {"pytorch": profilers.PyTorchProfiler}


def profiler_of(given: Any) -> Any:
    """The profiler for the Trainer's argument: the name of one, an instance, or None."""
    if given is None or hasattr(given, "profile"):
        return given or profilers.PassThroughProfiler()
    if str(given).lower() not in _BY_NAME:
        raise ConfigError(f"profiler={given!r} is unknown.{suggest(given, _BY_NAME)}")
    return _BY_NAME[given.lower()]()


class Profiling:
    """Gives the actions of a call of `trainer` to its profiler, under names like Lightning's."""

    def __init__(self, trainer: Facade) -> None:
        self._trainer = trainer
        self._profiler = trainer.profiler
        self._is_on = type(self._profiler) not in lightning_compat.classes("profilers", "PassThroughProfiler")
        self._prefix = f"[Strategy]{type(trainer.strategy).__name__}"

    @contextmanager
    def whole_call(self, say: Callable[[str], None]) -> Iterator[None]:
        """A context that profiles a whole call and then reports. Several ranks write files, and `say` tells where."""
        trainer, profiler, world = self._trainer, self._profiler, self._trainer.strategy.world
        if not self._is_on:
            yield
            return
        name, run_forward = profiler.filename, trainer.strategy.run_forward
        profiler.filename = name or ("profile" if world.size > 1 else None)
        profiler._lightning_module = proxy(trainer.lightning_module)
        profiler.setup(trainer.state.fn, world.rank if world.size > 1 else None, trainer.log_dir)
        vars(trainer.strategy)["run_forward"] = lambda wrapped, step, calls: self._timed(
            f"{self._prefix}.{step}", partial(run_forward, wrapped, step, calls)
        )
        self.wrap(trainer.strategy, "run_backward", "backward")
        try:
            yield
            profiler.describe()
            if profiler.filename:
                say(f"profiles: {profiler.dirpath}")
        finally:
            profiler.filename, profiler._lightning_module = name, None

    def _timed(self, action: str, call: Callable[[], Any]) -> Any:
        with self._profiler.profile(action):
            return call()

    def wrap(self, owner: Any, method: str, action: str) -> None:
        """Profile the `method` of `owner`, one of the run's parts, as `action`."""
        if self._is_on:
            plain = getattr(owner, method)
            vars(owner)[method] = lambda *args, **kwargs: self._timed(action, partial(plain, *args, **kwargs))

    def around_hook(self, owner: Any, name: str) -> Around | None:
        """A wrapper that profiles the hook `name` of `owner`, or None without a profiler."""
        if not self._is_on:
            return None
        is_module = lightning_compat.is_module(owner)
        who = f"[LightningModule]{type(owner).__name__}" if is_module else f"[Callback]{owner.state_key}"
        return partial(self._timed, f"{who}.{name}")

    def watch_source(self, stage: str, source: Source) -> None:
        """Profile the waits for the batches of `source`, a loader of `stage`."""
        plain = source.shares

        def shares(*args: Any, **kwargs: Any) -> Iterator[Share]:
            pending = plain(*args, **kwargs)
            return iter(partial(self._timed, f"{stage}_dataloader_next", partial(next, pending, None)), None)

        if self._is_on:
            vars(source)["shares"] = shares

"""Wrappers around the hooks of some kinds of callback, so that they work on instep's ranks."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from instep.core import lightning_compat
from instep.core.hooks import Around
from instep.core.rng import generators_kept, seed_all
from instep.facade.facade import Facade

from .averaged_weights import averages_weights, with_fsdp_hidden
from .profiling import Profiling


def saves_on_exception(callback: Any) -> bool:
    """Whether `callback` writes a checkpoint after an error."""
    asked = getattr(callback, "save_on_exception", False) is True
    return asked or lightning_compat.is_callback(callback, "OnExceptionCheckpoint")


class SpecialHooks:
    """Chooses each hook's wrapper, as `Hooks.around`, for a call of `trainer` with its `profiling`."""

    def __init__(self, trainer: Facade, profiling: Profiling) -> None:
        self._trainer = trainer
        self._profiling = profiling
        self._turned_off: list[Any] = []

    def __call__(self, owner: Any, name: str) -> Around | None:
        """The wrapper for the hook `name` of `owner`, if it needs one."""
        inner, outer = self._of_kind(owner, name), self._profiling.around_hook(owner, name)
        if inner is None or outer is None:
            return inner or outer
        return lambda call: outer(partial(inner, call))

    def _of_kind(self, owner: Any, name: str) -> Around | None:
        if lightning_compat.is_display(owner):
            return partial(self._without_stopping_the_run, owner, name)
        if lightning_compat.is_callback(owner, "ModelPruning"):
            return self._alike_on_all_ranks
        if averages_weights(owner) and self._trainer.strategy.shards_weights:
            if name.startswith(("on_train_", "on_validation_")):
                return self._with_local_weights
            return partial(with_fsdp_hidden, owner) if name == "setup" else None
        if name == "on_exception" and saves_on_exception(owner) and self._trainer.strategy.world.size > 1:
            return lambda call: None  # a save needs all ranks, and the others have not stopped here
        return None

    def _without_stopping_the_run(self, owner: Any, name: str, call: Callable[[], Any]) -> None:
        is_off = any(own is owner for own in self._turned_off)
        try:
            if not is_off or name in ("teardown", "on_exception"):  # those give the terminal back
                call()
        except Exception as error:
            if not is_off:
                self._turned_off.append(owner)
                warnings.warn(
                    f"`{type(owner).__name__}.{name}` failed with {error!r}. That callback is turned off, and the run "
                    "goes on.",
                    stacklevel=1,
                )

    def _with_local_weights(self, call: Callable[[], Any]) -> Any:
        with self._trainer.strategy.local_weights():
            return call()

    def _alike_on_all_ranks(self, call: Callable[[], Any]) -> Any:
        """Run `call` under a seed that all ranks share, so that random pruning chooses the same weights."""
        trainer, devices = self._trainer, self._trainer.strategy.devices
        with generators_kept(devices):
            seed_all((trainer.run_seed, "pruning", trainer.run_progress.step), devices)
            return call()

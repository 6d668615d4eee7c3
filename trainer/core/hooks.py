"""Calling the module's and the callbacks' hooks. Each list is resolved once, and holds only overrides."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from instep.strategies.watchdog.heartbeat import Heartbeat, Phase

from . import lightning_compat

Hook = Callable[..., Any]

# A checkpoint must see all that the others did at that point, so checkpoint callbacks come after the module.
_LATE = {
    "on_train_batch_end": ("Checkpoint",),
    "on_validation_end": ("Checkpoint",),
    "on_train_epoch_end": ("Checkpoint", "EarlyStopping"),
}


class Hooks:
    def __init__(
        self, trainer: Any, model: Any, callbacks: Sequence[Any], heartbeat: Heartbeat, after: Callable[[], None]
    ) -> None:
        self.trainer, self.model, self.callbacks, self.heartbeat, self.after = (
            trainer,
            model,
            callbacks,
            heartbeat,
            after,
        )
        self._lists: dict[tuple[str, bool], list[Hook]] = {}

    def override(self, name: str) -> Hook | None:
        return lightning_compat.override(self.model, name)

    def of_callbacks(self, name: str, late: bool = False) -> list[Hook]:
        chosen = [
            c for c in self.callbacks if any(lightning_compat.is_callback(c, k) for k in _LATE.get(name, ())) == late
        ]
        return [partial(hook, self.trainer, self.model) for c in chosen if (hook := lightning_compat.override(c, name))]

    def of(self, name: str, late: bool = False) -> list[Hook]:
        hooks = self._lists.get((name, late))
        if hooks is None:
            own = [] if late else [hook for hook in [self.override(name)] if hook]
            hooks = self._lists[name, late] = self.of_callbacks(name, late) + own
        return hooks

    def call(self, name: str, *args: Any, late: bool = False) -> Any:
        """The callbacks' hooks, then the module's. With `late`, the callbacks that wait for the module."""
        hooks = self.of(name, late)
        return self.run(hooks, *args) if hooks else None

    def run(self, hooks: Sequence[Hook | None], *args: Any) -> Any:
        """Returns what the last hook returned."""
        previous, result = self.heartbeat.enter(Phase.HOOKS), None
        for hook in hooks:
            if hook is not None:
                result = hook(*args)
        self.heartbeat.enter(previous)
        self.after()
        return result

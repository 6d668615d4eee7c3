"""Calling the module's and the callbacks' hooks."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from instep.strategies.errors import ConfigError
from instep.strategies.own_code import mentions
from instep.strategies.watchdog.heartbeat import Heartbeat, Phase

from .lightning_compat import is_callback, override
from .seeder import Seeder

Hook = Callable[..., Any]
Around = Callable[[Callable[[], Any]], Any]
"""A wrapper around a hook, such as a profiler's. It gets a function that calls the hook, and runs it."""

# These kinds of callback run after the module's hook, so that a checkpoint holds what all other hooks have done.
_LATE = {
    "on_train_batch_end": ("Checkpoint",),
    "on_validation_end": ("Checkpoint",),
    "on_train_epoch_end": ("Checkpoint", "EarlyStopping"),
}
_IN_BATCH = ("on_train_batch_start", "on_train_batch_end", "on_after_backward", "on_before_optimizer_step")


def invoke(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    """Call a `hook` that `Hooks` has found, with `args` and `kwargs`, inside its `Around` wrapper if it has one."""
    around = vars(hook)["around"]
    return hook(*args, **kwargs) if around is None else around(partial(hook, *args, **kwargs))


class Hooks:
    """Finds each hook's overrides once, so that a hook which nobody defines costs a step nothing.

    Args:
        trainer: Holds the callbacks, in the order in which they are called, and is their first argument.
        model: The user's module.
        heartbeat: Told that a hook is running, which has a time limit of its own.
        after: Called after each group of hooks, to take in what they logged.
    """

    def __init__(self, trainer: Any, model: Any, heartbeat: Heartbeat, after: Callable[[], None]) -> None:
        self._trainer = trainer
        self.model = model
        self.callbacks: list[Any] = list(trainer.callbacks)
        self._heartbeat = heartbeat
        self._after = after
        self.seeder: Seeder | None = None
        """Told when a hook has seeded a generator. It is set once the run's seed is known."""
        self.around: Callable[[Any, str], Around | None] = lambda owner, name: None
        """Gives the wrapper for an owner's hook, if any. Set it before the first hook is called."""
        self.on_new_callbacks: list[Callable[[], object]] = []
        self._seeding: dict[Hook, bool] = {}
        self._lists: dict[tuple[str, bool], list[Hook]] = {}

    def follow_callbacks(self) -> None:
        """Take up any callbacks that the user's code has added to the Trainer, or removed."""
        if self.callbacks != self._trainer.callbacks:
            self.callbacks[:] = self._trainer.callbacks
            self._lists.clear()
            for listener in self.on_new_callbacks:
                listener()

    def override(self, name: str) -> Hook | None:
        """The module's hook `name`, unless it is Lightning's default."""
        return override(self.model, name)

    def of_callbacks(self, name: str, late: bool = False) -> list[Hook]:
        """The callbacks' hooks `name`: those that run before the module's, or with `late` those that run after it."""
        chosen = [own for own in self.callbacks if any(is_callback(own, kind) for kind in _LATE.get(name, ())) == late]
        return [self._bound(own, name, self._trainer, self.model) for own in chosen if override(own, name)]

    def _bound(self, owner: Any, name: str, *arguments: Any) -> Hook:
        hook = partial(getattr(owner, name), *arguments)
        vars(hook)["around"] = self.around(owner, name)
        return hook

    def of(self, name: str, late: bool = False) -> list[Hook]:
        """The callbacks' hooks `name` and then the module's, or with `late` only the callbacks that follow it."""
        hooks = self._lists.get((name, late))
        if hooks is None:
            own = [self._bound(self.model, name)] if self.override(name) and not late else []
            hooks = self._lists[name, late] = self.of_callbacks(name, late) + own
        return hooks

    def of_owners(self, name: str, owners: Sequence[object]) -> list[Hook]:
        """The hooks in `of(name)` that belong to one of `owners`."""
        theirs = [override(own, name) for own in owners]
        return [hook for hook in self.of(name) if getattr(hook, "func", hook) in theirs]

    def call(self, name: str, *args: Any, late: bool = False) -> Any:
        """Run `of(name, late)` with `args`."""
        hooks = self.of(name, late)
        return self.run(hooks, *args) if hooks else None

    def run(self, hooks: Sequence[Hook], *args: Any) -> Any:
        """Call each of `hooks` with `args`. Returns what the last one returned."""
        previous = self._heartbeat.enter(Phase.HOOKS)
        result = None
        for hook in hooks:
            seed = torch.initial_seed()
            result = invoke(hook, *args)
            if self.seeder is not None:
                self.seeder.note_seeding(seed, self._names_seed(hook))
        self._heartbeat.enter(previous)
        self._after()
        self.follow_callbacks()
        return result

    def _names_seed(self, hook: Hook) -> bool:
        if hook not in self._seeding:
            self._seeding[hook] = mentions(hook, "seed")
        return self._seeding[hook]

    def read_metrics_in_batches(self) -> bool:
        """Whether the user's code for a training batch names `callback_metrics`. It is then kept up to date."""
        hooks = [self.model.training_step, *(hook for name in _IN_BATCH for hook in self.of(name))]
        return any(mentions(hook, "callback_metrics") for hook in hooks)

    def check_loader_index(self, stage: str, loaders: int) -> None:
        """With several `loaders`, the step and the batch hooks of `stage` must take `dataloader_idx`."""
        names = [f"on_{stage}_batch_start", f"on_{stage}_batch_end"]
        hooks = [(self.model, f"{stage}_step"), *((own, n) for own in (self.model, *self.callbacks) for n in names)]
        for owner, name in hooks:
            if hook := override(owner, name):
                parameters = inspect.signature(hook).parameters
                index, where = parameters.get("dataloader_idx"), f"`{type(owner).__name__}.{name}`"
                takes_more = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
                by_position = len(parameters) > (2 + name.endswith("_end") + 2 * (owner is not self.model))
                if loaders > 1 and index is None and not (takes_more or (by_position and name in names)):
                    raise ConfigError(f"There are {loaders} loaders, so {where} needs the argument `dataloader_idx=0`.")
                if loaders == 1 and index is not None and index.default is index.empty:
                    raise ConfigError(f"There is one loader, so `dataloader_idx` of {where} needs the default 0.")

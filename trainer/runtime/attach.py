"""Ties any LightningModule, its constraints and the callbacks to a run, and unties them afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn

from instep.constraints.constraint import Constraint
from instep.core import lightning_compat
from instep.core.context import CONTEXT, StepContext
from instep.module import Module

RUN_METHODS = ("log", "all_gather", "optimizers", "manual_backward", "clip_gradients")
"""What a plain LightningModule borrows from `Module` during a run."""


class _ForThisRun(partial[Any]):
    """A method that the module's class lacks. A bound method would be pickled by its name, and could not be loaded."""

    def __reduce__(self) -> Any:
        return type(None), ()


@cache
def _redirect(base: type, name: str) -> None:
    """Patch the method `name` of Lightning's class `base`, so that an override's `super()` call reaches `Module`'s.

    That changes `base` for good, but only for modules that are in one of our runs.
    """
    theirs, ours = getattr(base, name), getattr(Module, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (theirs if getattr(self, CONTEXT, None) is None else ours)(self, *args, **kwargs)

    setattr(base, name, update_wrapper(method, theirs))


@contextmanager
def attached(model: nn.Module, callbacks: list[Any], context: StepContext) -> Iterator[None]:
    """Give the modules in `model` the run's `context`, and `callbacks` a `log` method.

    Methods are bound to the module and not to the trainer, so it can still be copied and pickled.
    """
    given: list[tuple[dict[str, Any], str]] = []

    def give(owner: object, name: str, value: object) -> None:
        vars(owner)[name] = value
        given.append((vars(owner), name))

    for module in [own for own in model.modules() if CONTEXT not in vars(own)]:
        if lightning_compat.is_module(module) or isinstance(module, Constraint):
            give(module, CONTEXT, context)
        if lightning_compat.is_module(module) and not isinstance(module, Module):
            if getattr(module, "gather_objects", None) is None:
                give(module, "gather_objects", _ForThisRun(Module.gather_objects, module))
            for name in RUN_METHODS:
                if lightning_compat.override(module, name):
                    _redirect(lightning_compat.stock(module, "core.LightningModule"), name)
                else:
                    give(module, name, MethodType(getattr(Module, name), module))
    for callback in callbacks:
        for name in ("log", "log_dict"):
            if not hasattr(callback, name):
                give(callback, name, getattr(model, name))
    try:
        yield
    finally:
        for attributes, name in given:
            attributes.pop(name, None)

"""`callback_metrics` at a point where some of its values are older than what has been logged."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def _writing_through(name: str) -> Callable[..., Any]:
    def write(self: "StaleMetrics", *args: Any, **kwargs: Any) -> Any:
        getattr(self.source, name)(*args, **kwargs)
        return getattr(dict, name)(self, *args, **kwargs)

    return write


class StaleMetrics(dict[str, Tensor]):
    """A copy of `source` that warns when a name in `pending` is read. `named` records the warnings already given."""

    def __init__(self, source: dict[str, Tensor], pending: set[str], named: set[str]) -> None:
        super().__init__(source)
        self.source = source
        self.pending = pending
        self.named = named

    def _note(self, *names: object) -> None:
        for name in sorted(self.pending.intersection(names)):
            if (key := f"callback_metrics[{name!r}]") not in self.named:
                self.named.add(key)
                warnings.warn(
                    f"`trainer.{key}` was read before its newest value had been reduced over the replicas, so it is "
                    "older or missing. Read it in a later hook, such as `on_train_batch_end` or `on_validation_end`, "
                    "or keep the value that you log.",
                    stacklevel=3,
                )

    def __getitem__(self, name: str) -> Tensor:
        self._note(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._note(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:  # so that `dict(metrics)` goes through `__getitem__`
        return super().__iter__()

    def items(self) -> Any:
        self._note(*self.pending)
        return super().items()

    def values(self) -> Any:
        self._note(*self.pending)
        return super().values()

    def __reduce__(self) -> Any:
        return dict, (self.source,)  # ModelCheckpoint copies it for every batch, and reads only what it monitors

    __setitem__, __delitem__, update, pop, setdefault, clear = map(
        _writing_through, ["__setitem__", "__delitem__", "update", "pop", "setdefault", "clear"]
    )

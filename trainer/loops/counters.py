"""Finds the user's counters that will not count as in one process, although every rank ends with the same value.

`seen += len(batch)` sees only a share. `steps += 1` and `next(iterator)` in a step run once for each micro-batch.
"""

import io
import warnings
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from instep.core import generators, lightning_compat
from instep.core.context import StepContext
from instep.data.share import Share
from instep.metrics.torchmetrics_compat import is_metric
from instep.step.micro_batches import MicroBatcher
from instep.step.snapshot import is_machinery
from instep.strategies.errors import listed
from instep.strategies.object_graph import ObjectGraph, attributes_of, items_of
from instep.strategies.own_code import is_own, mentions

_OPENED_ITEMS = 256


class CounterCheck:
    """Compares the numbers in the user's objects before and after a loop's first batches.

    Args:
        model: The user's module.
        callbacks: The Trainer's callbacks.
        batcher: Cuts a share into micro-batches.
        context: Tells whether anything was gathered.
    """

    def __init__(self, model: nn.Module, callbacks: Sequence[Any], batcher: MicroBatcher, context: StepContext) -> None:
        own = [callback for callback in callbacks if not lightning_compat.is_stock_callback(callback)]
        self._roots = {"model": model} | {type(callback).__name__: callback for callback in own}
        self._batcher = batcher
        self._context = context
        self.done = False

    def before(self, shares: Sequence[Share]) -> None:
        """Read the counters, before the hooks of the first `shares`. Skip this call once the check is `done`."""
        self._shares = shares
        self._micro_batches = sum(
            min(own.size, self._batcher.count(own.size) * len(self._batcher.devices)) for own in shares
        )
        self.done = len(shares[0].sizes) == 1 and self._micro_batches == len(shares)
        if not self.done:
            self._gathers, self._before = self._context.gathers, self._read()

    def after(self) -> None:
        """Read the counters again, after those shares' last hooks, and warn of any that count wrongly."""
        shares, before, now, self.done = self._shares, self._before, self._read(), True
        own, everyone = sum(share.size for share in shares), sum(sum(share.sizes) for share in shares)
        first_replica = sum(-(-share.size // len(self._batcher.devices)) for share in shares)
        counting, repeated = [], []
        for path, (value, on_module) in now.items():
            old = before.get(path, (0,))[0]
            if not isinstance(value, int | float) or not isinstance(old, int | float):
                repeated += [path] * (path in before and value != old and self._micro_batches > len(shares))
                continue
            growth, seen = value - old, first_replica if on_module else own  # each replica has the modules to itself
            is_whole = growth == everyone or (growth % everyone == 0 and self._context.gathers > self._gathers)
            if growth > 0 and len(shares) < seen < everyone and growth % seen == 0 and not is_whole:
                counting.append(path)
            elif len(shares) < self._micro_batches == growth < own:
                repeated.append(path)
        self._warn(counting, repeated)
        self._shares, self._before = (), {}

    def _warn(self, counting: list[str], repeated: list[str]) -> None:
        if counting:
            warnings.warn(
                f"{listed(counting)} seems to count samples, and a replica sees only its share of each batch. For the "
                "whole batch, add `self.all_gather(count).sum()`, or log the count with `reduce_fx='sum'`.",
                stacklevel=1,
            )
        if repeated:
            warnings.warn(
                f"The step advances {listed(repeated)}, but runs once for each replica of `dp` and each "
                "micro-batch. If that should happen once for a batch, do it in a hook such as `on_train_batch_start`.",
                stacklevel=1,
            )

    def _read(self) -> dict[str, tuple[Any, bool]]:
        """By path: each number or generator's state, and whether it is a module's own attribute or buffer."""

        def stop(value: Any) -> bool:
            apart = is_metric(value) or issubclass(type(value), nn.Parameter)
            return apart or (is_machinery(value) and not _is_iterator(value))

        graph, found = ObjectGraph(self._roots, stop, longest=_OPENED_ITEMS), dict[str, tuple[Any, bool]]()
        buffers = set(map(id, self._roots["model"].buffers()))
        for own in graph.objects:
            if type(own) is Tensor and own.numel() == 1 and not (own.is_meta or own.is_complex()):
                found[graph.path_of(own)] = own.item(), id(own) in buffers
            elif generators.is_generator(own) and self._steps_name(graph.path_of(own).rpartition(".")[2]):
                found[graph.path_of(own)] = generators.state_of(own), False
            elif _is_iterator(own) and self._steps_name("next"):
                found[graph.path_of(own)] = object(), False  # it does not show its place, so it is taken to have moved
            elif is_own(own) or isinstance(own, nn.Module | dict):
                items = items_of(own) if isinstance(own, dict) and id(own) not in graph.unopened else None
                held: list[Any] = [
                    *attributes_of(own).items(),
                    *(((key,), item) for key, item in dict(items or {}).items()),
                ]
                numbers = [(step, value) for step, value in held if type(value) in (int, float)]
                found |= {graph.path_of(own, step): (value, isinstance(own, nn.Module)) for step, value in numbers}
        return found

    def _steps_name(self, word: str) -> bool:
        """Whether `word` is in a method of the user's modules that is neither a hook nor a constructor."""
        kinds = {kind for module in self._roots["model"].modules() for kind in type(module).__mro__ if is_own(kind)}
        methods = [own for kind in kinds for own in vars(kind).values() if type(own) is FunctionType]
        return any(mentions(own, word) for own in methods if not own.__name__.startswith(("on_", "__", "setup")))


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)

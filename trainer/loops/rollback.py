"""Undoing the part of a validation that ran before a signal, so that a resume can run all of it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from instep.core import lightning_compat
from instep.core.hooks import Hooks
from instep.metrics.logs import Logs
from instep.step.snapshot import Snapshot
from instep.strategies.distributed.world import World

_OPENING = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_HOOKS = (*_OPENING, "on_validation_batch_start", "on_validation_batch_end")
_CLOSING = ("on_validation_end", "on_validation_epoch_end")  # the one that is likelier to score the batches comes last
_SAMPLED = 16


class Rollback:
    """A snapshot, from before a validation, of the model and the callbacks of `hooks`, and of the `logs`."""

    def __init__(self, hooks: Hooks, logs: Logs) -> None:
        self._hooks = hooks
        self._snapshot = Snapshot(hooks.model, callbacks=self._having(_HOOKS, hooks.callbacks), code=False)
        self._undo_logs = logs.writer.undo_point()
        self._openers = self._having(_OPENING, [hooks.model, *hooks.callbacks])
        self._weights = self._sample() if self._openers else []

    @staticmethod
    def _having(names: tuple[str, ...], owners: Sequence[object]) -> list[object]:
        return [own for own in owners if any(lightning_compat.override(own, name) for name in names)]

    def _sample(self) -> list[Tensor]:
        local = [own.to_local() if isinstance(own, DTensor) else own for own in self._hooks.model.parameters()]
        return [own.detach().reshape(-1)[:: 1 + own.numel() // _SAMPLED].clone() for own in local]

    def _has_other_weights(self) -> bool:
        """Whether hooks have swapped the weights. Rounding, as in a schedule-free optimiser's swap back, is ignored."""
        return bool(self._openers) and not all(
            one.shape == other.shape and torch.allclose(one, other, 1e-6, 1e-8, equal_nan=True)
            for one, other in zip(self._weights, self._sample(), strict=False)
        )

    def restore(self, world: World, evaluating: Callable[[], AbstractContextManager[object]]) -> None:
        """A collective of `world`: restore the snapshot.

        Hooks may have put other weights in place, such as an average. Only their owners' closing hooks can undo that,
        so those run, in the context `evaluating`, until one has.
        """
        for name in (*_CLOSING, None):
            if not world.any(self._has_other_weights(), "the stop"):
                break
            if name is None:
                warnings.warn(
                    "A validation hook has changed the weights, and no closing hook has changed them back. The resume "
                    "runs that hook again, so it may not be exact.",
                    stacklevel=1,
                )
            else:
                with evaluating():
                    self._hooks.run(self._hooks.of_owners(name, self._openers))
        self._snapshot.restore()
        self._undo_logs()

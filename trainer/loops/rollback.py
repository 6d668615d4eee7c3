"""Undoing the part of a validation that ran before a signal, so that a resume can run all of it."""

from torch.distributed.tensor import DTensor

from instep.core import lightning_compat
from instep.core.hooks import Hooks
from instep.data.batches import digest
from instep.metrics.logs import Logs
from instep.step.snapshot import Snapshot

_OPENING = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_HOOKS = (*_OPENING, "on_validation_batch_start", "on_validation_batch_end", "on_validation_epoch_end")


class Rollback:
    """What the model and the callbacks of `hooks`, and the `logs`, are like before a validation."""

    def __init__(self, hooks: Hooks, logs: Logs) -> None:
        self._model = hooks.model
        involved = [own for own in hooks.callbacks if any(lightning_compat.override(own, name) for name in _HOOKS)]
        self._snapshot = Snapshot(self._model, callbacks=involved, code=False)
        self._undo_logs = logs.writer.undo_point()
        self._weights = self._digest() if any(map(hooks.of, _OPENING)) else None

    def _digest(self) -> int:
        return digest(
            [own.to_local() if isinstance(own, DTensor) else own for own in self._model.parameters()], most=16
        )

    def weights_changed(self) -> bool:
        """Whether hooks have put other weights in place, such as an average. Only the closing hooks can undo that."""
        return self._weights is not None and self._weights != self._digest()

    def restore(self) -> None:
        """Put back all but the weights."""
        self._snapshot.restore()
        self._undo_logs()

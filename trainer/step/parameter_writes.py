"""Some steps write to parameters or buffers, as MoCo does to its encoder and queue. Each pass would do so again."""

import warnings

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from instep.strategies.checksums import checksum
from instep.strategies.errors import listed
from instep.strategies.torch_compat import BatchNorm

from .snapshot import Snapshot

_COPIED_BYTES = 1 << 28
_WATCHED_PASSES = 4


class ParameterWrites:
    """Finds out in the first pass which parameters of `model` the step writes to, if that is `possible`."""

    def __init__(self, model: nn.Module, possible: bool) -> None:
        self.model = model
        self.written: list[Tensor] | None = None if possible else []
        """None until the first pass has shown it."""
        self.watching: dict[str, tuple[Tensor, int]] = {}
        self.buffers: dict[str, int] = {}
        """Their checksums, during a pass that watches them."""
        self._buffer_passes = _WATCHED_PASSES if possible else 0

    def watch(self) -> None:
        """Call it before the first pass."""
        self.watching = {name: (own, int(checksum(own))) for name, own in self._parameters().items()}
        self.written = None if self.watching else []

    def note(self, step: str, in_micro_batches: bool) -> None:
        """Call it after that pass of the method `step`. It warns if a batch is run `in_micro_batches`."""
        written = {name: own for name, (own, before) in self.watching.items() if int(checksum(own)) != before}
        self.written, self.watching = list(written.values()), {}
        if written and in_micro_batches:
            warnings.warn(
                f"`{step}` changes {listed(list(written), most=3)} itself, and with micro_batch_size it runs several "
                "times for each batch. If that should happen once, move it to `on_train_batch_start`.",
                stacklevel=1,
            )

    def watch_buffers(self) -> None:
        """Call it before each pass that gets a whole batch's gathered rows, as its other micro-batches do."""
        self._buffer_passes -= 1
        self.buffers = self._buffer_checksums() if self._buffer_passes >= 0 else {}

    def note_buffers(self, step: str) -> None:
        """Call it after that pass of the method `step`."""
        now, before, self.buffers = self._buffer_checksums(), self.buffers, {}
        if changed := [name for name, own in before.items() if now.get(name) != own]:
            self._buffer_passes = 0
            warnings.warn(
                f"`{step}` gathers and changes {listed(changed, most=3)}, and with micro_batch_size it does so for "
                "each micro-batch. For a queue or a running centre, return the micro-batch's own rows, "
                "and gather and update in `on_train_batch_end`.",
                stacklevel=1,
            )

    def _buffer_checksums(self) -> dict[str, int]:
        """With plain tensor attributes. BatchNorm has a warning of its own, and metrics are meant to add up."""
        return {
            f"{path}.{name}".lstrip("."): int(checksum(own))
            for path, module in self.model.named_modules()
            if not isinstance(module, BatchNorm | Metric)
            for name, own in (*module.named_buffers(recurse=False), *vars(module).items())
            if type(own) is Tensor and own.layout == torch.strided
        }

    def snapshot(self) -> Snapshot:
        """A snapshot that covers those parameters. Until they are known, it covers all of a small model."""
        if self.written is not None:
            return Snapshot(self.model, self.written)
        everything = list(self._parameters().values())
        return Snapshot(self.model, everything if sum(own.nbytes for own in everything) <= _COPIED_BYTES else ())

    def _parameters(self) -> dict[str, Tensor]:
        """Those that are neither shards nor lazy."""
        named = self.model.named_parameters()
        return {name: own for name, own in named if not nn.parameter.is_lazy(own) and type(own.data) is Tensor}

"""Detects steps that write to parameters or buffers, as MoCo does, since each extra pass would repeat the write."""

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
        """The parameters that the step writes to. None until the first pass has shown them."""
        self.watching: dict[str, tuple[Tensor, int]] = {}
        self.buffers: dict[str, int] = {}
        """The buffers' checksums, during a pass that watches them."""
        self._buffer_passes = _WATCHED_PASSES if possible else 0

    def watch(self) -> None:
        """Take the parameters' checksums, before the first pass."""
        self.watching = {name: (own, int(checksum(own))) for name, own in self._parameters().items()}
        self.written = None if self.watching else []

    def note(self, step: str, in_micro_batches: bool) -> None:
        """After the first pass: record what the method `step` wrote to, and warn if it runs `in_micro_batches`."""
        written = {name: own for name, (own, before) in self.watching.items() if int(checksum(own)) != before}
        self.written, self.watching = list(written.values()), {}
        if written and in_micro_batches:
            warnings.warn(
                f"`{step}` changes {listed(list(written), most=3)} itself, and with micro_batch_size it runs several "
                "times for each batch. If that should happen once, move it to `on_train_batch_start`.",
                stacklevel=1,
            )

    def watch_buffers(self) -> None:
        """Take the buffers' checksums, before a micro-batch that gets a whole batch's gathered rows."""
        self._buffer_passes -= 1
        self.buffers = self._buffer_checksums() if self._buffer_passes >= 0 else {}

    def note_buffers(self, step: str) -> None:
        """After a pass that `watch_buffers` preceded: warn if the method `step` has changed a buffer."""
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
        """Checksums of buffers and tensor attributes. BatchNorm has its own warning, and metrics should add up."""
        return {
            f"{path}.{name}".lstrip("."): int(checksum(own))
            for path, module in self.model.named_modules()
            if not isinstance(module, BatchNorm | Metric)
            for name, own in (*module.named_buffers(recurse=False), *vars(module).items())
            if type(own) is Tensor and own.layout == torch.strided
        }

    def snapshot(self) -> Snapshot:
        """A snapshot that includes the `written` parameters. Until they are known, it includes all of a small model."""
        if self.written is not None:
            return Snapshot(self.model, self.written)
        everything = list(self._parameters().values())
        return Snapshot(self.model, everything if sum(own.nbytes for own in everything) <= _COPIED_BYTES else ())

    def _parameters(self) -> dict[str, Tensor]:
        """The parameters that are neither sharded nor lazy, by name."""
        named = self.model.named_parameters()
        return {name: own for name, own in named if not nn.parameter.is_lazy(own) and type(own.data) is Tensor}

"""Some steps write to parameters themselves, as MoCo does for its momentum encoder. Each pass would do so again."""

import warnings

from torch import Tensor, nn

from instep.strategies.checksums import checksum
from instep.strategies.errors import listed

from .snapshot import Snapshot

_COPIED_BYTES = 1 << 28


class ParameterWrites:
    """Finds out in the first pass which parameters of `model` the step writes to, if that is `possible`."""

    def __init__(self, model: nn.Module, possible: bool) -> None:
        self.model = model
        self.written: list[Tensor] | None = None if possible else []
        """None until the first pass has shown it."""
        self.watching: dict[str, tuple[Tensor, int]] = {}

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

"""Undoing the side effects of a pass that must not count."""

from torch import Tensor, nn

from instep.core import lightning_compat
from instep.metrics import torchmetrics_compat
from instep.strategies.torch_compat import own_buffers


class Snapshot:
    """A copy of what a step may change in `model`: buffers, metrics, and attributes that are numbers or lists."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        tables = [own_buffers(module) for module in modules]
        self.buffers = [
            (own, name, b, b.detach().clone()) for own in tables for name, b in own.items() if b is not None
        ]
        self.metrics = [
            (m, torchmetrics_compat.state_of(m)) for m in modules if isinstance(m, torchmetrics_compat.Metric)
        ]
        self.attributes = [
            (vars(module), name, value, len(value) if isinstance(value, list) else None)
            for module in modules
            if lightning_compat.is_module(module)
            for name, value in vars(module).items()
            if isinstance(value, int | float | list | Tensor) and not name.startswith("_")
        ]

    def restore(self) -> None:
        """Put it all back."""
        for table, name, buffer, saved in self.buffers:
            table[name] = buffer
            buffer.data.copy_(saved)  # through `data`, so that graphs which hold the buffer stay valid
        for metric, state in self.metrics:
            torchmetrics_compat.load_state(metric, state)
        for attributes, name, value, length in self.attributes:
            attributes[name] = value
            if isinstance(value, list):
                del value[length:]

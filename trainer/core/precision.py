"""The four precisions, and the run's one loss scale."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from instep.strategies import tree
from instep.strategies.errors import ConfigError, suggest

_NAMES = ("32-true", "64-true", "bf16-mixed", "16-mixed")
_ALIASES = {"none": "32-true", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"} | {
    "fp32": "32-true",
    "fp64": "64-true",
    "fp16": "16-mixed",
}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_NOTHING = nullcontext()


def precision_name(given: object) -> str:
    """The full name of the precision `given`, which may be an alias such as 16 or "bf16"."""
    name = _ALIASES.get(str(given).lower(), str(given).lower())
    if name not in _NAMES:
        raise ConfigError(f"precision={given!r} is not supported.{suggest(given, _NAMES)}")
    return name


class LossScale:
    """GradScaler's rule and state, as a plain number: the loop decides for all ranks whether a step overflowed."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {
            "scale": 65536.0,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": 2000,
            "_growth_tracker": 0,
        }

    def get_scale(self) -> float:
        """The factor on the loss."""
        return float(self.state["scale"])

    def update(self, overflow: bool) -> None:
        """Halve the scale after an `overflow`, and double it after a long run of steps without one."""
        state = self.state
        state["_growth_tracker"] = 0 if overflow else state["_growth_tracker"] + 1
        if overflow:
            state["scale"] *= state["backoff_factor"]
        elif state["_growth_tracker"] == state["growth_interval"]:
            state["scale"], state["_growth_tracker"] = state["scale"] * state["growth_factor"], 0

    @property
    def exhausted(self) -> bool:
        """Whether the scale is so small that it cannot be the cause of an overflow."""
        return self.get_scale() < 2.0**-14


class Precision:
    """Applies the precision `name` to the model, its batches and its steps, on devices of `device_type`."""

    def __init__(self, name: str, device_type: str) -> None:
        self.device_type = device_type
        self.half = _AUTOCAST.get(name)
        self.double = name == "64-true"
        self.scaler = LossScale() if name == "16-mixed" else None

    @property
    def scale(self) -> float:
        """The factor on the loss: 1, except under 16-mixed."""
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context of a step, in the thread that runs it. It caches no casts, since a step may change weights."""
        return _NOTHING if self.half is None else torch.autocast(self.device_type, self.half, cache_enabled=False)

    def default_dtype(self) -> AbstractContextManager[Any]:
        """The context in which new tensors get this precision."""
        return _default_float64() if self.double else _NOTHING

    def convert_model(self, model: nn.Module) -> None:
        """Convert `model` in place."""
        if self.double:
            model.double()

    def convert_batch(self, batch: Any) -> Any:
        """`batch`, with its floating-point tensors converted."""
        if not self.double:
            return batch
        return tree.map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch)


@contextmanager
def _default_float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)

"""The precisions, and the run's one loss scale."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from instep.strategies import torch_compat, tree
from instep.strategies.errors import ConfigError, suggest

_NAMES = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
_ALIASES = {"none": "32-true", "32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"} | {
    "fp32": "32-true",
    "fp64": "64-true",
    "fp16": "16-mixed",
}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_CONVERTED = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_NOTHING = nullcontext()


def precision_name(given: object) -> str:
    """The full name of the precision `given`, which may be an alias such as 16 or "bf16"."""
    name = _ALIASES.get(str(given).lower(), str(given).lower())
    if name not in _NAMES:
        raise ConfigError(f"precision={given!r} is not supported.{suggest(given, _NAMES)}")
    return name


class LossScale:
    """GradScaler's rule and state, on `device`. The loop decides for all ranks whether a step overflowed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.state: dict[str, Any] = {
            "scale": 65536.0,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": 2000,
            "_growth_tracker": 0,
        }

    @property
    def scale(self) -> Tensor:
        """The factor on the loss. `update` changes it in place."""
        for name, dtype in (("scale", torch.float32), ("_growth_tracker", torch.int32)):
            if not isinstance(self.state[name], Tensor):
                self.state[name] = torch.full((), self.state[name], dtype=dtype, device=self.device)
        return self.state["scale"]  # type: ignore[no-any-return]

    def get_scale(self) -> float:
        """`scale` as a number. This waits for the device."""
        return float(self.state["scale"])

    def state_dict(self) -> dict[str, Any]:
        """`state`, in plain numbers."""
        return {name: value.item() if isinstance(value, Tensor) else value for name, value in self.state.items()}

    def update(self, overflow: bool | Tensor) -> None:
        """Halve the scale after an `overflow`, and double it after a long run of steps without one."""
        torch_compat.update_loss_scale(self.state, torch.as_tensor(overflow).to(self.scale))


def is_exhausted(scale: float) -> bool:
    """Whether the loss `scale` is so small that it cannot be the cause of an overflow."""
    return scale < 2.0**-14


class Precision:
    """Applies the precision `name` to the model, its batches and its steps, on devices such as `device`."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.device_type = device.type
        self.half = _AUTOCAST.get(name)
        self.dtype = _CONVERTED.get(name)
        """What the weights and the batches are converted to, if anything."""
        self.scaler = LossScale(device) if name == "16-mixed" else None

    @property
    def scale(self) -> float:
        """The factor on the loss: 1, except under 16-mixed. Then this waits for the device."""
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def autocast(self) -> AbstractContextManager[Any]:
        """Autocast for a step, to enter in the thread that runs it. No casts are cached: a step may change weights."""
        return _NOTHING if self.half is None else torch.autocast(self.device_type, self.half, cache_enabled=False)

    def default_dtype(self) -> AbstractContextManager[Any]:
        """The context in which new tensors get this precision."""
        return _NOTHING if self.dtype is None else _DEFAULT_DTYPES[self.dtype]

    def convert_model(self, model: nn.Module) -> None:
        """Convert `model` in place."""
        if self.dtype == torch.float64:
            model.double()
        elif self.dtype is not None:
            model.to(self.dtype)

    def convert_batch(self, batch: Any) -> Any:
        """`batch`, with its floating-point tensors converted."""
        if (dtype := self.dtype) is None:
            return batch
        return tree.map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch)


class _DefaultDtype:
    """A context that sets torch's default dtype. That is process-wide, so the last thread to leave restores it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._lock = threading.Lock()
        self._inside = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before = torch.get_default_dtype()
            self._inside += 1
            torch.set_default_dtype(self._dtype)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.set_default_dtype(self._before)


_DEFAULT_DTYPES = {dtype: _DefaultDtype(dtype) for dtype in _CONVERTED.values()}

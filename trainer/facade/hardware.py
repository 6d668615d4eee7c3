"""Lightning's objects for a device type and a precision. Its monitors and summaries ask them; our loop does not."""

from typing import Any

import torch

from instep.core import lightning_compat
from instep.core.precision import LossScale

_ACCELERATORS = {"cuda": "CUDAAccelerator", "mps": "MPSAccelerator"}


def accelerator_for(device: torch.device, model: Any) -> Any:
    """Lightning's accelerator for `device`, from the package of `model`. An unknown type gets the CPU's."""
    return lightning_compat.stock(model, f"accelerators.{_ACCELERATORS.get(device.type, 'CPUAccelerator')}")()


def precision_plugin_for(precision: str, device: torch.device, scaler: LossScale | None, model: Any) -> Any:
    """Lightning's plugin for `precision` on `device`, with the run's `scaler`, from the package of `model`."""

    def stock(name: str) -> Any:
        return lightning_compat.stock(model, f"plugins.{name}")

    if precision.endswith("mixed"):
        scaler = scaler or LossScale(device) if precision == "16-mixed" else None
        return stock("MixedPrecision")(precision, device.type, scaler)
    if "16" in precision:
        return stock("HalfPrecision")(precision)
    return stock("DoublePrecision" if precision == "64-true" else "Precision")()

"""Whether a batch that is predicted again gives the output that a folder holds, but for rounding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from instep.strategies import tree

from .serialization import Location

_BY_DTYPE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_SINGLE = 1e-4


def tolerance_of(precision: str, device: torch.device) -> float:
    """The least relative error to allow at this `precision` on `device`, whose kernels may use TF32."""
    return 5e-2 if "16" in precision else 0.0 if "64" in precision else 0.0 if device.type == "cpu" else 5e-3


def differences(one: Any, other: Any, tolerance: float, at: Location = ()) -> Iterator[Location]:
    """The paths, under `at`, where the encoded outputs `one` and `other` differ beyond `tolerance` and rounding."""
    parts, others = tree.children(one), tree.children(other)
    if parts is not None and others is not None and parts.keys() == others.keys():
        for key in parts:
            yield from differences(parts[key], others[key], tolerance, (*at, key))
    elif parts is not None or others is not None or not _alike(one, other, tolerance):
        yield at


def _alike(one: Any, other: Any, tolerance: float) -> bool:
    if type(one) is float is type(other):  # it may have come from a float32
        one, other, tolerance = *torch.tensor([one, other], dtype=torch.float64), max(tolerance, _SINGLE)
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and bool(one == other)
    if one.is_nested or other.is_nested:
        return not any(True for _ in differences(list(one.unbind()), list(other.unbind()), tolerance))
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = one.to_dense(), other.to_dense()
    if not one.numel() or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    tolerance = max(tolerance, _BY_DTYPE.get(one.dtype, _SINGLE))
    one, other = (own.to(torch.complex128 if own.is_complex() else torch.float64) for own in (one, other))
    scale = float(one.abs().nan_to_num(0, 0, 0).mean())
    return torch.allclose(one, other, rtol=tolerance, atol=tolerance * scale, equal_nan=True)

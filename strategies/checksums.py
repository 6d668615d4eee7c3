"""A checksum of a tensor, for comparing it between ranks or with its past."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """A sum of the bits as integers, which no order of addition can change. Of a shard, it covers this rank's part."""
    values = tensor.detach()
    values = values.to_local() if isinstance(values, DTensor) else values
    if values.is_meta or (values.layout == torch.strided and not values.untyped_storage().nbytes()):
        return torch.zeros((), dtype=torch.int64)
    values = values.dequantize() if values.is_quantized else values.to_dense()
    real = torch.view_as_real(values) if values.is_complex() else values
    return real.view(_INTEGERS[real.element_size()]).sum(dtype=torch.int64)

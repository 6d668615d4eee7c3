"""A checksum of a tensor, for comparing it between ranks or with its past."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import regions

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIXED = 0x2545F4914F6CDD1D
_CHUNK = 1 << 20
_SUMMED, _MOST_PARTS = 1 << 16, 16
FINGERPRINTS = 1 << 64


def checksum(tensor: Tensor) -> Tensor:
    """The bits of `tensor`, summed as integers so that their order is irrelevant. A shard sums its own part."""
    values = tensor.detach()
    values = values.to_local() if isinstance(values, DTensor) else values
    if values.is_meta or (values.layout == torch.strided and not values.untyped_storage().nbytes()):
        return torch.zeros((), dtype=torch.int64)
    values = values.dequantize() if values.is_quantized else values.to_dense()
    real = torch.view_as_real(values) if values.is_complex() else values
    bits = real.view(_INTEGERS[real.element_size()])
    if bits.numel() <= _SUMMED:
        return bits.sum(dtype=torch.int64)
    parts = max(_SUMMED, bits.numel() // _MOST_PARTS)  # the sum makes a copy in int64
    return torch.stack([own.sum(dtype=torch.int64) for own in bits.reshape(-1).split(parts)]).sum()


def fingerprint(tensor: Tensor) -> int:
    """A hash of the values of `tensor` and their positions. The shards' hashes add up to the whole's, modulo 2**64.

    Values count as float32, so a change of precision that loses nothing does not show.
    """
    values, region = regions.local(tensor), regions.region_of(tensor)
    values = (values.real if values.is_complex() else values).reshape(regions.sizes_of(region) or (1,))
    places = [torch.arange(axis.start, axis.stop, device=values.device) for axis in region or (slice(0, 1),)]
    odd = [(own + 1 + number) * (own + _MIXED) * _MIXED | 1 for number, own in enumerate(places)]
    total, rows = 0, max(1, _CHUNK * len(values) // max(1, values.numel()))
    for part, factors in zip(values.split(rows), odd[0].split(rows), strict=True):
        bits = part.float().contiguous().view(torch.int32).long()
        for own in reversed([factors, *odd[1:]]):
            bits = (bits * own).sum(-1)
        total += int(bits)
    return total % FINGERPRINTS

"""Random bits as a function of a key and of coordinates. Padding an axis at its end leaves the others as they are.

Each axis has a hashed word for each of its positions. An element's bits are its words, combined and scrambled.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Words = NDArray[np.uint64]

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # those of SplitMix64
_MULTIPLIERS = {torch.int32: (0x7FEB352D, 0x2C1B3C6D), torch.int64: (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)}
_DIGITS = {torch.float64: 52, torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}


def fold(key: int, *numbers: int) -> int:
    """A 64-bit key that depends on `key` and on `numbers`."""
    for number in numbers:
        key = (key + (number + 1) * _GOLDEN) & _MASK
        key = (key ^ key >> 30) * _FIRST & _MASK
        key = (key ^ key >> 27) * _SECOND & _MASK
        key ^= key >> 31
    return key


def fold_each(keys: Words | int, numbers: Words) -> Words:
    """`fold` of `keys` and `numbers`, element by element."""
    own: Words = (numbers + np.uint64(1)) * np.uint64(_GOLDEN) + np.asarray(keys, np.uint64)
    own = (own ^ own >> np.uint64(30)) * np.uint64(_FIRST)
    own = (own ^ own >> np.uint64(27)) * np.uint64(_SECOND)
    return own ^ own >> np.uint64(31)


def words_of(shape: Sequence[int], key: int, given: Mapping[int, Words]) -> Tensor:
    """The words of all axes of `shape` under `key`, end to end. Axes that hold samples have theirs `given`."""
    axes = [
        given[axis] if axis in given else fold_each(fold(key, axis), np.arange(size, dtype=np.uint64))
        for axis, size in enumerate(shape or (1,))
    ]
    return torch.from_numpy(np.concatenate(axes).view(np.int64))


def bits_of(words: Tensor, shape: Sequence[int], device: torch.device, wide: bool) -> Tensor:
    """Random integers of `shape` on `device`, from its `words`. They have 64 bits if `wide`, and otherwise 32."""
    words = (words if wide else words.int()).to(device, non_blocking=device.type != "mps")
    axes: list[Tensor] = list(words.split(list(shape) or [1]))
    bits, *others = axes
    for own in others:
        bits = bits[..., None] ^ own
    first, second = _MULTIPLIERS[bits.dtype]
    bits = bits.mul_(first) if others else bits * first
    bits = bits.bitwise_xor_(bits >> (32 if wide else 16)).mul_(second)
    return bits if shape else bits.new_empty(()).copy_(bits[0])


def below(bits: Tensor, probability: float) -> Tensor:
    """A boolean mask that is true with a `probability` below 1, from 32 `bits` for each element."""
    return bits < int(probability * 2**32) - 2**31


def uniform(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers of `dtype` strictly between 0 and 1, from the highest of `bits`."""
    digits = _DIGITS[dtype]
    return (bits >> (8 * bits.element_size() - digits)).to(dtype).add_(2 ** (digits - 1) + 0.5).mul_(2.0**-digits)


def normal(unit: Tensor) -> Tensor:
    """Turn the uniform numbers `unit` into standard normal ones, in place."""
    return unit.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

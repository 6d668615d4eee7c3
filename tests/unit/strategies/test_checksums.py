"""The checksum by which ranks compare tensors."""

import pytest
import torch

from instep.strategies.checksums import checksum


@pytest.mark.parametrize("size", [5, (1 << 16) + 1, (1 << 21) + 3])
def test_it_is_the_sum_of_the_bits_at_any_size_and_in_any_layout(size):
    values = torch.randn(size, 2)
    expected = sum(values.view(torch.int32).numpy().sum(0, dtype="int64").tolist())
    assert int(checksum(values)) == int(checksum(values.T)) == expected

"""Copying batches to an accelerator without making the host or the model wait."""

from typing import Any

import torch
from torch import Tensor

from instep.strategies import tree


class Uploader:
    """Copies from pinned memory, on a stream of its own.

    The host is ahead of the device, so a batch's copy overlaps the step before it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = None if device.type == "mps" else torch.Stream(device)  # MPS shares its memory with the host

    def __call__(self, batch: Any) -> Any:
        if self.stream is not None:
            computing = torch.accelerator.current_stream(self.device)
            with self.stream:
                batch = tree.map_tensors(lambda tensor: self._copy(tensor, computing), batch)
            computing.wait_stream(self.stream)
        return tree.to_device(batch, self.device)  # whatever else has a `to` method

    def _copy(self, tensor: Tensor, computing: torch.Stream) -> Tensor:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or not tensor.is_contiguous():
            return tensor
        copy = tensor.pin_memory().to(self.device, non_blocking=True)
        copy.record_stream(computing)  # or its memory could be reused while the step still reads it
        return copy

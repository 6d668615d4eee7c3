"""Copying batches to an accelerator without making the host or the model wait."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.watchdog.heartbeat import Heartbeat

_MOST_AHEAD = 2


class Uploader:
    """Copies to `device` from pinned memory, on a stream of its own.

    The host is ahead of the device, so a batch's copy overlaps the step before it. It gets only a few batches ahead,
    since each holds memory. `heartbeat` is told when it waits.
    """

    def __init__(self, device: torch.device, heartbeat: Heartbeat) -> None:
        self.device = device
        self.heartbeat = heartbeat
        self.stream = None if device.type == "mps" else torch.Stream(device)  # MPS shares its memory with the host
        self._steps: deque[torch.Event] = deque()
        """For each recent upload, an event that marks the end of the work queued before it."""

    def __call__(self, batch: Any) -> Any:
        if self.stream is not None:
            computing = torch.accelerator.current_stream(self.device)
            self._hold_back(computing)
            with self.stream:
                batch = tree.map_where(tree.can_move, lambda own: self._copy(own, computing), batch)
            computing.wait_stream(self.stream)
        return tree.to_device(batch, self.device)

    def _hold_back(self, computing: torch.Stream) -> None:
        if len(self._steps) == _MOST_AHEAD:
            with self.heartbeat.waiting_for_device:
                self._steps.popleft().synchronize()
        self._steps.append(torch.Event(self.device))
        self._steps[-1].record(computing)

    def _copy(self, value: Any, computing: torch.Stream) -> Any:
        """Copy a plain CPU tensor. Anything else is left to its own `to`, which may skip or convert some parts."""
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or not value.is_contiguous():
            return value
        copy = value.pin_memory().to(self.device, non_blocking=True)
        copy.record_stream(computing)  # or its memory could be reused while the step still reads it
        return copy

"""Cutting a rank's share into micro-batches that fit in memory, and a micro-batch among a process's replicas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from instep.data.share import Rows, Share
from instep.data.transfer import Transfer
from instep.strategies import tree
from instep.strategies.schedule import Schedule


@dataclass(slots=True)
class MicroBatch:
    """The samples of one forward pass."""

    batch: Any
    rows: Rows
    """How many samples `batch` holds. Empty if there is no batch: the pass then runs none of the user's code."""
    start: int
    """The place of its first sample among all those of the update, in the order that one process would see."""
    number: int
    """Which of the window's batches it comes from."""
    position: int = 0
    """Its index among that batch's micro-batches on this rank."""
    last: bool = True
    """Whether it is that batch's last micro-batch on this rank."""
    dummy: bool = False
    """A dummy batch runs only to keep this rank in step. It has no weight and leaves no trace."""


class MicroBatcher:
    """Cuts shares into micro-batches.

    Args:
        transfer: Puts a share's batch on the first device.
        devices: Where each of this rank's replicas takes its input.
        setting: The Trainer's `micro_batch_size`.
    """

    def __init__(self, transfer: Transfer, devices: Sequence[torch.device], setting: int | str | None) -> None:
        self.transfer = transfer
        self.devices = devices
        self.automatic = setting == "auto"
        self.size = setting if isinstance(setting, int) else None
        """The most samples that one replica takes in a pass. None for no limit."""

    def count(self, samples: int) -> int:
        """How many passes a share of `samples` takes."""
        return 1 if self.size is None else max(1, -(-samples // (self.size * len(self.devices))))

    def cut(self, share: Share, loader_index: int, number: int, start: int, schedule: Schedule) -> list[MicroBatch]:
        """A share's micro-batches. There is always at least one, if need be with no batch.

        Args:
            share: What to cut.
            loader_index: The index of its loader, for the transfer hooks.
            number: The share's place in its window.
            start: The place of its first sample in the update.
            schedule: Says whether to add dummy batches.
        """
        if share.size and self.size is None:  # the usual case: every rank has one pass
            return [MicroBatch(self.transfer.batch_of(share, loader_index), share.rows, start, number)]
        most = self.count(max(share.sizes))
        if not share.size and not schedule.pass_count(0, most):
            return [MicroBatch(None, (), start, number)]
        batch = self.transfer.batch_of(share, loader_index)
        parts = self.transfer.splitter.split(batch, share.rows, self.count(share.rows[0]))
        own = len(parts) if share.size else 0
        count = schedule.pass_count(own, most)
        micro_batches = []
        for position in range(count):
            dummy = position >= own
            batch, rows = parts[0 if dummy else position]
            micro_batches.append(MicroBatch(batch, rows, start, number, position, position == count - 1, dummy))
            start += 0 if dummy else rows[0]
        return micro_batches

    def spread(self, micro_batch: MicroBatch) -> list[MicroBatch]:
        """A part of `micro_batch` for each replica that gets samples, on that replica's device."""
        if not micro_batch.rows:
            return []
        if len(self.devices) == 1:
            return [micro_batch]
        split = self.transfer.splitter.split(micro_batch.batch, micro_batch.rows, len(self.devices))
        parts, start = [], micro_batch.start
        for (batch, rows), device in zip(split, self.devices, strict=False):
            parts.append(replace(micro_batch, batch=tree.to_device(batch, device), rows=rows, start=start))
            start += rows[0]
        return parts

    def halve(self, shares: Sequence[Share], error: BaseException, whole: bool = False) -> None:
        """Halve `size`, or raise if it is one sample already.

        Args:
            shares: The shares that did not fit.
            error: The out-of-memory error.
            whole: Whether a share goes to one replica, as in prediction, and not to all of them.
        """
        share = max(shares, key=lambda share: max(share.sizes))
        each = -(-max(share.sizes) // (1 if whole else len(self.devices)))
        now = min(self.size or each, each)
        if now == 1:
            raise torch.OutOfMemoryError(
                f"One sample does not fit in memory: global batch {sum(share.sizes)} = "
                f"{len(share.sizes) * len(self.devices)} replica(s) × {each}, cut down to micro-batches of 1. Try "
                "precision='bf16-mixed', strategy=fsdp or model_parallel_ddp, or activation checkpointing."
            ) from error
        self.size = -(-now // 2)

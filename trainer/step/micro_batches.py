"""One pass: a piece of a share goes through the wrapped model, on all of this rank's replicas."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from instep.core.context import StepContext
from instep.core.precision import Precision
from instep.core.rng import Key, seed_all
from instep.data.batches import Splitter
from instep.data.share import Rows, Share
from instep.strategies.base import Strategy
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase


@dataclass(slots=True)
class MicroBatch:
    batch: Any
    rows: Rows
    dummy: bool = False
    """Runs only to keep this rank in step. It has no weight and leaves no trace."""


class Runner:
    def __init__(
        self,
        model: nn.Module,
        wrapped: nn.Module,
        strategy: Strategy,
        precision: Precision,
        context: StepContext,
        transfer: Callable[[Any, int, int], Any],
        micro_batch_size: int | str | None,
    ) -> None:
        self.model, self.wrapped, self.strategy, self.world = model, wrapped, strategy, strategy.world
        self.precision, self.context, self.transfer = precision, context, transfer
        self.devices = strategy.replica_devices
        self.retries = micro_batch_size == "auto"
        self.micro = micro_batch_size if isinstance(micro_batch_size, int) else None
        self.splitter = Splitter()
        self.key: Key = ()
        """Of the latest pass's noise."""
        self.homes = [(name, p, p.device) for name, p in model.named_parameters() if self.devices[0].type != "cpu"]
        self._takes_index: dict[str, bool] = {}

    def prepare(self, share: Share, loader: int) -> Any:
        """The share's batch, through the transfer hooks and on the device."""
        if not share.on_device:
            share.batch = self.transfer(self.precision.convert_batch(share.batch), loader, share.index)
            share.on_device = True
        return share.batch

    def for_hooks(self, share: Share, loader: int) -> Any:
        """Hooks may hold collectives, so they run on every rank: with no samples, on a batch of no rows."""
        batch = self.prepare(share, loader)
        return batch if share.size else self.splitter.emptied(batch, share.rows)

    def piece_count(self, samples: int) -> int:
        return 1 if self.micro is None else max(1, -(-samples // (self.micro * len(self.devices))))

    def pieces(self, share: Share, loader: int, lockstep: bool) -> list[MicroBatch]:
        """With `lockstep`, stand-ins give every rank as many pieces as the one with the most."""
        if not share.size and not lockstep:
            return []
        split = self.splitter.split(self.prepare(share, loader), share.rows, self.piece_count(share.rows[0]))
        pieces = [MicroBatch(batch, rows) for batch, rows in split] if share.size else []
        missing = self.piece_count(max(share.sizes)) - len(pieces) if lockstep else 0
        return pieces + [MicroBatch(*split[0], dummy=True)] * missing

    def spread(self, piece: MicroBatch) -> list[tuple[Any, int]]:
        """A batch and its size for each replica that gets samples."""
        if len(self.devices) == 1:
            return [(piece.batch, piece.rows[0])]
        parts = self.splitter.split(piece.batch, piece.rows, len(self.devices))
        return [
            (move_data_to_device(b, device), rows[0]) for (b, rows), device in zip(parts, self.devices, strict=False)
        ]

    def arguments(self, step: str, batch: Any, index: int, extra: tuple[int, ...]) -> tuple[Any, ...]:
        if step not in self._takes_index:
            parameters = list(inspect.signature(getattr(self.model, step)).parameters.values())
            named = [p for p in parameters if p.name != "dataloader_idx" and p.kind != p.VAR_KEYWORD]
            self._takes_index[step] = len(named) > 1 or any(p.kind == p.VAR_POSITIONAL for p in named)
        return (batch, index, *extra) if self._takes_index[step] else (batch, *extra)

    def forward(self, step: str, calls: Sequence[tuple[Any, ...]], key: Key) -> list[Any]:
        self.world.heartbeat.enter(Phase.FORWARD)
        seed_all(key, self.strategy.devices)
        self.key = key
        self.context.in_step = True
        try:
            with self.strategy.no_sync(self.wrapped), self.precision.default_dtype():
                outputs: list[Any] = self.wrapped(step, calls)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                error.add_note("This replica's share is one sample. Set sync_batchnorm=True, or drop_last=True.")
            raise
        finally:
            self.context.in_step = False
            self._check_homes()
        return outputs

    def _check_homes(self) -> None:
        for name, parameter, home in self.homes:
            if parameter.device != home:
                owner, devices = name.rpartition(".")[0] or name, self.strategy.devices
                index = devices.index(parameter.device) if parameter.device in devices else 1
                raise ConfigError(
                    f"`{name}` moved from {home} to {parameter.device} during forward. Place it once, with "
                    f"strategy=model_parallel_ddp and `device_map={{'{owner}': {index}}}`."
                )

    def halve(self, shares: Sequence[Share], error: BaseException, whole: bool = False) -> None:
        """Halve the micro-batch after running out of memory. With `whole`, a share is one replica's."""
        share = max(shares, key=lambda share: max(share.sizes))
        each = -(-max(share.sizes) // (1 if whole else len(self.devices)))
        now = min(self.micro or each, each)
        if now == 1:
            raise torch.OutOfMemoryError(
                f"One sample does not fit in memory: global batch {sum(share.sizes)} = "
                f"{len(share.sizes) * len(self.devices)} replica(s) × {each}, cut down to micro-batches of 1. Try "
                "precision='bf16-mixed', strategy=fsdp or model_parallel_ddp, or activation checkpointing."
            ) from error
        self.micro = -(-now // 2)


def is_out_of_memory(error: BaseException) -> bool:
    allocator = isinstance(error, RuntimeError) and (
        "can't allocate memory" in str(error) or "out of memory" in str(error)
    )
    return allocator or isinstance(error, torch.OutOfMemoryError | MemoryError)

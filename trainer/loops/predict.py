"""Prediction deals out whole batches, so that outputs of any shape come back as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from instep.checkpoints.predictions import Folder
from instep.core.rng import Key
from instep.data.distribute import DistributedLoader
from instep.data.merge import Merger
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.step.memory_retry import is_out_of_memory
from instep.step.snapshot import Snapshot
from instep.step.trial import try_other_size
from instep.strategies import tree
from instep.strategies.bundle import Arguments
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .evaluate import EvaluationLoop

_CPU = torch.device("cpu")


@dataclass(kw_only=True, eq=False)
class PredictionLoop(EvaluationLoop):
    """Runs `predict_step` on this rank's batches, and keeps the outputs or writes them to a folder."""

    folder: Folder | None
    keeps_outputs: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outputs: list[dict[int, Any]] = []
        """This rank's, for each loader, by batch index."""
        self._schedule = self.model.strategy.build_schedule()

    def _run_loader(self, loader: DistributedLoader, loader_index: int | None, aggregator: Aggregator) -> None:
        mesh = self.world.mesh
        writer = None if self.folder is None else self.folder.writer(loader_index or 0)
        done = set() if writer is None else writer.done
        if done and self.folder is not None:
            self.reporter.say(f"going on after the {len(done)} batches that {self.folder.path} holds")
        own = self._shares(loader, wanted=lambda index: index % mesh.data_size == mesh.data_rank and index not in done)
        self.outputs.append({})
        self._merger = Merger()
        try:
            for shares in self._one_for_each_replica(own):
                for share in shares:
                    self._call_batch_hooks("start", share, loader_index)
                for share, output in zip(shares, self._predict(shares, loader_index), strict=True):
                    self._call_batch_hooks("end", share, loader_index, output)
                    if writer is not None and mesh.leads_share:
                        writer.add(share.index, output)
                    elif self.keeps_outputs:
                        self.outputs[-1][share.index] = tree.to_device(output, _CPU)
                    self.reporter.advance(share.size * mesh.data_size, share.index + 1, {})
            for call in self._schedule.dummy_predictions():
                self._forward([call], self.seeder.key(self._key))
        finally:
            if writer is not None:
                with self.world.heartbeat.during(Phase.CHECKPOINT):
                    writer.flush()
        loader.source.confirm()
        if aggregator.steps or aggregator.epoch or self.model.context.queues[0]:
            raise ConfigError("`self.log` does not work in prediction. Return the value from `predict_step`.")

    def _one_for_each_replica(self, shares: Iterator[Share]) -> Iterator[list[Share]]:
        while group := list(islice(shares, len(self.batcher.devices))):
            yield group

    def _predict(self, shares: list[Share], loader_index: int | None) -> list[Any]:
        """Ranks predict independently, so one that runs out of memory tries again by itself."""
        while True:
            try:
                return self._predict_in_micro_batches(shares, loader_index)
            except Exception as error:
                if not (self.batcher.automatic and is_out_of_memory(error)):
                    raise
                self.batcher.halve(shares, error, whole=True)

    def _predict_in_micro_batches(self, shares: list[Share], loader_index: int | None) -> list[Any]:
        transfer, devices = self.batcher.transfer, self.batcher.devices
        micro_batches = []
        for share in shares:
            count = -(-share.size // (self.batcher.size or share.size))
            parts = transfer.splitter.split(transfer.batch_of(share, loader_index or 0), share.rows, count)
            micro_batches += [(share.index, position, batch, rows[0]) for position, (batch, rows) in enumerate(parts)]
        outputs: dict[int, list[tuple[Any, int]]] = {share.index: [] for share in shares}
        for start in range(0, len(micro_batches), len(devices)):
            group = micro_batches[start : start + len(devices)]
            calls = []
            for (index, _, batch, _), device in zip(group, devices, strict=False):
                moved = batch if device == devices[0] else tree.to_device(batch, device)
                calls.append(self.model.arguments(self.step, moved, index, loader_index))
            self._schedule.before_prediction(calls[0])
            results = self._forward(calls, self.seeder.pass_key((*self._key, loader_index or 0), *group[0][:2]))
            for (index, _, _, size), result in zip(group, results, strict=True):
                outputs[index].append((result, size))
        return [self._merged(share, loader_index, *zip(*outputs[share.index], strict=True)) for share in shares]

    def _merged(self, share: Share, loader_index: int | None, outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
        def trial() -> Any:
            if not self._schedule.ranks_run_alone:
                return None
            transfer, snapshot = self.batcher.transfer, Snapshot(self.model.module)
            return try_other_size(self.model, self.step, transfer, share, loader_index, sizes[0], snapshot)

        return self._merger.merge(outputs, sizes, trial=trial)

    def _forward(self, calls: list[Arguments], key: Key) -> list[Any]:
        with self.model.in_step(key):
            return self.model.strategy.run_forward(self.model.wrapped, self.step, calls)

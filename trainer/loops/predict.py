"""Prediction deals out whole batches, so that outputs of any shape come back as they are."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any

import torch

from instep.checkpoints import predictions, same_outputs, serialization
from instep.checkpoints.predictions import Folder, ShardWriter
from instep.core import lightning_compat
from instep.core.rng import Key
from instep.data.distribute import DistributedLoader
from instep.data.fingerprint import fingerprint
from instep.data.merge import Merger
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.step.memory_retry import is_out_of_memory
from instep.step.noise.places import place_in_batch
from instep.step.noise.prober import NoisyPass
from instep.step.snapshot import Snapshot
from instep.step.trial import try_other_size
from instep.strategies import tree
from instep.strategies.bundle import Arguments
from instep.strategies.errors import ConfigError, listed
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
        """This rank's outputs, for each loader, by batch index."""
        self.indices: list[list[list[Any]]] = []
        """For a prediction writer: the samples of this rank's batches, for each loader that has indices."""
        self.latest_indices: list[Any] = []
        self._inputs: dict[int, int] = {}
        """The fingerprints of the batches that are under way, by index."""
        self._schedule = self.model.strategy.build_schedule()

    def _run_loader(self, loader: DistributedLoader, loader_index: int | None, aggregator: Aggregator) -> None:
        mesh = self.world.mesh
        writer = None if self.folder is None else self.folder.writer(loader_index or 0)
        own = self._shares(loader, wanted=lambda index: index % mesh.data_size == mesh.data_rank)
        if writer is not None:
            own = self._not_done(own, writer, loader_index)
        self.outputs.append({})
        self.indices.append([])
        writers = [own for own in self.hooks.callbacks if lightning_compat.is_callback(own, "BasePredictionWriter")]
        writes_at_end = any(own.interval.on_epoch for own in writers)
        self._merger = Merger()
        try:
            for shares in self._one_for_each_replica(own):
                for share in shares:
                    self._call_batch_hooks("start", share, loader_index)
                for share, output in zip(shares, self._predict(shares, loader_index), strict=True):
                    self.latest_indices = list(share.samples or ()) if writers else []
                    self.indices[-1] += [self.latest_indices] if writes_at_end and share.samples else []
                    self._call_batch_hooks("end", share, loader_index, output)
                    inputs = self._inputs.pop(share.index, 0)
                    if writer is not None and mesh.leads_share:
                        writer.add(share.index, output, inputs)
                    if self.keeps_outputs or writes_at_end:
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

    def _not_done(self, shares: Iterator[Share], writer: ShardWriter, loader_index: int | None) -> Iterator[Share]:
        """The `shares` that the folder lacks. Each of the others is checked, so that no stale output stays."""
        assert self.folder is not None
        load = lru_cache(maxsize=16)(writer.done.load)
        if writer.done:
            how = " by predicting each again, since the model's arguments have changed" * self.folder.doubtful
            self.reporter.say(
                f"checking the {len(writer.done)} batches that {self.folder.path} holds{how}, and going on"
            )
        for share in shares:
            writer.first_size = writer.first_size or share.size
            inputs, position = fingerprint(share.batch), writer.done.position(share.index)
            if position is None:
                self._inputs[share.index] = inputs
                yield share
                continue
            if writer.had_other_inputs(position, inputs):
                self.folder.refuse(f"other data or batches: the inputs of batch {share.index} differ")
            if self.folder.doubtful or share.index in writer.done.witnesses:
                saved = load(int(writer.done.homes[position]))[share.index][0]
                if (place := self._first_difference(share, saved, loader_index)) is not None:
                    self.folder.refuse(
                        f"other code or settings: `{place}` of batch {share.index} differs from the saved one"
                    )
            writer.reused += 1
            self.reporter.advance(0, share.index + 1, {})

    def _first_difference(self, share: Share, saved: Any, loader_index: int | None) -> str | None:
        """Predict `share` again and compare it with `saved`. What differs in each try, such as a time, is left out."""
        tolerance = same_outputs.tolerance_of(str(self.settings.precision), self.model.device)
        first = self._predict_again(share, loader_index, with_hooks=False)
        places = list(same_outputs.differences(saved, first, tolerance))
        if places:
            tries = [self._predict_again(share, loader_index, with_hooks=True) for _ in range(2)]
            noisy = list(same_outputs.differences(tries[0], tries[1], tolerance))
            if noisy:
                names = listed([serialization.describe(("output", *at)) for at in noisy])
                warnings.warn(
                    f"{names} differs each time it is predicted, so the saved predictions cannot be checked there. If "
                    "your code has changed, pass overwrite=True.",
                    stacklevel=1,
                )
            places = list(same_outputs.differences(saved, tries[0], tolerance))
            places = [at for at in places if not any(at[: len(own)] == own for own in noisy)]
        return serialization.describe(("output", *places[0])) if places else None

    def _predict_again(self, share: Share, loader_index: int | None, with_hooks: bool) -> Any:
        """Predict `share` and undo the side effects. Its hooks, which may write files, run only `with_hooks`."""
        snapshot = Snapshot(self.model.module, callbacks=self.hooks.callbacks, code=False)
        share = replace(share, batch=tree.map_tensors(torch.clone, share.batch))
        if with_hooks:
            self._call_batch_hooks("start", share, loader_index)
        (output,) = self._predict([share], loader_index)
        if with_hooks:
            self._call_batch_hooks("end", share, loader_index, output)
        encoded = predictions.encode(output)[0]
        snapshot.restore()
        return encoded

    def _one_for_each_replica(self, shares: Iterator[Share]) -> Iterator[list[Share]]:
        while group := list(islice(shares, len(self.batcher.devices))):
            yield group

    def _predict(self, shares: list[Share], loader_index: int | None) -> list[Any]:
        """Predict `shares`. Ranks work independently, so one that runs out of memory tries again by itself."""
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
            starts = accumulate((rows[0] for _, rows in parts), initial=0)
            micro_batches += [(share, *own) for own in zip(range(count), parts, starts, strict=False)]
        outputs: dict[int, list[tuple[Any, int]]] = {share.index: [] for share in shares}
        key = (*self._key, loader_index or 0)
        for start in range(0, len(micro_batches), len(devices)):
            group = micro_batches[start : start + len(devices)]
            calls = []
            for (share, _, (batch, _), _), device in zip(group, devices, strict=False):
                moved = batch if device == devices[0] else tree.to_device(batch, device)
                calls.append(self.model.arguments(self.step, moved, share.index, loader_index))
            pass_key, noisy = self.seeder.pass_key(key, group[0][0].index, group[0][1]), None
            if self.noise is not None:
                places = [place_in_batch(self.seeder, key, share, at, rows) for share, _, (_, rows), at in group]
                whole, undo = [share for share, *_ in group], partial(Snapshot, self.model.module)
                noisy = NoisyPass(self.step, loader_index, calls, whole, places, pass_key, self._schedule, undo)
                self.noise.begin_update()
                self.noise.before(noisy)
            self._schedule.before_prediction(calls[0])
            results = self._forward(calls, pass_key)
            if self.noise is not None and noisy is not None:
                self.noise.after(noisy)
            for (share, _, (_, rows), _), result in zip(group, results, strict=True):
                outputs[share.index].append((result, rows[0]))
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

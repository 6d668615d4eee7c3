"""Prediction deals out whole batches, so that outputs of any shape come back as they are."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from instep.checkpoints import predictions
from instep.data.batches import merge
from instep.data.loaders import DistributedLoader
from instep.data.share import Share
from instep.runtime.session import Session
from instep.step.micro_batches import is_out_of_memory
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .evaluate import Evaluation

_CPU = torch.device("cpu")


class Prediction(Evaluation):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "predict")
        self.runner, self.request = session.runner, session.request
        self.outputs: list[dict[int, Any]] = []
        """This rank's, for each loader, by batch index."""
        self.folder: predictions.Folder | None = None
        self.dummy: Any = None

    def run(self, sanity: bool = False) -> list[dict[str, float]]:
        session, path = self.session, self.request.output_dir
        if path is not None:
            feeds = session.feeds("predict")
            identity = {
                "model": session.weights_fingerprint,
                "precision": str(self.trainer.precision),
                "data": [f"{feed.source.fingerprint()}-{feed.limit}" for feed in feeds],
            }
            self.folder = predictions.Folder(path, identity, session.seed, self.world)
        super().run()
        if self.folder is not None:
            self.folder.finish()
        return []

    def run_feed(self, feed: DistributedLoader, loader: int | None) -> None:
        number, world = loader or 0, self.world
        writer = None if self.folder is None else self.folder.writer(number)
        done = set() if writer is None else writer.done
        if done:
            self.session.reporter.say(f"going on after the {len(done)} batches that {self.request.output_dir} holds")
        own = self.shares(feed, wanted=lambda index: index % world.size == world.rank and index not in done)
        self.outputs.append({})
        try:
            for shares in self._rounds(own):
                for share in shares:
                    self.call_hooks("start", share, loader)
                for share, output in zip(shares, self._predict(shares, loader), strict=True):
                    self.call_hooks("end", share, loader, output)
                    if writer is not None:
                        writer.add(share.index, output)
                    elif self.request.return_predictions:
                        self.outputs[-1][share.index] = move_data_to_device(output, _CPU)
                    self.session.reporter.advance(share.size * world.size, share.index + 1, {})
        finally:
            if writer is not None:
                with world.heartbeat.during(Phase.CHECKPOINT):
                    writer.flush()
        feed.source.confirm()
        if self.aggregator.steps or self.aggregator.epoch or self.runner.context.queues[0]:
            raise ConfigError("`self.log` does not work in prediction. Return the value from `predict_step`.")

    def _rounds(self, shares: Iterator[Share]) -> Iterator[list[Share]]:
        """A batch for each replica."""
        while group := list(islice(shares, len(self.runner.devices))):
            yield group
        while self.runner.strategy.lockstep and self._keep_in_step(None):
            self.runner.forward(self.step, [self.dummy], self.key)

    def _keep_in_step(self, call: Any) -> bool:
        """Under lockstep, a rank that has run out of batches repeats one until all have. False once they have."""
        self.dummy = call or self.dummy
        busy, lacking = zip(*self.world.gather((call is not None, self.dummy is None)), strict=True)
        if any(busy) and any(lacking):
            borrowed = self.world.broadcast(move_data_to_device(call, _CPU), source=busy.index(True))
            self.dummy = self.dummy or move_data_to_device(borrowed, self.runner.devices[0])
        return any(busy)

    def _predict(self, shares: list[Share], loader: int | None) -> list[Any]:
        while True:
            try:
                return self._predict_in_pieces(shares, loader)
            except Exception as error:
                if not (self.runner.retries and is_out_of_memory(error)):
                    raise
                self.runner.halve(shares, error, whole=True)

    def _predict_in_pieces(self, shares: list[Share], loader: int | None) -> list[Any]:
        runner, extra = self.runner, () if loader is None else (loader,)
        pieces = [
            (share, position, batch, rows[0])
            for share in shares
            for position, (batch, rows) in enumerate(
                runner.splitter.split(
                    runner.prepare(share, loader or 0), share.rows, -(-share.size // (runner.micro or share.size))
                )
            )
        ]
        outputs: dict[int, list[tuple[Any, int]]] = {share.index: [] for share in shares}
        for start in range(0, len(pieces), len(runner.devices)):
            group = pieces[start : start + len(runner.devices)]
            calls = [
                runner.arguments(
                    self.step,
                    batch if device == runner.devices[0] else move_data_to_device(batch, device),
                    share.index,
                    extra,
                )
                for (share, _, batch, _), device in zip(group, runner.devices, strict=False)
            ]
            if runner.strategy.lockstep:
                self._keep_in_step(calls[0])
            results = runner.forward(self.step, calls, (*self.key, loader or 0, group[0][0].index, group[0][1]))
            for (share, _, _, size), result in zip(group, results, strict=True):
                outputs[share.index].append((result, size))
        return [merge(*zip(*own, strict=True)) for own in outputs.values()]

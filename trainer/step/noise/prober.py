"""Runs a step's probes, and undoes all that they change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from instep.core import generators, rng
from instep.core.rng import Key
from instep.data.share import Share
from instep.data.transfer import Transfer
from instep.step.placed_model import PlacedModel
from instep.step.snapshot import Snapshot, is_machinery
from instep.strategies import tracing_compat, tree
from instep.strategies.bundle import Arguments
from instep.strategies.object_graph import ObjectGraph
from instep.strategies.schedule import Schedule

from . import draws
from .draws import Place
from .iterators import Iterators
from .probe import Probe
from .watcher import Watcher

MakeBatch = Callable[[Sequence[int]], Any]
"""Gives a batch of copies of two samples, in an order of zeros and ones."""


@dataclass
class NoisyPass:
    """A forward pass, as exact noise needs to know it."""

    step: str
    loader_index: int | None
    calls: Sequence[Arguments]
    """The step's arguments, one entry for each replica, as in `shares` and `places`."""
    shares: Sequence[Share]
    places: Sequence[Place]
    key: Key
    """What the generators are seeded from, which differs between passes."""
    schedule: Schedule
    snapshot: Callable[[], Snapshot]


class Prober:
    """Probes the steps of `model`, on batches that go through `transfer`."""

    def __init__(self, model: PlacedModel, transfer: Transfer) -> None:
        self.model = model
        self.transfer = transfer
        self.around: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Makes a further context for each probe. Under manual optimisation it keeps the optimisers still."""
        self.running: Probe | None = None
        self.failure = ""
        """The error that ended the latest probe, if any did."""
        self.iterators = Iterators()

    def run(self, own: NoisyPass, replica: int) -> Probe | None:
        """The second probe for one `replica` of the pass `own`, or None if the step fails on every such batch.

        Probes first run without keeping activations, to save memory, and with them if the step takes gradients itself.
        """
        place, share, batch = own.places[replica], own.shares[replica], own.calls[replica][0]
        makers: list[MakeBatch] = [partial(self.transfer.splitter.copies, batch, place.rows)]
        if share.copies is not None:  # it comes first if the batch's first axis may have its size by chance
            shapes = [getattr(leaf, "shape", ()) for leaf in tree.leaves(batch)]
            unclear = place.rows == share.rows and any(place.rows[0] in shape[1:] for shape in shapes)
            makers.insert(0 if unclear else 1, partial(self._collated, share, own.loader_index))
        with rng.generators_kept(self.model.strategy.devices):
            for make, keeps in product(makers, (False, True)):
                first = self._run_one(own, replica, None, make, keeps)
                if not own.schedule.any_rank(first is None, own.step):
                    return self._run_one(own, replica, first, make, keeps)
        return None

    def _collated(self, share: Share, loader_index: int | None, order: Sequence[int]) -> Any:
        """Have the loader collate copies of two samples of `share` in this `order`, for a batch that cannot be cut."""
        assert share.copies is not None
        return self.transfer.batch_of(replace(share, batch=share.copies(order), on_device=False), loader_index or 0)

    def _run_one(self, own: NoisyPass, replica: int, first: Probe | None, make: MakeBatch, keeps: bool) -> Probe | None:
        model, call = self.model, None
        graph = ObjectGraph({"model": model.module}, _is_opaque, code=True, longest=256)
        held = [each for each in graph.objects if generators.is_generator(each) and not generators.is_global(each)]
        watcher = Watcher(model.strategy.devices, {f"`{graph.path_of(each)}`": each for each in held})
        probe = Probe(own.places[replica], first, watcher)
        with self._noting_failure():
            call = tree.to_device(make(probe.order), model.device), *own.calls[replica][1:]
        if own.schedule.any_rank(call is None, own.step) or call is None:
            return None
        if own.step == "predict_step":
            own.schedule.before_prediction(call)
        with (
            self.iterators.kept(graph),
            self._leaving_no_trace(probe, own.snapshot()),
            self._noting_failure(),
            nullcontext() if keeps else torch.autograd.graph.saved_tensors_hooks(lambda _: None, _not_kept),
            model.in_step(own.key),
        ):
            model.strategy.run_forward(model.wrapped, own.step, [call])
            self.failure = ""
            return probe
        return None

    @contextmanager
    def _leaving_no_trace(self, probe: Probe, snapshot: Snapshot) -> Iterator[None]:
        module, replays = self.model.module, dict(draws.replays)
        self.running = probe
        draws.replays.clear()
        try:
            with (
                tracing_compat.versions_kept([*module.buffers(), *module.parameters()]),
                torch.compiler.set_stance("force_eager"),
                self.model.context.trial(probe),
                self.around(),
            ):
                yield
        finally:
            self.running = None
            draws.replays.clear()
            draws.replays.update(replays)
            snapshot.restore()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _is_opaque(value: Any) -> bool:
    return issubclass(type(value), Tensor | Dataset | DataLoader) or is_machinery(value)


def _not_kept(_: None) -> Tensor:
    raise RuntimeError("This probe has kept no activations.")

"""Exact noise as a run uses it: the context of each pass, and the probes before and after one."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from instep.core import rng
from instep.core.rng import Key
from instep.data.share import Share
from instep.data.transfer import Transfer
from instep.step.placed_model import PlacedModel
from instep.step.snapshot import Snapshot
from instep.strategies import tracing_compat, tree
from instep.strategies.bundle import Arguments
from instep.strategies.distributed.thread_group import this_thread
from instep.strategies.schedule import Schedule

from . import draws, sites
from .draws import Draw, Draws, Place, Probed
from .layouts import Layout, Layouts
from .mode import KeyedNoise
from .probe import Line, Probe


def wide_key(key: Key) -> int:
    """64 bits that depend on `key`."""
    return rng.seed_of((*key, "high")) << 32 | rng.seed_of((*key, "low"))


@dataclass
class NoisyPass:
    """A forward pass, as exact noise needs to know it."""

    step: str
    loader_index: int | None
    calls: Sequence[Arguments]
    """For each replica, as `shares` and `places` are."""
    shares: Sequence[Share]
    places: Sequence[Place]
    key: Key
    """What the generators are seeded from, which differs between passes."""
    schedule: Schedule
    snapshot: Callable[[], Snapshot]


class ExactNoise:
    """Keys the noise in the steps of `model`. The probes' batches go through `transfer`.

        noise.before(a_pass)
        ...  # the pass, with each replica in `noise.in_replica()`
        noise.after(a_pass)

    A step is probed before its first pass. A draw that first appears later is keyed by a guess, and probed afterwards.
    """

    def __init__(self, model: PlacedModel, transfer: Transfer) -> None:
        self.model = model
        self.transfer = transfer
        self._devices = model.strategy.devices
        self.around_probe: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Under manual optimisation it keeps the optimisers still."""
        self.untied: list[str] = []
        """A sentence on each draw that could not be tied to samples."""
        self._known = Layouts()
        self._probed_steps: set[tuple[str, int | None]] = set()
        self._probed: Probed = {}
        self._places: Sequence[Place] = ()
        self._draws: dict[int, Draws] = {}
        """Those of the latest pass, by replica."""
        self._probe: Probe | None = None
        self._named: set[object] = set()
        self._failure = ""

    def begin_update(self) -> None:
        """No earlier pass will be repeated."""
        draws.replays.clear()

    def before(self, own: NoisyPass) -> None:
        """Call it before the pass `own`. Where every pass holds collectives, it is one."""
        self._probed = {}
        if own.calls and (own.step, own.loader_index) not in self._probed_steps:
            self._probed_steps.add((own.step, own.loader_index))
            self._probed = self._run_probes(own, 0)
        self._places, self._draws = own.places, {}

    def after(self, own: NoisyPass) -> None:
        """Call it after the forward of the pass `own`. Where every pass holds collectives, it is one."""
        if self._probed and (call := self._draws[0].missed()) is not None:
            self._warn(
                call.kind, call.site.shown, "only some samples lead to it, or compiled code hides it from instep"
            )
        guessed = {replica: each.guesses for replica, each in self._draws.items() if each.guesses and each.place.counts}
        if own.schedule.any_rank(bool(guessed), own.step):
            replica = min(guessed, default=0)
            probed = self._run_probes(own, replica)
            for guess in guessed.get(replica, ()):
                self._check(*guess, probed, self._draws[replica])
        self._places = [place._replace(counts=False) for place in own.places] or self._places

    @contextmanager
    def in_replica(self) -> Iterator[None]:
        """The context of a step in the thread that runs it. numpy and `random` give every share the same numbers."""
        index = this_thread.index
        if this_thread.group is not None:
            this_thread.group.take_turn(index, keeping=lambda: rng.generators_kept([torch.device("cpu")]))
        place = self._places[index] if self._places else Place(0, 0, 0, (1,), range(1), counts=False)
        for_torch = rng.seed_of((*self.model.last_key, index)) if index else rng.latest_seeds()[0]
        rng.seed_host_with((for_torch, place.shared_key >> 32, place.shared_key & 0xFFFFFFFF))
        if self._probe is None:
            own = self._draws[index] = Draws(place, self._known, self._probed, self._warn_of)
        else:
            own = self._probe
            own.seed = torch.initial_seed()
        draws.current.draws = own
        try:
            with self._probe.watcher.watching() if self._probe else nullcontext(), KeyedNoise(self._probe is None):
                yield
        finally:
            draws.current.draws = None

    @staticmethod
    def in_backward() -> AbstractContextManager[Any]:
        """The context of a backward, in which activation checkpointing may draw again."""
        return KeyedNoise() if draws.replays else nullcontext()

    def _run_probes(self, own: NoisyPass, replica: int) -> Probed:
        """First without gradients, which saves memory, and on rows of the batch. If the step fails, in other ways."""
        place, share, batch, second = own.places[replica], own.shares[replica], own.calls[replica][0], None
        makers: list[Callable[[Sequence[int]], Any]] = [partial(self.transfer.splitter.copies, batch, place.rows)]
        if share.copies is not None:  # it comes first if the batch's first axis may have its size by chance
            shapes = [getattr(leaf, "shape", ()) for leaf in tree.leaves(batch)]
            unclear = place.rows == share.rows and any(place.rows[0] in shape[1:] for shape in shapes)
            makers.insert(0 if unclear else 1, partial(self._collated, share, own.loader_index))
        with rng.generators_kept(self._devices):
            for make, with_gradients in product(makers, dict.fromkeys([False, torch.is_grad_enabled()])):
                first = self._run_probe(own, replica, Probe(place, None, self._devices), make, with_gradients)
                if not own.schedule.any_rank(first is None, own.step):
                    second = self._run_probe(own, replica, Probe(place, first, self._devices), make, with_gradients)
                    break
        if second is None:
            return {}
        for kind, line, problem in second.unkeyed():
            self._warn(kind, line, problem)
        return second.teach(self._known)

    def _collated(self, share: Share, loader_index: int | None, order: Sequence[int]) -> Any:
        """For a batch that cannot be cut: the loader's own, of copies of two samples of `share` in this `order`."""
        assert share.copies is not None
        return self.transfer.batch_of(replace(share, batch=share.copies(order), on_device=False), loader_index or 0)

    def _run_probe(
        self, own: NoisyPass, replica: int, probe: Probe, make: Callable[[Sequence[int]], Any], with_gradients: bool
    ) -> Probe | None:
        """`probe`, after its pass on the batch that `make` gives. None if that fails."""
        model, snapshot, replays, call = self.model, own.snapshot(), dict(draws.replays), None
        self._probe, self._places = probe, [own.places[replica]]
        draws.replays.clear()
        with self._noting_failure():
            call = tree.to_device(make(probe.order), model.device), *own.calls[replica][1:]
        if not own.schedule.any_rank(call is None, own.step) and call is not None:
            if own.step == "predict_step":
                own.schedule.before_prediction(call)
            with (
                self._noting_failure(),
                tracing_compat.versions_kept([*model.module.buffers(), *model.module.parameters()]),
                torch.compiler.set_stance("force_eager"),
                torch.set_grad_enabled(with_gradients),
                model.context.trial(probe),
                self.around_probe(),
                model.in_step(own.key),
            ):
                model.strategy.run_forward(model.wrapped, own.step, [call])
                probe.finished, self._failure = True, ""
        self._probe = None
        draws.replays.clear()
        draws.replays.update(replays)
        snapshot.restore()
        return probe if probe.finished else None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"

    def _check(self, draw: Draw, layout: Layout, probed: Probed, own: Draws) -> None:
        """Compare the `layout` that `own` has guessed for `draw` with what has been `probed` since."""
        if (found := own.look_up(draw.call, probed)) is None:
            self._known.learn(draw.call.where, draw.call.number, layout)
        if found is None and draw.shape:
            taken = f"axis {layout.axes[0].index} for the samples', by its size" if layout.axes else "it to have none"
            why = f"fails on a smaller batch ({self._failure})" if self._failure else "skips it on a smaller batch"
            self._warn_of(draw, f"the step {why}, so instep cannot check which axis holds them. It takes {taken}")
        elif found is not None:
            (guessed, _), (right, problem) = own.tie(draw, layout, 0), own.tie(draw, found, 0)
            if problem or guessed.keys() != right.keys():
                late = "it was new in this pass, and its axis was found only afterwards. Later passes are exact"
                self._warn_of(draw, problem or late)

    def _warn_of(self, draw: Draw, problem: str | None) -> None:
        if problem is not None:
            self._warn(draw.call.kind, draw.call.site.shown, problem)
        elif draws.ATTENTION not in self._named:
            self._named.add(draws.ATTENTION)
            warnings.warn(
                f"exact_noise: attention with dropout, {sites.at(draw.call.site.shown)}, runs without its fused "
                "kernel, and keeps a matrix of length × length for each head. An attention dropout of 0 avoids that.",
                stacklevel=1,
            )

    def _warn(self, kind: str, line: Line | None, problem: str) -> None:
        if line not in self._named:
            self._named.add(line)
            self.untied.append(f"{kind} {sites.at(line)} cannot be tied to samples: {problem}.")
            warnings.warn(
                f"exact_noise: {self.untied[-1]} So its noise may depend on how a batch is cut.", stacklevel=1
            )

"""Exact noise as a run uses it: the context of each pass, and the probes before and after one."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from instep.core import rng
from instep.data.transfer import Transfer
from instep.step.placed_model import PlacedModel
from instep.strategies.distributed.thread_group import this_thread

from . import draws, sites
from .draws import Draw, Draws, Place, Probed
from .layouts import Layout, Layouts
from .mode import KeyedNoise
from .prober import NoisyPass, Prober
from .sites import Line

_NOWHERE = Place(0, 0, 0, (1,), range(1), counts=False)


class ExactNoise:
    """Keys the noise in the steps of `model`. The probes' batches go through `transfer`.

        noise.before(a_pass)
        ...  # the pass, with each replica in `noise.in_replica()`
        noise.after(a_pass)

    A step is probed before its first pass. A draw that first appears later is keyed by a guess, and probed afterwards.
    """

    def __init__(self, model: PlacedModel, transfer: Transfer) -> None:
        self.model = model
        self.prober = Prober(model, transfer)
        self.untied: list[str] = []
        """A sentence on each draw that could not be tied to samples."""
        self._known = Layouts()
        self._probed_steps: set[tuple[str, int | None, bool]] = set()
        """The step, loader index and grad mode of each probe so far. Code may take another path without gradients."""
        self._probed: Probed = {}
        self._places: Sequence[Place] = ()
        self._draws: dict[int, Draws] = {}
        """The draws of the latest pass, by replica."""
        self._named: set[object] = set()

    def begin_update(self) -> None:
        """Forget the previous update's draws, since none of its passes will be repeated."""
        draws.replays.clear()
        self.prober.iterators.put_back()

    def before(self, own: NoisyPass) -> None:
        """Before the pass `own`: probe its step, if that is new. A collective where every pass holds collectives."""
        self._probed, kind = {}, (own.step, own.loader_index, torch.is_grad_enabled())
        if own.calls and kind not in self._probed_steps:
            self._probed_steps.add(kind)
            self._probed = self._probe(own, 0)
        self._places, self._draws = own.places, {}

    def after(self, own: NoisyPass) -> None:
        """After the forward of `own`: check any guessed layouts. A collective where every pass holds collectives."""
        if self._probed and (call := self._draws[0].missed()) is not None:
            self._warn(call.kind, call.site.shown, "only some samples lead to it, or compiled code hides it")
        guessed = {replica: each.guesses for replica, each in self._draws.items() if each.guesses and each.place.counts}
        if own.schedule.any_rank(bool(guessed), own.step):
            replica = min(guessed, default=0)
            probed = self._probe(own, replica)
            for guess in guessed.get(replica, ()):
                self._check(*guess, probed, self._draws[replica])
        self._places = [place._replace(counts=False) for place in own.places] or self._places

    @contextmanager
    def in_replica(self) -> Iterator[None]:
        """The context of a step in the thread that runs it. numpy and `random` give every share the same numbers."""
        index, probe = this_thread.index, self.prober.running
        if this_thread.group is not None:
            this_thread.group.take_turn(index, keeping=lambda: rng.generators_kept([torch.device("cpu")]))
        place = probe.place if probe else self._places[index] if self._places else _NOWHERE
        for_torch = rng.seed_of((*self.model.last_key, index)) if index else rng.latest_seeds()[0]
        rng.seed_host_with((for_torch, place.shared_key >> 32, place.shared_key & 0xFFFFFFFF))
        if probe is None:
            self._draws[index] = Draws(place, self._known, self._probed, self._warn_of)
        own = draws.current.draws = probe or self._draws[index]
        own.seed = torch.initial_seed()
        try:
            with probe.watcher.watching() if probe else nullcontext(), KeyedNoise(backward=probe is None):
                yield
        finally:
            draws.current.draws = None

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """The context of a backward, in which activation checkpointing may draw again."""
        with KeyedNoise():
            yield
        while draws.in_backwards:
            self._warn("a random draw", draws.in_backwards.pop(), "it is made in the backward. Draw it in the forward")

    def _probe(self, own: NoisyPass, replica: int) -> Probed:
        if (probe := self.prober.run(own, replica)) is None:
            return {}
        for kind, line, problem in probe.unkeyed():
            self._warn(kind, line, problem)
        return probe.teach(self._known)

    def _check(self, draw: Draw, layout: Layout, probed: Probed, own: Draws) -> None:
        """Compare the `layout` that `own` has guessed for `draw` with what has been `probed` since."""
        found, call, failure = own.look_up(draw.call, probed), draw.call, self.prober.failure
        if found is None:
            self._known.learn(call.where, call.number, layout)
            taken = f"axis {layout.axes[0].index} for the samples', by its size" if layout.axes else "it to have none"
            why = f"fails on a smaller batch ({failure})" if failure else "skips it on a smaller batch"
            if draw.shape:
                self._warn_of(draw, f"the step {why}, so instep cannot check which axis holds them. It takes {taken}")
            return
        (guessed, _), (right, problem) = own.tie(draw, layout, 0), own.tie(draw, found, 0)
        if problem:
            self._known.learn(call.where, call.number, Layout(problem=problem))
            self._warn_of(draw, problem)
        elif guessed.keys() != right.keys() or not all(np.array_equal(guessed[axis], right[axis]) for axis in right):
            self._warn_of(draw, "it was new in this pass, and its axis was found only afterwards. Later ones are exact")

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

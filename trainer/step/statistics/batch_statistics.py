"""Sums and gathers over samples that one replica does not hold: other replicas', ranks' and passes'."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from instep.core.context import Measured
from instep.core.global_mean import mean_of
from instep.step.micro_batches import MicroBatch
from instep.strategies.distributed.thread_group import this_thread
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .calls import GATHER, SAME_CALLS, SUM, PassCalls
from .collectives import StepCollectives
from .compiled_sum import Backward, CompiledSums, compiled_sum
from .two_pass import TwoPass

_BATCH_NORM = "synchronised BatchNorm"


def _between_graphs(method: Any) -> Any:
    reason = "instep runs `all_gather` between graphs; compile without fullgraph=True"
    return torch.compiler.disable(method, reason=reason)


class BatchStatistics:
    """What `global_mean`, `all_gather` and synchronised BatchNorm call in a step that sees only some of the samples.

    The replica threads of a process combine their tensors first. One of them then combines the result with the other
    ranks (`StepCollectives`), or with the update's other passes (`TwoPass`).

    Args:
        world: The ranks.
        device: The first replica's device.
        one_graph: Whether the step is compiled with `fullgraph=True`.
    """

    def __init__(self, world: World, device: torch.device, one_graph: bool) -> None:
        self.collectives = StepCollectives(world, self._record)
        self._device, self._one_graph, self._alone = device, one_graph, world.size == 1
        self._compiled = CompiledSums(self._add_up)
        self._numbers: dict[int, Tensor] = {}
        self.expects_means = False
        """Whether the last update of several passes needed a first pass. The next then starts with one."""
        self.begin_window(several_passes=False)

    def begin_window(self, several_passes: bool) -> None:
        """Start an update, which takes `several_passes` under accumulation or micro-batches."""
        self.several_passes = several_passes
        self.two_pass: TwoPass | None = None
        self.in_first_pass = False
        self.in_third_pass = False
        """Whether the third pass of `GatherCache` is running."""
        self.needs_two_passes = False
        """Set by a pass that took a mean before the other passes' sums were known."""
        self.means: list[Measured] = []
        """The constraints' means, by name."""
        self._compiled.backwards.clear()

    @property
    def may_need_two_passes(self) -> bool:
        """Whether a mean in the next pass would set `needs_two_passes`."""
        return self.several_passes and self.two_pass is None

    @property
    def gathers_again(self) -> bool:
        """Whether the next pass is one of several that each get a batch's gathered rows."""
        return self.two_pass is not None and bool(self.two_pass.cache.gathers)

    def begin_pass(self, micro_batch: MicroBatch, sizes: Sequence[int], in_micro_batches: bool, whole: int) -> None:
        """Start the pass of `micro_batch`, whose replicas have `sizes` of its batch's `whole` count of samples.

        `in_micro_batches` says whether any batch of the window is cut into several.
        """
        self._copies = -(-whole // (sum(sizes) or 1))
        self._key = micro_batch.number, micro_batch.position
        self._dummy = micro_batch.dummy
        self._samples = [self._on_device(size) for size in sizes]
        self._ticket = self._compiled.first_ticket
        self._compiled_parts: list[Tensor] = []
        """What compiled code has given to the means of a second pass, with its graph."""
        self._compiled_places: list[int] = []
        self._in_micro_batches = in_micro_batches
        self._calls = PassCalls()
        self._thread_meetings = 0
        self._thread_attendance = Counter[int]()

    def end_pass(self, weights: Sequence[float]) -> None:
        """Check that each replica whose loss has one of these `weights` above 0 made every call."""
        calls, two_pass = self._calls, self.two_pass
        calls.weight, calls.ended = sum(weights), True
        if two_pass is not None and not (self.in_first_pass or calls.weight):  # its backward starts from those
            for place, part in zip(self._compiled_places, self._compiled_parts, strict=False):
                calls.vectors[place] = part
        absent = [
            i for i, weight in enumerate(weights) if weight and self._thread_attendance[i] < self._thread_meetings
        ]
        if absent or (two_pass and not self.in_first_pass and calls.weight and calls.labels != two_pass.labels):
            who = f"Replica {absent[0]}" if absent else "A pass"
            raise ConfigError(f"{who} returned a loss without the calls that the others made. {SAME_CALLS}")
        if two_pass is not None and not (self._dummy or self.in_third_pass):
            if self.in_first_pass:
                two_pass.first[self._key] = calls
            else:
                two_pass.second.append(calls)

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        """Collect the sums of the passes in this context. Its end is a collective that adds them up."""
        self.two_pass = two_pass = TwoPass(self.collectives)
        self.in_first_pass = True
        self.needs_two_passes = False
        yield
        self.in_first_pass = False
        two_pass.add_up()
        self.expects_means = bool(two_pass.labels or two_pass.cache.gathers)
        for label, total in zip(two_pass.labels, two_pass.totals, strict=True):
            self._record(label, total)

    def surrogate_loss(self) -> Tensor | None:
        """The surrogate loss of the third pass that has just ended. See `GatherCache.surrogate_loss`."""
        assert self.two_pass is not None
        calls, self._calls = self._calls, PassCalls()
        return self.two_pass.cache.surrogate_loss(self._key, calls, self._dummy)

    def check_backward_without_weight(self) -> None:
        """Refuse to run the last pass's backward now, if it has no weight and must wait for the other passes'."""
        if self.two_pass is not None and self._calls.vectors:
            raise ConfigError(
                "A share of no weight gave values to `global_mean` in an update of several passes. With synchronised "
                "BatchNorm, `all_gather` or FSDP blocks that cannot be exact. Run the update in one pass."
            )

    def _record(self, label: str, total: Tensor) -> None:
        if label and label != _BATCH_NORM:
            self.means.append((label, mean_of(total), total[-1].clone()))

    def _on_device(self, number: int) -> Tensor:
        if number not in self._numbers:
            self._numbers[number] = torch.full((), number, dtype=torch.float32, device=self._device)
        return self._numbers[number]

    def samples(self) -> Tensor:
        """How many samples the calling replica has in this pass."""
        return self._samples[this_thread.index if len(self._samples) > 1 else 0]

    def total(self, vector: Tensor, label: str) -> Tensor:
        """The sum of `vector` over the whole update. `label` is a constraint's name, or empty."""
        if not torch.compiler.is_compiling():
            return self._across_threads(SUM, label, vector, self._window_total)
        if torch.is_grad_enabled() and not (vector.requires_grad or self._one_graph or self.several_passes):
            return self._total_between_graphs(vector, label)  # type: ignore[no-any-return]
        if self.several_passes:
            self._compiled_parts.append(vector)
        return self._in_graph(vector, label, chained=not self.several_passes)

    def batch_total(self, vector: Tensor) -> Tensor:
        """The sum of `vector` over the global batch."""
        if torch.compiler.is_compiling():
            return self._in_graph(vector, _BATCH_NORM, chained=True)
        return self._across_threads(SUM, _BATCH_NORM, vector, self._batch_call)

    @_between_graphs
    def _total_between_graphs(self, vector: Tensor, label: str) -> Tensor:
        """`total` outside the compiled graph, which could not follow if only another rank's values need a gradient."""
        return self._across_threads(SUM, label, vector, self._window_total)

    def _in_graph(self, vector: Tensor, label: str, chained: bool) -> Tensor:
        wanted = vector.requires_grad and torch.is_grad_enabled()
        chained = chained and wanted and not self._alone
        token = self.collectives.token if chained else None
        total, token, self._ticket = compiled_sum(vector, token, self._ticket, label, wanted)
        if chained:
            self.collectives.token = token
        return total  # type: ignore[no-any-return]

    def _add_up(self, label: str, part: Tensor, wants_gradient: bool) -> tuple[Tensor, Backward]:
        """The body of the operator `compiled_sum`: returns the sum of `part` over all shares, and its backward."""
        collectives, dummy = self.collectives, self._dummy
        part = torch.zeros_like(part) if dummy else part
        if label != _BATCH_NORM and self.several_passes:
            total = self._window_total(SUM, label, part).clone()
            self._compiled_places += [] if dummy else [len(self._calls.vectors) - 1]
            return total, torch.zeros_like if dummy or not self.two_pass else self.two_pass.backward_of(self._calls)
        if self._alone or self._in_micro_batches:
            return self._batch_call(SUM, label, part), torch.clone
        total, differentiable = collectives.sum(label, part, wants_gradient and not dummy)
        if differentiable and not wants_gradient:
            raise ConfigError(
                f"The values for `{label or 'global_mean'}` need a gradient on another rank, but not on this one, and "
                "one compiled graph cannot follow that. Compute them alike on all ranks, or drop fullgraph=True."
            )
        return total, (lambda own: collectives.sum_gradient(own).zero_()) if dummy else collectives.sum_gradient

    @_between_graphs
    def gather(self, rows: Tensor) -> Tensor:
        """The `rows` of the whole global batch, in its order."""
        if not self._in_micro_batches:
            return self._across_threads(GATHER, "", rows, self._batch_call)
        return self._cached(GATHER, "", rows) if self._dummy else self._across_threads(GATHER, "", rows, self._cached)

    def _cached(self, tag: str, label: str, rows: Tensor) -> Tensor:
        if self.two_pass is not None and not self.in_first_pass:
            return self.two_pass.gathered(self._key, self._calls, rows, self._dummy, self.in_third_pass)
        self.needs_two_passes = self.two_pass is None
        self._calls.rows.append(rows.detach().clone())
        return torch.cat([rows] * self._copies)  # a placeholder of enough rows: this pass's result is thrown away

    def _across_threads(
        self, tag: str, label: str, tensor: Tensor, beyond: Callable[[str, str, Tensor], Tensor]
    ) -> Tensor:
        """Combine the replica threads' tensors, and have `beyond` combine that with other ranks' or passes'."""
        if self._dummy:
            tensor = tensor[:0] if tag == GATHER else torch.zeros_like(tensor)
        if this_thread.group is None:
            result = beyond(tag, label, tensor)
            return self._watched(result) if beyond != self._batch_call and self.several_passes else result

        def combine(offers: dict[int, Any]) -> dict[int, Any]:
            if len({(*offer[:2], offer[2].shape[tag == GATHER :]) for offer in offers.values()}) > 1:
                raise ConfigError(f"The replicas made different calls within a step. {SAME_CALLS}")
            self._thread_meetings += 1
            self._thread_attendance.update(offers.keys())
            parts = [offer[2] for offer in offers.values()]
            moved = [part.to(parts[0].device) for part in parts]
            result = beyond(tag, label, torch.cat(moved) if tag == GATHER else sum(moved[1:], moved[0]))
            result = self._watched(result)
            return {
                index: result.to(part.device, copy=tag == GATHER) for index, part in zip(offers, parts, strict=True)
            }

        own: Tensor = this_thread.group.meet(this_thread.index, (tag, label, tensor), combine)
        return own

    def _watched(self, result: Tensor) -> Tensor:
        """`result`, with a hook that warns of a backward inside the step, which misses other threads or passes."""
        calls = weakref.ref(self._calls)

        def check(_: Tensor) -> None:
            if not getattr(calls(), "ended", True):
                warnings.warn(
                    "The step takes a gradient, as for a penalty, through `global_mean`, `all_gather` or synchronised "
                    "BatchNorm. Under strategy=dp, or in an update of several passes, that gradient lacks the "
                    "other samples' part. For the result of one device, use strategy=ddp and one pass to an update.",
                    stacklevel=1,
                )

        if result.requires_grad:
            result.register_hook(check)
        return result

    def _batch_call(self, tag: str, label: str, tensor: Tensor) -> Tensor:
        if self._in_micro_batches:
            raise ConfigError(
                f"`{label}` needs a whole batch at once, and micro_batch_size cuts it into micro-batches. "
                "Remove micro_batch_size, and use more devices or a smaller batch."
            )
        return self.collectives.call(tag, label, tensor)

    def _window_total(self, tag: str, label: str, vector: Tensor) -> Tensor:
        if not self.several_passes:
            return self.collectives.call(tag, label, vector)
        if self.two_pass is not None and not self.in_first_pass:
            return self.two_pass.total(self._key, self._calls, vector, label, self._dummy)
        self.needs_two_passes = self.two_pass is None
        self._calls.labels.append(label)
        self._calls.vectors.append(vector.detach())
        return vector  # a placeholder: this pass's result is thrown away

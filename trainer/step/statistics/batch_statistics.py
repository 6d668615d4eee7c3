"""Sums and gathers over samples that one replica does not hold: other replicas', ranks' and passes'."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from instep.core.context import mean_of
from instep.strategies.distributed.thread_group import this_thread
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .collectives import GATHER, SAME_CALLS, SUM, StepCollectives
from .two_pass import Take, TwoPass

_BATCH_NORM = "synchronised BatchNorm"


def _between_graphs(method: Any) -> Any:
    reason = "instep exchanges batch statistics between graphs; compile without fullgraph=True"
    return torch.compiler.disable(method, reason=reason)


class BatchStatistics:
    """The replicas of a process meet first. One of them then speaks for all, to the other ranks or passes."""

    def __init__(self, world: World) -> None:
        self.collectives = StepCollectives(world, self._record)
        self.expects_means = False
        """Whether the last update of several passes took a mean, so that the next is rehearsed at once."""
        self.begin_window(several_passes=False)
        self.begin_pass(None, [], dummy=False, in_pieces=False)

    def begin_window(self, several_passes: bool) -> None:
        self.several_passes = several_passes
        self.rehearsal: TwoPass | None = None
        self.rehearsing = False
        self.means: list[tuple[str, Tensor]] = []

    def begin_pass(self, key: Hashable, sizes: Sequence[int], dummy: bool, in_pieces: bool) -> None:
        self.key, self.sizes, self.dummy, self.in_pieces = key, sizes, dummy, in_pieces
        self.take, self.needs_rehearsal = Take(), False
        self.meetings, self.attendance = 0, Counter[int]()

    def end_pass(self, weight: float, with_loss: Sequence[int]) -> None:
        """`with_loss` are the replicas that returned one."""
        absent = [index for index in with_loss if self.attendance[index] < self.meetings]
        replaying = self.rehearsal is not None and not self.rehearsing
        if absent or (replaying and self.rehearsal and weight and self.take.labels != self.rehearsal.labels):
            who = f"Replica {absent[0]}" if absent else "A pass"
            raise ConfigError(f"{who} returned a loss without the calls that the others made. {SAME_CALLS}")
        self.take.weight = weight
        if self.rehearsal is not None and not self.dummy:
            if replaying:
                self.rehearsal.replayed.append(self.take)
            else:
                self.rehearsal.rehearsed[self.key] = self.take

    def conclude_rehearsal(self) -> None:
        assert self.rehearsal is not None
        self.rehearsing = False
        self.rehearsal.conclude()
        self.expects_means = bool(self.rehearsal.labels)
        for label, total in zip(self.rehearsal.labels, self.rehearsal.totals, strict=True):
            self._record(label, total)

    def _record(self, label: str, total: Tensor) -> None:
        if label and label != _BATCH_NORM:
            self.means.append((label, mean_of(total)))

    @_between_graphs
    def samples(self) -> Tensor:
        return torch.tensor(float(self.sizes[this_thread.index]))

    @_between_graphs
    def total(self, vector: Tensor, label: str) -> Tensor:
        """The sum over the whole update."""
        return self._meet(SUM, label, vector, self._window_total)

    @_between_graphs
    def batch_total(self, vector: Tensor) -> Tensor:
        """The sum over the global batch."""
        return self._meet(SUM, _BATCH_NORM, vector, self._batch_call)

    @_between_graphs
    def gather(self, rows: Tensor) -> Tensor:
        """The rows of the whole global batch, in its order."""
        return self._meet(GATHER, "", rows, self._batch_call)

    def _meet(self, tag: str, label: str, tensor: Tensor, speak: Callable[[str, str, Tensor], Tensor]) -> Tensor:
        if self.dummy:
            tensor = tensor[:0] if tag == GATHER else torch.zeros_like(tensor)
        if this_thread.group is None:
            return speak(tag, label, tensor)

        def settle(offers: dict[int, Any]) -> dict[int, Any]:
            if len({(*offer[:2], offer[2].shape[tag == GATHER :]) for offer in offers.values()}) > 1:
                raise ConfigError(f"The replicas made different calls within a step. {SAME_CALLS}")
            self.meetings += 1
            self.attendance.update(offers.keys())
            parts = [offer[2] for offer in offers.values()]
            moved = [part.to(parts[0].device) for part in parts]
            result = speak(tag, label, torch.cat(moved) if tag == GATHER else sum(moved[1:], moved[0]))
            return {index: result.to(part.device) for index, part in zip(offers, parts, strict=True)}

        result: Tensor = this_thread.group.meet(this_thread.index, (tag, label, tensor), settle)
        return result

    def _batch_call(self, tag: str, label: str, tensor: Tensor) -> Tensor:
        if self.in_pieces:
            raise ConfigError(
                f"`{label or 'all_gather'}` needs a whole batch at once, and micro_batch_size cuts it into pieces. "
                "Remove micro_batch_size, and use more devices or a smaller batch."
            )
        return self.collectives.call(tag, label, tensor)

    def _window_total(self, tag: str, label: str, vector: Tensor) -> Tensor:
        if not self.several_passes:
            return self.collectives.call(tag, label, vector)
        if self.rehearsal is not None and not self.rehearsing:
            return self.rehearsal.replay(self.key, self.take, vector, label, self.dummy)
        self.needs_rehearsal = self.rehearsal is None
        self.take.labels.append(label)
        self.take.vectors.append(vector.detach())
        return vector  # provisional: this pass's result is thrown away

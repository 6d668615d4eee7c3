"""Predicts a batch's all-reduces from those of the batches before, so that ranks need not announce each one."""

from typing import NamedTuple

from .calls import Call

_MOST_REPEATS = 64


class Plan(NamedTuple):
    """A batch's calls, in order."""

    forward: list[Call]
    backward: list[Call]


class Planner:
    """Says when the calls have repeated often enough to be expected. All ranks tell it the same, and so agree."""

    def __init__(self) -> None:
        self._latest: Plan | None = None
        self._repeats = 0
        self._needed = 1

    @property
    def plan(self) -> Plan | None:
        """The calls to expect of the next batch, or None if they have not repeated often enough."""
        return self._latest if self._repeats >= self._needed else None

    def note(self, made: Plan | None) -> None:
        """Take in the calls that a batch `made`. None for one that no plan can describe."""
        self._repeats = self._repeats + 1 if made == self._latest else 1
        self._latest = made

    def note_miss(self) -> None:
        """A batch has left the plan. That makes the host wait for its device, so the next plan needs more repeats."""
        self._needed = min(2 * self._needed, _MOST_REPEATS)

"""The collectives that a step can make, as ranks name them to each other and as errors name them to the user."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from instep.strategies.distributed.host_channel import Message
from instep.strategies.errors import ConfigError

# The tags. Each reads as a place in the step, since an error may show it.
DONE = "the end of the step"
SUM = "`global_mean`, a constraint or synchronised BatchNorm"
GATHER = "`all_gather`"
GRADIENT = "the backward of an earlier call"
FIRST_PASS = "`global_mean`, `all_gather` or a constraint"
OUT_OF_MEMORY = "an out-of-memory error"

SAME_CALLS = (
    "Every replica that returns a loss must make the same calls to `global_mean`, `all_gather`, constraints and "
    "synchronised BatchNorm, in the same order. Call it on all of them, with weights of zero where it should not count."
)


class Call(NamedTuple):
    """One all-reduce inside a step: a SUM or a GRADIENT."""

    tag: str
    label: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    differentiable: bool

    def message(self) -> Message:
        """The message that announces this call. Ranks may differ in `dtype` and `differentiable`."""
        return Message(self.tag, (self.label, self.shape), (self.dtype, self.differentiable))


PassKey = tuple[int, int]
"""A batch's place in its window, and a micro-batch's among those that this rank has of that batch."""


@dataclass
class PassCalls:
    """What one pass of several asked for: its means' labels, local sums and slopes, and the rows that it gathered."""

    labels: list[str] = field(default_factory=list)
    vectors: list[Tensor] = field(default_factory=list)
    slopes: dict[int, Tensor] = field(default_factory=dict)
    rows: list[Tensor] = field(default_factory=list)
    weight: float = 0.0
    """The weight of the pass's loss."""
    ended: bool = False


def describe(message: Message) -> str:
    """What the rank that sent `message` has called."""
    if message.tag == DONE:
        return "nothing more"
    if message.tag not in (SUM, GATHER):
        return message.tag
    label, shape = message.subject
    return f"`all_gather` on rows of shape {shape}" if message.tag == GATHER else f"`{label or 'global_mean'}`"


def disagreement(calls: dict[str, str]) -> ConfigError:
    """The error for ranks that made different `calls`: who called what."""
    told = ", ".join(f"{who} called {what}" for who, what in calls.items())
    told += ", on values of other shapes or dtypes" * (len(set(calls.values())) == 1)
    return ConfigError(f"The ranks disagree within a step: {told}. {SAME_CALLS}")

"""Whether tensor parallelism has split the features that a forward is working on."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Split:
    """How the running forward's features are split. Exact noise needs it to draw what one process would."""

    place: int = 0
    """This rank's index in its tensor-parallel group."""
    output: tuple[int, ...] | None = None
    """The shape that the latest colwise layer returned, until a rowwise layer joins the features again."""

    def axis_of(self, shape: Sequence[int], is_attention: bool) -> int | None:
        """Which axis of a draw of this `shape` is split, if that can be told."""
        assert self.output is not None
        if is_attention:
            return len(shape) - 3 if len(shape) > 3 else None
        if len(shape) == len(self.output) and shape[-1] == self.output[-1]:
            return len(shape) - 1
        is_scores = len(shape) == 4 and len(self.output) == 3 and shape[0] == self.output[0]
        return 1 if is_scores and shape[2] == self.output[1] and self.output[-1] % shape[1] == 0 else None


split = Split()

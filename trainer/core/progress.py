"""Where a fit stands. With the seed, this is all that a resume needs to find the next sample."""

from dataclasses import dataclass
from typing import Any

AFTER_BATCH, AFTER_VALIDATION, AFTER_EPOCH = "after batch", "after validation", "after epoch"


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    batch: int = 0
    """Batches of this epoch whose update is done."""
    batches_in_all: int = 0
    window: int = 1
    """Batches in the latest update."""
    last_batch: bool = False
    pending: str = ""
    """Callbacks save in the middle of the loop's work. This names the point from which a resume carries on."""
    log_step: int = 0
    """The step under which metrics are logged: `step` as it was before the latest update."""
    validated: bool = False
    seconds: float = 0.0
    stream_state: Any = None

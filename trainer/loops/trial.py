"""Training that a callback starts inside a run, and then takes back, as the Tuner's finders do."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from instep.data.share import Share

from .control import Stopped
from .fit import FitLoop


@dataclass(kw_only=True, eq=False)
class TrialLoop(FitLoop):
    """A fit loop for a search. Every window counts as a step, so a rate that gives NaN still comes to `max_steps`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts_every_window = True

    def run(self) -> None:
        """Run the trial. A signal only ends it, and the run around it then saves and stops."""
        with suppress(Stopped):
            super().run()

    def end_batch(self, share: Share, outputs: Any, ends_window: bool = False) -> None:
        """Hooks get the loss of the whole batch, so that a search ends alike under every strategy."""
        if self.world.size > 1:
            loss = float(outputs["loss"]) if outputs and share.size else None
            losses = zip(self.world.gather_shares(loss, "a trial's loss"), share.sizes, strict=True)
            if (known := [(own, size) for own, size in losses if own is not None]) and outputs:
                mean = sum(own * size for own, size in known) / sum(size for _, size in known)
                outputs = outputs | {"loss": torch.tensor(mean, dtype=torch.float64)}
        super().end_batch(share, outputs, ends_window)

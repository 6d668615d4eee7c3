"""Which forward and backward passes a rank runs, when the ranks' shares of a batch are uneven."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import tree
from .bundle import Arguments
from .distributed.world import World
from .errors import ConfigError

_PREDICTION = "the next batch of a prediction"


class Schedule:
    """Each rank runs the passes that it has samples for, and no others."""

    ranks_run_alone = True
    """Whether a rank may run a forward pass that the others do not."""

    def pass_count(self, own: int, most: int) -> int:
        """How many passes this rank runs, if it has `own` micro-batches and the busiest rank has `most`.

        The extra passes run dummy batches, which have no weight and leave no trace.
        """
        return own

    def agree_on_backward(self, loss: Tensor | None, counts: bool, unsafe_if_nan: bool) -> bool:
        """Whether a pass takes part in a backward. It may be a collective, so call it after every training pass.

        Args:
            loss: What the pass returned, if anything.
            counts: Whether the loss has any weight.
            unsafe_if_nan: Whether a NaN in this backward would reach other ranks, through a batch statistic.
        """
        return counts

    def any_rank(self, wish: bool, step: str) -> bool:
        """Whether to run another pass of the method `step`, given this rank's `wish` to. It may be a collective."""
        return wish

    def before_prediction(self, call: Arguments) -> None:
        """Call this with the arguments of each forward pass of a prediction. It may be a collective."""

    def dummy_predictions(self) -> Iterator[Arguments]:
        """The arguments of the passes that a rank must still run when its own batches are done."""
        return iter(())


class WithDummies(Schedule):
    """Every rank runs the same number of passes, because the user's step calls torch.distributed itself."""

    ranks_run_alone = False

    def pass_count(self, own: int, most: int) -> int:
        return most

    def agree_on_backward(self, loss: Tensor | None, counts: bool, unsafe_if_nan: bool) -> bool:
        return counts or (loss is not None and loss.requires_grad and bool(loss.isfinite()))  # backward may communicate


class Lockstep(Schedule):
    """Every rank runs the same number of passes, because each pass runs collectives."""

    ranks_run_alone = False

    def __init__(self, world: World, device: torch.device) -> None:
        self.world = world
        self.device = device
        self._dummy_call: Arguments | None = None

    def pass_count(self, own: int, most: int) -> int:
        return most

    def agree_on_backward(self, loss: Tensor | None, counts: bool, unsafe_if_nan: bool) -> bool:
        spreads_nan = unsafe_if_nan and loss is not None and not counts and not loss.isfinite()
        if loss is not None and not spreads_nan:  # the usual case, which sends no message
            self.world.advance()
        elif self.world.rendezvous("the backward") or self.world.any(spreads_nan, "the backward"):
            raise ConfigError(
                "Under FSDP with blocks every rank must run the backward, but some returned None, or a loss of 0/0 "
                "that is part of a batch statistic. Return a finite loss with {'weight': 0}, set `FSDP(blocks=[])`, "
                "or use strategy=ddp."
            )
        return True

    def any_rank(self, wish: bool, step: str) -> bool:
        return wish if step == "predict_step" else self.world.any(wish, "the end of a pass")

    def before_prediction(self, call: Arguments) -> None:
        self._any_rank_predicts(call)

    def dummy_predictions(self) -> Iterator[Arguments]:
        while self._any_rank_predicts(None):
            assert self._dummy_call is not None
            yield self._dummy_call

    def _any_rank_predicts(self, call: Arguments | None) -> bool:
        """A collective: whether any rank still has a batch to predict.

        A rank keeps its last `call` as its dummy batch, or borrows another rank's if it never had one.
        """
        self._dummy_call = call or self._dummy_call
        busy, lacking = zip(*self.world.gather((call is not None, self._dummy_call is None), _PREDICTION), strict=True)
        if any(busy) and any(lacking):
            borrowed = self.world.broadcast(tree.to_device(call, torch.device("cpu")), busy.index(True), _PREDICTION)
            self._dummy_call = self._dummy_call or tree.to_device(borrowed, self.device)
        return any(busy)

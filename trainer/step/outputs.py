"""What a forward pass returned: its outputs, and their loss and weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from instep.strategies.errors import ConfigError

from .micro_batches import MicroBatch


@dataclass(slots=True)
class Pass:
    """One micro-batch's trip through the model. The lists have an entry for each replica that got samples."""

    micro_batch: MicroBatch
    sizes: list[int]
    outputs: list[Any]
    logs: Sequence[Sequence[tuple[Any, ...]]] = ()
    weights: Sequence[float] = ()
    """What each loss is a mean over: its samples, unless the step declared a weight."""
    weight: float = 0.0
    """The sum of `weights`."""
    loss: Tensor | None = None
    """The weighted mean of the replicas' losses."""
    is_surrogate: bool = False
    """Whether `loss` only carries a gradient that is weighted already, as in the third pass of `GatherCache`."""

    def read_loss(self, device: torch.device, weighted: bool) -> None:
        """Fill in the weights and the loss from the outputs of `training_step`, which may be `weighted`.

        Replicas' losses meet on `device`.
        """
        pairs = [_loss_and_weight(own, size, weighted) for own, size in zip(self.outputs, self.sizes, strict=True)]
        self.weights = [0.0 if self.micro_batch.dummy else weight for _, weight in pairs]
        self.weight = sum(self.weights)
        if len(pairs) == 1:
            self.loss = pairs[0][0]
        elif self.weight:  # a loss of no weight may be 0/0, so it is left out and not multiplied by zero
            self.loss = sum(loss.to(device) * (w / self.weight) for loss, w in pairs if loss is not None and w)  # type: ignore[assignment]


def _loss_and_weight(output: Any, samples: int, weighted: bool) -> tuple[Tensor | None, float]:
    if output is None:
        return None, 0.0
    loss, weight = output, samples
    if not isinstance(output, Tensor) and isinstance(output, Mapping):
        loss, weight = output.get("loss"), output.get("weight", samples) if weighted else samples
        if loss is None:
            raise ConfigError(
                f"`training_step` returned a dict with no loss, only {list(output)}. Put the loss under the key 'loss'."
            )
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a loss of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(
            f"`training_step` returned {got}. Return the mean loss as a one-element tensor, "
            "a dict with it under 'loss', or None to skip the batch."
        )
    return loss, samples if weight is samples else _declared(weight)


def _declared(weight: Any) -> float:
    single = isinstance(weight, int | float) or getattr(weight, "shape", None) in ((), (1,))
    number = float(weight.detach() if isinstance(weight, Tensor) else weight) if single else math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(
            f"`training_step` returned the weight {weight!r}. It must be one finite number of at least 0: "
            "what the loss is a mean over, such as the count of tokens."
        )
    return number


def as_dict(output: Any, keeps_weight: bool = True) -> Any:
    """An `output` of `training_step` as a dict. Unless it `keeps_weight`, that key is left out."""
    if isinstance(output, Mapping):
        return {key: value for key, value in output.items() if keeps_weight or key != "weight"}
    return {"loss": output} if isinstance(output, Tensor) else output

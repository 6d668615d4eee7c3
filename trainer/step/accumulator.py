"""The gradient of one update: every sample's loss, weighted exactly, whichever rank and pass it is in."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from instep.core.hooks import Hooks
from instep.core.rng import Key
from instep.data.share import Share
from instep.metrics.aggregator import Aggregator
from instep.strategies.errors import ConfigError
from instep.strategies.watchdog.heartbeat import Phase

from .micro_batches import Runner
from .statistics.collectives import Message
from .window import Pass, Window, merged_output

WEIGHT, IRREGULAR, LOSS, FLAGS = range(4)
"""The control values that ride with the gradients. The loop's flags start at FLAGS."""


class Update(Window):
    """A pass starts its backward from `weight × ranks / samples`, and the strategy averages over the ranks.

    `samples` counts the whole window and is known in advance. If the weights add up to something else
    (declared weights, None), the total arrives with the gradients, and the optimisation rescales them.
    """

    def __init__(
        self,
        runner: Runner,
        aggregator: Aggregator,
        hooks: Hooks,
        flags: Callable[[], list[bool]],
        clear: Callable[[], None],
    ) -> None:
        super().__init__(runner, "training_step", aggregator)
        self.hooks, self.flags, self.clear = hooks, flags, clear
        self.own_backward = hooks.override("backward")
        precise = any(p.dtype == torch.float64 for p in runner.model.parameters())
        self.dtype = torch.float64 if precise else torch.float32
        self.local_only = False
        """Leave out the average, to see this rank's own gradient."""

    def begin(self, shares: Sequence[Share], key: Key) -> None:
        super().begin(shares, key)
        self.per_weight = self.world.size / sum([sum(share.sizes) for share in shares])
        self.cleared = False
        self.losses: list[tuple[Tensor, float]] = []
        self.control: Tensor | list[Any] | None = None
        """Once the gradients are averaged: the control values, likewise."""

    def weigh(self, result: Pass) -> None:
        pairs = [read_loss(output, size) for output, size in zip(result.outputs, result.sizes, strict=True)]
        result.weights = [0.0 if result.dummy else weight for _, weight in pairs]
        result.weight = sum(result.weights)
        if len(pairs) == 1:
            result.loss = pairs[0][0]
        elif result.weight:  # a loss of no weight may be 0/0, so it is left out and not multiplied by zero
            home = self.runner.devices[0]
            result.loss = sum(loss.to(home) * (w / result.weight) for loss, w in pairs if loss is not None and w)  # type: ignore[assignment]

    def settle(self, result: Pass, number: int, last: bool) -> None:
        if self.lockstep:
            self._check_lockstep(result)
        if last:
            self.end_forward(number, has_loss=any(result.weights))
        if not self.cleared:
            self.cleared = True
            self.clear()
        if result.weight and result.loss is not None:
            self.losses.append((result.loss.detach(), result.weight))
            self.hooks.call("on_before_backward", result.loss)
        talks = self.collectives.differentiable or self.statistics.rehearsal is not None or self.runner.retries
        final = last and number == len(self.shares) - 1
        if final and not talks and not self.local_only:
            self._synchronize(lambda: self._backward(result))  # communication overlaps this backward
        else:
            self._backward(result)
            if last:
                self.collectives.end_backward()
        if result.weight and not final:  # the last call waits for the whole gradient, and is made on every rank
            self.hooks.call("on_after_backward")
        result.loss = None

    def finish(self) -> None:
        """Average the gradients, if the last backward has not."""
        if self.control is None:
            if not self.cleared:
                self.clear()
            if self.statistics.rehearsal is not None:
                self.statistics.rehearsal.finish_backward()
            if not self.local_only:
                self._synchronize(lambda: None)

    def _backward(self, result: Pass) -> None:
        self.world.heartbeat.enter(Phase.BACKWARD)
        token, loss = self.collectives.token, result.loss
        rehearsal = self.statistics.rehearsal
        if rehearsal and not result.weight and self.statistics.take.vectors and (token is not None or self.lockstep):
            raise ConfigError(
                "A share of no weight gave values to `global_mean` in an update of several passes. With synchronised "
                "BatchNorm, `all_gather` or FSDP blocks that cannot be exact. Run the update in one pass."
            )
        if loss is None or not (result.weight or self.lockstep):
            if token is not None:
                token.backward()  # the share's values are still part of the others' statistics
            return
        if not loss.requires_grad:
            raise ConfigError(
                "The loss of `training_step` depends on no trainable parameter. Look for `.detach()`, `.item()` or "
                "`torch.no_grad()` on its way, or return None to skip the batch."
            )
        factor = result.weight * self.per_weight * self.runner.precision.scale
        if factor != 1:
            loss = (loss.float() if loss.element_size() < 4 else loss) * factor
        if token is not None:
            loss = loss + token.to(loss)
        with nullcontext() if result.weight else self.runner.strategy.weightless(self.runner.wrapped):
            if self.own_backward is None:
                loss.backward()
            else:
                self.own_backward(loss)

    def _check_lockstep(self, result: Pass) -> None:
        """All ranks must run the backward, or none."""
        nan = result.loss is not None and not result.weight and not result.dummy and not result.loss.isfinite()
        replies = self.world.exchange(Message("loss", "the backward", (result.loss is None, nan)))
        if len({reply[2][0] for reply in replies}) > 1 or (
            self.collectives.differentiable and any(r[2][1] for r in replies)
        ):
            raise ConfigError(
                "Under FSDP with blocks every rank must run the backward, but some returned None, or a loss of 0/0 "
                "that is part of a batch statistic. Return a finite loss with {'weight': 0}, set `FSDP(blocks=[])`, "
                "or use strategy=ddp."
            )

    def _synchronize(self, backward: Callable[[], None]) -> None:
        strategy, wrapped, device = self.runner.strategy, self.runner.wrapped, self.runner.devices[0]
        loss: Any = 0.0
        for value, weight in self.losses:
            loss = loss + (value.item() if device.type == "cpu" else value.to(device, self.dtype).reshape(())) * weight
        regular = self.weight == sum([share.size for share in self.shares])
        values = [self.weight * self.per_weight, not regular, loss * self.per_weight, *self.flags()]
        if self.world.size == 1 and not strategy.multiprocess:
            strategy.synchronize(wrapped, backward, _NO_CONTROL)
            self.control = values
            return
        loss, values[LOSS] = values[LOSS], 0.0
        control = torch.tensor(values, dtype=self.dtype).to(device, non_blocking=True)
        control[LOSS] = loss
        self.control = strategy.synchronize(wrapped, backward, control)


_NO_CONTROL = torch.zeros(0)


def read_loss(output: Any, samples: int) -> tuple[Tensor | None, float]:
    """The loss in what `training_step` returned, and its weight."""
    if output is None:
        return None, 0.0
    loss, weight = output, samples
    if not isinstance(output, Tensor) and isinstance(output, Mapping):
        loss, weight = output.get("loss"), output.get("weight", samples)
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
            f"`training_step` returned the weight {weight!r}. It must be one finite number from 0: "
            "what the loss is a mean over, such as the count of tokens."
        )
    return number


def hook_outputs(passes: Sequence[Pass]) -> dict[str, Any]:
    """What `on_train_batch_end` receives."""
    for result in passes:
        result.outputs = [{"loss": own} if isinstance(own, Tensor) else own for own in result.outputs]
    outputs = dict(merged_output(passes) or {})
    if "loss" in outputs:
        outputs["loss"] = outputs["loss"].detach()
    if "weight" in outputs and (len(passes) > 1 or len(passes[0].outputs) > 1):
        outputs["weight"] = sum(result.weight for result in passes)
    return outputs

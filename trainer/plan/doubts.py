"""Signs that a real run will take more than the few updates of a trial have shown. Each is one sentence or two."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from instep.core import lightning_compat
from instep.strategies.errors import listed
from instep.strategies.own_code import is_own, mentions

_HOLD_MEMORY = ("StochasticWeightAveraging", "BaseFinetuning", "ModelPruning")


def _hooks_that_mention(owners: Sequence[Any], starts: tuple[str, ...], *words: str) -> str:
    hooks = [
        f"{kind.__name__}.{name}"
        for owner in owners
        for kind in filter(is_own, type(owner).__mro__)
        for name, own in vars(kind).items()
        if name.startswith(starts) and inspect.isfunction(own) and any(mentions(own, word) for word in words)
    ]
    return listed(hooks, most=3) if hooks else ""


def in_code(model: nn.Module, callbacks: Sequence[Any]) -> Iterator[str]:
    """The doubts that can be found in the code of `model` and `callbacks`, without running it."""
    for own in callbacks:
        if any(lightning_compat.is_callback(own, kind) for kind in _HOLD_MEMORY):
            yield f"The callback {type(own).__name__} was left out. It will add copies of weights, or gradients."
    in_run = ("on_train_epoch", "on_train_batch", "on_validation", "training_step")
    has_frozen = not all(own.requires_grad for own in model.parameters())
    if has_frozen and (hooks := _hooks_that_mention([model, *callbacks], in_run, "requires_grad", "freeze")):
        yield f"Frozen weights were taken to stay so. If {hooks} unfreezes them later, plan with them unfrozen."
    if hooks := _hooks_that_mention([model], ("training_step", "forward"), "global_step", "current_epoch"):
        yield f"{hooks} reads the step or the epoch. The figures are for the first steps, and later ones may do more."
    if any(isinstance(own, nn.LSTM) for own in model.modules()):
        yield "An LSTM was counted without the workspace of oneDNN or cuDNN, which can double its activations."


def of_idle_weights(names: Sequence[str]) -> str:
    """The doubt about the trainable weights with these `names`, which got no update in the trial."""
    return (
        f"{listed(names, most=3)} had no update in the first steps. Gradients and optimiser state are counted for "
        "them all the same, but not the activations of a later step that trains them."
    )


def of_growth(stage: str, amount: str, total: str | None) -> str:
    """The doubt about a `stage` whose memory grows by `amount` with each batch, and by `total` in an epoch."""
    in_all = "" if total is None else f", or {total} in an epoch,"
    return (
        f"Each {stage} batch leaves {amount} more on the device{in_all} which the peak does not count. If that is a "
        "list of outputs, move them to the CPU."
    )


OF_DRAWS = (
    "The step draws from `random` or `numpy.random`. If a draw decides a size or a branch, the figures are for one "
    "draw only."
)

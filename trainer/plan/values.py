"""What a step gets when it reads a fake tensor.

A small tensor that comes from the batch alone, such as a mask or a count of tokens, is computed for real as well.
One that depends on the weights has no values, so a read gets a guess, and the line is named.
"""

import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.own_code import at_own_line, is_own_module

from . import fake_compat
from .ledger import block_of

_MOST_EXACT = 1 << 22
_MOST_GUESSED = 1 << 14
_IGNORE_VALUES = {
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "zero_",
    "fill_",
    "copy_",
}
_BOOKKEEPING = ("instep.", "torchmetrics.", "lightning.", "pytorch_lightning.", "torch.")
_HOST = torch.device("cpu")


def _guess_for(tensor: Tensor) -> float:
    """A value for an unknown `tensor` that passes the usual checks: finite, positive, a valid probability or label."""
    block = block_of(tensor)
    if tensor.dtype == torch.bool and block is not None and block.guess is not None:
        return block.guess
    return 0.5 if tensor.is_floating_point() or tensor.is_complex() else 1


def known(tensor: Tensor) -> Tensor | None:
    """The values of `tensor`, if it has any, as a real tensor that shares them."""
    if not fake_compat.is_fake(tensor):
        return tensor
    if (block := block_of(tensor)) is None or block.values is None:
        return None
    real = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    return real.set_(block.values, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_exact(tensor: Tensor) -> bool:
    """Whether `tensor` has the values that a real run would give it."""
    block = block_of(tensor) if fake_compat.is_fake(tensor) else None
    return not fake_compat.is_fake(tensor) or (block is not None and block.values is not None and block.is_exact)


def _real(tensor: Tensor) -> Tensor:
    if (real := known(tensor)) is not None:
        return real
    return torch.full((), _guess_for(tensor), dtype=tensor.dtype, device=_HOST).expand(tensor.shape)


def give(tensor: Tensor, real: Tensor | None, exact: bool) -> None:
    """Let the fake `tensor` have the values of `real`, which may be `exact`. With None it has none."""
    if (block := block_of(tensor)) is None:
        return
    if real is None or block.size > _MOST_EXACT * tensor.element_size():
        block.values = None
        return
    covers = tensor.numel() * tensor.element_size() >= block.size
    block.is_exact = exact and (covers or (block.values is not None and block.is_exact))
    if block.values is None or block.values.nbytes() != block.size:
        count = -(-block.size // tensor.element_size())
        block.values = torch.full((count,), _guess_for(tensor), dtype=tensor.dtype, device=_HOST).untyped_storage()
    target = known(tensor)
    assert target is not None
    target.copy_(real if exact or not real.is_floating_point() else real.nan_to_num(0.5, 0.5, 0.5))


def on_host(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`args` and `kwargs`, with each fake tensor replaced by its real values, or by a guess."""

    def convert(_: object, value: Any) -> Any:
        return _HOST if isinstance(value, torch.device) else _real(value) if isinstance(value, Tensor) else value

    return tree.replaced((tuple(args), dict(kwargs)), convert)


def follow(operator: Any, args: Any, kwargs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Give values to the fake `outputs` of `operator`, where its `inputs` among `args` and `kwargs` allow that."""
    name, most = fake_compat.name_of(operator), max(own.numel() for own in outputs)
    in_place = fake_compat.kind_of(operator) != "new"
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return
    is_bulk = most > _MOST_GUESSED and outputs[0].is_floating_point()  # such as an optimiser's zeros, which add up
    inputs = inputs[1:] if name in _IGNORE_VALUES and not is_bulk else inputs
    is_wanted = not is_bulk or (bool(inputs) and (most <= _MOST_EXACT // 16 or name in ("_to_copy", "index")))
    exact = is_wanted and most <= _MOST_EXACT and "empty" not in name and all(map(is_exact, inputs))
    is_telling = outputs[0].dtype == torch.bool
    small = all(own.numel() <= _MOST_GUESSED for own in (*inputs, *outputs)) and (is_telling or outputs[0].ndim < 2)
    results: Sequence[Tensor | None] = [None] * len(outputs)
    if exact or (small and (is_telling or any(_has_values(own) for own in inputs))):
        with suppress(Exception):  # such as an index that a guess has put out of range
            results = _computed(operator, args, kwargs, outputs, in_place)
    elif is_telling and (torch.Tag.pointwise in operator.tags or name in ("any", "all")):
        _guess_truth(operator, args, kwargs, outputs[0])
    for output, result in zip(outputs, results, strict=False):
        if result is not None or in_place:
            give(output, result, exact)


def _has_values(tensor: Tensor) -> bool:
    return not fake_compat.is_fake(tensor) or ((block := block_of(tensor)) is not None and block.values is not None)


def _computed(operator: Any, args: Any, kwargs: Any, outputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
    copies = {id(own): _real(own).clone(memory_format=torch.contiguous_format) for own in outputs if in_place}
    args, kwargs = on_host(*tree.replaced((tuple(args), dict(kwargs)), lambda _, own: copies.get(id(own), own)))
    result = operator(*args, **kwargs)
    return list(copies.values()) or [own for own in tree.leaves(result) if isinstance(own, Tensor)]


def _guess_truth(operator: Any, args: Any, kwargs: Any, output: Tensor) -> None:
    """Guess a large boolean `output` from one element. So `isnan(x).any()` is False, and `isfinite(x).all()` True."""
    args, kwargs = tree.map_tensors(lambda own: own[(slice(1),) * own.ndim].clone(), on_host(args, kwargs))
    with suppress(Exception):
        if (block := block_of(output)) is not None:
            block.guess = bool(operator(*args, **kwargs).all())


class Reads:
    """Gives a step the values that it asks for, and keeps the lines at which it does."""

    def __init__(self) -> None:
        self.of_data: dict[str, None] = {}
        """The user's lines that read values computed from the batch alone, which are exact."""
        self.guessed: dict[str, None] = {}
        """The lines that read a guessed value."""

    def note(self, tensors: Sequence[Tensor]) -> None:
        """Record that the current line of the user's code reads `tensors`."""
        frames = [own for own in traceback.walk_stack(sys._getframe()) if not _is_plumbing(own[0])]
        home = str(frames[0][0].f_globals.get("__name__")) if frames else ""
        is_example = home.startswith("instep.examples.")
        if not frames or (home.startswith(_BOOKKEEPING) and not is_example):
            return
        first = f", at {frames[0][0].f_code.co_filename}:{frames[0][1]} in {frames[0][0].f_code.co_name}"
        line = (first if is_example else at_own_line(frames) or first).removeprefix(", at ")
        if not all(map(is_exact, tensors)):
            self.guessed[line] = None
        elif is_example or is_own_module(home):
            self.of_data[line] = None

    def read(self, tensor: Tensor) -> Tensor:
        """A real copy of `tensor`."""
        with fake_compat.without_modes():
            self.note([tensor])
            return _real(tensor).clone()

    def mask(self, tensor: Tensor) -> Tensor:
        """The values of the mask `tensor`. One that is not known selects everything, which takes the most memory."""
        self.note([tensor])
        return _real(tensor) if is_exact(tensor) else torch.ones((), dtype=tensor.dtype).expand(tensor.shape)


def _is_plumbing(frame: Any) -> bool:
    home = str(frame.f_globals.get("__name__"))
    is_torchs = home.partition(".")[0] == "torch" and not home.startswith(("torch.optim.", "torch.autograd.graph"))
    return is_torchs or home.startswith(("instep.plan.", "instep.strategies.sharding.guards", "numpy"))

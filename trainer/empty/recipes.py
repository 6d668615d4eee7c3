"""What has been done to a tensor that has no values, so that it can be done again when there is room for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.regions import Region

COPIES = {"aten.copy_.default": 1, "aten._to_copy.default": 0, "aten.clone.default": 0}
"""Operators whose result has the values of one argument, with that argument's position."""
BLANKS = ("aten.empty", "aten.new_empty")


@dataclass(eq=False)
class Call:
    """One call of an operator, or of a function of `torch.nn.init`. Tensors with a history are there as `View`s."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: bool = False
    drawn_from: Tensor | None = None
    """The state of the generator, if the draw has really been made."""
    is_kept: bool = False
    """Whether a real buffer holds this draw, so that playback must repeat it from `drawn_from`."""


@dataclass(eq=False)
class Step:
    """A `call` that created a storage, as its result number `output`, or that wrote to it if `output` is None."""

    call: Call
    output: int | None = None
    forgets: bool = False
    """Whether the call overwrites all earlier values."""


@dataclass(eq=False)
class History:
    """All that has happened to one storage of `size` bytes."""

    size: int
    steps: list[Step] = field(default_factory=list)


class View:
    """The layout of `tensor`, and the point in its storage's `history` at which it was seen."""

    def __init__(self, tensor: Tensor, history: History) -> None:
        self.history, self.time = history, len(history.steps)
        self.dtype, self.shape = tensor.dtype, tuple(tensor.shape)
        self.stride, self.offset = tensor.stride(), tensor.storage_offset()
        self.covers = tensor.is_contiguous() and tensor.numel() * tensor.element_size() == history.size

    def steps(self) -> list[Step]:
        """The steps that its values depend on: those since the last full overwrite."""
        steps = self.history.steps[: self.time]
        return steps[max((number for number, own in enumerate(steps) if own.forgets), default=0) :]

    def is_blank(self) -> bool:
        """Whether nothing has given it values."""
        if (source := self.copied()) is not None:
            return isinstance(source, View) and source.is_blank()
        return bool(self.history.size) and all(step.call.name.startswith(BLANKS) for step in self.steps())

    def copied(self) -> "Tensor | View | None":
        """What it is a plain copy of, if anything."""
        step = steps[0] if len(steps := self.steps()) == 1 else None
        if step is None or not (step.forgets and self.covers and step.call.name in COPIES):
            return None
        first, source = step.call.args[0], step.call.args[COPIES[step.call.name]]
        is_alike = getattr(source, "shape", None) == self.shape == first.shape and getattr(first, "covers", True)
        return source if is_alike else None

    def of(self, storage: torch.UntypedStorage) -> Tensor:
        """The tensor, with the bytes of `storage`."""
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.stride
        )


def random_calls(view: View, seen: set[int]) -> Iterator[Call]:
    """The draws that `view` depends on, in a fixed order. `seen` gets the `id` of every call that is visited."""
    for step in view.steps():
        if id(call := step.call) not in seen:
            seen.add(id(call))
            for _, own in tree.places((call.args, call.kwargs)):
                if isinstance(own, View) and own.history is not view.history:
                    yield from random_calls(own, seen)
            if call.random:
                yield call


def read(view: View, seed_of: Callable[[Call], int], region: Region) -> Tensor:
    """Compute `region` of `view` on the host. For a copy of a stored tensor, only that region is read.

    Each draw has the seed that `seed_of` gives it, so the values do not depend on what else is read, or where.
    """
    source = view.copied()
    if isinstance(source, View):
        return read(source, seed_of, region).to(view.dtype)
    if source is not None:
        return source[region].to("cpu", view.dtype, copy=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return _Player(seed_of).tensor(view)[region]


class _Player:
    """Plays back one tensor, and those that it was computed from."""

    def __init__(self, seed_of: Callable[[Call], int]) -> None:
        self._seed_of = seed_of
        self._latest: dict[History, tuple[int, torch.UntypedStorage]] = {}

    def tensor(self, view: View) -> Tensor:
        if (known := self._latest.get(view.history)) is not None and known[0] == view.time:
            return view.of(known[1])
        storage = torch.UntypedStorage(view.history.size, device="cpu")
        for step in view.steps():
            result = self._run(step.call, view.history, storage)
            if step.output is not None:
                made = [own for own in tree.leaves(result) if isinstance(own, Tensor)][step.output]
                storage = made.untyped_storage()
        self._latest[view.history] = view.time, storage
        return view.of(storage)

    def _run(self, call: Call, history: History, storage: torch.UntypedStorage) -> Any:
        def given(_: object, value: Any) -> Any:
            if isinstance(value, View):
                return value.of(storage) if value.history is history else self.tensor(value)
            if isinstance(value, Tensor):
                return value.to("cpu")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        args, kwargs = tree.replaced((call.args, call.kwargs), given)
        if call.is_kept and call.drawn_from is not None:
            torch.default_generator.set_state(call.drawn_from.clone())
        elif call.random:
            torch.default_generator.manual_seed(self._seed_of(call))
        home = torch.nn if call.name.startswith("init.") else torch.ops
        return reduce(getattr, call.name.split("."), home)(*args, **kwargs)  # type: ignore[operator]

"""The weights, gradients and optimiser state of a trial."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep.strategies import gathering, gradients, regions, tree
from instep.strategies.base import Strategy
from instep.strategies.distributed.world import World

from . import fake_compat
from .ledger import GRADIENTS, OPTIMIZER, Ledger
from .sizes import bytes_in

_DROP_UNUSED = gradients.drop_unused


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [own for group in optimizer.param_groups for own in group["params"]]


def _sparse_adam_step(optimizer: Optimizer, closure: Any = None) -> Any:
    """A `SparseAdam.step` that accepts dense gradients, and only allocates the state, which is always dense."""
    for own in _weights_of(optimizer):
        if own.grad is not None and not optimizer.state[own]:
            optimizer.state[own] = {name: torch.zeros_like(own) for name in ("exp_avg", "exp_avg_sq")}
    return None if closure is None else closure()


def _drop_unused(_: object, parameters: Sequence[Tensor], used: Sequence[bool], averaged: Tensor) -> Tensor:
    """`drop_unused` without communication: the other ranks are taken to have used the same parameters."""
    return _DROP_UNUSED(World(), parameters, used, averaged)


class TrainedState:
    """Labels the gradients of `model` and the state of `optimizers` in `ledger`. Approximations go to `notes`."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], ledger: Ledger, notes: list[str]) -> None:
        self.model, self.optimizers, self.ledger, self.notes = model, optimizers, ledger, notes
        self.idle_bytes = 0
        """The bytes of the gradients that the first update did not produce."""
        self._updated: set[int] = set()

    @contextmanager
    def followed(self) -> Iterator[None]:
        """The context of the steps. Gradients are dense in it, since the ledger cannot count sparse ones."""

        def note_updated(optimizer: Optimizer, *_: Any) -> None:
            self._updated |= {id(own) for own in _weights_of(optimizer) if own.grad is not None}

        for name, own in self.model.named_modules():
            if isinstance(own, nn.Embedding | nn.EmbeddingBag) and own.sparse:
                own.sparse = False
                self.notes.append(f"The sparse gradient of `{name}` was counted as a dense one.")
        with ExitStack() as stack:
            stack.enter_context(fake_compat.replaced(torch.optim.SparseAdam, "step", _sparse_adam_step))
            stack.enter_context(fake_compat.replaced(gradients, "drop_unused", _drop_unused))
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.register_step_post_hook(note_updated))
            yield

    def _trained(self) -> list[Tensor]:
        return [own for optimizer in self.optimizers for own in _weights_of(optimizer) if own.requires_grad]

    def label(self) -> None:
        """Tell the ledger which tensors are gradients, and which are the optimisers'."""
        self.ledger.label([own.grad for own in chain(self.model.parameters(), self._trained())], GRADIENTS)
        self.ledger.label(tree.leaves([list(own.state.values()) for own in self.optimizers]), OPTIMIZER)

    def update_idle(self) -> list[str]:
        """Make the optimiser state of the trained weights that have had no update so far. Returns their names."""
        has_state = {id(own) for optimizer in self.optimizers for own, state in optimizer.state.items() if state}
        updated = self._updated | has_state
        idle = {id(own): own for own in self._trained() if id(own) not in updated}
        if idle:
            before = [(own, own.grad) for own in self._trained()]
            self.idle_bytes = bytes_in([regions.local(own) for own in idle.values() if own.grad is None])
            self.update_all()
            for own, gradient in before:
                own.grad = gradient
        return [name for name, own in self.model.named_parameters() if id(own) in idle]

    def update_all(self) -> None:
        """Give every trained weight a gradient, and step on that."""
        for own in self._trained():
            own.grad = torch.zeros_like(own)
        for optimizer in self.optimizers:
            try:
                optimizer.step()
            except Exception as error:
                self.notes.append(f"The optimiser's state is left out, since it cannot step alone: {error!r}")
        self.label()

    def checkpoint_bytes(self, strategy: Strategy, with_frozen: bool) -> int:
        """The bytes of the weights and optimiser state that `strategy` saves, `with_frozen` weights or without."""
        with strategy.keeping_shards():
            weights = strategy.state_dict(self.model)
            states = [strategy.state_dict(own) for own in self.optimizers]
        frozen = {name for name, own in self.model.named_parameters(remove_duplicate=False) if not own.requires_grad}
        saved = [own for name, own in weights.items() if with_frozen or name not in frozen] + list(tree.leaves(states))
        return bytes_in(list({_identity(own): own for own in saved if isinstance(own, Tensor)}.values()))


def _identity(tensor: Tensor) -> object:
    if fake_compat.is_fake(tensor):
        return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape
    return gathering.identity(tensor)

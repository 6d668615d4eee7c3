"""`Constrained`, a ready-made module that trains a model under constraints on its named terms."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep.strategies.errors import ConfigError, suggest

from .constraints.constraint import Constraint
from .module import Module
from .optim.from_config import configure


class Constrained(Module):
    """Minimises one of a model's named terms, under constraints on the others.

    Args:
        model: Called with a batch, it returns a dict of terms, per sample or as means. A constrained one may be a
            tuple of values and weights.
        constraints: Each bounds the term of its name.
        optimizer: Makes an optimiser from parameters.
        scheduler: As in `instep.optim.configure`.
        objective: The name of the term to minimise.
    """

    def __init__(
        self,
        model: nn.Module,
        constraints: Mapping[str, Constraint | None] | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Any = None,
        objective: str = "loss",
    ) -> None:
        super().__init__()
        given = {name: constraint for name, constraint in (constraints or {}).items() if constraint is not None}
        for name, constraint in given.items():
            if not isinstance(constraint, Constraint):
                raise ConfigError(
                    f"The constraint `{name}` is a {type(constraint).__name__}, not an instep.Constraint."
                )
        self.model, self.constraints, self.objective = model, nn.ModuleDict(given), objective
        self.make_optimizer, self.make_scheduler = optimizer, scheduler

    def forward(self, batch: Any) -> Any:
        return self.model(batch)

    def _step(self, batch: Any, stage: str) -> Tensor:
        terms = self.model(batch)
        if not isinstance(terms, Mapping):
            raise ConfigError(
                f"The model returned a {type(terms).__name__}. `Constrained` needs a dict of named terms."
            )
        for name in (self.objective, *self.constraints):
            if name not in terms:
                role = "The objective" if name == self.objective else "The constraint"
                raise ConfigError(f"{role} `{name}` is on a term that the model does not return.{suggest(name, terms)}")
        for name, term in terms.items():
            if name not in self.constraints and isinstance(term, Tensor) and term.is_floating_point():
                self.log(f"{stage}/{name}", term.mean(), prog_bar=name == self.objective)
        loss: Tensor = terms[self.objective].mean()
        for name, constraint in self.constraints.items():
            term = terms[name]
            loss = loss + (constraint(*term) if isinstance(term, tuple) else constraint(term))
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._step(batch, "test")

    def configure_optimizers(self) -> Any:
        return configure(self, self.make_optimizer, self.make_scheduler)

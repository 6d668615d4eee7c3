"""instep: a Lightning-style trainer whose strategy changes the time, not the numbers."""

from typing import TYPE_CHECKING

from instep.strategies.errors import ConfigError, DivergenceError, HangError, NonFiniteError, RankDiedError
from instep.strategies.lazy import lazy_exports as _lazy_exports

if TYPE_CHECKING:
    from .checkpoints.keeper import RunCheckpoint
    from .config import compose, run
    from .constraints.constrained import Constrained
    from .constraints.constraint import Constraint
    from .module import Module
    from .predictions import load_predictions
    from .trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "Constrained",
    "Constraint",
    "DivergenceError",
    "HangError",
    "Module",
    "NonFiniteError",
    "RankDiedError",
    "RunCheckpoint",
    "Trainer",
    "compose",
    "load_predictions",
    "run",
]


def _before_import(name: str) -> None:
    if name in ("Module", "Trainer", "Constrained"):
        from instep.strategies.launch.fork_server import warm_up

        warm_up()


__getattr__ = _lazy_exports(
    __name__,
    {
        "Constrained": ".constraints.constrained",
        "Constraint": ".constraints.constraint",
        "Module": ".module",
        "RunCheckpoint": ".checkpoints.keeper",
        "Trainer": ".trainer",
        "compose": ".config",
        "constraints": ".constraints",
        "load_predictions": ".predictions",
        "optim": ".optim",
        "run": ".config",
        "testing": ".testing",
    },
    _before_import,
)

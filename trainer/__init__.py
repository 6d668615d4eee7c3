"""instep: a Lightning-style trainer whose strategy changes the time, not the numbers."""

import sys
from typing import TYPE_CHECKING

from instep.strategies.errors import ConfigError, DivergenceError, HangError, NonFiniteError, RankDiedError
from instep.strategies.lazy import lazy_exports as _lazy_exports

from .moved_modules import MovedModules as _MovedModules

if TYPE_CHECKING:
    from .callbacks.run_checkpoint import RunCheckpoint
    from .checkpoints.predictions import load_predictions
    from .cli.config import compose, run
    from .constrained import Constrained
    from .constraints.constraint import Constraint
    from .empty.recording import empty_weights
    from .metrics.history import load_history
    from .module import Module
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
    "empty_weights",
    "load_history",
    "load_predictions",
    "run",
]

sys.meta_path.append(_MovedModules())


def _before_import(name: str) -> None:
    if name in ("Module", "Trainer", "Constrained"):
        from instep.strategies.launch.fork_server import warm_up

        warm_up()


__getattr__ = _lazy_exports(
    __name__,
    {
        "Constrained": ".constrained",
        "Constraint": ".constraints.constraint",
        "Module": ".module",
        "RunCheckpoint": ".callbacks.run_checkpoint",
        "Trainer": ".trainer",
        "compose": ".cli.config",
        "constraints": ".constraints",
        "empty_weights": ".empty.recording",
        "lightning": ".lightning",
        "load_history": ".metrics.history",
        "load_predictions": ".checkpoints.predictions",
        "optim": ".optim",
        "run": ".cli.config",
        "testing": ".testing",
    },
    _before_import,
)

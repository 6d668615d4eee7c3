"""The few parts of a running job that the user's code can reach through the Trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from instep.core.precision import Precision
from instep.core.progress import LateCount
from instep.data.loaders import Loaders
from instep.folders.atomic import FilePath
from instep.loops.predict import PredictionLoop
from instep.metrics.logs import Logs
from instep.optim.optimizers import Optimizers
from instep.step.manual import ManualStep
from instep.step.noise.exact import ExactNoise
from instep.step.placed_model import PlacedModel
from instep.strategies.errors import ConfigError
from instep.strategies.launch.signals import StopRequest


def _too_early(stage: str) -> None:
    raise ConfigError("A loop cannot run in `setup`. Start it in `on_fit_start` or later.")


@dataclass
class ActiveRun:
    """The parts of the running call that the Trainer exposes. The optional ones are filled in as they are built."""

    loaders: Loaders
    logs: Logs
    precision: Precision
    stop: StopRequest
    save_checkpoint: Callable[[FilePath, bool, Any], None]
    dump_checkpoint: Callable[[bool], dict[str, Any]]
    restore: Callable[[FilePath, bool | None], None]
    trial: Callable[[str], Any] = _too_early
    """Runs the loop of a stage from within a hook."""
    model: PlacedModel | None = None
    optimizers: Optimizers | None = None
    manual: ManualStep | None = None
    noise: ExactNoise | None = None
    prediction: PredictionLoop | None = None
    late_count: LateCount | None = None
    """The update that is still to be counted. None except under 16-mixed."""

"""One call of `fit`, `validate`, `test` or `predict`, as data that can travel to the ranks."""

from dataclasses import dataclass, field
from typing import Any

from instep.folders.starts import Origin, Start

LOADER_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
STEPS = {"fit": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}


@dataclass
class Request:
    """What one call asks for, beyond the Trainer's own settings."""

    command: str
    loaders: dict[str, Any] = field(default_factory=dict)
    """The loaders that were passed, by stage. The others come from the data module's or the model's hooks."""
    ckpt_path: str | None = None
    asked_for: str | None = None
    """The call's own `ckpt_path`, which may be "last" or "best"."""
    weights_only: bool | None = None
    """Passed to `torch.load`."""
    origin: Origin = field(default_factory=Origin)
    start: Start | None = None
    """What the run folder is to remember of this fit. None if the fit keeps nothing there."""
    displaced: bool = False
    """Whether a live run had the folder that this fit asked for, so that it got another."""
    foreign_table: bool = False
    """Whether the run folder's `metrics.csv` is another run's. A fit puts it aside, and other calls leave it alone."""
    carried: dict[str, Any] | None = None
    """The training state of this Trainer's previous fit, if this one goes on from it."""
    fresh: bool = True
    """Whether a fit starts from step 0."""
    keeps_tables: bool = False
    """Whether a fit from step 0 goes on in the loggers' files, which they have written to before."""
    return_predictions: bool = True
    output_dir: str | None = None
    overwrite: bool = False
    seed: int | None = None
    """The seed of this call's noise, if not the run's: a new one, or that of the job which began `output_dir`."""
    setup_seed: int | None = None
    """The `setup` seed of the job that began `output_dir`."""
    compile: dict[str, Any] | None = None
    """The options of `torch.compile`, if the model was passed compiled."""

    @property
    def branches(self) -> bool:
        """Whether the checkpoint was named, and so need not be the newest of its run."""
        return self.asked_for not in (None, "last")

    def take_carried(self) -> dict[str, Any]:
        """Hand over `carried`, so that this request does not keep its memory for the whole fit."""
        carried, self.carried = self.carried, None
        return carried or {}

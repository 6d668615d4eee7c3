"""The Trainer's plain arguments, and their checks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, ClassVar

from instep.strategies.errors import ConfigError, suggest
from instep.strategies.watchdog.clock import Limits

from .conventions import INSTEPS, Conventions
from .precision import precision_name

AUTO_HANG_TIMEOUT = 600.0

Duration = str | timedelta | Mapping[str, int]

_INSTEAD = {"gpus": "Use accelerator='gpu' and devices."}
_LIMITS = tuple(f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict"))


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The arguments that are plain values. The loops read them as they go, so a hook may change a limit."""

    conventions: ClassVar[Conventions] = INSTEPS

    num_nodes: int = 1
    precision: str | int | None = "32-true"
    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps: int = -1
    min_steps: int | None = None
    max_time: Duration | None = None
    limit_train_batches: int | float = 1.0
    limit_val_batches: int | float = 1.0
    limit_test_batches: int | float = 1.0
    limit_predict_batches: int | float = 1.0
    overfit_batches: int | float = 0.0
    val_check_interval: int | float | Duration = 1.0
    check_val_every_n_epoch: int | None = 1
    num_sanity_val_steps: int = 2
    log_every_n_steps: int = 50
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    sync_batchnorm: bool = False
    deterministic: bool | str | None = None
    benchmark: bool | None = None
    inference_mode: bool = False
    detect_anomaly: bool = False
    fast_dev_run: bool | int = False
    barebones: bool = False
    reload_dataloaders_every_n_epochs: int = 0
    enable_checkpointing: bool = True
    enable_progress_bar: bool = True
    enable_model_summary: bool = True
    enable_autolog_hparams: bool = True
    use_distributed_sampler: bool = True
    seed: int | None = None
    split_batches: bool = True
    micro_batch_size: int | str | None = None
    hang_timeout: float | str | None = "auto"
    phase_timeout: float | None = 1800.0
    on_nonfinite: str = "error"
    max_restarts: int = 0
    fuse_optimizers: bool = True
    exact_noise: bool = False

    def __post_init__(self) -> None:
        for field in fields(Settings):  # as in Lightning, None asks for the default, where it means nothing else
            if getattr(self, field.name) is None and "None" not in str(field.type):
                setattr(self, field.name, field.default)
        if self.fast_dev_run:
            self._count("fast_dev_run", 0, bools=True)
            count = self.max_steps = int(self.fast_dev_run)
            self.fast_dev_run = count == 1 or count
            self.limit_train_batches = self.limit_val_batches = count
            self.limit_test_batches = self.limit_predict_batches = count
            self.max_epochs, self.num_sanity_val_steps, self.max_time = 1, 0, None
            self.val_check_interval, self.check_val_every_n_epoch = 1.0, 1
        if self.overfit_batches:
            self.limit_train_batches = self.limit_val_batches = self.overfit_batches
        if self.barebones:
            self.enable_checkpointing = self.enable_progress_bar = self.enable_model_summary = False
            self.log_every_n_steps = self.num_sanity_val_steps = 0
        self.check_settings()

    def check_settings(self) -> None:
        """Refuse invalid values. It runs before each call too, since attributes may have been changed in between."""
        self.precision = precision_name(self.precision)
        for name in ("num_nodes", "check_val_every_n_epoch", "accumulate_grad_batches"):
            self._count(name, 1)
        for name in ("min_epochs", "log_every_n_steps", "reload_dataloaders_every_n_epochs", "max_restarts", "seed"):
            self._count(name, 0)
        self._count("min_steps", 0)
        for name in ("max_epochs", "max_steps", "num_sanity_val_steps"):
            self._count(name, -1)
        if self.micro_batch_size != "auto":
            self._count("micro_batch_size", 1, otherwise=", 'auto' or None")
        for name in ("overfit_batches", *_LIMITS):
            self._batches(name)
        if self.validation_seconds() is None:
            self._batches("val_check_interval", otherwise=", above 0, or a duration")
            self._require("val_check_interval", self.val_check_interval, "above 0")
        for name in ("gradient_clip_val", "phase_timeout", *["hang_timeout"] * (self.hang_timeout != "auto")):
            value = getattr(self, name)
            number = _is_number(value) and (value > 0 or (value == 0 and "clip" in name))
            self._require(name, value is None or number, "a number above 0, or None")
        for field in fields(Settings):
            if field.type is bool:
                self._require(field.name, isinstance(getattr(self, field.name), bool), "True or False")
        self._require("on_nonfinite", self.on_nonfinite in ("error", "skip"), "'error' or 'skip'")
        self._require("deterministic", self.deterministic in (None, True, False, "warn"), "True, False or 'warn'")
        is_fraction = isinstance(self.val_check_interval, float) and self.val_check_interval < 1
        by_count = self.check_val_every_n_epoch is not None or not is_fraction
        self._require("val_check_interval", by_count, "a count of batches when check_val_every_n_epoch is None")
        clip_algorithm(self.gradient_clip_algorithm)
        self.time_limit()

    def _require(self, name: str, holds: object, wanted: str) -> None:
        if not holds:
            raise ConfigError(f"{name}={getattr(self, name)!r} is not valid. It must be {wanted}.")

    def _count(self, name: str, least: int, bools: bool = False, otherwise: str = "") -> None:
        value = getattr(self, name)
        if _is_number(value) and value % 1 == 0:  # such as numpy's integers, or 1e5
            setattr(self, name, value := int(value))
        whole = isinstance(value, int) and (bools or not isinstance(value, bool))
        self._require(
            name, value is None or (whole and value >= least), f"a whole number of at least {least}{otherwise}"
        )

    def _batches(self, name: str, otherwise: str = "") -> None:
        value = getattr(self, name)
        is_count = _is_number(value) and (isinstance(value, Integral) or (value > 1 and value % 1 == 0))
        valid = _is_number(value) and value >= 0 and (is_count or value <= 1)
        self._require(name, valid, f"a count of batches, or a fraction up to 1.0{otherwise}")
        setattr(self, name, int(value) if is_count else float(value))

    def time_limit(self) -> float | None:
        """`max_time` in seconds."""
        return None if self.max_time is None else self._seconds("max_time")

    def validation_seconds(self) -> float | None:
        """`val_check_interval` in seconds, if it is a duration."""
        timed = isinstance(self.val_check_interval, str | timedelta | Mapping)
        return self._seconds("val_check_interval") if timed else None

    def _seconds(self, name: str) -> float:
        given = getattr(self, name)
        if isinstance(given, str) and (parts := re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", given.strip())):
            given = dict(zip(("days", "hours", "minutes", "seconds"), map(int, parts.groups()), strict=True))
        if isinstance(given, Mapping):
            with suppress(TypeError):
                given = timedelta(**given)
        self._require(name, isinstance(given, timedelta), "'DD:HH:MM:SS', a timedelta or {'hours': 2}")
        return float(given.total_seconds())

    def watchdog_limits(self, ranks: int) -> Limits:
        """The watchdog's time limits for a job of `ranks` processes."""
        if isinstance(self.hang_timeout, str):
            return Limits(AUTO_HANG_TIMEOUT, self.phase_timeout, fatal=ranks > 1)
        return Limits(self.hang_timeout, self.phase_timeout, fatal=ranks > 1 or self.hang_timeout is not None)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def clip_algorithm(given: Any) -> str:
    """The name "norm" or "value", from a string or Lightning's enum."""
    name = str(getattr(given, "value", given) or "norm").lower()
    if name not in ("norm", "value"):
        raise ConfigError(f"gradient_clip_algorithm={given!r} is unknown.{suggest(given, ['norm', 'value'])}")
    return name


def check_names(given: Mapping[str, Any], others: list[str]) -> None:
    """Refuse any argument in `given` that is neither a setting nor one of `others`."""
    known = [*others, *(field.name for field in fields(Settings))]
    for name in given:
        if name in _INSTEAD:
            raise ConfigError(f"The Trainer does not support `{name}`. {_INSTEAD[name]}")
        if name not in known:
            raise ConfigError(f"The Trainer has no argument `{name}`.{suggest(name, known)}")

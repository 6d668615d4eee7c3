"""What instep uses of Lightning beyond its public interface, for both of its package names.

Contract tests pin these names. For what Lightning's code sees of instep, see `instep.facade`.
"""

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities.migration import migrate_checkpoint
from lightning.pytorch.utilities.rank_zero import rank_zero_only

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_BASES = tuple(
    f"{p}.{m}" for p in _PACKAGES for m in ("core.hooks", "core.module", "core.datamodule", "callbacks.callback")
)


def classes(module: str, name: str) -> tuple[Any, ...]:
    """The class `name` in `module`, from each of Lightning's two packages that is imported and has it."""
    homes = [importlib.import_module(f"{package}.{module}") for package in _PACKAGES if package in sys.modules]
    return tuple(getattr(home, name) for home in homes if hasattr(home, name))


def package_of(value: object) -> str:
    """The Lightning package that `value` descends from. Each package's callbacks and tools know only its classes."""
    homes = [kind.__module__ for kind in (value if isinstance(value, type) else type(value)).__mro__]
    return next((package for home in homes for package in _PACKAGES if home.startswith(f"{package}.")), _PACKAGES[0])


def stock(value: object, path: str) -> Any:
    """Lightning's object at the dotted `path`, such as "callbacks.Timer", from the package that `value` uses."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package_of(value)}.{module}"), name)


def is_module(value: object) -> bool:
    """Whether `value` is a LightningModule."""
    return hasattr(type(value), "training_step") and isinstance(value, classes("core", "LightningModule"))


def is_datamodule(value: object) -> bool:
    """Whether `value` is a LightningDataModule."""
    return isinstance(value, classes("core", "LightningDataModule"))


def is_callback(value: object, kind: str = "Callback") -> bool:
    """Whether `value` is an instance of Lightning's callback class `kind`."""
    return isinstance(value, classes("callbacks", kind))


def is_display(value: object) -> bool:
    """Whether `value` is a callback that only shows something: a progress bar or a model summary."""
    return is_callback(value, "ProgressBar") or is_callback(value, "ModelSummary")


def is_stock_callback(value: object) -> bool:
    """Whether `value` is a callback whose class is Lightning's or instep's."""
    return is_callback(value) and (is_lightnings(type(value)) or type(value).__module__.startswith("instep."))


def is_lightnings(kind: type) -> bool:
    """Whether Lightning defines the class `kind`."""
    return _is_lightnings(kind.__module__)


def _is_lightnings(module: str) -> bool:
    return module.partition(".")[0] in ("lightning", "pytorch_lightning")


def is_logger(value: object, kind: str = "Logger") -> bool:
    """Whether `value` is an instance of Lightning's logger class `kind`."""
    return isinstance(value, classes("loggers", kind))


def override(owner: object, name: str) -> Callable[..., Any] | None:
    """The hook `name` of `owner`, if it is anything but Lightning's default."""
    hook = getattr(owner, name, None)
    if not callable(hook):
        return None
    # A wrapper takes on the `__module__` of what it wraps, but keeps its own globals.
    wraps_it = hasattr(hook, "__wrapped__") and not _is_lightnings(getattr(hook, "__globals__", {}).get("__name__", ""))
    return hook if wraps_it or getattr(hook, "__module__", None) not in _BASES else None


def data_hook(datamodule: object, model: object, name: str) -> Callable[..., Any] | None:
    """The hook `name` of the data module, or else that of the model."""
    return override(datamodule, name) or override(model, name)


def trainer_of(module: Any) -> Any:
    """The module's trainer, or None where its `trainer` property would raise."""
    return getattr(module, "_trainer", None)


@contextmanager
def device_shown_as(model: Any, device: Any) -> Iterator[None]:
    """In this context `self.device` of the LightningModules in `model` is `device`, which they have yet to move to."""
    before = {own: own._device for own in model.modules() if is_module(own)}
    for module in before:
        module._device = device
    try:
        yield
    finally:
        for module, own in before.items():
            module._device = own


def set_rank(rank: int) -> int:
    """Set the `rank` of `rank_zero_only`, which otherwise reads it only on import. Returns the previous rank."""
    previous: int = getattr(rank_zero_only, "rank", 0)
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    return previous


def uncombined(given: Any) -> tuple[Any, str | None]:
    """The loaders inside a CombinedLoader, and its mode. Anything else is returned as it is, with None."""
    return (
        (given.iterables, given._mode) if isinstance(given, classes("utilities", "CombinedLoader")) else (given, None)
    )


def give_length(combined: Any) -> None:
    """Let `len` work on the CombinedLoader `combined`, which otherwise wants `iter` first. No worker is started."""
    kind = stock(combined, "utilities.combined_loader._SUPPORTED_MODES")[combined._mode]["iterator"]
    combined._iterator = kind(combined.flattened)


def logs_hyperparameters(owner: Any) -> bool:
    """Whether `owner` called `save_hyperparameters` and wants them logged."""
    return bool(getattr(owner, "_log_hyperparams", False))


def hyperparameters_argument(owner: Any) -> str | None:
    """The constructor argument that the hyperparameters came in, if they came in one."""
    return getattr(owner, "_hparams_name", None)


def checks_between_log_steps(callback: Any) -> bool:
    """Whether a ModelCheckpoint reads a metric, to monitor it or for a file's name, after training batches."""
    by_batch = is_callback(callback, "ModelCheckpoint") and (
        callback._every_n_train_steps or callback._train_time_interval
    )
    in_name = by_batch and set(re.findall(r"{([^:}]+)", callback.filename or "")) - {"epoch", "step"}
    return bool(by_batch and (callback.monitor or in_name))


def is_no_closure(closure: Any) -> bool:
    """Whether `closure` is what Lightning's optimiser wrapper passes on when it is given none."""
    return getattr(closure, "__name__", None) == "do_nothing_closure"


def hooked_optimizer(optimizer: Any, stepper: Any, after_step: Callable[[], None] | None = None) -> Any:
    """Lightning's wrapper, whose `step` calls `stepper.optimizer_step(optimizer, closure)` and then `after_step`."""
    wrapper = stock(stepper.lightning_module, "core.optimizer.LightningOptimizer")
    wrapped = wrapper._to_lightning_optimizer(optimizer, stepper)
    if after_step is not None:
        wrapped._on_after_step = after_step
    return wrapped


def average_of(callback: Any) -> Any:
    """The copy of the model in which a `callback` averages weights. None before its `setup`."""
    return callback._average_model


def built_from(kind: Any, checkpoint: dict[str, Any], strict: bool | None, arguments: dict[str, Any]) -> Any:
    """What `kind.load_from_checkpoint` does with `strict` and `arguments`, once it has read the `checkpoint`."""
    return stock(kind, "core.saving._load_state")(kind, checkpoint, strict=strict, **arguments)


def migrated(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A `checkpoint` that an older Lightning wrote, in the layout of this one."""
    return migrate_checkpoint(checkpoint)[0] if "pytorch-lightning_version" in checkpoint else checkpoint


def tuner_exits() -> tuple[type[BaseException], ...]:
    """The exceptions that a Tuner's callback raises once it has its result, to end the call without training."""
    return classes("utilities.exceptions", "_TunerExitException")


def fix_version(logger: Any, version: int | str) -> None:
    """Give a CSV or TensorBoard `logger` its `version`, which it would otherwise count from the folders there."""
    logger._version = version


def is_versioned(logger: Any) -> bool:
    """Whether `logger` writes in a folder such as `version_0`."""
    return is_logger(logger, "CSVLogger") or is_logger(logger, "TensorBoardLogger")

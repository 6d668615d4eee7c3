"""What the drop-in changes in `instep.Trainer`: the record of conventions, and the defaults."""

import inspect
import logging
import os
from collections.abc import Callable
from functools import wraps
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, ClassVar, TypeVar

from lightning.fabric.plugins.environments import SLURMEnvironment

from instep.callbacks.ordering import arrange_callbacks
from instep.callbacks.own_bar import OwnProgressBar
from instep.core import lightning_compat
from instep.core.conventions import LIGHTNINGS
from instep.core.lightning_compat import is_callback
from instep.folders.atomic import FilePath
from instep.runtime.arguments_compat import Arguments
from instep.runtime.request import Request
from instep.strategies.base import Strategy
from instep.strategies.devices import device_type
from instep.strategies.errors import ConfigError
from instep.strategies.launch import cluster
from instep.strategies.launch.job import Layout
from instep.strategies.names import CLASSES
from instep.trainer import Trainer

from . import resuming, strategies

T = TypeVar("T", bound=type)


class DropIn(Trainer):
    """The base of the drop-in Trainers for Lightning's two packages. It takes instep's arguments too, by keyword."""

    conventions = LIGHTNINGS
    installed_settings: ClassVar[dict[str, Any]] = {}
    """The defaults that `install` was given."""
    # Lightning's class has read-only properties of these names, and ours are plain attributes.
    strategy = lightning_module = default_root_dir = None  # type: ignore[assignment]

    def __init__(self, **arguments: Any) -> None:
        defaults: dict[str, Any] = {"split_batches": False, "inference_mode": True}
        try:
            super().__init__(**defaults | self.installed_settings | arguments)
        except ConfigError as ours:
            raise self._lightnings_error(arguments, ours) from None

    def fit(self, *args: Any, **kwargs: Any) -> None:
        if self.max_epochs is None and self._has_other_limit():
            self.max_epochs = -1
        with resuming.requeued_by_slurm(self):
            super().fit(*args, **kwargs)

    def _lightnings_error(self, arguments: dict[str, Any], ours: ConfigError) -> Exception:
        """Lightning's error if it refuses `arguments` too, since scripts catch it to fall back on CPU. Else `ours`."""
        theirs = next(kind for kind in type(self).__mro__ if lightning_compat.is_lightnings(kind))
        taken, strategy = inspect.signature(theirs).parameters, arguments.get("strategy")
        is_ours = isinstance(strategy, Strategy) or strategy in [name for name in CLASSES if name != "ddp"]
        try:
            if not is_ours:
                theirs(**{name: own for name, own in arguments.items() if name in taken})
        except Exception as error:
            error.add_note(f"instep: {ours}")
            return error
        return ours

    def _stock(self, path: str) -> Any:
        return lightning_compat.stock(self, path)

    def _place(self, given: Arguments) -> tuple[Strategy, Layout]:
        on_its_own = given.devices == "auto" and cluster.detect(given.environment, self.num_nodes) is None
        if on_its_own and device_type(given.accelerator) == "cpu":
            given.devices = 1
        strategy, layout = super()._place(given)
        return strategies.recognisable(strategy, lightning_compat.package_of(self)), layout

    def _default_logger(self) -> Any:
        if find_spec("tensorboard") or find_spec("tensorboardX"):
            return self._stock("loggers.TensorBoardLogger")(self.default_root_dir, version=SLURMEnvironment.job_id())
        return self._stock("loggers.CSVLogger")(self.default_root_dir)

    def _arranged(self, added: list[Any]) -> list[Any]:
        if self.lightning_module is None:  # those of the constructor
            self._default_checkpoint = self._stock("callbacks.ModelCheckpoint")()
            if self.enable_progress_bar and not any(is_callback(own, "ProgressBar") for own in added):
                added = [*added, OwnProgressBar()]
            if self.enable_model_summary and not any(is_callback(own, "ModelSummary") for own in added):
                added = [*added, self._stock("callbacks.RichModelSummary")()]
            factories = entry_points(group=f"{lightning_compat.package_of(self)}.callbacks_factory")
            made = [factory.load()() for factory in factories]
            added = [*added, *(own for some in made for own in (some if isinstance(some, list) else [some]))]
        elif not added:
            return self.callbacks
        brings_bar = any(is_callback(own, "ProgressBar") for own in added)
        current = [own for own in self.callbacks if not (brings_bar and isinstance(own, OwnProgressBar))]
        return arrange_callbacks(current, added, self._default_checkpoint, self.enable_checkpointing)

    def _find_checkpoint(self, command: str, given: FilePath | None, model_given: bool) -> str | None:
        return resuming.find(self, command, given, model_given)

    def _request(self, *args: Any) -> Request:
        request = super()._request(*args)
        if request.weights_only is None and "weights_only" not in inspect.signature(self.fit).parameters:
            request.weights_only = False  # before 2.6, Lightning loads any object, and scripts have no way to ask
        return request

    def _inform(self, text: str) -> None:
        logging.getLogger(f"{lightning_compat.package_of(self)}.utilities.rank_zero").info(text)

    def stop_saver(self) -> Callable[[int], str] | None:
        return super().stop_saver() or resuming.stop_saver(self)

    def resume_hint(self, path: str) -> str:
        return f"ckpt_path={os.fspath(path)!r}"


def with_signatures_of(theirs: type) -> Callable[[T], T]:
    """A class decorator that copies the method signatures of `theirs`, which LightningCLI and other tools read.

    They differ with Lightning's version.
    """

    def like_theirs(name: str) -> Any:
        @wraps(getattr(theirs, name), assigned=("__name__", "__doc__", "__annotations__"), updated=())
        def method(self: DropIn, *args: Any, **kwargs: Any) -> Any:
            return getattr(DropIn, name)(self, *args, **kwargs)

        return method

    def decorate(kind: T) -> T:
        for name in ("fit", "validate", "test", "predict"):
            setattr(kind, name, like_theirs(name))
        reads_variables = lightning_compat.stock(theirs, "utilities.argparse._defaults_from_env_vars")
        kind.__init__ = reads_variables(like_theirs("__init__"))  # type: ignore[misc]
        return kind

    return decorate

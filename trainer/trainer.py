"""The Trainer gathers arguments, checks what it can, and hands a job to its strategy."""

import inspect
import os
import signal
import sys
import time
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.states import TrainerFn, TrainerState, TrainerStatus

from instep.strategies import torch_compat
from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec
from instep.strategies.errors import ConfigError, HangError, Interrupted, RankDiedError
from instep.strategies.launch.fork_server import server
from instep.strategies.launch.job import Supervision
from instep.strategies.launch.signals import in_notebook

from .callbacks.progress_display import Display
from .callbacks.run_checkpoint import RunCheckpoint
from .checkpoints import contents, files, predictions, selection
from .checkpoints.files import FilePath
from .core import lightning_compat
from .core.progress import Progress
from .core.settings import Settings, check_names
from .lightning.facade import Properties
from .metrics.writer import Results
from .optim.optimizers import Optimizers
from .runtime import placement, sync_back, validation
from .runtime.request import LOADER_STAGES, Request
from .runtime.worker import Job, Outcome

if TYPE_CHECKING:
    from .verify import Verdict

_OWN_ARGUMENTS = ["accelerator", "devices", "strategy", "callbacks", "logger", "default_root_dir"]


class Trainer(Properties):
    """Takes Lightning's arguments, and instep's own. docs/trainer.md lists them all."""

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: DeviceSpec = "auto",
        strategy: str | Strategy = "auto",
        callbacks: Any = None,
        logger: Any = None,
        default_root_dir: FilePath | None = None,
        **settings: Any,
    ) -> None:
        check_names(settings, _OWN_ARGUMENTS)
        super().__init__(**settings)
        self.strategy, self.layout = placement.choose(strategy, accelerator, devices, self.num_nodes)
        self.num_nodes = self.layout.cluster.nodes if self.layout.cluster else 1
        if self.layout.cluster is None and (self.strategy.multiprocess or self.max_restarts):
            server.start()
        else:
            server.stop_if_unused()
        if self.max_restarts and (self.layout.cluster is not None or not self.enable_checkpointing):
            raise ConfigError("max_restarts needs checkpoints and instep's own launcher. torchrun has --max-restarts.")
        self.default_root_dir = os.path.abspath(os.path.expanduser(default_root_dir or "."))
        self.callbacks, self._default_checkpoint = [], RunCheckpoint()
        self._add_callbacks(_listed(callbacks))
        self._default_logger = logger in (None, True) and not self.fast_dev_run
        self.loggers = [] if isinstance(logger, bool) or self.fast_dev_run else _listed(logger)
        for own in self.loggers:
            if not lightning_compat.is_logger(own):
                raise ConfigError(
                    f"`logger` holds a {type(own).__name__}. Pass one of Lightning's loggers, True or False."
                )
        self.open_default_logger()
        self.lightning_module = self.datamodule = self.session = None
        self.state, self.results, self.progress = TrainerState(), Results(), Progress()
        self.attached_loaders, self.facts, self.should_stop = {}, {}, False
        self.run_seed, self._trained = 0, False
        self.ckpt_path: str | None = None
        self.data_stages: list[TrainerFn] = []
        """Those for which the data module has been set up."""
        self._last_fit: tuple[list[weakref.ref[Any]], dict[str, Any]] | None = None
        self._rebuilt: Optimizers | None = None

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. Afterwards `model` holds the trained weights, whichever processes did the work."""
        request = self._request("fit", model, [train_dataloaders, val_dataloaders], datamodule, ckpt_path, weights_only)
        if self.max_epochs is None and self.max_steps < 0 and self.max_time is None:
            warnings.warn(
                "None of max_epochs, max_steps and max_time is set, so this fit runs 1000 epochs.", stacklevel=2
            )
            self.max_epochs = 1000
        self._choose_start(request)
        began = time.time_ns()
        for restarts_left in reversed(range(self.max_restarts + 1)):
            try:
                self._launch(request)
                return
            except (RankDiedError, HangError) as error:
                if not restarts_left:
                    raise
                if newest := files.newest_whole(selection.folders(self), for_training=True, since=began):
                    request.ckpt_path, request.carried, request.fresh, request.branches = newest, None, False, False
                print(f"instep: {error}\nRestarting; {restarts_left - 1} more restart(s) are allowed.", file=sys.stderr)

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """The logged metrics, one dict for each loader."""
        return self._evaluate(
            self._request("validate", model, [dataloaders], datamodule, ckpt_path, weights_only), verbose
        )

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """As `validate`, with `test_step`."""
        return self._evaluate(self._request("test", model, [dataloaders], datamodule, ckpt_path, weights_only), verbose)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
        output_dir: FilePath | None = None,
    ) -> list[Any] | None:
        """Each batch's output, in order; for several loaders, a list of those.

        With `output_dir` they stream to that folder instead, for `instep.load_predictions`. The same call
        goes on with a folder that is unfinished.
        """
        if output_dir is not None and return_predictions:
            raise ConfigError("`output_dir` keeps predictions out of memory. Read them with `instep.load_predictions`.")
        request = self._request("predict", model, [dataloaders], datamodule, ckpt_path, weights_only)
        request.return_predictions = output_dir is None and return_predictions is not False
        if output_dir is not None:
            request.output_dir = os.path.abspath(os.path.expanduser(output_dir))
            request.seed = predictions.saved_seed(request.output_dir)
        ranks = [outputs for outcome in self._launch(request) for outputs in outcome.value]
        if not request.return_predictions:
            return None
        merged = [
            {index: output for part in parts for index, output in part.items()} for parts in zip(*ranks, strict=True)
        ]
        loaders = [[outputs[index] for index in sorted(outputs)] for outputs in merged]
        return loaders[0] if len(loaders) == 1 else loaders

    def verify(self, model: Any, train_dataloaders: Any = None, datamodule: Any = None, steps: int = 5) -> "Verdict":
        """Train copies of `model` for a few steps, on one device and under this strategy, and compare them."""
        from .verify import verify

        return verify(self, model, train_dataloaders, datamodule, steps)

    def save_checkpoint(
        self, filepath: FilePath, weights_only: bool | None = False, storage_options: Any = None
    ) -> None:
        """During a run, call it on every rank."""
        if storage_options is not None:
            raise ConfigError("`storage_options` is not supported: checkpoints go to a local or mounted folder.")
        if self.session is not None:
            return self.session.save_checkpoint(filepath, bool(weights_only))
        if self.lightning_module is None:
            raise ConfigError("There is nothing to save yet. Call `fit`, `validate`, `test` or `predict` first.")
        training = None if weights_only or self._last_fit is None else self._last_fit[1]
        checkpoint = contents.assemble(self, self.lightning_module.state_dict(), training)
        if self.is_global_zero:
            files.write(checkpoint, filepath)
        if self.layout.cluster is not None:
            torch.distributed.barrier()
        return None

    def unwatched(self) -> AbstractContextManager[None]:
        """A context in which no time limit runs, for long scoring or downloads."""
        return self.strategy.world.heartbeat.unwatched()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first rank of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    @property
    def optimizers(self) -> list[Any]:
        return [] if (built := self._optimizers()) is None else built.all

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return [] if (built := self._optimizers()) is None else built.schedulers

    def _optimizers(self) -> Optimizers | None:
        """After a fit in other processes, they are built on the caller's model, with the state that it ended in."""
        if self.session is not None:
            return getattr(self.session, "optimizers", None)
        if self._rebuilt is None and self._last_fit is not None:
            model = self.lightning_module
            self._rebuilt = Optimizers(
                model.configure_optimizers(), model.automatic_optimization, Strategy(), False, set()
            )
            self._rebuilt.load_state_dict(self._last_fit[1])
        return self._rebuilt

    def open_default_logger(self) -> None:
        """`metrics.csv`, straight in the run folder."""
        if self._default_logger:
            self.loggers = [CSVLogger(self.default_root_dir, name="", version="")]

    def _add_callbacks(self, added: list[Any]) -> None:
        validation.check_callbacks(added, self.strategy, self.layout.world_size)
        self.callbacks = validation.arrange_callbacks(
            self.callbacks, added, self._default_checkpoint, self.enable_checkpointing
        )

    def _request(
        self,
        command: str,
        model: Any,
        loaders: Sequence[Any],
        datamodule: Any,
        ckpt_path: FilePath | None,
        weights_only: bool | None,
    ) -> Request:
        """Everything that can be checked before the ranks start."""
        if self.session is not None:
            raise ConfigError(f"`{command}` was called on a Trainer that is running. Use another Trainer.")
        self.check()
        given_model = model is not None
        self._attach(self.lightning_module if model is None else model, command)
        if lightning_compat.is_datamodule(loaders[0]):
            loaders, datamodule = [None, *loaders[1:]], loaders[0]
        request = Request(
            command, self._choose_data(command, loaders, datamodule), weights_only=weights_only is not False
        )
        request.ckpt_path = self.ckpt_path = selection.resolve(self, command, ckpt_path, given_model)
        request.branches = str(ckpt_path) != "last" and ckpt_path is not None
        return request

    def _attach(self, model: Any, command: str) -> None:
        if isinstance(model, torch.nn.Module) and (inner := torch_compat.uncompiled(model)) is not model:
            self.strategy.require("compile")
            model, self.strategy.compile = inner, self.strategy.compile or {}
        if not lightning_compat.is_module(model):
            got = "no model" if model is None else f"a {type(model).__name__}"
            raise ConfigError(f"`{command}` got {got}. Pass an instance of instep.Module or of LightningModule.")
        validation.check_model(model, command, self, self.strategy)
        if model is not self.lightning_module:
            self._last_fit = self._rebuilt = self.datamodule = None
            self._trained = False
            self.lightning_module = model
            self._add_callbacks(_listed(model.configure_callbacks()))
        model.trainer = self

    def _choose_data(self, command: str, loaders: Sequence[Any], datamodule: Any) -> dict[str, Any]:
        stages = LOADER_STAGES[command]
        passed = {stage: loader for stage, loader in zip(stages, loaders, strict=True) if loader is not None}
        if datamodule is not None and (passed or not lightning_compat.is_datamodule(datamodule)):
            raise ConfigError(
                "Pass either loaders, or a LightningDataModule as `datamodule`: not both, and nothing else."
            )
        if datamodule is not None or passed:  # otherwise the last call's data module serves again
            self.data_stages = self.data_stages if datamodule is self.datamodule else []
            self.datamodule = datamodule
        validation.check_data(command, passed, self.lightning_module, self.datamodule, self)
        self.attached_loaders |= passed
        return passed

    def _choose_start(self, request: Request) -> None:
        """A fit goes on from a checkpoint, or from this Trainer's last fit of the same model, or starts a new run."""
        self.should_stop = False
        request.fresh = request.ckpt_path is None and not self._trained
        if request.fresh:
            self.progress, self.results = Progress(), Results()
            if self.run_checkpoint is not None:
                self.run_checkpoint.forget()
        elif request.ckpt_path is None and self._last_fit is None:
            self.print("instep: the last fit ended with an error, so the optimisers are built anew.")
        elif request.ckpt_path is None and self._last_fit is not None:
            trainable = [parameter for parameter in self.lightning_module.parameters() if parameter.requires_grad]
            if list(map(id, trainable)) == [id(parameter()) for parameter in self._last_fit[0]]:
                request.carried = self._last_fit[1] | contents.callback_states(self)
                if self._rebuilt is not None:  # the user may have changed them
                    request.carried = request.carried | self._rebuilt.state_dict()
            else:
                self.print("instep: the trainable parameters have changed, so the optimisers are built anew.")

    def _evaluate(self, request: Request, verbose: bool) -> list[dict[str, float]]:
        request.verbose = verbose
        results: list[dict[str, float]] = self._launch(request)[0].value
        return results

    def _launch(self, request: Request) -> list[Outcome]:
        if not self._trained or (request.command == "fit" and request.fresh):
            self.run_seed = torch.initial_seed() if self.seed is None else self.seed
        self.state = TrainerState(TrainerStatus.RUNNING, TrainerFn(request.command))
        display, step = Display(), self.global_step
        limits = self.limits(self.layout.world_size + bool(self.max_restarts))
        supervision = Supervision(limits, self.default_root_dir, display, isolate=bool(self.max_restarts))
        try:
            outcomes: list[Outcome] = self.strategy.launch(Job(self, request), self.layout, supervision)
        except Interrupted as interrupted:
            raise _exit(interrupted.args[0]) from None
        finally:
            display.close()
            if self.global_step != step:  # the weights have moved on, whether or not the fit came to its end
                self._last_fit = self._rebuilt = None
            self.state.status, self.state.stage = TrainerStatus.INTERRUPTED, None
        first, self.data_stages = outcomes[0], list(dict.fromkeys([*self.data_stages, TrainerFn(request.command)]))
        if first.state is not None:
            sync_back.apply(self, first.state, TrainerFn(request.command))
        if first.training is not None:
            trainable = [weakref.ref(p) for p in self.lightning_module.parameters() if p.requires_grad]
            self._last_fit, self._rebuilt, self._trained = (trainable, first.training), first.optimizers, True
        if first.signal:
            raise _exit(first.signal)
        self.state.status = TrainerStatus.FINISHED
        return outcomes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "session": None,
            "attached_loaders": {},
            "_last_fit": None,
            "_rebuilt": None,
        }


def _listed(given: Any) -> list[Any]:
    given = given.values() if isinstance(given, Mapping) else given  # as a config group gives them
    return [own for own in (given if isinstance(given, Iterable) else [given]) if own is not None]


def _exit(number: int) -> BaseException:
    """A notebook's kernel must live on; anything else ends with the status that the signal would have given."""
    return KeyboardInterrupt() if number == signal.SIGINT and in_notebook() else SystemExit(128 + number)


def _full_signature() -> inspect.Signature:
    own = list(inspect.signature(Trainer.__init__).parameters.values())
    return inspect.Signature([*own[:-1], *inspect.signature(Settings).parameters.values()])


Trainer.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]

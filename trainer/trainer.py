"""The Trainer gathers arguments, checks what it can, and hands a job to its strategy."""

import inspect
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.trainer.states import TrainerFn, TrainerState, TrainerStatus

from instep.strategies import torch_compat
from instep.strategies.base import Strategy
from instep.strategies.devices import DeviceSpec
from instep.strategies.distributed.link import barrier_on
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, HangError, Interrupted, RankDiedError
from instep.strategies.launch.fork_server import server
from instep.strategies.launch.job import Layout, Supervision
from instep.strategies.launch.output import guarded_output
from instep.strategies.launch.signals import StopRequest, catching_stops, in_notebook

from .callbacks.ordering import arrange_callbacks
from .callbacks.progress_display import Display
from .callbacks.run_checkpoint import RunCheckpoint
from .checkpoints import files, predictions, selection
from .checkpoints.registry import WEIGHTS_ONLY, Kind, State, StateRegistry
from .checkpoints.storage import Storage, is_remote
from .core import lightning_compat
from .core.progress import Progress, Status
from .core.rng import host_state
from .core.seeder import draw_seed
from .core.settings import Settings, check_names
from .facade.facade import Facade
from .folders.atomic import FilePath, absolute
from .folders.starts import Origin
from .optim.optimizers import Optimizers
from .runtime import arguments_compat, checkpointing, placement, run_folder, sync_back, validation
from .runtime.arguments_compat import Arguments
from .runtime.last_fit import LastFit
from .runtime.profiling import profiler_of
from .runtime.request import LOADER_STAGES, Request
from .runtime.state import add_objects
from .runtime.worker import Job, Outcome
from .verify import Verdict
from .verify.compare import verify

_OWN_ARGUMENTS = ["accelerator", "devices", "strategy", "callbacks", "logger", "default_root_dir"]
_OWN_ARGUMENTS += ["profiler", "plugins", "model_registry"]


class Trainer(Facade):
    """Trains, evaluates and predicts, with the same numbers under every strategy.

    Args:
        accelerator: "auto", "cpu", "gpu", or the name of a device type.
        devices: A count, a list of indices, or "auto".
        strategy: A name such as "ddp", an instance of a class from `instep.strategies`, or Lightning's DDPStrategy or
            FSDPStrategy.
        callbacks: One of Lightning's callbacks, or a list or dict of them.
        logger: One or several of Lightning's loggers, or False. By default a `metrics.csv` in the run folder.
        default_root_dir: The run folder.
        profiler: "simple", "advanced", "pytorch", or one of Lightning's profilers.
        plugins: Lightning's CheckpointIO, ClusterEnvironment or stock precision plugins.
        model_registry: Not used.
        settings: Lightning's other arguments, such as `max_epochs`, and instep's own. docs/trainer.md lists them.
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: DeviceSpec = "auto",
        strategy: str | Strategy = "auto",
        callbacks: Any = None,
        logger: Any = None,
        default_root_dir: FilePath | None = None,
        profiler: Any = None,
        plugins: Any = None,
        model_registry: str | None = None,
        **settings: Any,
    ) -> None:
        check_names(settings, _OWN_ARGUMENTS)
        given = arguments_compat.translate(Arguments(strategy, accelerator, devices, settings), _listed(plugins))
        super().__init__(**given.settings)
        self.cluster_environment = given.environment
        self.strategy, self.rank_layout = self._place(given)
        self.strategy.trainer = self
        self.storage = Storage(given.checkpoint_io, self.conventions.saves_objects)
        self.profiler = profiler_of(profiler)
        if model_registry is not None:
            warnings.warn(
                "`model_registry` is not used. Add the checkpoint callback of litmodels instead.", stacklevel=2
            )
        self.num_nodes = self.rank_layout.cluster.nodes if self.rank_layout.cluster else 1
        if self.rank_layout.cluster is None and (self.strategy.multiprocess or self.max_restarts):
            server.start()
        else:
            server.stop_if_unused()
        if self.max_restarts and (self.rank_layout.cluster is not None or not self.enable_checkpointing):
            raise ConfigError("max_restarts needs checkpoints and instep's own launcher. torchrun has --max-restarts.")
        self.default_root_dir = self._root_folder(default_root_dir or ".")
        self.callbacks = []
        self._default_checkpoint = RunCheckpoint()
        self._add_callbacks(_listed(callbacks))
        if "on_nonfinite" not in settings and any(
            lightning_compat.is_callback(c, "SpikeDetection") for c in self.callbacks
        ):
            self.on_nonfinite = "skip"  # so that it sees a loss that is not finite, and decides
        wants_default = (logger is None or logger is True) and not self.barebones
        self.loggers = (
            [self._default_logger()] if wants_default else [] if isinstance(logger, bool) else _listed(logger)
        )
        for own in self.loggers:
            if isinstance(own, type) or not hasattr(own, "log_metrics"):
                raise ConfigError(
                    f"`logger` holds a {type(own).__name__}. Pass one of Lightning's loggers, True or False."
                )
        if self.fast_dev_run and self.loggers:
            self.loggers = [lightning_compat.stock(self, "loggers.logger.DummyLogger")()]
        self._trained = False
        """Whether a fit of the current model has come to its end."""
        self._last_fit: LastFit | None = None
        self._has_models_callbacks = False
        self._has_seed = False
        """Whether `run_seed` has been chosen for the current model."""
        self._compile: dict[str, Any] | None = None
        """The options with which the current model was passed compiled."""
        self._origin = Origin()
        """The command line sets it for its call."""

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. A second call with the same model goes on from the first.

        Args:
            model: A LightningModule. Afterwards it holds the trained weights, whichever processes did the work.
            train_dataloaders: A loader, a list or dict of loaders that are read side by side, or a data module.
            val_dataloaders: A loader, or several that are read in turn.
            datamodule: In place of the loaders. With neither, the model's own `*_dataloader` hooks give them.
            ckpt_path: A checkpoint to go on from, or "last" or "best" for one in the run folder.
            weights_only: False lets that checkpoint hold Python objects, and so run code.
        """
        with _obeying_signals() as stop:
            loaders = [train_dataloaders, val_dataloaders]
            request = self._request("fit", model, loaders, datamodule, ckpt_path, weights_only)
            if self.max_epochs is None and not self._has_other_limit():
                warnings.warn(
                    "None of max_epochs, max_steps and max_time is set, so this fit runs 1000 epochs.", stacklevel=2
                )
                self.max_epochs = 1000
            request.fresh = request.ckpt_path is None and not self._trained
            with run_folder.for_fit(self, request):
                self._choose_start(request)
                self._choose_seeds(request)
                self._launch_and_restart(request, stop)

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `validation_step` over the data. Returns the logged metrics, one dict for each loader.

        Args:
            model: By default the last one, with the weights of its best checkpoint.
            dataloaders: A loader, several, or a data module.
            ckpt_path: A checkpoint whose weights are loaded first, or "last" or "best".
            verbose: Whether to print the metrics.
            datamodule: In place of the loaders.
            weights_only: As in `fit`.
        """
        return self._evaluate("validate", verbose, model, [dataloaders], datamodule, ckpt_path, weights_only)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: FilePath | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `test_step` over the data. The arguments and the result are those of `validate`."""
        return self._evaluate("test", verbose, model, [dataloaders], datamodule, ckpt_path, weights_only)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: FilePath | None = None,
        weights_only: bool | None = None,
        output_dir: FilePath | None = None,
        overwrite: bool = False,
    ) -> list[Any] | None:
        """Run `predict_step`. Returns each batch's output, in order; for several loaders, a list of those.

        Args:
            model: As in `validate`.
            dataloaders: As in `validate`.
            datamodule: As in `validate`.
            return_predictions: False returns None, and keeps nothing in memory.
            ckpt_path: As in `validate`.
            weights_only: As in `fit`.
            output_dir: Stream the outputs to this folder instead, for `instep.load_predictions`. The same call goes
                on with a folder that is unfinished, and is refused if its outputs would differ from those there.
            overwrite: Replace the predictions that `output_dir` holds.
        """
        if output_dir is not None and return_predictions:
            raise ConfigError("`output_dir` keeps predictions out of memory. Read them with `instep.load_predictions`.")
        with _obeying_signals() as stop:
            request = self._request("predict", model, [dataloaders], datamodule, ckpt_path, weights_only)
            request.return_predictions = output_dir is None and return_predictions is not False
            folder = request.output_dir = None if output_dir is None else absolute(output_dir)
            request.overwrite = overwrite
            with predictions.locked(folder) if folder and self.is_global_zero else nullcontext():
                if folder and not overwrite:
                    request.seed, request.setup_seed = predictions.saved_seeds(folder) or (None, None)
                self._choose_seeds(request)
                ranks = [outputs for outcome in self._launch(request, stop) for outputs in outcome.value]
        if not request.return_predictions:
            return None
        merged = [
            {index: output for part in parts for index, output in part.items()} for parts in zip(*ranks, strict=True)
        ]
        loaders = [[outputs[index] for index in sorted(outputs)] for outputs in merged]
        return loaders[0] if len(loaders) == 1 else loaders

    def verify(
        self,
        model: Any,
        train_dataloaders: Any = None,
        datamodule: Any = None,
        steps: int = 5,
        val_dataloaders: Any = None,
    ) -> Verdict:
        """Train on one device and under this strategy, and compare gradients, weights, metrics and what is left behind.

        Args:
            model: It is put back as it was, and so are the callbacks and the data.
            train_dataloaders: As in `fit`.
            datamodule: As in `fit`.
            steps: How many updates to compare, and how many batches of the validation that follows.
            val_dataloaders: As in `fit`.
        """
        data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
        return verify(self, Trainer, model, data, steps)

    def save_checkpoint(
        self, filepath: FilePath, weights_only: bool | None = False, storage_options: Any = None
    ) -> None:
        """Write a checkpoint. During a run it is a collective: call it on every rank.

        Args:
            filepath: A path, or a URL for fsspec.
            weights_only: Leave out what only a resume needs, such as the optimisers.
            storage_options: For a CheckpointIO plugin.
        """
        if self.active_run is not None:
            return self.active_run.save_checkpoint(filepath, bool(weights_only), storage_options)
        checkpointing.write(self, self._dump_checkpoint(bool(weights_only)), filepath, storage_options)
        self.storage.finish()
        if self.rank_layout.cluster is not None:  # between runs there is no World, but the process group lives on
            barrier_on(self.rank_layout.ranks[self.rank_layout.cluster.local_rank][0])
        return None

    def _connect(self, model: Any) -> None:
        """Make `model` this Trainer's, as each call does. Another model than the last starts a new run."""
        if model is not self.lightning_module:
            self._last_fit = self.datamodule = None
            self._trained = False
            earlier = lightning_compat.trainer_of(model)  # its `setup` seed keeps a random split as it was in training
            self._has_seed = isinstance(earlier, Trainer) and earlier._has_seed
            self.run_seed = earlier.run_seed if self._has_seed else 0
            self.setup_generators = earlier.setup_generators if self._has_seed else None
            self.lightning_module, self._has_models_callbacks = model, False
        model.trainer = self

    def unwatched(self) -> AbstractContextManager[None]:
        """A context in which no time limit runs, for long scoring or downloads."""
        return self.strategy.world.heartbeat.unwatched()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Python's `print` with these `args` and `kwargs`, on the first rank of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _optimizers(self) -> Optimizers | None:
        between_runs = self.active_run is None
        return self._last_fit.optimizers() if between_runs and self._last_fit else super()._optimizers()

    def _dump_checkpoint(self, weights_only: bool) -> dict[str, Any]:
        if self.active_run is not None:
            return self.active_run.dump_checkpoint(weights_only)
        if self.lightning_module is None:
            raise ConfigError("There is nothing to save yet. Call `fit`, `validate`, `test` or `predict` first.")
        state = self._state(*WEIGHTS_ONLY)
        if self._last_fit is not None and not weights_only:
            state |= self._last_fit.state | self._state(Kind.CALLBACKS)
        return checkpointing.assemble(self, state)

    def _state(self, *kinds: Kind) -> State:
        """The state of the caller's own objects, between runs."""
        registry = StateRegistry(World())
        add_objects(registry, self, self.lightning_module.state_dict)
        return registry.save(*kinds)

    # The defaults. The drop-in has Lightning's in their place.

    def _place(self, given: Arguments) -> tuple[Strategy, Layout]:
        return placement.choose(given.strategy, given.accelerator, given.devices, self.num_nodes, given.environment)

    def _root_folder(self, given: FilePath) -> str:
        if is_remote(given):
            raise ConfigError(
                f"default_root_dir={given!r}: a run folder is locked and written atomically, so it must be local or "
                "mounted. A ModelCheckpoint's `dirpath` may be a URL."
            )
        return absolute(given)

    def _default_logger(self) -> Any:
        return CSVLogger(self.default_root_dir, name="", version="")

    def _arranged(self, added: list[Any]) -> list[Any]:
        return arrange_callbacks(self.callbacks, added, self._default_checkpoint, self.enable_checkpointing)

    def _find_checkpoint(self, command: str, given: FilePath | None, model_given: bool) -> str | None:
        return selection.resolve(self, command, given, model_given, self._origin.run)

    def _inform(self, text: str) -> None:
        print(text, flush=True)

    # A call.

    def _add_callbacks(self, added: list[Any]) -> None:
        validation.check_callbacks(added, self.strategy, self.rank_layout.world_size)
        self.callbacks = self._arranged(added)

    def _has_other_limit(self) -> bool:
        """Whether anything but `max_epochs` ends a fit."""
        timed = any(lightning_compat.is_callback(own, "Timer") for own in self.callbacks)
        return self.max_steps >= 0 or self.max_time is not None or timed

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
        if self.active_run is not None:
            raise ConfigError(f"`{command}` was called on a Trainer that is running. Use another Trainer.")
        self.check_settings()
        self.strategy.trainer = self
        given_model = model is not None
        if given_model:
            model, self._compile = self._uncompiled(model)
        self._attach(model if given_model else self.lightning_module, command)
        if lightning_compat.is_datamodule(loaders[0]):
            loaders, datamodule = [None, *loaders[1:]], loaders[0]
        request = Request(command, self._choose_data(command, loaders, datamodule), weights_only=weights_only)
        ckpt_path = self._assigned_ckpt_path if ckpt_path is None else ckpt_path
        self._assigned_ckpt_path = None  # a later call must not load it over what this one trains
        request.origin, request.compile = self._origin, self._compile
        request.asked_for = None if ckpt_path is None else str(ckpt_path)
        request.ckpt_path = self._ckpt_path = self._find_checkpoint(command, ckpt_path, given_model)
        if command != "fit":
            run_folder.check_for_evaluation(self, request)
        return request

    def _uncompiled(self, model: Any) -> tuple[Any, dict[str, Any] | None]:
        """We compile the step, and not `forward`, with the options that `torch.compile` was given."""
        if not isinstance(model, torch.nn.Module) or (inner := torch_compat.uncompiled(model)) is model:
            return model, None
        self.strategy.require("compile")
        return inner, torch_compat.compile_options(model)

    def _attach(self, model: Any, command: str) -> None:
        if not lightning_compat.is_module(model):
            got = "no model" if model is None else f"a {type(model).__name__}"
            raise ConfigError(f"`{command}` got {got}. Pass an instance of instep.Module or of LightningModule.")
        validation.check_model(model, command, self, self.strategy)
        self._connect(model)
        if not self._has_models_callbacks:
            self._add_callbacks(_listed(model.configure_callbacks()))
            self._has_models_callbacks = True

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
        self.run_status = Status(self.state, restarting=request.ckpt_path is not None)
        self.run_progress.loaders_built = {}  # a checkpoint brings its own
        assigned, self._assigned_progress = self._assigned_progress, {}
        if request.fresh:
            if request.asked_for == "last":
                self.print(
                    f"instep: there is no checkpoint in {selection.described(self)} yet, so this fit starts afresh."
                )
            request.keeps_tables = self.conventions.versioned_folders and bool(self.run_results.history)
            self.run_progress, self.run_results = Progress(**assigned), self._new_results()
            if self.run_checkpoint is not None:
                self.run_checkpoint.forget()
        elif request.ckpt_path is not None:
            return
        elif self._last_fit is None:
            self.print("instep: the last fit ended with an error, so the optimisers are built anew.")
        elif self.conventions.resets_between_calls:
            request.carried = self._last_fit.for_next_fit(anew=True) | self._state(Kind.CALLBACKS)
        elif self._last_fit.has_same_parameters():
            request.carried = self._last_fit.for_next_fit() | self._state(Kind.CALLBACKS)
        else:
            self.print("instep: the trainable parameters have changed, so the optimisers are built anew.")

    def _evaluate(self, command: str, verbose: bool, *arguments: Any) -> list[dict[str, float]]:
        with _obeying_signals() as stop:
            request = self._request(command, *arguments)
            self.run_status.verbose = verbose
            self._choose_seeds(request)
            results: list[dict[str, float]] = self._launch(request, stop)[0].value
        return results

    def _choose_seeds(self, request: Request) -> None:
        """With no `seed`, each new fit and each evaluation draws its own from torch's generator."""
        begins_run = request.command == "fit" and request.fresh
        if self.seed is not None:
            self.run_seed = self.seed if begins_run or not self._trained else self.run_seed
        elif begins_run or not self._has_seed:
            self.setup_generators = host_state() if self.conventions.sets_up_from_caller else None
            self.run_seed = draw_seed()
        if self.seed is None and request.command != "fit" and request.seed is None:
            request.seed = draw_seed()
        self._has_seed = True

    def _launch_and_restart(self, request: Request, stop: StopRequest) -> None:
        began = time.time_ns()
        for restarts_left in reversed(range(self.max_restarts + 1)):
            try:
                self._launch(request, stop)
                return
            except (RankDiedError, HangError) as error:
                if not restarts_left:
                    raise
                if newest := files.newest_whole(selection.folders(self), True, self.run_id, since=began):
                    request.ckpt_path, request.asked_for, request.carried = newest, "last", None
                    request.fresh = request.foreign_table = False
                print(f"instep: {error}\nRestarting; {restarts_left - 1} more restart(s) are allowed.", file=sys.stderr)

    def _launch(self, request: Request, stop: StopRequest) -> list[Outcome]:
        self.state = TrainerState(TrainerStatus.RUNNING, TrainerFn(request.command))
        self.run_status.enter("train" if request.command == "fit" else request.command)
        self.run_status.in_last_batch = False
        if self.conventions.resets_between_calls:
            self.run_results.start_call()
        if self.rank_layout.cluster is None:
            run_folder.fix_versions(self, World())
        display, step = Display(self._inform), self.global_step
        folder = os.getcwd() if is_remote(self.default_root_dir) else self.default_root_dir
        limits = self.watchdog_limits(self.rank_layout.world_size + bool(self.max_restarts))
        belongings = partial(sync_back.belongings, self, request)
        supervision = Supervision(limits, folder, display, bool(self.max_restarts), belongings, stop)
        try:
            with guarded_output(display.make_way):
                outcomes: list[Outcome] = self.strategy.launch(Job(self, request), self.rank_layout, supervision)
        except Interrupted as interrupted:
            raise _exit(interrupted.args[0]) from None
        except (RankDiedError, HangError) as error:
            if not stop.signal:
                raise
            name = signal.Signals(stop.signal).name
            print(f"instep: {error}\nThe run was asked to stop, by {name}, and ends without saving.", file=sys.stderr)
            raise _exit(stop.signal) from error
        finally:
            display.close()
            if self.global_step != step:  # the weights have moved on, whether or not the fit came to its end
                self._last_fit = None
            self.state.status, self.state.stage = TrainerStatus.INTERRUPTED, None
        first = outcomes[0]
        if first.for_caller is not None:
            sync_back.apply(self, first.for_caller)
            self.state.status, self.state.stage = TrainerStatus.INTERRUPTED, None
        if first.end_of_fit is not None:
            self._last_fit = LastFit(self.lightning_module, first.end_of_fit, first.optimizers)
            self._trained = True
        if first.signal:
            raise _exit(first.signal)
        self.state.status = TrainerStatus.FINISHED
        return outcomes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"active_run": None, "attached_loaders": {}, "_last_fit": None}


def _listed(given: Any) -> list[Any]:
    given = given.values() if isinstance(given, Mapping) else given  # as a config group gives them
    return [own for own in (given if isinstance(given, Iterable) else [given]) if own is not None]


@contextmanager
def _obeying_signals() -> Iterator[StopRequest]:
    """The context of a whole call. A stop signal that came too late to cut it short still ends the program after it."""
    with catching_stops() as stop, guarded_output():
        yield stop
    if stop.signal:
        raise _exit(stop.signal)


def _exit(number: int) -> BaseException:
    """A notebook's kernel must live on; anything else ends with the status that the signal would have given."""
    return KeyboardInterrupt() if number == signal.SIGINT and in_notebook() else SystemExit(128 + number)


def _full_signature() -> inspect.Signature:
    own = list(inspect.signature(Trainer.__init__).parameters.values())
    return inspect.Signature([*own[:-1], *inspect.signature(Settings).parameters.values()])


Trainer.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]

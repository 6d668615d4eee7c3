"""The caller's side of a call: check it, choose where it starts, launch it, and take in what the ranks send back."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn, TrainerState, TrainerStatus

from instep.callbacks.ordering import arrange_callbacks
from instep.callbacks.progress_display import Display
from instep.callbacks.run_checkpoint import RunCheckpoint
from instep.checkpoints import files, selection
from instep.checkpoints.registry import WEIGHTS_ONLY, Kind, State, StateRegistry
from instep.core import lightning_compat
from instep.core.progress import Progress, Status
from instep.core.rng import host_state
from instep.core.seeder import draw_seed
from instep.facade.facade import Facade
from instep.folders.atomic import FilePath
from instep.folders.locations import is_remote
from instep.folders.starts import Origin
from instep.optim.optimizers import Optimizers
from instep.strategies import compile_compat
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, HangError, Interrupted, RankDiedError
from instep.strategies.launch.job import Supervision
from instep.strategies.launch.output import guarded_output
from instep.strategies.launch.signals import StopRequest, catching_stops, in_notebook

from . import checkpointing, run_folder, sync_back, validation
from .last_fit import LastFit
from .request import LOADER_STAGES, Request
from .state import add_objects
from .worker import Job, Outcome


class Caller(Facade):
    """What a Trainer remembers from call to call, and the steps that its public methods share."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.callbacks = []
        self._default_checkpoint = RunCheckpoint()
        self._trained = False
        """Whether a fit of the current model has come to its end."""
        self._last_fit: LastFit | None = None
        self._has_models_callbacks = False
        self._has_seed = False
        """Whether `run_seed` has been chosen for the current model."""
        self._compile: dict[str, Any] | None = None
        """The options with which the current model was passed compiled."""
        self._origin = Origin()
        """Where the call came from, such as its config and overrides. The command line sets it."""

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Python's `print` with these `args` and `kwargs`, on the first rank of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    # `instep.lightning.Trainer` overrides these three with Lightning's behaviour.

    def _arranged(self, added: list[Any]) -> list[Any]:
        return arrange_callbacks(self.callbacks, added, self._default_checkpoint, self.enable_checkpointing)

    def _find_checkpoint(self, command: str, given: FilePath | None, model_given: bool) -> str | None:
        return selection.resolve(self, command, given, model_given, self._origin.run)

    def _inform(self, text: str) -> None:
        print(text, flush=True)

    # Between calls.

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

    # A call.

    def _connect(self, model: Any) -> None:
        """Make `model` this Trainer's, as each call does. Another model than the last starts a new run."""
        if model is not self.lightning_module:
            self._last_fit = self.datamodule = None
            self._trained = False
            earlier = lightning_compat.trainer_of(model)  # its `setup` seed keeps a random split as it was in training
            self._has_seed = isinstance(earlier, Caller) and earlier._has_seed
            self.run_seed = earlier.run_seed if self._has_seed else 0
            self.setup_generators = earlier.setup_generators if self._has_seed else None
            self.lightning_module, self._has_models_callbacks = model, False
        model.trainer = self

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
        """Make the call's `Request`, checking all that can be checked before the ranks start."""
        if self.active_run is not None:
            raise ConfigError(f"`{command}` was called on a Trainer that is running. Use another Trainer.")
        self.check_settings()
        self.storage.begin_call()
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
        """Unwrap a compiled `model`, and return its `torch.compile` options too. instep compiles the step instead."""
        if (inner := compile_compat.uncompiled(model)) is model:
            return model, None
        self.strategy.require("compile")
        return inner, compile_compat.compile_options(model)

    def _attach(self, model: Any, command: str) -> None:
        if not lightning_compat.is_module(model):
            got = "no model" if model is None else f"a {type(model).__name__}"
            raise ConfigError(f"`{command}` got {got}. Pass an instance of instep.Module or of LightningModule.")
        validation.check_model(model, command, self, self.strategy)
        self._connect(model)
        if not self._has_models_callbacks:
            self._add_callbacks(as_list(model.configure_callbacks()))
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
            request.keeps_tables = run_folder.goes_on_in_tables(self)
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
        with obeying_signals() as stop:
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
                self.storage.begin_call()
                if newest := files.newest_whole(selection.folders(self), True, self.run_id, began, self.storage.verify):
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
            run_folder.open_tables(self, request)
        self.note_added_attributes()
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


def as_list(given: Any) -> list[Any]:
    """`given` as a list. It may be one object, an iterable or a mapping of them, or None."""
    given = given.values() if isinstance(given, Mapping) else given  # as a config group gives them
    return [own for own in (given if isinstance(given, Iterable) else [given]) if own is not None]


@contextmanager
def obeying_signals() -> Iterator[StopRequest]:
    """The context of a whole call. A stop signal that came too late to cut it short still ends the program after it."""
    with catching_stops() as stop, guarded_output():
        yield stop
    if stop.signal:
        raise _exit(stop.signal)


def _exit(number: int) -> BaseException:
    """The exception for the signal `number`: SystemExit with its usual status, unless Ctrl-C would end a notebook."""
    return KeyboardInterrupt() if number == signal.SIGINT and in_notebook() else SystemExit(128 + number)

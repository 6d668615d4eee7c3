"""One run, from a rank's point of view: build, loop, tear down, and say what came of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.callbacks import summaries
from instep.callbacks.own_bar import shows_own_bar
from instep.checkpoints import selection
from instep.checkpoints.registry import END_OF_FIT, Kind, State, StateRegistry
from instep.constraints import standing
from instep.core import lightning_compat
from instep.core.context import StepContext
from instep.core.hooks import Hooks, invoke
from instep.core.rng import generators_kept
from instep.core.seeder import sole_user
from instep.data.dead_workers import explain_death
from instep.facade.facade import Facade
from instep.folders import starts
from instep.folders.locations import is_remote
from instep.loops.control import Stopped
from instep.loops.reporter import Answer, Reporter
from instep.metrics import torchmetrics_compat
from instep.metrics.logs import Logs
from instep.optim.optimizers import Optimizers
from instep.step.memory_retry import is_out_of_memory
from instep.strategies import compile_compat, mapped, tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import OUT_OF_MEMORY, SEE_PLAN, ConfigError, Interrupted, RankDiedError
from instep.strategies.launch.job import RankContext
from instep.strategies.watchdog.heartbeat import Phase

from . import build, make_loops, run_folder, sync_back
from .profiling import Profiling
from .request import LOADER_STAGES, Request
from .special_hooks import SpecialHooks
from .wrapping import Wrapping

_COUNTS = {
    "fit": ("num_training_batches", "num_val_batches"),
    "validate": ("num_val_batches",),
    "test": ("num_test_batches",),
    "predict": ("num_predict_batches",),
}


@dataclass
class Outcome:
    """What one rank returns to the Trainer."""

    value: Any = None
    """The metrics of an evaluation, or the outputs of a prediction."""
    signal: int = 0
    """The signal that stopped a fit early."""
    end_of_fit: State | None = None
    """The training state that a later fit goes on from."""
    optimizers: Optimizers | None = None
    """The fit's optimisers, if they act on the caller's model."""
    searched_only: bool = False
    """Whether the Tuner ended the call when it had its answer."""
    for_caller: State | None = None
    """The state to load into the caller's objects, if the run did not work on them directly."""


class Job:
    """The work that a strategy launches on each rank: the `request` of `trainer`. It is pickled to get there."""

    def __init__(self, trainer: Facade, request: Request) -> None:
        # In this order, so that what cannot be pickled is named by its shortest path.
        self.model = trainer.lightning_module
        self.datamodule = trainer.datamodule
        self.loaders = request.loaders
        self.trainer = trainer
        self.request = request

    def __call__(self, rank: RankContext) -> Outcome:
        """Do the work in the process that `rank` describes."""
        trainer, request = self.trainer, self.request
        callbacks = list(trainer.callbacks)  # the caller's, whatever hooks add in the ranks
        with self._installed(rank), ExitStack() as cleanup:
            if not rank.in_caller:
                torchmetrics_compat.leave_to_first_share(sync_back.metrics_of(trainer), rank.world)
            registry, wrapping = StateRegistry(rank.world), Wrapping(self.model, trainer.strategy)
            outcome = self._run(rank, registry, wrapping, cleanup)
            if request.command == "fit" and not outcome.searched_only:
                outcome.end_of_fit = registry.save(*END_OF_FIT, everywhere=rank.in_caller)
                if not rank.in_caller and rank.world.rank == 0:  # the caller may never need it
                    outcome.end_of_fit = mapped.state_on_disk(outcome.end_of_fit, rank.folder)
                on_own_parameters = rank.in_caller and not trainer.strategy.alters_model
                outcome.optimizers = trainer.active_run.optimizers if on_own_parameters and trainer.active_run else None
            wrapping.undo(with_weights=True)
            if rank.in_caller:
                wrapping.make_whole({"model": self.model, "callbacks": trainer.callbacks})
            elif rank.world.rank == 0:
                wrapping.move_to_disk(trained=request.command == "fit")
        if outcome.optimizers is not None:
            outcome.optimizers.follow_parameters()
            outcome.optimizers.on_replace.clear()  # or they would keep the step alive, and its last batch
        if outcome.end_of_fit is not None and rank.in_caller and rank.devices[0].type != "cpu":
            outcome.end_of_fit = tree.map_tensors(Tensor.cpu, outcome.end_of_fit)
        if not rank.in_caller:
            torchmetrics_compat.merge_states(sync_back.metrics_of(trainer), rank.world)
            trainer.note_added_attributes()
            outcome.for_caller = sync_back.save(trainer, callbacks, rank.send_changes(wrapping.originals))
        if not rank.in_caller and rank.world.rank:  # other ranks return only their predictions
            return Outcome(outcome.value if request.command == "predict" else None)
        return outcome

    def _run(self, rank: RankContext, registry: StateRegistry, wrapping: Wrapping, cleanup: ExitStack) -> Outcome:
        trainer, request, world = self.trainer, self.request, rank.world
        module = trainer.lightning_module

        def loggers() -> list[Any]:
            return [own for own in trainer.loggers if not run_folder.leaves_table(request, own, rank.folder)]

        logs = Logs(StepContext(len(trainer.strategy.replica_devices)), world, module, trainer.run_results, loggers)
        hooks, profiling = Hooks(trainer, module, world.heartbeat, after=logs.collect), Profiling(trainer)
        hooks.around = SpecialHooks(trainer, profiling)
        reporter = Reporter(None if world.rank or trainer.silent else rank.emit, partial(shows_own_bar, trainer))
        cleanup.callback(trainer.storage.finish)
        try:
            with profiling.whole_call(reporter.say):
                parts = build.build(
                    trainer, request, rank, registry, hooks, logs, reporter, profiling, wrapping, cleanup
                )
                outcome = self._run_command(parts)
                if trainer.datamodule is not None:
                    trainer.datamodule.teardown(stage=trainer.state.fn)
                hooks.follow_callbacks()
                for hook in hooks.of("teardown"):
                    invoke(hook, stage=trainer.state.fn)
                parts.saver.wait()
        except BaseException as error:
            death = explain_death(error)  # first, since torch's own report of it may interrupt any line
            reporter.close_bar()
            if not isinstance(error, Interrupted):
                for hook in hooks.of_callbacks("on_exception"):
                    invoke(hook, error)
                if trainer.datamodule is not None:
                    trainer.datamodule.on_exception(error)
            logs.writer.close("failed")
            if (explanation := trainer.strategy.explain(error)) is not None:
                raise ConfigError(explanation) from error
            if is_out_of_memory(error):
                error.add_note(f"instep:{SEE_PLAN}")
            if death is not None:
                where = f"A loader worker of rank {world.rank} {death} at step {trainer.global_step}."
                raise RankDiedError(where + OUT_OF_MEMORY * ("SIGKILL" in death)) from error
            raise
        logs.writer.close("failed" if outcome.signal else "success")
        return outcome

    def _run_command(self, parts: build.Parts) -> Outcome:
        trainer, request = self.trainer, self.request
        assert trainer.active_run is not None
        trainer.active_run.trial = partial(make_loops.run_trial, trainer, request, parts)
        if trainer.conventions.resets_between_calls:
            self.model.zero_grad()
        self._announce(parts)
        if trainer.enable_autolog_hparams:
            parts.logs.writer.log_hyperparameters(self.model, trainer.datamodule)
        try:
            outcome = {"fit": self._fit, "predict": self._predict}.get(request.command, self._evaluate)(parts)
        except lightning_compat.tuner_exits():
            outcome = Outcome([], searched_only=True)
        self._keep_counts(parts)
        return outcome

    def _announce(self, parts: build.Parts) -> None:
        command = self.request.command
        devices = [device for own in parts.rank.world.gather(parts.rank.devices, "start-up") for device in own]
        loaders = parts.loaders.open(LOADER_STAGES[command][0])
        batch_size = loaders[0].source.batch_size if loaders else None
        trainer = self.trainer
        parts.reporter.say(
            summaries.opening(command, trainer, trainer.strategy, devices, batch_size, parts.seeder.seed)
        )
        if parts.placement is not None:
            parts.reporter.say(parts.placement)

    def _fit(self, parts: build.Parts) -> Outcome:
        trainer, request, resume, say = self.trainer, self.request, parts.resume, parts.reporter.say
        progress, world = trainer.run_progress, parts.rank.world
        if request.ckpt_path is None:  # a second fit: loading their own state is what tells some callbacks to go on
            resume.registry.load(resume.state, Kind.CALLBACKS)
        if (checkpoint := trainer.run_checkpoint) is not None:
            checkpoint.branches = request.branches
            resume.state.get("callbacks", {}).pop(checkpoint.state_key, None)  # no hook changes it: load it only once
        parts.hooks.call("on_fit_start")
        parts.hooks.follow_callbacks()
        has_summary = any(lightning_compat.is_callback(own, "ModelSummary") for own in trainer.callbacks)
        if trainer.enable_model_summary and not has_summary:
            say(summaries.model_summary(parts.model.module))
        if (request.fresh or request.foreign_table) and not request.keeps_tables:
            parts.logs.writer.start_afresh(None if request.fresh else trainer.default_root_dir)
        if parts.settings.changes:
            say(parts.settings.report(can_adopt=request.origin.config is not None))
        if resume.state:
            resume.restore()
            say(f"going on from {resume.source}, at epoch {progress.epoch} and step {progress.step}")
        bounds = trainer.run_results.history.bounds = parts.multipliers.bounds()
        if request.start is not None and world.rank == 0:
            where = {"folder": trainer.default_root_dir, "checkpoint": request.ckpt_path, "step": progress.step}
            what = {"settings": parts.settings.shown(), "bounds": bounds}
            starts.record(replace(request.start, run=trainer.run_id, **where, **what), parts.settings.config)  # type: ignore[arg-type]
        first_step = progress.step
        loop = make_loops.fit_loop(trainer, request, parts)
        if stopped_early := bool(request.ckpt_path) and parts.settings.unchanged and _has_stopped_early(trainer):
            trainer.should_stop = True
        try:
            loop.run()
        except Stopped as stopped:
            return Outcome(signal=stopped.signal)
        finally:
            parts.reporter.close_bar()
        if progress.step == first_step and stopped_early:
            say("The run had already stopped early. Change a setting, such as max_epochs, to train further.")
        elif progress.step == first_step and not request.fresh:
            say("The run had already reached max_epochs or max_steps. Raise the limit to train further.")
        parts.hooks.call("on_fit_end")
        metrics = trainer.run_results.callback
        seconds = world.gather_to_first(summaries.seconds_spent(world.heartbeat), "the end of the fit")
        constraints = standing.report(self.model, metrics)
        if checkpoint is not None and (note := checkpoint.note_on_best(self.model)):
            constraints.append(note)
        elsewhere = trainer.conventions.versioned_folders or is_remote(trainer.default_root_dir)
        folder = trainer.log_dir if elsewhere else parts.rank.folder
        say(summaries.ending(progress.global_step, metrics, constraints, seconds, folder))
        return Outcome()

    def _evaluate(self, parts: build.Parts) -> Outcome:
        stage = "test" if self.request.command == "test" else "validation"
        results = make_loops.evaluation_loop(self.trainer, parts, stage).run()
        if self.trainer.run_status.verbose and any(results):
            metrics = {name: value for own in results for name, value in own.items()}
            parts.reporter.say(Answer(summaries.metrics_table(metrics)))
        return Outcome(results)

    def _predict(self, parts: build.Parts) -> Outcome:
        """Predict. The outcome holds this rank's outputs, or on a cluster, where each rank is a caller, all ranks'."""
        loop, world = make_loops.prediction_loop(self.trainer, self.request, parts), parts.rank.world
        loop.run()
        if loop.folder is not None:
            loop.folder.finish()
            parts.reporter.say(f"predictions: {self.request.output_dir}")
        return Outcome(world.gather_shares(loop.outputs, "the end of a prediction") if world.joined else [loop.outputs])

    def _keep_counts(self, parts: build.Parts) -> None:
        """A collective: keep the counts that need the loaders, so that they can be read after the run."""
        for stage in LOADER_STAGES[self.request.command]:
            parts.loaders.open(stage)
        self.trainer.final_counts |= {name: getattr(self.trainer, name) for name in _COUNTS[self.request.command]}

    @contextmanager
    def _installed(self, rank: RankContext) -> Iterator[None]:
        """Tie the trainer to this rank, and afterwards leave the caller's process as it was."""
        trainer, request, model = self.trainer, self.request, self.model
        strategy, world = trainer.strategy, rank.world
        homes = {torch.device("cpu") if own.is_meta else own.device for own in model.parameters()}
        before = dict(vars(strategy))
        strategy.trainer = trainer
        strategy.world = world
        strategy.devices = rank.devices
        if request.compile is not None:
            strategy.compile = request.compile | (strategy.compile or {})
        world.mesh, world.folder = strategy.build_mesh(), rank.folder
        if not is_remote(trainer.default_root_dir):
            run_folder.move(trainer, rank.folder)
        model.trainer = trainer
        if trainer.datamodule is not None:
            trainer.datamodule.trainer = trainer
        if world.joined:
            chosen = world.broadcast((trainer.run_id, trainer.run_seed, request.seed), tag="start-up")
            trainer.run_id, trainer.run_seed, request.seed = chosen
            trainer.setup_generators = world.broadcast(trainer.setup_generators, tag="start-up")
            run_folder.fix_versions(trainer, world)
        selection.give_default_folder(trainer)
        lightnings_rank = lightning_compat.set_rank(world.rank)
        phases: list[int] = [Phase.STARTUP]
        try:
            with (
                sole_user(),
                generators_kept(rank.devices),
                _algorithms(trainer.deterministic, trainer.benchmark),
                torch.autograd.set_detect_anomaly(True) if trainer.detect_anomaly else nullcontext(),
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad(),
                compile_compat.while_compiling(
                    lambda: phases.append(world.heartbeat.enter(Phase.COMPILING)),
                    lambda: world.heartbeat.enter(phases.pop()),
                ),
            ):
                yield
        finally:
            lightning_compat.set_rank(lightnings_rank)
            vars(strategy).clear()
            vars(strategy).update(before, world=World())
            trainer.active_run = None
            if rank.in_caller and len(homes) == 1 and not any(own.is_meta for own in model.parameters()):
                model.to(*homes)


def _has_stopped_early(trainer: Facade) -> bool:
    """Whether an EarlyStopping callback's restored state says that it has just ended the fit."""
    epochs = (trainer.run_progress.epoch, trainer.run_progress.epoch - (trainer.run_progress.batch == 0))
    return any(
        own.stopped_epoch in epochs and (own.stopped_epoch or own.wait_count >= max(own.patience, 1))
        for own in trainer.early_stopping_callbacks
    )


@contextmanager
def _algorithms(deterministic: bool | str | None, benchmark: bool | None) -> Iterator[None]:
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    if deterministic is not None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    torch.backends.cudnn.benchmark = (benchmarked and not deterministic) if benchmark is None else benchmark
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmarked
        if deterministic is not None:
            torch.use_deterministic_algorithms(was[0], warn_only=was[1])

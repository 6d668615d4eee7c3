"""One run, from a rank's point of view: set up, loop, tear down, and say what came of it."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from instep.callbacks import summaries
from instep.checkpoints import contents, selection
from instep.core import lightning_compat
from instep.core.rng import generators_kept
from instep.loops.evaluate import Evaluation
from instep.loops.fit import FitLoop, Stopped
from instep.loops.predict import Prediction
from instep.optim.optimizers import Optimizers
from instep.strategies import torch_compat
from instep.strategies.distributed.world import World
from instep.strategies.errors import Interrupted
from instep.strategies.launch.job import RankContext
from instep.strategies.watchdog.heartbeat import Phase

from . import sync_back
from .request import Request
from .session import Session

if TYPE_CHECKING:
    from instep.trainer import Trainer


@dataclass
class Outcome:
    value: Any = None
    signal: int = 0
    """The signal that stopped a fit early."""
    training: dict[str, Any] | None = None
    """What a later fit goes on from."""
    optimizers: Optimizers | None = None
    """Where they act on the caller's own model."""
    state: dict[str, Any] | None = None
    """For the caller's objects, where the run did not work on them directly."""


class Job:
    def __init__(self, trainer: "Trainer", request: Request) -> None:
        # In this order, so that what cannot be pickled is named by its shortest path.
        self.model, self.datamodule, self.loaders = trainer.lightning_module, trainer.datamodule, request.loaders
        self.trainer, self.request = trainer, request

    def __call__(self, site: RankContext) -> Outcome:
        trainer, command = self.trainer, self.request.command
        on_copy = site.in_caller and trainer.strategy.alters_model
        with ExitStack() as cleanup:
            cleanup.enter_context(self._installed(site, copy.deepcopy(self.model) if on_copy else self.model))
            baseline = sync_back.Baseline(trainer) if on_copy or not site.in_caller else None
            session = trainer.session = Session(trainer, self.request, site)
            outcome = self._run(session, cleanup)
            if command == "fit":
                outcome.training = contents.training_state(session)
                outcome.optimizers = session.optimizers if baseline is None else None
            if baseline is not None:
                changed = command == "fit" or self.request.ckpt_path is not None
                weights = trainer.strategy.state_dict(session.model) if changed else None
                outcome.state = baseline.collect(trainer, weights)
        if not site.in_caller and site.world.rank:
            return Outcome(outcome.value if command == "predict" else None)
        return outcome

    @contextmanager
    def _installed(self, site: RankContext, model: Any) -> Iterator[None]:
        """Tie the trainer to this rank, and leave the caller's process as it was."""
        trainer, strategy, heartbeat = self.trainer, self.trainer.strategy, site.world.heartbeat
        homes = {parameter.device for parameter in model.parameters()}
        before = dict(vars(strategy))
        strategy.world, strategy.devices, trainer.default_root_dir = site.world, site.devices, site.folder
        trainer.lightning_module, model.trainer = model, trainer
        if trainer.datamodule is not None:
            trainer.datamodule.trainer = trainer
        if site.world.joined:
            trainer.run_seed = site.world.broadcast(trainer.run_seed)
            trainer.open_default_logger()
        selection.settle_folders(trainer)
        rank, phases = lightning_compat.set_rank(site.world.rank), list[int]()
        try:
            with (
                generators_kept(site.devices),
                _algorithms(trainer.deterministic, trainer.benchmark),
                torch.enable_grad(),
                torch_compat.while_compiling(
                    lambda: phases.append(heartbeat.enter(Phase.COMPILING)), lambda: heartbeat.enter(phases.pop())
                ),
            ):
                yield
        finally:
            lightning_compat.set_rank(rank)
            vars(strategy).clear()
            vars(strategy).update(before, world=World())
            trainer.session, trainer.lightning_module = None, self.model
            if site.in_caller and model is self.model and len(homes) == 1:
                model.to(*homes)

    def _run(self, session: Session, cleanup: ExitStack) -> Outcome:
        outcome, command = Outcome(), self.request.command
        try:
            session.prepare(cleanup)
            session.reporter.say(summaries.opening(session))
            if session.placement is not None:
                session.reporter.say(session.placement)
            session.writer.log_hyperparameters(session.model, self.trainer.datamodule)
            if command == "fit":
                outcome.signal = self._fit(session)
            elif command == "predict":
                outcome.value = self._predict(session)
            else:
                outcome.value = self._evaluate(session)
            self.trainer.facts |= {name: getattr(self.trainer, name) for name in _FACTS[command]}
            session.tear_down()
        except BaseException as error:
            session.reporter.close_bar()
            if not isinstance(error, Interrupted):
                for hook in session.hooks.of_callbacks("on_exception"):
                    hook(error)
                if self.trainer.datamodule is not None:
                    self.trainer.datamodule.on_exception(error)
            session.writer.close("failed")
            raise
        session.writer.close("failed" if outcome.signal else "success")
        return outcome

    def _fit(self, session: Session) -> int:
        trainer, request, say = self.trainer, self.request, session.reporter.say
        if request.carried is not None:  # as after a checkpoint, which is what tells some callbacks to go on
            contents.restore_callbacks(trainer, request.carried)
        session.hooks.call("on_fit_start")
        if trainer.enable_model_summary:
            say(summaries.model_summary(session.model))
        if saved := session.checkpoint or request.carried:
            contents.restore_training(session, saved, from_file=saved is session.checkpoint)
            source = request.ckpt_path or "this Trainer's last fit"
            say(f"going on from {source}, at epoch {session.progress.epoch} and step {session.progress.step}")
        elif request.fresh:
            session.writer.start_afresh()
        trainer.history.bounds = session.multipliers.bounds()
        first_step = session.progress.step
        try:
            FitLoop(session).run()
        except Stopped as stopped:
            return stopped.signal
        finally:
            session.reporter.close_bar()
        if session.progress.step == first_step and not request.fresh:
            say("The run had already reached max_epochs or max_steps. Raise the limit to train further.")
        session.hooks.call("on_fit_end")
        metrics = trainer.results.callback
        table = summaries.metrics_table(
            {name: float(value) for name, value in metrics.items() if not _is_detail(name, metrics)}
        )
        report = summaries.time_report(session.world.gather(summaries.seconds_spent(session.world.heartbeat)))
        ending = [f"finished at step {session.progress.step}", table, *session.multipliers.verdicts(metrics), *report]
        say("\n".join(filter(None, [*ending, f"run folder: {trainer.default_root_dir}"])))
        return 0

    def _evaluate(self, session: Session) -> list[dict[str, float]]:
        results = Evaluation(session, "test" if self.request.command == "test" else "validation").run()
        if self.request.verbose and any(results):
            session.reporter.say(summaries.metrics_table({name: v for own in results for name, v in own.items()}))
        return results

    def _predict(self, session: Session) -> list[list[dict[int, Any]]]:
        """The outputs of the ranks that this result speaks for."""
        prediction = Prediction(session)
        prediction.run()
        if self.request.output_dir is not None:
            session.reporter.say(f"predictions: {self.request.output_dir}")
        return session.world.gather(prediction.outputs) if session.world.joined else [prediction.outputs]


_FACTS = {
    "fit": ("estimated_stepping_batches", "num_training_batches", "num_val_batches"),
    "validate": ("num_val_batches",),
    "test": ("num_test_batches",),
    "predict": ("num_predict_batches",),
}


def _is_detail(name: str, metrics: dict[str, Any]) -> bool:
    """The forks of a value that is also there under its bare name."""
    return name.endswith(("_step", "_epoch")) and name.rpartition("_")[0] in metrics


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

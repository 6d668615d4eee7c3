"""Puts a loop together from the parts that `build` has made."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any

from instep.checkpoints import predictions
from instep.checkpoints.registry import Resume
from instep.core.progress import LateCount
from instep.data.fingerprint import fingerprint
from instep.facade.facade import Facade
from instep.loops.control import Control
from instep.loops.evaluate import EvaluationLoop
from instep.loops.fit import FitLoop
from instep.loops.predict import PredictionLoop
from instep.loops.trial import TrialLoop
from instep.step.manual import ManualStep
from instep.step.noise.places import WindowNoise
from instep.step.train_step import TrainStep
from instep.step.window import Window
from instep.strategies.schedule import Lockstep

from . import setting_values
from .build import Parts
from .request import Request


def fit_loop(trainer: Facade, request: Request, parts: Parts, kind: type[FitLoop] = FitLoop) -> FitLoop:
    """The loop of the fit `request`, of this `kind`, from `parts`.

    Call it after `on_fit_start`, which may still change `trainer`.
    """
    active, world, checkpoint = trainer.active_run, parts.rank.world, trainer.run_checkpoint
    assert active is not None and active.optimizers is not None
    control = Control(
        settings=trainer,
        status=trainer.run_status,
        progress=trainer.run_progress,
        world=world,
        stop_request=parts.rank.stop,
        logs=parts.logs,
        reporter=parts.reporter,
        save=None if trainer.fast_dev_run or kind is TrialLoop else trainer.stop_saver(),
        wait_for_save=parts.saver.wait,
        save_every_minutes=None if checkpoint is None else checkpoint.every_minutes,
        resume_hint=partial(_resume_hint, trainer, request),
    )
    automatic = parts.model.module.automatic_optimization
    window = Window(
        model=parts.model,
        step="training_step",
        batcher=parts.batcher,
        # A manual step holds collectives of its own, in `manual_backward`, under any strategy.
        schedule=trainer.strategy.build_schedule() if automatic else Lockstep(world, parts.model.device),
        aggregator=parts.logs.training,
        seeder=parts.seeder,
        reads_losses=automatic,
        reads_weights=not trainer.conventions.ignores_weight,
        always_meets=not automatic,
        noise=None if parts.noise is None else WindowNoise(parts.noise, parts.seeder, trainer),
    )
    step = (TrainStep if automatic else ManualStep)(
        window=window,
        optimizers=active.optimizers,
        multipliers=parts.multipliers,
        hooks=parts.hooks,
        settings=trainer,
        progress=trainer.run_progress,
        late_count=LateCount(),
        own_flags=control.own_flags,
    )
    active.late_count = None if parts.model.precision.scaler is None else step.late_count
    active.manual = step if isinstance(step, ManualStep) else None
    parts.profiling.wrap(step, "run", "run_training_batch")
    parts.profiling.wrap(step, "_step" if automatic else "optimizer_step", "optimizer_step")
    parts.saver.loop = kind(
        step=step,
        validation=evaluation_loop(trainer, parts, "validation", in_fit=True),
        control=control,
        loaders=parts.loaders,
        transfer=parts.batcher.transfer,
        optimizers=active.optimizers,
        hooks=parts.hooks,
        logs=parts.logs,
        reporter=parts.reporter,
        settings=trainer,
        status=trainer.run_status,
        progress=trainer.run_progress,
        seeder=parts.seeder,
        world=world,
        resume=parts.resume,
        fresh=request.fresh,
    )
    return parts.saver.loop


def evaluation_loop(trainer: Facade, parts: Parts, stage: str, in_fit: bool = False) -> EvaluationLoop:
    """The loop of `stage`, "validation" or "test", for `trainer` from `parts`. It runs alone, or `in_fit`."""
    return EvaluationLoop(stage=stage, in_fit=in_fit, **evaluation_parts(trainer, parts))


def _resume_hint(trainer: Facade, request: Request, path: str) -> str:
    folder = trainer.default_root_dir
    if request.origin.config is not None:
        return f"`instep resume {shlex.quote(folder)}`"
    return trainer.resume_hint(path) + f" and default_root_dir={folder!r}" * request.displaced


def run_trial(trainer: Facade, request: Request, parts: Parts, stage: str) -> Any:
    """A collective: run the loop of the loaders' `stage` from `parts`, within the running `request` of `trainer`.

    The caller undoes any training. This restores only the state that the outer loop relies on.
    """
    trainer.strategy.require("the Tuner's searches")
    active, status, context = trainer.active_run, trainer.run_status, parts.logs.context
    assert active is not None
    kept = [(own, dict(vars(own))) for own in (active, parts.saver, status, status.state, context, parts.reporter)]
    status.restarting = False
    on_nonfinite, trainer.on_nonfinite, parts.reporter.emit = trainer.on_nonfinite, "skip", None
    parts.hooks.follow_callbacks()
    try:
        if stage == "train":
            alone = replace(parts, resume=Resume(parts.resume.registry))
            return fit_loop(trainer, replace(request, fresh=False), alone, TrialLoop).run()
        if stage == "predict":
            return prediction_loop(trainer, replace(request, output_dir=None, return_predictions=False), parts).run()
        return evaluation_loop(trainer, parts, "test" if stage == "test" else "validation").run()
    finally:
        trainer.on_nonfinite = on_nonfinite
        place = status.earlier_batches, status.batch_index  # the rate finder reads it afterwards
        for own, before in kept:
            vars(own).update(before)
        status.earlier_batches, status.batch_index = place
        parts.logs.training.discard()
        if active.manual is not None:
            active.manual.take_optimizers()


def prediction_loop(trainer: Facade, request: Request, parts: Parts) -> PredictionLoop:
    """A collective: the loop of the prediction `request`, for `trainer` from `parts`, with its folder claimed."""
    folder = None
    if request.output_dir is not None:
        version = predictions.VERSION if request.overwrite else predictions.saved_version(request.output_dir)
        version = parts.rank.world.broadcast(version, tag="start-up")
        # Each batch's inputs are checked when it is read. Version 1 had only a fingerprint of some.
        data = [
            f"{own.source.fingerprint()}-{own.limit}" if version == 1 else str(own.length)
            for own in parts.loaders.open("predict")
        ]
        identity = {"model": parts.weights_fingerprint, "precision": str(trainer.precision), "data": data}
        manifest = {"version": version, "identity": identity, "seed": parts.seeder.seed}
        arguments = setting_values.hyperparameters(parts.model.module.hparams, "model")
        manifest["settings"] = fingerprint([arguments, (request.origin.config or {}).get("model")])
        manifest |= {"setup_seed": parts.seeder.setup_seed} if parts.seeder.setup_seed != parts.seeder.seed else {}
        folder = predictions.Folder(request.output_dir, manifest, request.overwrite, parts.rank.world)
    keeps = request.return_predictions
    assert trainer.active_run is not None
    trainer.active_run.prediction = PredictionLoop(
        stage="predict", in_fit=False, folder=folder, keeps_outputs=keeps, **evaluation_parts(trainer, parts)
    )
    return trainer.active_run.prediction


def evaluation_parts(trainer: Facade, parts: Parts) -> dict[str, Any]:
    """What any evaluation loop takes from `trainer` and `parts`."""
    return {
        "model": parts.model,
        "batcher": parts.batcher,
        "loaders": parts.loaders,
        "multipliers": parts.multipliers,
        "hooks": parts.hooks,
        "logs": parts.logs,
        "reporter": parts.reporter,
        "settings": trainer,
        "status": trainer.run_status,
        "progress": trainer.run_progress,
        "seeder": parts.seeder,
        "noise": parts.noise,
        "stop_request": parts.rank.stop,
    }

"""The order of set-up on one rank. `build` makes a run's parts, and hands each what it needs and no more."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from instep.checkpoints import predictions
from instep.checkpoints.registry import Resume, StateRegistry
from instep.constraints.multipliers import Multipliers
from instep.core import lightning_compat
from instep.core.hooks import Hooks
from instep.core.precision import Precision
from instep.core.progress import LateCount
from instep.core.rng import seed_all, warn_of_rnn_dropout
from instep.core.seeder import Seeder
from instep.data.batches import digest
from instep.data.fingerprint import fingerprint
from instep.data.loaders import Loaders
from instep.data.transfer import Transfer
from instep.lightning.facade import ActiveRun, Facade
from instep.loops.control import Control
from instep.loops.evaluate import EvaluationLoop
from instep.loops.fit import FitLoop
from instep.loops.predict import PredictionLoop
from instep.loops.reporter import Reporter
from instep.metrics import torchmetrics_compat
from instep.metrics.logs import Logs
from instep.optim.optimizers import Optimizers
from instep.step import replicas
from instep.step.manual import ManualStep
from instep.step.micro_batches import MicroBatcher
from instep.step.noise.exact import ExactNoise
from instep.step.noise.places import WindowNoise
from instep.step.parameter_hooks import ParameterHooks
from instep.step.placed_model import PlacedModel
from instep.step.statistics import sync_batchnorm
from instep.step.train_step import TrainStep
from instep.step.window import Window
from instep.strategies.bucket_split import compile_in_pieces
from instep.strategies.bundle import Bundle
from instep.strategies.changes import Change, Contents
from instep.strategies.compiled import CompiledSteps
from instep.strategies.cuda_graphs import GraphMemory, has_graphs, submodule_outputs_copied
from instep.strategies.errors import ConfigError
from instep.strategies.gradients import sparse_parameters
from instep.strategies.launch.job import RankContext
from instep.strategies.launch.transport import checksum_of
from instep.strategies.schedule import Lockstep
from instep.strategies.torch_compat import around_bucket_split

from . import changed_settings, checkpointing, lazy_layers, setting_values, state
from .attach import attached
from .request import LOADER_STAGES, STEPS, Request
from .wrapping import Wrapping


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What `build` has made, for the functions below that put a loop together. No part refers back to it."""

    model: PlacedModel
    batcher: MicroBatcher
    loaders: Loaders
    multipliers: Multipliers
    hooks: Hooks
    logs: Logs
    reporter: Reporter
    seeder: Seeder
    noise: ExactNoise | None
    rank: RankContext
    resume: Resume
    saver: checkpointing.Saver
    settings: changed_settings.RunSettings
    placement: str | None
    """The strategy's plan, for the user."""
    weights_fingerprint: str | None
    """Only for a prediction folder."""


def build(
    trainer: Facade,
    request: Request,
    rank: RankContext,
    registry: StateRegistry,
    hooks: Hooks,
    logs: Logs,
    reporter: Reporter,
    wrapping: Wrapping,
    cleanup: ExitStack,
) -> Parts:
    """Set up, restore the weights, parallelise, and build the optimisers.

    Args:
        trainer: Holds the settings, the strategy and the user's objects.
        request: The call that this run serves.
        rank: This process's world and devices.
        registry: Receives every stateful part.
        hooks: The user's. Like `logs` and `reporter` it is made earlier, to be there if the set-up fails.
        logs: The run's logging.
        reporter: The run's output.
        wrapping: Notes what the strategy does to the model.
        cleanup: Undoes what this does to the user's objects.
    """
    module, datamodule, strategy, world = trainer.lightning_module, trainer.datamodule, trainer.strategy, rank.world
    fitting = request.command == "fit"

    # 1. Find out where the run stands, and with that its seed.
    state.add_objects(registry, trainer, lambda: strategy.state_dict(module), source=str(request.ckpt_path))
    checkpoint = None if request.ckpt_path is None else checkpointing.read(trainer, request, registry)
    _check_same_start(trainer)
    seeds = [trainer.run_seed if own is None else own for own in (request.seed, request.setup_seed)]
    seeder = hooks.seeder = Seeder(seeds[0], seeds[1], rank.devices)

    # 2. Run the user's set-up hooks. They may already ask the Trainer about the data.
    precision = Precision(str(trainer.precision), rank.devices[0])
    loaders = Loaders(
        passed=request.loaders,
        datamodule=datamodule,
        model=module,
        originals=trainer.attached_loaders,
        settings=trainer,
        progress=trainer.progress if fitting else None,
        world=world,
        seeder=seeder,
        replicas=len(strategy.replica_devices),
    )
    cleanup.callback(loaders.close)
    saver = checkpointing.Saver(trainer, registry, resumable=fitting)
    trainer.active_run = active = ActiveRun(loaders, logs, precision, saver)
    _prepare_data(trainer)
    loaders.world_size_was_read = False  # `prepare_data` builds no loaders
    cleanup.enter_context(attached(module, trainer.callbacks, logs.context))
    cleanup.enter_context(torchmetrics_compat.synchronised_over(world, logs.context))
    _set_up(trainer, hooks, precision, seeder, replay_earlier_stages=not rank.in_caller)
    cleanup.enter_context(attached(module, trainer.callbacks, logs.context))  # again, for what the hooks have made

    # 3. Give every rank the same, whole weights.
    precision.convert_model(module)
    resume = Resume(registry, request.take_carried(), "this Trainer's last fit")
    with setting_values.noting_restore(trainer, resumes=fitting and checkpoint is not None) as restored:
        if checkpoint is not None:
            saved = checkpointing.restore_objects(trainer, request, checkpoint, registry)
            resume = Resume(registry, saved, str(request.ckpt_path))
    copied = world.has_process_group or len(strategy.replica_devices) > 1
    if (copied or trainer.exact_noise) and lazy_layers.lazy_names(module):
        step, stage = STEPS[request.command], LOADER_STAGES[request.command][0]
        key = seeder.pass_key(("step", trainer.progress.epoch), 0, 0, 0)
        lazy_layers.materialise(module, datamodule, step, loaders.open(stage), precision, logs.context, key)
    replicas.make_equal(module, world)
    of_weights = f"{digest(list(module.state_dict().values()), most=None):08x}" if request.output_dir else None

    # 4. Parallelise it: place, bundle, compile, wrap.
    if trainer.sync_batchnorm:
        cleanup.enter_context(sync_batchnorm.synchronised(module, logs.context))
    elif fitting and trainer.micro_batch_size is None and world.mesh.data_size * len(strategy.replica_devices) > 1:
        sync_batchnorm.warn_of_shares(module)
    if fitting and rank.devices[0].type == "cuda" and not trainer.exact_noise:
        warn_of_rnn_dropout(module)
    wrapping.begin()
    cleanup.callback(wrapping.undo, with_weights=False)
    placement = strategy.place(module)
    bundle = Bundle(module, precision.autocast)
    if strategy.compile is not None:
        bundle.compiled = CompiledSteps(module, strategy.compile)
    if world.has_process_group:
        cleanup.enter_context(around_bucket_split(compile_in_pieces))
    graphs = None
    if len(strategy.replica_devices) == 1 and has_graphs(module, strategy.compile):
        graphs = GraphMemory(module, trainer.callbacks, logs.context.lists)
        bundle.in_graphs = graphs.run
        cleanup.enter_context(submodule_outputs_copied(module))
    with ParameterHooks(module):  # DDP tries a backward
        wrapped = strategy.wrap(bundle, training=fitting and module.automatic_optimization)
    wrapping.done()
    model = active.model = PlacedModel(module, wrapped, strategy, precision, logs.context)
    if graphs is not None:
        model.keep_gradients = graphs.copy_gradients
    multipliers = Multipliers(module)
    reseed = partial(_seed_transfer, trainer, seeder)
    transfer = Transfer(datamodule, module, model.device, precision, reseed, world.heartbeat)
    batcher = MicroBatcher(transfer, strategy.replica_devices, trainer.micro_batch_size)
    noise = active.noise = ExactNoise(model, transfer) if trainer.exact_noise else None
    if noise is not None:
        bundle.noise = noise.in_replica

    # 5. Build the optimisers on the placed parameters. `resume` restores them, after `on_fit_start`.
    settings = changed_settings.RunSettings()
    if fitting:
        returned, automatic = module.configure_optimizers(), module.automatic_optimization
        active.optimizers = Optimizers(
            returned, automatic, strategy, trainer.fuse_optimizers, sparse_parameters(module), wrapping.replacements
        )
        settings = changed_settings.settle(trainer, request, active.optimizers, resume.state, checkpoint, restored)
        state.add_optimizers(registry, active.optimizers)
        state.add_training(
            registry,
            model=module,
            precision=precision,
            loaders=loaders,
            batcher=batcher,
            multipliers=multipliers,
            logs=logs,
            progress=trainer.progress,
            seeder=seeder,
            settings=settings,
            world=world,
        )
    return Parts(
        model=model,
        batcher=batcher,
        loaders=loaders,
        multipliers=multipliers,
        hooks=hooks,
        logs=logs,
        reporter=reporter,
        seeder=seeder,
        noise=noise,
        rank=rank,
        resume=resume,
        saver=saver,
        settings=settings,
        placement=placement,
        weights_fingerprint=of_weights,
    )


def fit_loop(trainer: Facade, request: Request, parts: Parts) -> FitLoop:
    """The loop of the fit `request`, from `parts`. Call it after `on_fit_start`, which may still change `trainer`."""
    active, world, checkpoint = trainer.active_run, parts.rank.world, trainer.run_checkpoint
    assert active is not None and active.optimizers is not None
    save: Callable[[], str] | None = None
    if checkpoint is not None and not trainer.fast_dev_run:
        save = partial(checkpoint.save, trainer)
    control = Control(
        settings=trainer,
        status=trainer.status,
        progress=trainer.progress,
        world=world,
        stop_request=parts.rank.stop,
        logs=parts.logs,
        reporter=parts.reporter,
        save=save,
        save_every_minutes=None if checkpoint is None else checkpoint.every_minutes,
        way_on=_way_on(request, parts.rank.folder),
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
        always_meets=not automatic,
        noise=None if parts.noise is None else WindowNoise(parts.noise, parts.seeder, trainer),
    )
    step = (TrainStep if automatic else ManualStep)(
        window=window,
        optimizers=active.optimizers,
        multipliers=parts.multipliers,
        hooks=parts.hooks,
        settings=trainer,
        progress=trainer.progress,
        late_count=LateCount(),
        own_flags=control.own_flags,
    )
    active.late_count = None if parts.model.precision.scaler is None else step.late_count
    active.manual = step if isinstance(step, ManualStep) else None
    parts.saver.loop = FitLoop(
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
        status=trainer.status,
        progress=trainer.progress,
        seeder=parts.seeder,
        world=world,
        resume=parts.resume,
        fresh=request.fresh,
    )
    return parts.saver.loop


def evaluation_loop(trainer: Facade, parts: Parts, stage: str, in_fit: bool = False) -> EvaluationLoop:
    """The loop of `stage`, "validation" or "test", for `trainer` from `parts`. It runs alone, or `in_fit`."""
    return EvaluationLoop(stage=stage, in_fit=in_fit, **_evaluation_parts(trainer, parts))


def _way_on(request: Request, folder: str) -> str:
    if request.origin.config is not None:
        return f"`instep resume {shlex.quote(folder)}`"
    return "ckpt_path='last'" + f" and default_root_dir={folder!r}" * request.displaced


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
    return PredictionLoop(
        stage="predict", in_fit=False, folder=folder, keeps_outputs=keeps, **_evaluation_parts(trainer, parts)
    )


def _evaluation_parts(trainer: Facade, parts: Parts) -> dict[str, Any]:
    return {
        "model": parts.model,
        "batcher": parts.batcher,
        "loaders": parts.loaders,
        "multipliers": parts.multipliers,
        "hooks": parts.hooks,
        "logs": parts.logs,
        "reporter": parts.reporter,
        "settings": trainer,
        "status": trainer.status,
        "progress": trainer.progress,
        "seeder": parts.seeder,
        "noise": parts.noise,
        "stop_request": parts.rank.stop,
    }


def _check_same_start(trainer: Facade) -> None:
    world = trainer.strategy.world
    if world.joined and len(steps := set(world.gather(trainer.progress.step, "start-up"))) > 1:
        raise ConfigError(
            f"The ranks would go on from different steps ({sorted(steps)}), so they see different checkpoints. "
            "Put the run folder on a file system that all machines share."
        )


def _prepare_data(trainer: Facade) -> None:
    world = trainer.strategy.world
    for owner in (trainer.datamodule, trainer.lightning_module):
        if lightning_compat.override(owner, "prepare_data"):
            before, prepares = Contents(owner), (world.local_rank if owner.prepare_data_per_node else world.rank) == 0
            if prepares:
                owner.prepare_data()
            # What it has assigned, such as a count of classes, one process would still have in `setup`.
            assigned = before.change_to(Contents(owner)).parts if world.size > 1 and world.rank == 0 else {}
            assigned = world.broadcast({name: own for name, own in assigned.items() if checksum_of(own) is not None})
            if not prepares:
                Change(owner, assigned).apply()


def _set_up(trainer: Facade, hooks: Hooks, precision: Precision, seeder: Seeder, replay_earlier_stages: bool) -> None:
    module, datamodule, stage = trainer.lightning_module, trainer.datamodule, trainer.state.fn
    seed_all((seeder.setup_seed, "setup"), seeder.devices)  # the same on all ranks, so that a random split agrees
    torch_seed = torch.initial_seed()
    if datamodule is not None:
        for earlier in trainer.data_stages if replay_earlier_stages else ():
            if earlier != stage:  # one process would still hold what those set up
                datamodule.setup(stage=earlier)
        datamodule.setup(stage=stage)
    for hook in hooks.of_callbacks("setup"):
        hook(stage=stage)
    module.setup(stage=stage)
    with precision.default_dtype():
        module.configure_model()
    module.trainer = trainer  # also for the modules that those hooks made
    if trainer.seed is None:  # the Trainer's own seed comes before one that is only meant to fix a split
        seeder.note_seeding(torch_seed, all_generators=True)


def _seed_transfer(trainer: Facade, seeder: Seeder, loader_index: int, batch_index: int) -> None:
    stage, share = getattr(trainer.state.stage, "value", ""), trainer.strategy.world.mesh.data_rank
    seeder.reseed((stage, trainer.progress.epoch, loader_index, batch_index, share), batch_index, share)

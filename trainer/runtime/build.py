"""The order of set-up on one rank. `build` makes a run's parts, and hands each what it needs and no more."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from instep.checkpoints import base_model
from instep.checkpoints.registry import Resume, StateRegistry
from instep.constraints.multipliers import Multipliers
from instep.core import lightning_compat
from instep.core.context import StepContext
from instep.core.hooks import Hooks
from instep.core.precision import Precision
from instep.core.rng import warn_of_rnn_dropout
from instep.core.seeder import Seeder
from instep.data.loaders import Loaders
from instep.data.transfer import Transfer
from instep.empty import sources
from instep.empty.recording import loading_quietly
from instep.facade.active_run import ActiveRun
from instep.facade.facade import Facade
from instep.loops.reporter import Reporter
from instep.metrics import torchmetrics_compat
from instep.metrics.logs import Logs
from instep.optim.optimizers import Optimizers
from instep.step import replicas
from instep.step.micro_batches import MicroBatcher
from instep.step.noise.exact import ExactNoise
from instep.step.parameter_hooks import ParameterHooks
from instep.step.placed_model import PlacedModel
from instep.step.statistics import sync_batchnorm
from instep.strategies.bucket_split import compile_in_pieces
from instep.strategies.bundle import Bundle
from instep.strategies.compile_compat import around_bucket_split
from instep.strategies.compiled import CompiledSteps
from instep.strategies.cuda_graphs import GraphMemory, has_graphs, submodule_outputs_copied
from instep.strategies.errors import ConfigError
from instep.strategies.gradients import sparse_parameters
from instep.strategies.launch.job import RankContext

from . import changed_settings, checkpointing, lazy_layers, rounding, set_up, setting_values, state
from .attach import attached
from .profiling import Profiling
from .request import LOADER_STAGES, STEPS, Request
from .wrapping import Wrapping


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What `build` has made, for the functions of `make_loops.py`. No part refers back to it."""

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
    profiling: Profiling
    placement: str | None
    """The strategy's plan, for the user."""
    weights_fingerprint: str | None
    """A checksum of the weights, which a prediction folder records. None without `output_dir`."""


def build(
    trainer: Facade,
    request: Request,
    rank: RankContext,
    registry: StateRegistry,
    hooks: Hooks,
    logs: Logs,
    reporter: Reporter,
    profiling: Profiling,
    wrapping: Wrapping,
    cleanup: ExitStack,
) -> Parts:
    """Set up, restore the weights, parallelise, and build the optimisers.

    Args:
        trainer: Holds the settings, the strategy and the user's objects.
        request: The call that this run serves.
        rank: This process's world and devices.
        registry: Receives every stateful part.
        hooks: The user's hooks. Like `logs` and `reporter`, they are made earlier, to be there if the set-up fails.
        logs: The run's logging.
        reporter: The run's output.
        profiling: Wraps the parts, if there is a profiler.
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
        progress=trainer.run_progress if fitting else None,
        world=world,
        seeder=seeder,
        replicas=len(strategy.replica_devices),
        on_fetch=profiling.watch_source,
    )
    cleanup.callback(loaders.close)
    saver = checkpointing.Saver(trainer, registry, resumable=fitting)
    profiling.wrap(saver, "save", "save_checkpoint")
    restore = partial(checkpointing.restore_now, trainer, request, registry)
    trainer.active_run = active = ActiveRun(loaders, logs, precision, rank.stop, saver.save, saver.dump, restore)
    set_up.prepare_data(trainer)
    logs.writer.open()
    loaders.world_size_was_read = False  # `prepare_data` builds no loaders

    def attach() -> None:
        cleanup.enter_context(attached(module, trainer.callbacks, logs.context))

    attach()
    initial = sources.InitialWeights(module, checkpoint["state_dict"] if checkpoint else None, world)
    if sources.empty_tensors(module):  # now, so that a copy which `setup` makes has them too
        precision.convert_model(module)
        initial.load(final=False)
    hooks.on_new_callbacks.append(attach)
    cleanup.enter_context(torchmetrics_compat.synchronised_over(world, logs.context))
    with loading_quietly():
        set_up.run_hooks(trainer, hooks, precision, seeder, replay_earlier_stages=not rank.in_caller)
    attach()  # again, for what the hooks have made

    # 3. Give every rank the same weights. For a model that was built empty, find out where they are to be read.
    precision.convert_model(module)
    initial.load(final=True)
    resume = Resume(registry, request.take_carried(), "this Trainer's last fit")
    with setting_values.noting_restore(trainer, resumes=fitting and checkpoint is not None) as restored:
        if checkpoint is not None:
            saved = checkpointing.restore_objects(trainer, request, checkpoint, registry)
            resume = Resume(registry, saved, str(request.ckpt_path))
            checkpointing.warn_of_missing_callbacks(trainer, saved.get("callbacks", {}) if fitting else {})
    copies = [own for callback in trainer.callbacks for own in vars(callback).values() if isinstance(own, nn.Module)]
    wrapping.materialise(sources.find(module, copies, seeder.setup_seed), trainer.callbacks)
    copied = world.has_process_group or len(strategy.replica_devices) > 1
    if (copied or trainer.exact_noise) and lazy_layers.lazy_names(module):
        step, stage = STEPS[request.command], LOADER_STAGES[request.command][0]
        key = seeder.pass_key(("step", trainer.run_progress.epoch), 0, 0, 0)
        lazy_layers.materialise(module, datamodule, step, loaders.open(stage), precision, logs.context, key)
    replicas.make_equal(module, world)
    of_weights = wrapping.digest() if request.output_dir else None

    # 4. Parallelise it: place, bundle, compile, wrap.
    model, bundle, placement = _parallelise(trainer, fitting, precision, logs.context, wrapping, cleanup)
    active.model = model
    if checkpoint is not None and (base := base_model.left_out(checkpoint)):
        base_model.check(module, base, world, str(request.ckpt_path))
    if trainer.run_checkpoint is not None and trainer.run_checkpoint.trainable_only:
        saver.base = base_model.as_built(module, initial.restored, world)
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
        averages = any(lightning_compat.is_callback(own, "StochasticWeightAveraging") for own in trainer.callbacks)
        active.optimizers.schedulers_come_later = averages
        settings = changed_settings.reconcile(trainer, request, active.optimizers, resume.state, checkpoint, restored)
        state.add_optimizers(registry, active.optimizers)
        state.add_training(
            registry,
            model=module,
            precision=precision,
            loaders=loaders,
            batcher=batcher,
            multipliers=multipliers,
            logs=logs,
            progress=trainer.run_progress,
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
        profiling=profiling,
        placement=placement,
        weights_fingerprint=of_weights,
    )


def _parallelise(
    trainer: Facade, fitting: bool, precision: Precision, context: StepContext, wrapping: Wrapping, cleanup: ExitStack
) -> tuple[PlacedModel, Bundle, str | None]:
    """Place, bundle, compile and wrap the model. Returns it, its bundle, and the strategy's plan for the user."""
    module, strategy, world = trainer.lightning_module, trainer.strategy, trainer.strategy.world
    if trainer.sync_batchnorm:
        cleanup.enter_context(sync_batchnorm.synchronised(module, context))
    elif fitting and trainer.micro_batch_size is None and world.mesh.data_size * len(strategy.replica_devices) > 1:
        sync_batchnorm.warn_of_shares(module)
    if fitting and strategy.devices[0].type == "cuda" and not trainer.exact_noise:
        warn_of_rnn_dropout(module)
    if strategy.activation_checkpointing:
        wrapping.checkpoint_activations(context.repeating)
    wrapping.begin()
    cleanup.callback(wrapping.undo, with_weights=False)
    placement = _place(trainer, precision)
    bundle = Bundle(module, precision.autocast)
    bundle.skips_none = trainer.conventions.skips_empty
    if strategy.compile is not None:
        bundle.compiled = CompiledSteps(module, strategy.compile)
    if world.has_process_group:
        cleanup.enter_context(around_bucket_split(compile_in_pieces))
    graphs = None
    if len(strategy.replica_devices) == 1 and has_graphs(module, strategy.compile):
        graphs = GraphMemory(module, trainer.callbacks, context.lists)
        bundle.in_graphs = graphs.run
        cleanup.enter_context(submodule_outputs_copied(module))
    with ParameterHooks(module):  # DDP tries a backward
        wrapped = strategy.wrap(bundle, training=fitting and module.automatic_optimization)
    wrapping.done()
    model = PlacedModel(module, wrapped, strategy, precision, context)
    if graphs is not None:
        model.keep_gradients = graphs.copy_gradients
    return model, bundle, placement


def _place(trainer: Facade, precision: Precision) -> str | None:
    """Have the strategy place the model. Returns its plan, for the user."""
    module, strategy = trainer.lightning_module, trainer.strategy
    if trainer.exact_noise and strategy.compile is not None and strategy.world.mesh.ranks_per_share > 1:
        warnings.warn(
            "exact_noise: a compiled step hides where tensor parallelism has split the features, so dropout between a "
            "colwise and a rowwise layer differs from one process's. Without `compile` it is exact.",
            stacklevel=1,
        )
    may_round = strategy.shards_weights and precision.half == torch.bfloat16
    writer = rounding.writer_of_weights(module, trainer.callbacks) if may_round else None
    strategy.may_round_weights = may_round and writer is None
    plan = strategy.place(module)
    return plan if writer is None else f"{plan} | gathering in float32, since `{writer}` seems to change weights"


def _check_same_start(trainer: Facade) -> None:
    world = trainer.strategy.world
    if world.joined and len(steps := set(world.gather(trainer.run_progress.step, "start-up"))) > 1:
        raise ConfigError(
            f"The ranks would go on from different steps ({sorted(steps)}), so they see different checkpoints. "
            "Put the run folder on a file system that all machines share."
        )


def _seed_transfer(trainer: Facade, seeder: Seeder, loader_index: int, batch_index: int) -> None:
    stage, share = getattr(trainer.state.stage, "value", ""), trainer.strategy.world.mesh.data_rank
    seeder.reseed((stage, trainer.run_progress.epoch, loader_index, batch_index, share), batch_index, share)

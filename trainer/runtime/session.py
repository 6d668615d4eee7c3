"""The parts of one run on one rank, put together in order."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from instep.checkpoints import contents, files
from instep.constraints.multipliers import Multipliers
from instep.core import lightning_compat
from instep.core.context import StepContext
from instep.core.hooks import Hooks
from instep.core.precision import Precision
from instep.core.rng import seed_all, seed_host
from instep.data.batches import digest
from instep.data.loaders import DistributedLoader, open_feeds
from instep.data.share import Sharing
from instep.data.upload import Uploader
from instep.loops.reporter import Reporter
from instep.metrics import torchmetrics_compat
from instep.metrics.aggregator import Aggregator
from instep.metrics.writer import Writer
from instep.module import attached
from instep.optim.gradients import Gradients, clip_algorithm
from instep.optim.optimizers import Optimizers
from instep.step import replicas
from instep.step.manual import Manual
from instep.step.micro_batches import Runner
from instep.step.statistics import sync_batchnorm
from instep.strategies import gradients as averaging
from instep.strategies.bundle import Bundle
from instep.strategies.compiled import CompiledSteps
from instep.strategies.errors import ConfigError
from instep.strategies.launch.job import RankContext
from instep.strategies.watchdog.heartbeat import Phase

from .request import Request

if TYPE_CHECKING:
    from instep.trainer import Trainer


class Session:
    runner: Runner
    optimizers: Optimizers
    multipliers: Multipliers

    def __init__(self, trainer: "Trainer", request: Request, site: RankContext) -> None:
        self.trainer, self.request, self.site = trainer, request, site
        self.model: Any = trainer.lightning_module
        self.world, self.strategy, self.progress = site.world, trainer.strategy, trainer.progress
        self.seed: int = trainer.run_seed if request.seed is None else request.seed
        self.precision = Precision(str(trainer.precision), site.devices[0].type)
        self.context = StepContext(len(self.strategy.replica_devices))
        self.aggregator = self.current_aggregator = Aggregator(self.context, self.world, self.model, training=True)
        self.hooks = Hooks(
            trainer, self.model, trainer.callbacks, self.world.heartbeat, lambda: self.current_aggregator.collect()
        )
        self.writer = Writer(trainer.results, trainer.loggers, writes=self.world.rank == 0)
        self.reporter = Reporter(None if self.world.rank or trainer.silent else site.emit, trainer.enable_progress_bar)
        self.manual: Manual | None = None
        self.checkpoint: dict[str, Any] | None = None
        self.before_saving: Callable[[], None] = lambda: None
        self.metrics_read = self.asked_for_ranks = self.on_last_batch = False
        self.data_epoch: int | None = None
        """The epoch that the loaders are for. It stays behind when the last one has ended."""
        self.saved_at = time.monotonic()
        self.placement: str | None = None
        self._feeds: dict[str, tuple[int, list[DistributedLoader]]] = {}

    def prepare(self, cleanup: ExitStack) -> None:
        """Everything up to the optimisers: set up, restore the weights, place, bundle, compile and wrap."""
        trainer, model, strategy, request = self.trainer, self.model, self.strategy, self.request
        fitting = request.command == "fit"
        if request.ckpt_path is not None:
            self._read_checkpoint(request.ckpt_path, fitting)
        if self.world.joined and len(steps := set(self.world.gather(self.progress.step))) > 1:
            raise ConfigError(
                f"The ranks would go on from different steps ({sorted(steps)}), so they see different checkpoints. "
                "Put the run folder on a file system that all machines share."
            )
        self._set_up()
        self.precision.convert_model(model)
        if self.checkpoint is not None:
            contents.restore_modules(trainer, self.checkpoint, str(request.ckpt_path))
        replicas.make_equal(model, self.world)
        if request.output_dir is not None:  # now, while the weights are whole
            self.weights_fingerprint = f"{digest(list(model.state_dict().values()), most=None):08x}"
        cleanup.enter_context(attached(model, trainer.callbacks, self.context))
        cleanup.enter_context(torchmetrics_compat.synchronised_over(model, self.world))
        if trainer.sync_batchnorm:
            cleanup.enter_context(sync_batchnorm.synchronised(model, self.context))
        cleanup.callback(self._close_feeds)
        self.placement = strategy.place(model)
        bundle = Bundle(model, self.precision.autocast)
        if strategy.compile is not None:
            bundle.compiled = CompiledSteps(model, strategy.compile)
        wrapped = strategy.wrap(bundle, training=fitting and model.automatic_optimization)
        self.multipliers = Multipliers(model)
        transfer = self._transfer()
        self.runner = Runner(model, wrapped, strategy, self.precision, self.context, transfer, trainer.micro_batch_size)
        if fitting:
            returned, sparse = model.configure_optimizers(), averaging.sparse_parameters(model)
            self.optimizers = Optimizers(
                returned, model.automatic_optimization, strategy, trainer.fuse_optimizers, sparse
            )

    def _read_checkpoint(self, path: str, fitting: bool) -> None:
        self.checkpoint = checkpoint = files.read(path, self.request.weights_only)
        if fitting and "optimizer_states" not in checkpoint:
            raise ConfigError(f"{path} holds weights only. To train on from them, use `load_from_checkpoint`.")
        if fitting:
            self.progress = self.trainer.progress = contents.progress_in(checkpoint)
            self.seed = self.trainer.run_seed = checkpoint.get(files.KEY, {}).get("seed", self.seed)

    def _set_up(self) -> None:
        model, datamodule, stage = self.model, self.trainer.datamodule, self.trainer.state.fn
        owners = [owner for owner in (datamodule, model) if owner is not None]
        for owner in owners:
            if lightning_compat.override(owner, "prepare_data"):
                if (self.world.local_rank if owner.prepare_data_per_node else self.world.rank) == 0:
                    owner.prepare_data()
                self.world.barrier()
        seed_all((self.seed, "setup"), self.site.devices)  # the same on all ranks, so that a random split agrees
        self.asked_for_ranks = False
        if datamodule is not None:
            for earlier in () if self.site.in_caller else self.trainer.data_stages:
                if earlier != stage:  # one process would still hold what those set up
                    datamodule.setup(stage=earlier)
            datamodule.setup(stage=stage)
        for hook in self.hooks.of_callbacks("setup"):
            hook(stage=stage)
        model.setup(stage=stage)
        with self.precision.default_dtype():
            model.configure_model()
        model.trainer = self.trainer  # also for the modules that those hooks made

    def tear_down(self) -> None:
        stage = self.trainer.state.fn
        if self.trainer.datamodule is not None:
            self.trainer.datamodule.teardown(stage=stage)
        for hook in self.hooks.of("teardown"):
            hook(stage=stage)

    def _transfer(self) -> Callable[[Any, int, int], Any]:
        """The data module's transfer hooks come before the model's."""
        before, move, after = (
            lightning_compat.override(self.trainer.datamodule, name) or lightning_compat.override(self.model, name)
            for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        )
        device = self.strategy.replica_devices[0]
        upload = None if device.type == "cpu" else Uploader(device)

        def transfer(batch: Any, loader: int, index: int) -> Any:
            if before or move or after:  # they may augment, and a rehearsal may call them ahead of time
                stage = getattr(self.trainer.state.stage, "value", "")
                seed_all((self.seed, stage, self.progress.epoch, loader, index, self.world.rank), self.site.devices)
            batch = batch if before is None else before(batch, loader)
            if move is not None:
                batch = move(batch, device, loader)
            elif upload is not None:
                batch = upload(batch)
            return batch if after is None else after(batch, loader)

        return transfer

    def loaders(self, stage: str) -> Any:
        """What was passed for this stage, or what its hook returns. None if there is neither."""
        if stage in self.request.loaders:
            return self.request.loaders[stage]
        name = f"{stage}_dataloader"
        hook = lightning_compat.override(self.trainer.datamodule, name) or lightning_compat.override(self.model, name)
        return hook and hook()

    def feeds(self, stage: str) -> list[DistributedLoader]:
        """A collective on first use, and whenever the loaders are due to be reloaded."""
        trainer = self.trainer
        every = trainer.reload_dataloaders_every_n_epochs if self.request.command == "fit" else 0
        epoch = self.progress.epoch if self.data_epoch is None else self.data_epoch
        period = epoch // every if every else 0
        if self._feeds.get(stage, (None,))[0] != period:
            limit, given = getattr(trainer, f"limit_{stage}_batches"), None
            with self.world.heartbeat.during(Phase.STARTUP):
                seed_host((self.seed, "loaders", stage, period))
                if limit and (stage != "val" or lightning_compat.override(self.model, "validation_step")):
                    given = trainer.attached_loaders[stage] = self.loaders(stage)
                feeds = [] if given is None else open_feeds(given, stage, self._sharing(stage), limit)
            self._feeds[stage] = period, feeds
            if stage == "train" and feeds:
                self._warn_of_halving(feeds[0])
        return self._feeds[stage][1]

    def _sharing(self, stage: str) -> Sharing:
        trainer = self.trainer
        return Sharing(
            self.world,
            self.seed,
            replicas=len(self.strategy.replica_devices),
            split=trainer.split_batches,
            own_loaders=not trainer.use_distributed_sampler,
            whole=stage == "predict",
            pin=self.site.devices[0].type != "cpu",
        )

    def _warn_of_halving(self, feed: DistributedLoader) -> None:
        if self.asked_for_ranks and self.world.size > 1 and feed.source.splits and "train" not in self.request.loaders:
            warnings.warn(
                f"The data hooks read the number of ranks, and instep splits each of the loader's batches "
                f"({feed.source.batch_size}) among the {self.world.size} ranks itself. If they divide its size by "
                "that number, it is divided twice: remove the division, or set split_batches=False.",
                stacklevel=1,
            )

    def _close_feeds(self) -> None:
        for _, feeds in self._feeds.values():
            for feed in feeds:
                feed.source.close()

    @property
    def global_batch(self) -> int | None:
        feeds = self.feeds("train")
        return feeds[0].source.batch_size if feeds else None

    @contextmanager
    def logging_to(self, aggregator: Aggregator) -> Iterator[None]:
        previous, self.current_aggregator = self.current_aggregator, aggregator
        try:
            yield
        finally:
            self.current_aggregator = previous

    def latest_metrics(self) -> dict[str, Tensor]:
        """With several ranks, reading between logging steps makes every later step reduce its values."""
        if self.aggregator.samples is not None and self.current_aggregator is self.aggregator:
            self.metrics_read = True
            if self.world.size == 1:
                self.trainer.results.show(self.aggregator.reduce_step())
        return self.trainer.results.callback

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        limit = self.trainer.gradient_clip_val if limit is None else limit
        if self.manual is not None:
            self.manual.average_plain_backward()
        if limit:
            Gradients([optimizer], self.world).clip(
                limit, clip_algorithm(algorithm or self.trainer.gradient_clip_algorithm)
            )

    def save_checkpoint(self, path: files.FilePath, weights_only: bool) -> None:
        """A collective. Rank 0 writes."""
        self.before_saving()
        with self.world.heartbeat.during(Phase.CHECKPOINT):
            training = None if weights_only or self.request.command != "fit" else contents.training_state(self)
            checkpoint = contents.assemble(self.trainer, self.strategy.state_dict(self.model), training)
            if self.world.rank == 0:
                files.write(checkpoint, path)
            self.world.barrier()
        if training is not None:
            self.saved_at = time.monotonic()

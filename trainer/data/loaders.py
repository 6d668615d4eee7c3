"""A run's loaders, by stage: fetched when they are first needed, and again when they are due to be reloaded."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from instep.core.lightning_compat import data_hook, override
from instep.core.progress import Progress
from instep.core.rng import generators_kept, seed_host, set_host_state
from instep.core.seeder import Seeder
from instep.core.settings import Settings
from instep.strategies import tree
from instep.strategies.distributed.world import World
from instep.strategies.watchdog.heartbeat import Phase

from . import samplers
from .bookmark import Place
from .distribute import DistributedLoader, distribute
from .held import HeldGenerators
from .rank_view import rank_views
from .share import Sharing, Source


@dataclass
class _Stage:
    """One stage's loaders, and the period of `reload_dataloaders_every_n_epochs` that they were fetched for."""

    loaders: list[DistributedLoader]
    period: int
    turned_off: bool
    """Whether its `limit_*_batches` was 0."""
    opened: bool = False


@dataclass(kw_only=True, eq=False)
class Loaders:
    """Gives the loaders of a stage, which is "train", "val", "test" or "predict"."""

    passed: Mapping[str, Any]
    """What the caller passed, by stage. The others come from the data module's or the model's hooks."""
    datamodule: Any
    model: Any
    originals: dict[str, Any]
    """Receives the user's own loaders, by stage."""
    settings: Settings
    progress: Progress | None
    """The fit's progress. None for other calls, which never reload their loaders."""
    world: World
    seeder: Seeder
    replicas: int
    """The number of model replicas in this rank."""
    epoch: int | None = None
    """The epoch that the loaders are for. Unlike `progress.epoch`, it stays when the last epoch has ended."""
    world_size_was_read: bool = False
    """Whether the user's code has asked for the number of ranks, and so may have divided a batch size by it."""
    place: Place = field(default_factory=Place)
    """Where the training data stands."""
    on_fetch: Callable[[str, Source], None] = field(default=lambda stage, source: None)
    """Called with the stage and the source, for each new source."""
    _held: HeldGenerators = field(default_factory=HeldGenerators)
    _stages: dict[str, _Stage] = field(default_factory=dict)
    _in_hook: bool = False

    def open(self, stage: str) -> list[DistributedLoader]:
        """The loaders of `stage`, ready to be read. A collective when they are new. Training has at most one."""
        current = self._current(stage) or self._fetch(stage)
        if not current.opened:
            with self.world.heartbeat.during(Phase.STARTUP):
                for loader in current.loaders:
                    loader.source.agree_on_length()
                    loader.check_limit(stage)
            current.opened = True
            if stage == "train" and current.loaders:
                self._warn_of_dividing_twice(current.loaders[0])
        return current.loaders

    def lengths(self, stage: str) -> list[int | float]:
        """The batch count of each loader of `stage`. It never communicates, and leaves the generators alone.

        Until `open`, a loader that each rank has for itself gives this rank's count, and not the longest.
        """
        current = self._current(stage)
        if current is None:
            with generators_kept(self.seeder.devices):
                current = self._fetch(stage)
        return [loader.length for loader in current.loaders]

    def reload(self, stage: str) -> None:
        """Have the loaders of `stage` fetched again when they are next needed."""
        for loader in self._stages.pop(stage).loaders if stage in self._stages else ():
            loader.source.close()
        if self.progress is not None:
            self.progress.loaders_built = {
                name: at for name, at in self.progress.loaders_built.items() if name != stage
            }

    def shown(self, stage: str) -> Any:
        """The user's loaders of `stage`, as properties such as `trainer.train_dataloader` return them."""
        if stage == "val" and "train" in self._stages and not self._in_hook:
            self.lengths(stage)  # as in Lightning, they are there before the first validation
        given, settings, mesh = self.originals.get(stage), self.settings, self.world.mesh
        if settings.overfit_batches and self.progress is not None:
            given = tree.map_where(samplers.is_map_style, samplers.unshuffled, given)
        deals = settings.conventions.shards_samplers and settings.use_distributed_sampler and not settings.split_batches
        return rank_views(given, mesh) if deals and mesh.data_size > 1 else given

    def global_batch(self) -> int | None:
        """The size of a full training batch over all ranks, if it is known."""
        return next((loader.source.batch_size for loader in self.open("train")), None)

    def close(self) -> None:
        """End all workers, and put back the generators that the data sets hold."""
        self._held.restore()
        for stage in self._stages.values():
            for loader in stage.loaders:
                loader.source.close()

    def _period(self) -> int:
        every = self.settings.reload_dataloaders_every_n_epochs
        if self.progress is None or not every:
            return 0
        return (self.progress.epoch if self.epoch is None else self.epoch) // every

    def _current(self, stage: str) -> _Stage | None:
        known = self._stages.get(stage)
        if stage == "val" and known is not None and known.turned_off == bool(self.settings.limit_val_batches):
            self.reload(stage)  # a hook has turned validation on or off
            return None
        return known if known is not None and known.period == self._period() else None

    def _fetch(self, stage: str) -> _Stage:
        limit, period = getattr(self.settings, f"limit_{stage}_batches"), self._period()
        given = None
        with self.world.heartbeat.during(Phase.STARTUP), self._as_when_first_built(stage):
            seed_host((self.seeder.setup_seed, "loaders", stage, period))
            comes_first = stage == "train" or (stage == "val" and self.settings.num_sanity_val_steps)  # in Lightning
            if self.seeder.after_setup is not None and comes_first and not period:
                set_host_state(self.seeder.after_setup)
            if limit and (stage != "val" or override(self.model, "validation_step")):
                hook = data_hook(self.datamodule, self.model, f"{stage}_dataloader")
                self._in_hook = True
                given = self.originals[stage] = self.passed[stage] if stage in self.passed else hook and hook()
                self._in_hook = False
            loaders = [] if given is None else distribute(given, stage, self._sharing(stage), limit)
        for loader in loaders:
            self.on_fetch(stage, loader.source)
        self._stages[stage] = _Stage(loaders, period, not limit)
        return self._stages[stage]

    @contextmanager
    def _as_when_first_built(self, stage: str) -> Iterator[None]:
        """A context with the epoch and step at which the loaders of `stage` were first built, for a resumed hook."""
        progress, every = self.progress, self.settings.reload_dataloaders_every_n_epochs
        if progress is None:
            yield
            return
        now = progress.epoch, progress.step
        first = progress.loaders_built.get(stage, now)
        first = now if every and first[0] // every != self._period() else first
        progress.loaders_built = progress.loaders_built | {stage: first}
        progress.epoch, progress.step = first
        try:
            yield
        finally:
            progress.epoch, progress.step = now

    def _sharing(self, stage: str) -> Sharing:
        return Sharing(
            self.world,
            self.seeder,
            self._held.find,
            replicas=self.replicas,
            split=self.settings.split_batches,
            own_loaders=not self.settings.use_distributed_sampler,
            conventions=self.settings.conventions,
            unshuffled=bool(self.settings.overfit_batches) and self.progress is not None,
            whole=stage == "predict",
            pin=self.seeder.devices[0].type != "cpu",
        )

    def _warn_of_dividing_twice(self, loader: DistributedLoader) -> None:
        shares = self.world.mesh.data_size
        if self.world_size_was_read and shares > 1 and loader.source.splits and "train" not in self.passed:
            warnings.warn(
                f"The data hooks read the number of ranks, and instep splits each of the loader's batches "
                f"({loader.source.batch_size}) among the {shares} ranks itself. If they divide its size by "
                "that number, it is divided twice: remove the division, or set split_batches=False.",
                stacklevel=1,
            )

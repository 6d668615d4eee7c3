"""Runs the user's own objects on one device and under a strategy, and restores their state after each run."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger

from instep.core import lightning_compat
from instep.core.settings import Settings
from instep.facade.facade import Facade
from instep.strategies import compile_compat
from instep.strategies.base import Strategy
from instep.strategies.ddp import DDP
from instep.strategies.errors import ConfigError

from . import causes
from .differences import Difference, differences
from .objects import Preserved, numbers_in
from .recorder import METRIC, RETURNED, Recorder
from .verdict import Verdict

_TOLERANCES = {"64-true": 1e-8, "32-true": 1e-3}


def verify(trainer: Any, make_trainer: Callable[..., Any], model: Any, data: Mapping[str, Any], steps: int) -> Verdict:
    """`Trainer.verify` for `trainer`, with `data` as arguments of `fit`. `make_trainer` makes one for each run."""
    if not isinstance(steps, int) or steps < 1:
        raise ConfigError(f"steps={steps!r} is not valid. It must be a whole number of at least 1.")
    comparison = Comparison(trainer, make_trainer, model, data, steps, list(filter(takes_part, trainer.callbacks)))
    while True:
        try:
            verdict = comparison.verdict()
            break
        except Exception as error:
            in_float64 = isinstance(error, RuntimeError | TypeError) and comparison.precision == "64-true"
            if in_float64 and any(word in str(error).lower() for word in ("double", "float64")):
                trainer.print(
                    f"instep verify: the model does not run in float64 ({error}), so this compares in float32."
                )
                comparison.precision = "32-true"
            elif comparison.callbacks:
                trainer.print(
                    f"instep verify: the short run fails ({error!r}), so this tries it without the callbacks."
                )
                comparison.callbacks = []
            else:
                raise
    trainer.print(verdict)
    return verdict


def takes_part(callback: Any) -> bool:
    """Whether a trial run needs `callback`. Those that only save, stop or report are left out."""
    saves_or_stops = any(lightning_compat.is_callback(callback, kind) for kind in ("Checkpoint", "EarlyStopping"))
    averages = lightning_compat.is_callback(callback, "WeightAveraging")
    return averages or not (saves_or_stops or lightning_compat.is_stock_callback(callback))


@dataclass
class Comparison:
    """One device against the strategy of `trainer`. The other fields are as the arguments of `verify`."""

    trainer: Facade
    make_trainer: Callable[..., Any]
    model: Any
    data: Mapping[str, Any]
    steps: int
    callbacks: list[Any]
    precision: str = "64-true"
    exact_noise: bool = False
    """Whether the runs use exact noise, whatever the Trainer's setting is."""

    def __post_init__(self) -> None:
        self._module = compile_compat.uncompiled(self.model)
        self._roots = {"model": self._module} | {type(own).__name__: own for own in self.callbacks}
        self._preserved = Preserved(
            self._roots | {f"callbacks[{i}]": own for i, own in enumerate(self.callbacks)}, self.data
        )
        self._devices = [device for own in self.trainer.rank_layout.ranks for device in own]

    def verdict(self) -> Verdict:
        """Make both runs and compare them. If they differ, make further runs to find the cause."""
        self.exact_noise = self.trainer.exact_noise
        return self._verdict()

    def _past_noise(self, noisy: Verdict) -> Verdict:
        """Compare again with exact noise, after `noisy`, the verdict on runs that differed and drew random numbers."""
        self.exact_noise, source = True, causes.noise(self._module)
        verdict = self._verdict()
        if not verdict:
            return replace(verdict, compared=f"{verdict.compared}, with exact_noise=True to look past {source}")
        cause = (
            f"the step draws {source}, and each replica draws its own. With exact_noise=True the largest difference "
            f"is {verdict.largest:.2e}, so nothing else differs. Set that, or accept runs that agree in distribution."
        )
        return replace(noisy, causes=[cause], but_for_noise=True)

    def _verdict(self) -> Verdict:
        trainer, indices = self.trainer, [device.index or 0 for device in self._devices]
        strategy: Any = trainer.strategy
        compiled = strategy.compile is not None or self.model is not self._module
        if len(indices) == 1 and trainer.rank_layout.cluster is None and not (trainer.micro_batch_size or compiled):
            strategy, indices = DDP(), indices * 2  # one device against itself would show nothing
        theirs = self._record(self.model, strategy=strategy, devices=indices)
        replicas = max(len(theirs.first_batch), len(indices) // strategy.devices_per_rank)
        together = 1 if theirs.splits else replicas
        alone = {
            "num_nodes": 1,
            "micro_batch_size": None,
            "accumulate_grad_batches": trainer.accumulate_grad_batches * together,
            "limit_val_batches": self._validation_batches() * together,
        }

        def on_one_device() -> Recorder:
            return self._record(self._module, strategy="single", devices=indices[:1], **alone)

        ours = on_one_device()
        compared = (
            f"{ours.updates} steps of {strategy.name} ({replicas} replicas) against one device, in {self.precision}"
        )
        verdict = Verdict(f"instep verify: {compared}", _TOLERANCES[self.precision])
        self._ignored: set[str] = set()
        if self._first(ours, theirs) is not None:
            again = on_one_device()  # what differs in this run too, such as a time, is no fault of the strategy's
            self._ignored = {
                own.name for own in differences(ours, again, verdict.tolerance) if own.kind in (METRIC, RETURNED)
            }
        verdict.largest = max((own.size for own in self._differences(ours, theirs)), default=0.0)
        if (first := self._first(ours, theirs)) is None:
            return verdict
        verdict.step, verdict.tensor = first.step, f"{first.kind} `{first.name}`".removesuffix(" ``")
        if (by_chance := self._first(ours, again)) is not None:
            verdict.causes = [causes.unrepeatable(by_chance)]
            return verdict
        if ours.noisy and not self.exact_noise:
            return self._past_noise(verdict)
        if trainer.rank_layout.cluster is None and strategy.multiprocess and _runs_in_one_rank(strategy):
            one = self._record(self.model, strategy=strategy, devices=indices[: strategy.devices_per_rank], **alone)
            if (in_one := self._first(ours, one)) is not None:
                verdict.causes = [causes.not_from_sharing(in_one, ours, one, verdict.tolerance)]
                return verdict
        verdict.causes = causes.from_sharing(first, self._module, trainer.sync_batchnorm, ours, theirs, replicas)
        return verdict

    def _differences(self, ours: Recorder, theirs: Recorder) -> list[Difference]:
        return [own for own in differences(ours, theirs, _TOLERANCES[self.precision]) if own.name not in self._ignored]

    def _first(self, ours: Recorder, theirs: Recorder) -> Difference | None:
        return next((own for own in self._differences(ours, theirs) if own.size > _TOLERANCES[self.precision]), None)

    def _validation_batches(self) -> int:
        limit = self.trainer.limit_val_batches
        return min(limit, self.steps) if isinstance(limit, int) else self.steps * bool(limit)

    def _record(self, model: Any, **options: Any) -> Recorder:
        trainer, recorder = self.trainer, Recorder(self.steps)
        common: dict[str, Any] = {own.name: getattr(trainer, own.name) for own in fields(Settings)} | {
            "accelerator": self._devices[0].type,
            "precision": self.precision,
            "exact_noise": self.exact_noise,
            "seed": torch.initial_seed() if trainer.seed is None else trainer.seed,
            "limit_val_batches": self._validation_batches(),
            "num_sanity_val_steps": 0,
            "val_check_interval": 1.0,
            "check_val_every_n_epoch": 1,
            "min_epochs": None,
            "min_steps": None,
            "overfit_batches": 0,
            "max_restarts": 0,
            "fast_dev_run": False,
            "logger": DummyLogger(),
            "enable_checkpointing": False,
        }
        try:
            with tempfile.TemporaryDirectory() as folder:
                own = self.make_trainer(
                    **(common | options), callbacks=[*self.callbacks, recorder], default_root_dir=folder
                )
                own.silent = True
                own.fit(model, **self.data)
            recorder.tensors[recorder.updates, RETURNED] = numbers_in(self._roots)
        finally:
            self._preserved.restore()
        return recorder


def _runs_in_one_rank(strategy: Strategy) -> bool:
    try:
        strategy.check_ranks(1)
    except ConfigError:
        return False
    return True

"""Does an experiment give the same numbers under a strategy as on one device? And if not, why?"""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from instep.strategies import tree
from instep.strategies.errors import ConfigError

from .core import lightning_compat
from .core.rng import drew_since
from .core.settings import Settings
from .lightning.facade import Facade
from .step.statistics.sync_batchnorm import batch_norms

_TOLERANCES = {"64-true": 1e-8, "32-true": 1e-3}


@dataclass
class Verdict:
    """The result of `verify`. It is true if the numbers are the same, and prints as a report."""

    compared: str
    tolerance: float
    largest: float = 0.0
    """The largest difference, relative to the largest value of its kind in that step."""
    step: int | None = None
    tensor: str | None = None
    """Where the runs first differ."""
    causes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.step is None

    def __str__(self) -> str:
        lines = [self.compared, f"largest difference: {self.largest:.2e} (tolerance {self.tolerance:.0e})"]
        if self:
            return "\n".join([*lines, "verdict: the same"])
        causes = [f"cause: {cause}" for cause in self.causes]
        return "\n".join([*lines, f"verdict: DIFFERENT, first at step {self.step}, in {self.tensor}", *causes])


class _Recorder(Callback):
    """Keeps each update's gradients and weights, and the first batch, as one process would hold them."""

    def __init__(self) -> None:
        self.steps: list[dict[str, dict[str, Tensor]]] = []
        self.gradients: dict[str, Tensor] = {}
        self.first: list[Any] = []
        self.noisy, self.splits = False, True

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if not self.first:
            self.splits = trainer.active_run.loaders.open("train")[0].source.splits
            own = [leaf for leaf in tree.leaves(tree.to_device(batch, torch.device("cpu"))) if isinstance(leaf, Tensor)]
            self.first = trainer.strategy.world.gather_shares([leaf.clone() for leaf in own], "`verify`")

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.noisy |= drew_since(trainer.active_run.model.last_key, trainer.strategy.devices)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        for name, parameter in module.named_parameters():
            if (gradient := parameter.grad) is not None:
                whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.to_dense()
                self.gradients[name] = whole.to("cpu", copy=True)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step > len(self.steps):
            state = trainer.strategy.state_dict(module).items()
            weights = {k: v.to("cpu", copy=True) for k, v in state if isinstance(v, Tensor) and not v.is_meta}
            self.steps.append({"the gradient of": self.gradients, "the value of": weights})
            self.gradients = {}


def verify(
    trainer: Any, make_trainer: Callable[..., Any], model: Any, loaders: Any, datamodule: Any, steps: int
) -> Verdict:
    """`Trainer.verify` for `trainer`. The two runs get Trainers of their own, from `make_trainer`."""
    if not isinstance(steps, int) or steps < 1:
        raise ConfigError(f"steps={steps!r} is not valid. It must be a whole number from 1.")
    if lightning_compat.is_datamodule(loaders):
        loaders, datamodule = None, loaders
    try:
        verdict = _compare(trainer, make_trainer, model, loaders, datamodule, steps, "64-true")
    except (RuntimeError, TypeError) as error:
        if not any(word in str(error).lower() for word in ("double", "float64")):
            raise
        trainer.print(f"instep verify: the model does not run in float64 ({error}), so this compares in float32.")
        verdict = _compare(trainer, make_trainer, model, loaders, datamodule, steps, "32-true")
    trainer.print(verdict)
    return verdict


def _compare(
    trainer: Facade,
    make_trainer: Callable[..., Any],
    model: Any,
    loaders: Any,
    datamodule: Any,
    steps: int,
    precision: str,
) -> Verdict:
    devices = [device for own in trainer.layout.ranks for device in own]
    indices = [device.index or 0 for device in devices]
    common: dict[str, Any] = {own.name: getattr(trainer, own.name) for own in fields(Settings)} | {
        "accelerator": devices[0].type,
        "precision": precision,
        "seed": torch.initial_seed() if trainer.seed is None else trainer.seed,
        "limit_val_batches": 0,
        "max_restarts": 0,
        "fast_dev_run": False,
        "logger": False,
        "enable_checkpointing": False,
    }

    def record(**options: Any) -> _Recorder:
        recorder = _Recorder()
        with tempfile.TemporaryDirectory() as folder:
            own = make_trainer(**(common | options), callbacks=[recorder], default_root_dir=folder)
            own.silent = True
            own.status.stop_at_step = steps
            own.fit(copy.deepcopy(model), loaders, datamodule=datamodule)
        return recorder

    strategy: Any = trainer.strategy
    if len(devices) == 1 and trainer.layout.cluster is None and not (trainer.micro_batch_size or strategy.compile):
        strategy, indices = "ddp", indices * 2  # one device against itself would show nothing
    theirs = record(strategy=strategy, devices=indices)
    replicas = max(len(theirs.first), len(indices) // getattr(strategy, "devices_per_rank", 1))
    together = trainer.accumulate_grad_batches * (1 if theirs.splits else replicas)
    ours = record(
        strategy="single", devices=indices[:1], num_nodes=1, micro_batch_size=None, accumulate_grad_batches=together
    )
    name = getattr(strategy, "name", strategy)
    compared = (
        f"instep verify: {len(ours.steps)} steps of {name} ({replicas} replicas) against one device, in {precision}"
    )
    verdict = Verdict(compared, _TOLERANCES[precision])
    _find_differences(verdict, ours, theirs)
    if not verdict:
        verdict.causes = _causes(model, trainer, ours, theirs, replicas)
    return verdict


def _find_differences(verdict: Verdict, ours: _Recorder, theirs: _Recorder) -> None:
    for step, (expected, found) in enumerate(zip(ours.steps, theirs.steps, strict=False)):
        for kind, tensors in expected.items():
            filled = {name: tensor for name, tensor in tensors.items() if tensor.numel() and tensor.is_floating_point()}
            scale = max((float(tensor.abs().max()) for tensor in filled.values()), default=0.0) or 1.0
            for name, tensor in filled.items():
                difference = float((tensor - found[kind].get(name, 0)).abs().max()) / scale
                verdict.largest = max(verdict.largest, difference)
                if not difference <= verdict.tolerance and verdict.step is None:
                    verdict.step, verdict.tensor = step, f"{kind} `{name}`"
    if len(ours.steps) != len(theirs.steps) and verdict.step is None:
        verdict.step, verdict.tensor = min(len(ours.steps), len(theirs.steps)), "the number of updates"


def _causes(model: nn.Module, trainer: Facade, ours: _Recorder, theirs: _Recorder, replicas: int) -> list[str]:
    causes = []
    if ours.noisy:
        layers = [name for name, layer in model.named_modules() if "Dropout" in type(layer).__name__]
        source = f"dropout (`{layers[0]}`)" if layers else "random noise"
        causes.append(
            f"the step draws {source}. Each replica draws its own, so runs agree in distribution only. That is "
            "harmless; to check the rest, turn it off, or draw the noise for each sample in the data set."
        )
    norms = [name for name, layer in batch_norms(model).items() if layer.training]
    if norms and not trainer.sync_batchnorm:
        causes.append(f"BatchNorm (`{norms[0]}`) sees only its replica's share. Set sync_batchnorm=True.")
    if theirs.splits and (problem := _collation_problem(ours.first[0], theirs.first)):
        causes.append(problem)
    if not causes:
        sizes = [sum(float(g.abs().sum()) for g in run.steps[0]["the gradient of"].values()) for run in (ours, theirs)]
        summed = replicas > 1 and abs(sizes[1] * replicas - sizes[0]) < 0.1 * sizes[0]
        causes.append(
            "the loss is a sum over samples, not a mean. Return the mean."
            if summed
            else "the loss is not a mean over samples. If it is a mean over something else, such as tokens, return "
            "{'loss': ..., 'weight': count}. Take a batch statistic with `self.global_mean`, and compare samples "
            "with each other through `self.all_gather`."
        )
    return causes


def _collation_problem(whole: list[Tensor], shares: list[list[Tensor]]) -> str | None:
    shares = [share for share in shares if len(share) == len(whole)]
    for tensor, parts in zip(whole, zip(*shares, strict=True), strict=False):
        if len({part.shape[1:] for part in (tensor, *parts)}) > 1:
            return (
                "`collate_fn` pads each share to its own length, and the padding reaches the loss. "
                "Mask it out and return {'loss': ..., 'weight': count}, or pad to a fixed length."
            )
        if tensor.ndim and not torch.equal(tensor, torch.cat(parts)):
            return (
                "`collate_fn` or a transfer hook mixes samples, so a share is not a part of the whole batch. "
                "Mix in the data set, sample by sample, or in the step after `self.all_gather`."
            )
    return None

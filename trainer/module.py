"""The base class of users' models, and how any LightningModule is tied to a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from instep.strategies.errors import ConfigError

from .checkpoints import files, hyperparameters
from .constraints.constraint import Constraint
from .core import context as step
from .core import lightning_compat
from .core.context import CONTEXT, StepContext
from .metrics import torchmetrics_compat


def _lightnings(module: Any, name: str) -> Any:
    """Lightning's own method, for a module that is not in one of our runs."""
    base = next(kind for kind in lightning_compat.classes("core", "LightningModule") if isinstance(module, kind))
    return MethodType(getattr(base, name), module)


def _is_ours(module: Any) -> bool:
    """Whether the module was last given to one of instep's Trainers."""
    return isinstance(lightning_compat.trainer_of(module), lightning_compat.LightningView)


class Module(LightningModule):
    """A LightningModule, with `global_mean`. Outside instep's Trainer it behaves as Lightning's."""

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: Any = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Queue a value. It is always reduced over the ranks that logged it, so `sync_dist` changes nothing."""
        context = getattr(self, CONTEXT, None)
        if context is None:
            if not _is_ours(self):
                _lightnings(self, "log")(
                    *(name, value, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist),
                    *(sync_dist_group, add_dataloader_idx, batch_size, metric_attribute, rank_zero_only),
                )
            return
        if enable_graph or sync_dist_group is not None:
            raise ConfigError(f"`self.log({name!r})`: enable_graph and sync_dist_group are not supported. Remove them.")
        if isinstance(value, Tensor):
            value = value.detach().clone()
        elif isinstance(value, torchmetrics_compat.Metric):
            value = (value, torchmetrics_compat.batch_value(value))
        context.log((name, value, batch_size, (prog_bar, logger, on_step, on_epoch, reduce_fx, add_dataloader_idx)))

    def global_mean(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """The differentiable mean over all samples of the update, on every rank, replica and accumulated batch.

        `values` has the samples as its first dimension, or is their mean as a 0-dim tensor. `weights`
        matches its leading dimensions, and the mean is over those. Every replica that returns a loss
        must make the same calls.
        """
        context = getattr(self, CONTEXT, None)
        if context is not None and not context.in_step:
            raise ConfigError("`global_mean` works only inside a step. In a hook, use `self.all_gather`.")
        return step.global_mean(context, values, weights)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every replica's rows, concatenated in order: what one process would hold. Shares may be uneven."""
        context = getattr(self, CONTEXT, None)
        if context is None and not _is_ours(self):
            return _lightnings(self, "all_gather")(data, group, sync_grads)
        if group is not None:
            raise ConfigError("`self.all_gather` works over all ranks, and takes no `group`.")

        def gather(value: Any) -> Tensor:
            rows = torch.atleast_1d(value if isinstance(value, Tensor) else torch.as_tensor(value, device=self.device))
            rows = rows if sync_grads else rows.detach()
            if context is None or context.in_step:
                return rows if context is None or context.statistics is None else context.statistics.gather(rows)  # type: ignore[no-any-return]
            parts = self.trainer.strategy.world.gather(rows.detach().cpu())  # type: ignore[attr-defined]
            return torch.cat([part for part in parts if len(part)] or parts).to(rows.device)

        return apply_to_collection(data, (Tensor, int, float, np.ndarray), gather)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        if getattr(self, CONTEXT, None) is None and not _is_ours(self):
            return _lightnings(self, "optimizers")(use_pl_optimizer)
        trainer: Any = self.trainer
        manual = trainer.session and trainer.session.manual
        optimizers = manual.optimizers if manual and use_pl_optimizer else trainer.optimizers
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Leaves every rank with the gradient of the whole global batch."""
        if getattr(self, CONTEXT, None) is None:
            return _lightnings(self, "manual_backward")(loss, *args, **kwargs)  # type: ignore[no-any-return]
        if self.automatic_optimization:
            raise ConfigError("`manual_backward` needs `self.automatic_optimization = False` in `__init__`.")
        self.trainer.session.manual.backward(loss, *args, **kwargs)  # type: ignore[attr-defined]
        return None

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if getattr(self, CONTEXT, None) is None:
            return _lightnings(self, "clip_gradients")(optimizer, gradient_clip_val, gradient_clip_algorithm)  # type: ignore[no-any-return]
        self.trainer.session.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)  # type: ignore[attr-defined]
        return None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """As Lightning's, but the file is checked first, and hyperparameters get their types back."""
        if hparams_file is None and not hasattr(checkpoint_path, "read"):
            saved = files.read(checkpoint_path, weights_only=kwargs.get("weights_only") is not False)
            kwargs = hyperparameters.constructor_arguments(saved, cls, kwargs)
            del saved
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, **kwargs)


RUN_METHODS = ("log", "all_gather", "optimizers", "manual_backward", "clip_gradients")
"""What a plain LightningModule borrows from `Module` during a run."""


@contextmanager
def attached(model: nn.Module, callbacks: list[Any], context: StepContext) -> Iterator[None]:
    """Methods are bound to the module and not to the trainer, so it can still be copied and pickled."""
    given: list[tuple[dict[str, Any], str]] = []

    def give(owner: object, name: str, value: object) -> None:
        vars(owner)[name] = value
        given.append((vars(owner), name))

    for module in model.modules():
        if lightning_compat.is_module(module) or isinstance(module, Constraint):
            give(module, CONTEXT, context)
        if lightning_compat.is_module(module) and not isinstance(module, Module):
            for name in RUN_METHODS:
                give(module, name, MethodType(getattr(Module, name), module))
    for callback in callbacks:
        for name in ("log", "log_dict"):
            if not hasattr(callback, name):
                give(callback, name, getattr(model, name))
    try:
        yield
    finally:
        for attributes, name in given:
            attributes.pop(name, None)

"""The base class of users' models."""

import warnings
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.tensor import DTensor

from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError
from instep.strategies.lightning_calls import is_everyone

from .checkpoints import files, hyperparameters
from .core import gather, lightning_compat
from .core import global_mean as means
from .core.context import CONTEXT, StepContext
from .empty import loading
from .facade.active_run import ActiveRun
from .facade.facade import Facade
from .folders.atomic import FilePath
from .metrics import torchmetrics_compat
from .optim.gradients import Gradients


def _lightnings(module: Any, name: str) -> Any:
    """Lightning's own method `name`, bound to a `module` that is not in an instep run."""
    base = next(kind for kind in lightning_compat.classes("core", "LightningModule") if isinstance(module, kind))
    return MethodType(getattr(base, name), module)


def _is_ours(module: Any) -> bool:
    """Whether the module was last given to one of instep's Trainers."""
    return isinstance(lightning_compat.trainer_of(module), Facade)


def _active_run(module: Any) -> ActiveRun | None:
    run: ActiveRun | None = module.trainer.active_run
    return run


def _world(module: Any) -> World:
    world: World = module.trainer.strategy.world if _is_ours(module) else World()
    return world


def _say_it_concatenates(module: Any, context: StepContext, world: World) -> None:
    """Warn that `all_gather` concatenates, since a plain LightningModule may expect Lightning's stacked result."""
    if not isinstance(module, Module) and (world.mesh.data_size > 1 or context.threaded):
        context.said_it_concatenates = True
        warnings.warn(
            f"`{type(module).__name__}` calls `self.all_gather`, which under instep.Trainer concatenates the replicas' "
            "rows. Lightning's adds a first dimension for the ranks. For that, use instep.lightning.Trainer; if you "
            "mean this, subclass instep.Module.",
            stacklevel=3,
        )


class Module(LightningModule):
    """A LightningModule, with `global_mean` and `gather_objects`. Under other trainers it behaves as Lightning's."""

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
        """Queue a value. It is reduced later, over the ranks that logged it.

        Args:
            name: What to log it as.
            value: A number, a one-element tensor, or a torchmetrics object that is a submodule of the model.
            prog_bar: Whether to show it in the progress bar.
            logger: Whether the loggers get it. They do by default.
            on_step: Log each step's value. The default in a training batch.
            on_epoch: Log the epoch's value. The default everywhere else.
            reduce_fx: "mean", "sum", "max" or "min".
            enable_graph: Changes nothing. What is logged is a number, with no graph.
            sync_dist: Changes nothing, since values are always reduced.
            sync_dist_group: None, or the group of all ranks. Any other is refused.
            add_dataloader_idx: With several loaders, whether the name gets the loader's index.
            batch_size: The value's weight in a mean. By default this replica's number of samples.
            metric_attribute: Not needed.
            rank_zero_only: Changes nothing.
        """
        context = getattr(self, CONTEXT, None)
        if context is None:
            if not _is_ours(self):
                _lightnings(self, "log")(
                    *(name, value, prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist),
                    *(sync_dist_group, add_dataloader_idx, batch_size, metric_attribute, rank_zero_only),
                )
            return
        if sync_dist_group is not None and not is_everyone(sync_dist_group):
            raise ConfigError(f"`self.log({name!r})` reduces over all ranks, and takes no other sync_dist_group.")
        if isinstance(value, Tensor):
            value = (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
        elif isinstance(value, torchmetrics_compat.Metric):
            value = (value, torchmetrics_compat.batch_value(value))
        context.log((name, value, batch_size, (prog_bar, logger, on_step, on_epoch, reduce_fx, add_dataloader_idx)))

    def initial_weights(self) -> Mapping[str, FilePath]:
        """Override it to say where the weights of submodules that were built in `empty_weights` come from.

        For each submodule's path, give a safetensors file, a folder of them, or a name on the Hugging Face Hub.
        """
        return {}

    def global_mean(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """The differentiable mean over all samples of the update, on every rank, replica and accumulated batch.

        It is a collective: every replica that returns a loss must make the same calls.

        Args:
            values: With the samples as the first dimension, or their mean as a 0-dim tensor.
            weights: Matches the leading dimensions of `values`. The mean is then over those.
        """
        context = getattr(self, CONTEXT, None)
        if context is not None and not context.in_step:
            raise ConfigError("`global_mean` works only inside a step. In a hook, use `self.all_gather`.")
        return means.global_mean(context, values, weights)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """A collective: every replica's rows, concatenated in order, as one process would hold them.

        Under `instep.lightning.Trainer` they are stacked, as Lightning does.

        Args:
            data: A tensor, an array, a number or a list of strings, or a container of them. Replicas may have different
                counts of rows.
            group: None, or the group of all ranks. Any other is refused.
            sync_grads: In a step, whether gradients flow back to each replica's rows.
        """
        context = getattr(self, CONTEXT, None)
        if context is None and not _is_ours(self) and lightning_compat.trainer_of(self) is not None:
            return _lightnings(self, "all_gather")(data, group, sync_grads)
        if not is_everyone(group):
            raise ConfigError("`self.all_gather` works over all ranks, and takes no other `group`.")
        trainer, world = lightning_compat.trainer_of(self), _world(self)
        if trainer is not None and trainer.conventions.stacks_gathers:
            if context is None:
                return _lightnings(self, "all_gather")(data, group, sync_grads)
            return gather.all_gather(context, world, data, self.device, sync_grads, stacks=True)
        if context is not None and not (context.said_it_concatenates or torch.compiler.is_compiling()):
            _say_it_concatenates(self, context, world)
        return gather.all_gather(context, world, data, self.device, sync_grads)

    def gather_objects(self, items: Iterable[Any]) -> list[Any]:
        """A collective: every replica's `items`, joined in rank order. It is for strings and other Python values.

        It works in steps and hooks. Tensors among the items come back on the host, with no gradients.
        """
        context = getattr(self, CONTEXT, None)
        if context is None and not _is_ours(self) and torch.distributed.is_initialized():
            shares: list[Any] = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(shares, list(items))
            return [item for share in shares for item in share]
        return gather.gather_objects(context, _world(self), items)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimiser, or a list of them. In a manual step, `use_pl_optimizer` makes their `step` call the hooks."""
        if getattr(self, CONTEXT, None) is None and not _is_ours(self):
            return _lightnings(self, "optimizers")(use_pl_optimizer)
        trainer: Any = self.trainer
        wraps = use_pl_optimizer and (trainer.conventions.wraps_optimizers or not self.automatic_optimization)
        optimizers = [trainer.built_optimizers().wrapper_of(own) if wraps else own for own in trainer.optimizers]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """A collective: the backward of `loss`, which leaves every rank with the gradient of the whole global batch.

        `args` and `kwargs` go to `Tensor.backward`.
        """
        if getattr(self, CONTEXT, None) is None:
            return _lightnings(self, "manual_backward")(loss, *args, **kwargs)  # type: ignore[no-any-return]
        run = _active_run(self)
        if self.automatic_optimization or run is None or run.manual is None:
            raise ConfigError("`manual_backward` needs `self.automatic_optimization = False` in `__init__`.")
        run.manual.backward(loss, *args, **kwargs)
        return None

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradients of the whole global batch.

        Args:
            optimizer: Whose gradients to clip.
            gradient_clip_val: The limit. By default the Trainer's.
            gradient_clip_algorithm: "norm" or "value". By default the Trainer's.
        """
        if getattr(self, CONTEXT, None) is None:
            return _lightnings(self, "clip_gradients")(optimizer, gradient_clip_val, gradient_clip_algorithm)  # type: ignore[no-any-return]
        trainer: Any = self.trainer
        if (run := _active_run(self)) and run.manual:
            run.manual.average_plain_backward()
        if limit := trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val:
            algorithm = gradient_clip_algorithm or trainer.gradient_clip_algorithm
            Gradients([optimizer], trainer.strategy.world).clip(limit, algorithm)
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
        """As Lightning's, but the file is checked first, and hyperparameters get their types back.

        Args:
            checkpoint_path: A path, or an open file.
            map_location: As in `torch.load`.
            hparams_file: A YAML or CSV file whose hyperparameters take the place of the saved ones.
            strict: Whether the weights' keys must match the model's.
            kwargs: Constructor arguments that replace saved ones, or that could not be saved.
        """
        if hparams_file is None and not hasattr(checkpoint_path, "read"):
            saved = files.read(checkpoint_path, weights_only=kwargs.get("weights_only") is not False)
            kwargs = hyperparameters.constructor_arguments(saved, cls, kwargs)
            if loading.is_needed(saved, checkpoint_path):
                model: Self = loading.model_from(cls, saved, str(checkpoint_path), strict, kwargs)
                return model.to(map_location) if isinstance(map_location, str | torch.device) else model
            del saved
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, **kwargs)

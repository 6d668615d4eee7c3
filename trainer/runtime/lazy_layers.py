"""Lazy layers get their shapes in their first forward. Replicas need them earlier, to be copied or sharded."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from instep.core.context import StepContext
from instep.core.precision import Precision
from instep.core.rng import Key, seed_host
from instep.data.distribute import DistributedLoader
from instep.data.transfer import Transfer
from instep.step.placed_model import takes_batch_index
from instep.step.snapshot import Snapshot
from instep.strategies.errors import ConfigError


def lazy_names(model: nn.Module) -> list[str]:
    """The parameters and buffers of `model` that have no shape yet."""
    return [name for name, own in chain(model.named_parameters(), model.named_buffers()) if nn.parameter.is_lazy(own)]


class _AllShaped(Exception):
    """Ends the trial step."""


def materialise(
    model: Any,
    datamodule: Any,
    step: str,
    loaders: Sequence[DistributedLoader],
    precision: Precision,
    context: StepContext,
    key: Key,
) -> None:
    """A collective: run a step on the host, only as far as the last lazy layer, and keep nothing but their weights.

    Args:
        model: Has lazy layers.
        datamodule: May have transfer hooks.
        step: The name of the model's method.
        loaders: The first gives the batch.
        precision: Converts the batch.
        context: The run's step context.
        key: The RNG key of the run's first pass, so that the layers start as they would on one device.
    """

    def stop_when_done(*_: Any) -> None:
        if not lazy_names(model):
            raise _AllShaped

    if loaders and loaders[0].source.can_start_again():
        share = next(loaders[0].source.shares(0, limit=1))
        batch = Transfer(datamodule, model, torch.device("cpu"), precision, lambda *_: None).batch_of(share, 0)
        layers = [own for own in model.modules() if isinstance(own, nn.modules.lazy.LazyModuleMixin)]
        snapshot, method = Snapshot(model, except_for=layers), getattr(model, step)
        seed_host(key)
        with ExitStack() as afterwards, suppress(_AllShaped), precision.default_dtype(), context.trial():
            afterwards.callback(snapshot.restore)
            for layer in layers:
                afterwards.enter_context(layer.register_forward_pre_hook(stop_when_done))  # type: ignore[attr-defined]
            method(*(batch, 0)[: 1 + takes_batch_index(method)], *[0] * (len(loaders) > 1))
    if names := lazy_names(model):
        raise ConfigError(
            f"`{names[0]}` belongs to a lazy module, and a first batch could not give it a shape. Replicas need one: "
            "run a batch through it before the call, or use the layer that is not lazy."
        )

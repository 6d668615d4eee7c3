"""After a run in other processes: what the Trainer loads, beside the changes that `launch/way_back.py` repeats."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from datetime import date, timedelta
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from instep.checkpoints.registry import Kind, State, StateRegistry
from instep.core.lightning_compat import is_display, is_stock_callback
from instep.core.precision import Precision
from instep.core.settings import Settings
from instep.facade.facade import Facade
from instep.metrics.csv_compat import writer_of
from instep.metrics.torchmetrics_compat import Metric, is_metric
from instep.strategies import torch_compat, tree
from instep.strategies.distributed.world import World
from instep.strategies.launch.job import Belongings
from instep.strategies.launch.transport import checksum_of
from instep.strategies.object_graph import ObjectGraph

from .request import Request
from .state import add_objects

MODEL, DATAMODULE = "model", "datamodule"
_PLAIN = (type(None), int, float, str, bytes, PurePath, Enum, date, timedelta)


def belongings(trainer: Facade, request: Request) -> Belongings:
    """The user's objects in the `request` of `trainer`."""
    model = trainer.lightning_module
    roots = {MODEL: model, DATAMODULE: trainer.datamodule}
    for callback in trainer.callbacks:
        name = type(callback).__name__
        roots[name if name not in roots else f"{name} {len(roots)}"] = callback
    loaders = {f"{stage}_dataloader": loader for stage, loader in request.loaders.items()}
    tables = [torch_compat.own_buffers(own) for own in model.modules() if request.command == "fit"]
    buffers = {id(own) for table in tables for own in (table, *table.values())}  # the fit loop compares them
    metrics = [metric for metric in metrics_of(trainer).values() if metric.sync_on_compute]
    merged = {id(own) for metric in metrics for own in (metric, *metric.metric_state.values())}
    return Belongings(
        roots | loaders | {"trainer": trainer.added_attributes},
        data=[DATAMODULE, *loaders],
        apart=[trainer, trainer.strategy, trainer.profiler, *trainer.loggers],
        weights=list(model.parameters()) if request.command == "fit" else (),
        foreign=(Facade,),
        quiet=[name for name, own in roots.items() if is_stock_callback(own) or is_display(own)],
        compared_elsewhere=lambda value: id(value) in buffers or id(value) in merged,
    )


def metrics_of(trainer: Facade) -> dict[str, Metric]:
    """The torchmetrics objects that the model and the callbacks of `trainer` hold, at any depth, by their paths."""
    roots = {MODEL: trainer.lightning_module, "callbacks": trainer.callbacks}
    graph = ObjectGraph(roots, stop=lambda own: issubclass(type(own), Tensor | Facade), longest=1000)
    return {graph.path_of(own): own for own in graph.objects if is_metric(own)}


def save(trainer: Facade, callbacks: list[Any], incomplete: set[str]) -> State:
    """In a rank: the state of `trainer` to send to the caller, whose callbacks are `callbacks`.

    The objects named in `incomplete` could not send all their changes back, so their `state_dict` is added.
    """
    kinds = [Kind.POSITION, Kind.RESULTS, *[Kind.WEIGHTS] * (MODEL in incomplete)]
    kinds += [Kind.DATAMODULE] * (DATAMODULE in incomplete)
    state = _registry(trainer).save(*kinds)
    # By position, and not by `state_key` as in a checkpoint: a class defined in a function has another in a rank.
    names = {name.partition(" ")[0] for name in incomplete}
    state["callback_list"] = [type(own).__name__ in names and own.state_dict() for own in callbacks]
    return state | {"incomplete": incomplete}


def apply(trainer: Facade, state: State) -> None:
    """In the caller: load the `state` that rank 0 sent into `trainer` and its objects."""
    vars(trainer).update(vars(trainer.added_attributes))
    if "weights" in state:
        _give_same_structure(trainer, state["weights"])
    _registry(trainer).load(state, Kind.POSITION, Kind.RESULTS, Kind.WEIGHTS, Kind.DATAMODULE)
    for callback, own in zip(trainer.callbacks, state["callback_list"], strict=False):
        if own:
            callback.load_state_dict(own)
    stages = [*trainer.data_stages, TrainerFn(trainer.state.fn)] if DATAMODULE in state["incomplete"] else []
    trainer.data_stages = list(dict.fromkeys(stages))


def _registry(trainer: Facade) -> StateRegistry:
    registry = StateRegistry(World())
    add_objects(registry, trainer, trainer.lightning_module.state_dict, "What the ranks trained", strict=True)
    for name in ("run_results", "run_status", "final_counts", *(field.name for field in fields(Settings))):
        registry.add(f"trainer.{name}", Kind.RESULTS, partial(getattr, trainer, name), partial(setattr, trainer, name))
    registry.add("loggers", Kind.RESULTS, partial(_logger_states, trainer), partial(_load_loggers, trainer))
    return registry


def _give_same_structure(trainer: Facade, weights: Mapping[str, Any]) -> None:
    """If layers that the set-up built could not come back, build them here too, so that `weights` fit."""
    model, stage = trainer.lightning_module, trainer.state.fn
    if weights.keys() != model.state_dict().keys():
        if trainer.datamodule is not None:
            trainer.datamodule.setup(stage=stage)
        model.setup(stage=stage)
        model.configure_model()
        Precision(str(trainer.precision), model.device).convert_model(model)
    for name, buffer in model.named_buffers():
        saved = weights.get(name)
        if saved is not None and not nn.parameter.is_lazy(buffer) and buffer.shape != saved.shape:
            buffer.data = buffer.new_empty(saved.shape)


def _logger_states(trainer: Facade) -> list[dict[str, Any]]:
    """Each logger's plain state, such as its version or run id, so that the next call logs to the same place."""

    def is_plain(value: Any) -> bool:
        return value is not None and all(isinstance(leaf, _PLAIN) for leaf in tree.leaves(value))

    def state_of(logger: Any) -> dict[str, Any]:
        with suppress(pickle.PicklingError, TypeError, AttributeError, RecursionError):
            return {name: own for name, own in logger.__getstate__().items() if is_plain(own)}
        return {}

    def told(logger: Any) -> dict[str, Any]:
        given = getattr(writer_of(logger), "hparams", {})
        return {name: own for name, own in given.items() if checksum_of(own) is not None}

    return [state_of(own) | {"__class__": type(own).__name__, "__hparams__": told(own)} for own in trainer.loggers]


def _load_loggers(trainer: Facade, states: list[dict[str, Any]]) -> None:
    for logger, state in zip(trainer.loggers, states, strict=False):
        if state.pop("__class__") == type(logger).__name__:  # a hook may have assigned other loggers
            getattr(writer_of(logger), "hparams", {}).update(state.pop("__hparams__"))
            vars(logger).update(state)

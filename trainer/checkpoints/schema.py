"""Checkpoint format 1: every key that instep writes, spelt out, so that no rename in the code can change a file.

`ENTRIES` says where each part of the state registry lies. Beside those, a checkpoint holds:

    epoch, global_step, loops, pytorch-lightning_version    for Lightning; see `lightning_counters.py`
    hyper_parameters, hparams_name, and the data module's   as in Lightning; see `hyperparameters.py`
    <the data module's class name>                          its `state_dict`
    instep.version, instep.types                            see `files.py` and `serialization.py`
    instep.base                                             only with `trainable_only`; see `base_model.py`
    instep.built_empty, instep.configs                      only for such a model, or one with transformers models in it

Format 2 is the same, with its large tensors in other files: see `sharded.py`.

Files of a released version must open in every later release. So a key may be added, if a file without it still
loads. Any other change needs a new `VERSION` and a migration.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from instep.core.progress import Progress, SavePoint
from instep.metrics.aggregator import Route, RunningLogs, Tally

from . import lightning_counters
from .registry import State
from .weights import with_plain_names

KEY = "instep"
VERSION = 1
LARGE = ("state_dict", "optimizer_states")
"""The keys that hold nearly all of a checkpoint's bytes."""
BUILT_EMPTY = "built_empty"
CONFIGS = "configs"
"""For `instep export`: the `config.json` of each transformers model, by its path."""

_RANKS = "ranks"
_SAVE_POINTS = {
    None: "",
    SavePoint.AFTER_BATCH: "after batch",
    SavePoint.AFTER_VALIDATION: "after validation",
    SavePoint.AFTER_EPOCH: "after epoch",
}


def _encode_progress(progress: Progress) -> dict[str, Any]:
    return {
        "epoch": progress.epoch,
        "step": progress.step,
        "batch": progress.batch,
        "batches_in_all": progress.total_batches,
        "window": progress.window_size,
        "last_batch": progress.last_batch,
        "pending": _SAVE_POINTS[progress.save_point],
        "log_step": progress.log_step,
        "validated": progress.validated,
        "val_steps": progress.logged_val_steps,
        "seconds": progress.seconds,
        "loaders_built": dict(progress.loaders_built),
    } | ({"extra_steps": progress.extra_steps} if progress.extra_steps else {})


def _decode_progress(saved: Mapping[str, Any]) -> Progress:
    saved = _encode_progress(Progress()) | dict(saved)  # a file may lack a key that was added after it was written
    return Progress(
        epoch=saved["epoch"],
        step=saved["step"],
        extra_steps=saved.get("extra_steps", 0),
        batch=saved["batch"],
        total_batches=saved["batches_in_all"],
        window_size=saved["window"],
        last_batch=saved["last_batch"],
        save_point={text: point for point, text in _SAVE_POINTS.items()}[saved["pending"]],
        log_step=saved["log_step"],
        validated=saved["validated"],
        logged_val_steps=saved["val_steps"],
        seconds=saved["seconds"],
        loaders_built=dict(saved["loaders_built"]),
    )


def _encode_logs(logs: RunningLogs) -> dict[str, Any]:
    def route(own: Route) -> tuple[Any, ...]:
        return own.prog_bar, own.logger, own.alias, own.loader

    def tally(own: Tally) -> tuple[Any, ...]:
        return own.reduction, route(own.route), own.stamp, own.total, own.weight

    return {
        "steps": {name: tally(own) for name, own in logs.steps.items()},
        "epoch": {name: tally(own) for name, own in logs.epoch.items()},
        "objects": {name: (path, () if own is None else route(own)) for name, (path, own) in logs.objects.items()},
        "stamp": logs.stamp,
        "metrics": logs.metrics,  # {path: {"states": {name: tensor or list}, "updates": count}}
    }


def _decode_logs(saved: Mapping[str, Any]) -> RunningLogs:
    def route(prog_bar: bool, logger: bool, alias: str | None, loader: int | None) -> Route:
        return Route(prog_bar=prog_bar, logger=logger, alias=alias, loader=loader)

    def tally(reduction: str, own: tuple[Any, ...], stamp: int, total: float, weight: float) -> Tally:
        return Tally(reduction=reduction, route=route(*own), stamp=stamp, total=total, weight=weight)

    return RunningLogs(
        steps={name: tally(*own) for name, own in saved["steps"].items()},
        epoch={name: tally(*own) for name, own in saved["epoch"].items()},
        objects={name: (path, route(*own) if own else None) for name, (path, own) in saved["objects"].items()},
        stamp=saved["stamp"],
        metrics=saved["metrics"],
    )


def _as_it_is(value: Any) -> Any:
    return value


class Entry(NamedTuple):
    """Where one part lies in a checkpoint, and how it is turned into plain values and back."""

    path: tuple[str, ...]
    encode: Callable[[Any], Any] = _as_it_is
    decode: Callable[[Any], Any] = _as_it_is


ENTRIES = {
    # Under Lightning's keys.
    "weights": Entry(("state_dict",), with_plain_names),
    "optimizers": Entry(("optimizer_states",)),
    "schedulers": Entry(("lr_schedulers",)),
    "loss_scale": Entry(("MixedPrecision",)),  # as GradScaler's state; only under 16-mixed
    "callbacks": Entry(("callbacks",)),  # by `state_key`
    # Under our own key.
    "run": Entry((KEY, "run")),
    "settings": Entry((KEY, "settings")),  # see `runtime/changed_settings.py`
    "seed": Entry((KEY, "seed")),
    "setup_generators": Entry((KEY, "generators")),  # only from the drop-in; see `rng.host_state`
    "exact_noise": Entry((KEY, "exact_noise")),
    "progress": Entry((KEY, "progress"), _encode_progress, _decode_progress),
    "global_batch": Entry((KEY, "global_batch")),
    "micro_batch_size": Entry((KEY, "micro_batch")),  # what "auto" has found
    "constraint_rules": Entry((KEY, "constraints")),  # the multipliers are among the weights
    "callback_metrics": Entry((KEY, "metrics")),
    "csv_rows": Entry((KEY, "tables")),  # {path of a metrics.csv: rows}
    # `instep.ranks` is a list, with one dict of these for each share.
    "running_logs": Entry((KEY, _RANKS, "logs"), _encode_logs, _decode_logs),
    "stream": Entry((KEY, _RANKS, "stream")),
    "bookmark": Entry((KEY, _RANKS, "bookmark")),  # see `data/bookmark.py`
    "own_buffers": Entry((KEY, _RANKS, "buffers")),  # those that differ from rank 0's
    "hook_seeds": Entry((KEY, _RANKS, "seeds")),  # see `Seeder.state`
}


def pack(state: State, progress: Progress, datamodule: object) -> dict[str, Any]:
    """Lay `state` out as a checkpoint. `progress` gives Lightning's counters. `datamodule` is keyed by its class."""
    checkpoint = lightning_counters.header(progress)
    for name, value in state.items():
        if name == "datamodule":
            checkpoint |= {type(datamodule).__qualname__: value} if value else {}
            continue
        if name == "setup_generators" and value is None:
            continue
        (*parents, key), encode, _ = ENTRIES[name]
        home = checkpoint.setdefault(KEY, {}) if parents else checkpoint
        if _RANKS in parents:
            for share, own in zip(home.setdefault(_RANKS, [{} for _ in value]), value, strict=True):
                share[key] = encode(own)
        else:
            home[key] = encode(value)
    return checkpoint


def unpack(checkpoint: Mapping[str, Any], datamodule: object) -> State:
    """The state in an instep or Lightning `checkpoint`, including the state of `datamodule`."""
    state: State = {"csv_rows": {}}  # with no counts, the files are cut by step
    for name, ((*parents, key), _, decode) in ENTRIES.items():
        home = checkpoint.get(KEY, {}) if parents else checkpoint
        if _RANKS in parents:
            if any(key in share for share in home.get(_RANKS, ())):
                state[name] = [decode(share[key]) for share in home[_RANKS]]
        elif key in home:
            state[name] = decode(home[key])
    if "seed" in state:
        state.setdefault("setup_generators", None)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        state["datamodule"] = checkpoint[type(datamodule).__qualname__]
    return state


def holds(checkpoint: Mapping[str, Any], name: str) -> bool:
    """Whether `checkpoint` has the part `name`, which must be one of those under Lightning's keys."""
    (key,) = ENTRIES[name].path
    return key in checkpoint

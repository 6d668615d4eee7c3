"""`self.all_gather` and `self.gather_objects`: every replica's values, joined in the order of the samples."""

import io
import pickle
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from instep.strategies import tree
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError

from .context import StepContext

_NUMERIC = (Tensor, int, float, np.ndarray)


def gather_objects(context: StepContext | None, world: World, items: Iterable[Any]) -> list[Any]:
    """A collective: every replica's `items` in one list, over `world`. `context` is None outside a run."""
    if isinstance(items, str | bytes | dict) or not isinstance(items, Iterable):
        raise ConfigError(
            f"`gather_objects` joins lists, and got a {type(items).__name__}. To get one value from each replica, "
            "pass `[value]`."
        )
    items = list(items)
    if context is None or (context.statistics is None if context.in_step else world.size == 1):
        return items
    context.gathers += 1
    items = tree.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), items)
    if context.statistics is None or not context.in_step:
        return [item for share in world.gather_shares(items, "`self.gather_objects`") for item in share]
    data = context.statistics.gather(torch.frombuffer(bytearray(cloudpickle.dumps(items)), dtype=torch.uint8))
    stream, gathered = io.BytesIO(data.numpy().tobytes()), []
    while stream.tell() < len(data):
        gathered += pickle.load(stream)
    return gathered


def all_gather(
    context: StepContext | None, world: World, data: Any, device: torch.device, sync_grads: bool, stacks: bool = False
) -> Any:
    """A collective: every replica's rows of `data`, concatenated.

    Args:
        context: The run's context, or None outside a run.
        world: The run's ranks.
        data: Tensors, arrays, numbers and lists of other values, in any containers.
        device: Where numbers and arrays go.
        sync_grads: In a step, whether gradients flow back.
        stacks: As Lightning, add a first dimension for the replicas, unless the strategy has none. Shares of unequal
            length are concatenated into one entry of it, so that flattening still gives all rows.
    """
    replicated = world.has_process_group or (context is not None and context.threaded and context.in_step)

    def as_rows(value: Any) -> Any:
        if not _is_numeric(value):
            return value
        rows = value if isinstance(value, Tensor) else torch.as_tensor(value, device=device)
        rows = rows if stacks else torch.atleast_1d(rows)
        return rows if sync_grads else rows.detach()

    def in_step(value: Any) -> Any:
        assert context is not None
        if not isinstance(value, Tensor):
            return _like(value, gather_objects(context, world, value))
        gather = (lambda own: own) if context.statistics is None else context.statistics.gather
        rows = gather(torch.atleast_1d(value))
        if not (stacks and replicated and value.ndim):
            return rows
        lengths = gather(torch.tensor([len(value)], device="cpu")).tolist()
        even = len(set(lengths)) == 1 and len(lengths) >= world.mesh.data_size
        return rows.unflatten(0, (len(lengths), len(value))) if even else _as_one_row(rows)

    data = tree.map_where(_is_column, as_rows, data)
    alone = context is None or (context.statistics is None if context.in_step else stacks)
    if context is None or (alone and not (stacks and replicated)):
        return data
    context.gathers += 1
    if context.in_step:
        return tree.map_where(_is_column, in_step, data)
    own = tree.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), data)
    return join(world.gather_shares(own, "`self.all_gather`"), data, device, stacks)


def _as_one_row(rows: Tensor) -> Tensor:
    warnings.warn(
        "`all_gather` got shares of unequal length, since instep pads no data. So the first dimension of its result "
        "has one entry with all the rows, and not one for each rank. Flattening it is right; indexing it by rank or "
        "transposing it is not.",
        stacklevel=1,
    )
    return rows[None]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, _NUMERIC) and (not isinstance(value, np.ndarray) or value.dtype.kind in "biufc")


def _is_column(value: Any) -> bool:
    """Whether `value` is joined as a whole: numbers, or a list of values that are neither numbers nor containers."""
    if isinstance(value, _NUMERIC):
        return True
    return type(value) in (list, tuple) and not any(
        isinstance(own, _NUMERIC) or tree.children(own) is not None for own in value
    )


def _like(column: Any, items: list[Any]) -> Any:
    return np.array(items) if isinstance(column, np.ndarray) else type(column)(items)


def join(parts: Sequence[Any], own: Any, device: torch.device, stacks: bool, path: str = "data") -> Any:
    """Join the shares' `parts` as `all_gather` describes.

    `own` is this rank's part, still on its device. `path` names the value in errors.
    """
    if all(isinstance(part, Tensor) for part in parts):
        if stacks and len({part.shape for part in parts}) == 1:
            return torch.stack(list(parts)).to(own.device)
        parts = list(map(torch.atleast_1d, parts))
        filled = [part for part in parts if len(part)] or list(parts)
        if len({part.shape[1:] for part in filled}) > 1:
            raise ConfigError(
                f"`all_gather` got rows of different shapes for `{path}`: {[tuple(part.shape) for part in parts]}. "
                "Pad them to one size, or use `self.gather_objects`."
            )
        rows = torch.cat(filled).to(own.device)
        return _as_one_row(rows) if stacks else rows
    lists = all(isinstance(part, list | tuple | np.ndarray) for part in parts)
    if lists and (len(set(map(len, parts))) > 1 or all(map(_is_column, parts))):  # such as an entry for each batch
        items = tree.to_device([item for part in parts for item in part], device)
        return _like(own, tree.map_tensors(lambda tensor: tensor[None], items) if stacks else items)
    children = [tree.children(part) for part in parts]
    if children[0] is not None and all(part is not None and part.keys() == children[0].keys() for part in children):
        mine = tree.children(own) or {}
        columns = {key: [part[key] for part in children if part] for key in mine}
        joined = {key: join(columns[key], mine[key], device, stacks, f"{path}[{key!r}]") for key in mine}
        return tree.rebuild(own, joined)
    if children[0] is None and all(cloudpickle.dumps(part) == cloudpickle.dumps(parts[0]) for part in parts):
        return own
    raise ConfigError(
        f"`all_gather` cannot join `{path}`, a {type(own).__name__} that differs between the ranks. For any Python "
        "value, use `self.gather_objects([value])`."
    )

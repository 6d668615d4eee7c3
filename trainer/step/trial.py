"""A pass that only shows what a step returns for another number of samples. `Merger` needs that."""

import math
from contextlib import suppress
from typing import Any

from instep.core.rng import generators_kept
from instep.data.share import Share
from instep.data.transfer import Transfer

from .placed_model import PlacedModel
from .snapshot import Snapshot


def try_other_size(
    model: PlacedModel,
    step: str,
    transfer: Transfer,
    share: Share,
    loader_index: int | None,
    size: int,
    snapshot: Snapshot,
) -> Any:
    """The output for the first two or three samples of a share, or None if the step fails. It does not communicate.

    Args:
        model: Its module is called directly, and not through the strategy.
        step: The name of the method.
        transfer: Has put the share's batch on the device.
        share: The share, which has been run in several micro-batches or replicas.
        loader_index: Passed to the step, if there are several loaders.
        size: The number of samples in the first of those parts. The trial takes another number.
        snapshot: Undoes the step's side effects.
    """
    units = math.gcd(*share.rows)
    taken = min(units, 3 if size == 2 * share.rows[0] // units else 2)
    batch = transfer.batch_of(share, loader_index or 0)
    batch, _ = transfer.splitter.take(batch, share.rows, [[0, rows // units * taken] for rows in share.rows], 0)
    precision, output = model.precision, None
    devices = model.strategy.devices
    with (
        suppress(Exception),
        generators_kept(devices),
        model.context.trial(),
        precision.default_dtype(),
        precision.autocast(),
    ):
        output = getattr(model.module, step)(*model.arguments(step, batch, share.index, loader_index))
    snapshot.restore()
    return output

"""`load_from_checkpoint`, where Lightning's cannot do it: for a sharded or partial checkpoint, or an empty model."""

import warnings
from typing import Any

from instep.checkpoints import base_model, schema, sharded
from instep.checkpoints.weights import load_weights
from instep.core import lightning_compat
from instep.folders import locations
from instep.folders.atomic import FilePath
from instep.strategies.base import Strategy
from instep.strategies.distributed.world import World

from . import recording, sources


def is_needed(checkpoint: dict[str, Any], path: FilePath) -> bool:
    """Whether `model_from` must load the `checkpoint` from `path`."""
    ours = checkpoint.get(schema.KEY, {})
    partial = base_model.BASE in ours or sharded.is_sharded(locations.full(path))
    return partial or schema.BUILT_EMPTY in ours or recording.is_building()


def model_from(kind: Any, checkpoint: dict[str, Any], source: str, strict: bool | None, given: dict[str, Any]) -> Any:
    """A `kind` with the weights of the `checkpoint` from `source`, built from the `given` arguments.

    Inside `empty_weights` it stays empty, and a Trainer reads its shards from the checkpoint. `strict` is Lightning's.
    """
    base, world = base_model.left_out(checkpoint), World()
    given = {name: own for name, own in given.items() if name != "weights_only"}
    with recording.loading_quietly(), warnings.catch_warnings():
        if base:
            warnings.filterwarnings("ignore", "Found keys that are")
        model = lightning_compat.built_from(kind, checkpoint, False if base else strict, given)
        sources.InitialWeights(model, checkpoint["state_dict"], world).load(final=True)
        if base:
            base_model.fill_in(checkpoint, model, source)
            load_weights(model, checkpoint["state_dict"], model.strict_loading if strict is None else strict, source)
    if base or not recording.is_building():
        Strategy().materialise(sources.find(model, (), checkpoint.get(schema.KEY, {}).get("seed", 0)))
    base_model.check(model, base, world, source)
    return model

"""A loader as Lightning shows it to a rank: with the length, the sampler and the batches of that rank's part."""

import copy
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from instep.core import lightning_compat
from instep.strategies import tree
from instep.strategies.distributed.mesh import Mesh

from . import samplers
from .order import Order, distributed_sampler


def rank_views(given: Any, mesh: Mesh) -> Any:
    """`given`, with each map-style loader in it replaced by a view for this rank of `mesh`."""
    loaders, mode = lightning_compat.uncombined(given)
    views = tree.map_where(samplers.is_map_style, lambda own: _view(own, mesh), loaders)
    if mode is None:
        return views
    combined = type(given)(views, mode)
    lightning_compat.give_length(combined)
    return combined


def _view(loader: Any, mesh: Mesh) -> Any:
    """This rank's view of `loader`. The two share attributes, so that assigning `collate_fn` affects the run."""
    if distributed_sampler(loader.batch_sampler) or distributed_sampler(loader):
        return loader
    members: dict[str, Any] = {"__module__": type(loader).__module__, "__del__": lambda _: None}
    if type(loader.batch_sampler) is BatchSampler:
        batches = copy.copy(loader.batch_sampler)
        batches.sampler = _distributed(loader, mesh)
        members["sampler"] = property(lambda _: batches.sampler)
    else:
        batches = samplers.dealt(loader, ("view",), mesh)._index_sampler
        length = Order(loader, True, mesh.data_size, 1).length if loader.batch_sampler is not None else None
        members["__len__"] = lambda _: -(-len(loader) // mesh.data_size) if length is None else length
    members["_index_sampler"] = property(lambda _: batches)
    view: Any = object.__new__(type(type(loader).__name__, (type(loader),), members))
    object.__setattr__(view, "__dict__", vars(loader))
    return view


def _distributed(loader: Any, mesh: Mesh) -> Any:
    own, drop_last = loader.sampler, loader.batch_sampler.drop_last
    if type(own) in (RandomSampler, SequentialSampler) and len(own) == len(loader.dataset):
        shuffle = type(own) is RandomSampler
        return DistributedSampler(loader.dataset, mesh.data_size, mesh.data_rank, shuffle, drop_last=drop_last)
    return DistributedSamplerWrapper(own, mesh.data_size, mesh.data_rank, shuffle=False, drop_last=drop_last)

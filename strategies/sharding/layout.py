"""Laying a model out on a mesh: splitting layers, sharding blocks, and reading each empty shard's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from instep.strategies import regions, torch_compat
from instep.strategies.bundle import Bundle
from instep.strategies.distributed.world import World

from . import fsdp_compat, on_host
from .tensor_parallel import TensorParallel
from .wholes import Weight


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a model is to be sharded."""

    mesh: tuple[int, int, int]
    """The mesh's sizes: replicas, shards, and tensor-parallel ranks."""
    device: torch.device
    blocks: Mapping[str, nn.Module]
    tensor_plan: Mapping[str, str]
    checks_plan: bool
    in_half: Mapping[str, nn.Module]
    """The layers that are gathered in bf16."""
    cpu_offload: bool
    sources: Mapping[Tensor, Tensor]
    """For each parameter that is empty, a tensor from which its shard is read."""


def device_mesh(layout: Layout, world: World) -> DeviceMesh:
    """A collective of `world`: the mesh of `layout`. It has the axis "shard", and the others if they are above 1."""
    axes = dict(zip(("replica", "shard", "tensor"), layout.mesh, strict=True))
    axes = {name: size for name, size in axes.items() if size > 1 or name == "shard"}
    with world.heartbeat.waiting:
        mesh = init_device_mesh(layout.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():  # torch's default would come before the watchdog's limits
        torch_compat.set_timeout(group, world.timeout)
    return mesh


def shard(bundle: Bundle, layout: Layout, mesh: DeviceMesh, world: World) -> tuple[list[Weight], TensorParallel | None]:
    """Shard `bundle` by `layout`, over the `mesh` of `world`. Returns its weights, and its TensorParallel if any."""
    model, (replicas, shards, columns) = bundle.model, layout.mesh
    originals = dict(model.named_parameters())
    _move_all_but_weights(model, layout.device)
    split = None
    if columns > 1:
        compiled = bundle.compiled is not None
        split = TensorParallel(model, layout.tensor_plan, mesh["tensor"], layout.checks_plan, compiled)
    scalars = {own for own in model.parameters() if own.ndim == 0}  # FSDP2 cannot shard them
    options: dict[str, Any] = {"mesh": mesh["replica", "shard"] if replicas > 1 else mesh["shard"]}
    if layout.in_half:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    if layout.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=layout.device.type == "cuda")
    # `fully_shard` also moves each block, so the whole model never sits on one device.
    units: list[Any] = [fully_shard(block, ignored_params=scalars, **options) for block in layout.blocks.values()]
    units.append(fully_shard(bundle, reshard_after_forward=False, ignored_params=scalars, **options))
    buffers = on_host.Buffers()
    for unit in units if layout.device.type == "cpu" and "gloo" in world.link and shards > 1 else ():
        unit.set_custom_all_gather(on_host.Gather(buffers))
        unit.set_custom_reduce_scatter(on_host.Reduce(buffers, world))
    weights = [own for own in _weights_of(model) if own.shard.ndim]
    sources = {name: layout.sources[own] for name, own in originals.items() if own in layout.sources}
    _fill(weights, sources, torch.device("cpu") if layout.cpu_offload else layout.device, world)
    fsdp_compat.start(bundle, {own for layer in layout.in_half.values() for own in layer.parameters(recurse=False)})
    fsdp_compat.forget(originals.values())
    return weights, split


def _fill(weights: Sequence[Weight], sources: Mapping[str, Tensor], device: torch.device, world: World) -> None:
    for own in [own for own in weights if own.name in sources]:
        world.heartbeat.count_collective()  # a large model takes long, and this is progress
        values = sources[own.name][regions.region_of(own.shard)]
        values = values.to(device, memory_format=torch.contiguous_format, copy=True)
        own.shard = nn.Parameter(regions.as_shard(values, own.shard), own.shard.requires_grad)
        own.show(own.shard)


def _move_all_but_weights(model: nn.Module, device: torch.device) -> None:
    """Move scalars, buffers and metrics to `device`. Empty weights become plain meta tensors, which record nothing."""
    weights = [own for own in _weights_of(model) if own.shard.ndim]
    for own in weights:
        own.show(None)
    model.to(device)
    for own in weights:
        plain = torch.empty(own.shard.shape, dtype=own.shard.dtype, device="meta")
        own.show(nn.Parameter(plain, own.shard.requires_grad) if own.shard.is_meta else own.shard)


def _weights_of(model: nn.Module) -> list[Weight]:
    found: dict[Tensor, Weight] = {}
    for path, module in model.named_modules():
        for key, own in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(own, Weight(f"{path}.{key}".lstrip("."), own, [])).homes.append((module, key))
    return list(found.values())

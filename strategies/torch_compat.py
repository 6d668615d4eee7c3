"""Every private or version-dependent name of torch that instep touches. Contract tests pin them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import DataLoader

BatchNorm = nn.modules.batchnorm._BatchNorm
tree_leaves = _pytree.tree_leaves


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def no_buffer_broadcast() -> dict[str, Any]:
    """The DDP argument that turns off its broadcast of buffers before each forward."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def scale_all(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def flag_nonfinite(tensors: Sequence[Tensor], flag: Tensor) -> None:
    """Set `flag` to 1 if any tensor holds a NaN or an infinity. All are on its device."""
    if tensors:
        torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), flag, torch.ones_like(flag))


def bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. `view` alone would refuse the odd strides of a dimension of size 1."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def version_of(tensor: Tensor) -> int:
    """Counts the in-place changes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, which also takes plain tensors."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hollow_copy(module: nn.Module) -> nn.Module:
    """A shallow copy whose tables of parameters, buffers and children can be filled anew."""
    copy: nn.Module = module._replicate_for_data_parallel()
    return copy


def forget_workers(loader: DataLoader[Any]) -> None:
    """Make the loader's next pass start fresh workers, even if they are persistent."""
    loader._iterator = None


def storage_of(value: object) -> tuple[torch.UntypedStorage, torch.dtype] | None:
    """The bytes and dtype behind a storage that a tensor hands to pickle."""
    if isinstance(value, torch.storage.TypedStorage):
        return value._untyped_storage, value.dtype
    return None


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def dynamo() -> Any:
    import torch._dynamo

    return torch._dynamo


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile` returns."""
    inner: nn.Module = own_children(module).get("_orig_mod", module)
    return inner


def without_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


@contextmanager
def while_compiling(start: Callable[[], object], end: Callable[[], object]) -> Iterator[None]:
    """Call back around every compilation, including those of backward graphs and of the user's own modules."""
    handler = dynamo().callback_handler
    started = handler.register_start_callback(lambda *_: start())
    ended = handler.register_end_callback(lambda *_: end())
    try:
        yield
    finally:
        if started in handler.start_callbacks:  # torch.compiler.reset() clears them
            handler.remove_start_callback(started)
            handler.remove_end_callback(ended)


def recompile_reasons() -> dict[Any, list[str]]:
    """For each function that dynamo compiled again, the guards that failed: one for each earlier graph, each time."""
    reasons: dict[Any, list[str]] = dynamo().guard_failures
    return reasons

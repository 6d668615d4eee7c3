"""The private or version-dependent names of eager torch that instep touches. Contract tests pin them."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader

BatchNorm = nn.modules.batchnorm._BatchNorm
_GLOBAL_STEP_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
PLAIN_PARAMETERS = (nn.Parameter, FakeTensor)
"""The types of an ordinary parameter. In a plan, parameters are FakeTensors."""


def default_store() -> dist.Store:
    """The store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def set_timeout(group: Any, timeout: timedelta) -> None:
    """Have the collectives of `group` fail after `timeout`."""
    if dist.get_backend(group) != "fake":
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def abort_groups() -> None:
    """End NCCL's collectives without waiting for other ranks. gloo has nothing to abort."""
    if "nccl" in dist.get_backend_config():
        dist.distributed_c10d._abort_process_group()


def no_buffer_broadcast() -> dict[str, Any]:
    """The DDP argument that turns off its broadcast of buffers before each forward."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def scale_all(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply `tensors` by `factor` in place, in one kernel."""
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def flag_nonfinite(tensors: Sequence[Tensor], flag: Tensor) -> None:
    """Set `flag` to 1 if any tensor holds a NaN or an infinity. All are on its device."""
    if tensors:
        torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), flag, _one(flag.device))


def fused_adam_step(optimizer: Any) -> bool:
    """Step a fused Adam or AdamW `optimizer` by calling the kernel, since the Python around it can cost more.

    Returns False, with nothing done, if `optimizer.step` might do anything else.
    """
    if has_step_hooks(optimizer):
        return False
    calls = []
    for group in optimizer.param_groups:
        parameters = [p for p in group["params"] if p.grad is not None]
        states = [optimizer.state.get(p) for p in parameters]
        usual = group["fused"] and not group["amsgrad"] and type(group["betas"][0]) is type(group["lr"]) is float
        if not usual or not all(states) or len({(p.device, p.dtype) for p in parameters}) != 1:
            return False
        calls.append((group, parameters, states))
    for group, parameters, states in calls:
        steps = [state["step"] for state in states]
        moments = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        beta1, beta2 = group["betas"]
        one = _one(steps[0].device)  # on the CPU, a number would be made into a tensor for each
        torch._foreach_add_(steps, [one] * len(steps) if one.is_cpu else 1)
        with torch.set_grad_enabled(False):
            kernel(parameters, [p.grad for p in parameters], *moments, [], steps, beta1=beta1, beta2=beta2, **options)
    mark_stepped(optimizer)
    return True


def mark_stepped(optimizer: Any) -> None:
    """Keep the schedulers of `optimizer` from warning that it has not stepped yet."""
    optimizer._opt_called = True


_TORCHS_BACKWARD = Tensor.backward


def backward(loss: Tensor) -> None:
    """`loss.backward()`, without the Python that prepares other arguments."""
    is_plain = type(loss) is Tensor and Tensor.backward is _TORCHS_BACKWARD and not loss.is_complex()
    if not is_plain or torch.overrides.has_torch_function((loss,)):
        return loss.backward()  # type: ignore[no-any-return]
    run = torch.autograd.graph._engine_run_backward
    run((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def flatten(tensors: list[Tensor]) -> Tensor:
    """The values of `tensors` as one vector. It may be a view, if there is just one."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def copy_from_flat(tensors: list[Tensor], flat: Tensor) -> None:
    """The reverse of `flatten`: fill `tensors` from `flat`."""
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def bytes_of(tensor: Tensor) -> Tensor:
    """The memory of a contiguous `tensor` as uint8. `view` alone would refuse odd strides on a dimension of size 1."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def plain(tensor: Tensor) -> Tensor:
    """`tensor` without its graph, and without a subclass that gives slicing a meaning of its own, as MONAI's does."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def version_of(tensor: Tensor) -> int:
    """Counts the in-place changes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def assert_all(condition: Tensor, message: str) -> None:
    """Fail with `message` unless all of `condition` is true. Like torch's own checks, it does not wait for a GPU."""
    torch._assert_async(condition.all(), message)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, which also takes plain tensors."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's own table of submodules."""
    return module._modules


def hollow_copy(module: nn.Module) -> nn.Module:
    """A shallow copy whose tables of parameters, buffers and children can be filled anew."""
    copy = object.__new__(type(module))  # its own `__new__` may need arguments
    vars(copy).update(vars(module), _parameters={}, _buffers={}, _modules={}, _is_replica=True)
    return copy


def workers_of(iterator: object) -> list[Any]:
    """The worker processes of `iterator`, if it is a DataLoader's iterator that has any."""
    return iterator._workers if isinstance(iterator, torch.utils.data.dataloader._MultiProcessingDataLoaderIter) else []


def forget_workers(loader: DataLoader[Any]) -> None:
    """Make the loader's next pass start fresh workers, even if they are persistent."""
    loader._iterator = None


def storage_of(value: object) -> tuple[torch.UntypedStorage, torch.dtype] | None:
    """The bytes and dtype behind a storage that a tensor hands to pickle."""
    if isinstance(value, torch.storage.TypedStorage):
        return value._untyped_storage, value.dtype
    return None


def is_in_use(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor refers to `storage`."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    """The reverse of `storage_of`."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows `tensor` as a view of another."""
    return tensor._base is not None


def update_loss_scale(state: dict[str, Any], overflow: Tensor) -> None:
    """Run GradScaler's update on the device, on the tensors in `state`. `overflow` is above 0 after an overflow."""
    rule = state["growth_factor"], state["backoff_factor"], state["growth_interval"]
    torch._amp_update_scale_(state["scale"], state["_growth_tracker"], overflow, *rule)


@cache
def has_fused_optimizers(device_type: str) -> bool:
    """Whether Adam, AdamW and SGD have fused kernels on `device_type` that we can count on."""
    if device_type == torch._C._get_privateuse1_backend_name():
        return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key("aten::_fused_adamw_", "PrivateUse1"))
    return device_type in ("cpu", "cuda")


def has_step_hooks(optimizer: Any) -> bool:
    """Whether `optimizer.step` runs any code of the user's."""
    own_step = vars(optimizer).get("step")
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks, *_GLOBAL_STEP_HOOKS)
    return any(hooks) or not (own_step is None or hasattr(own_step, "_wrapped_by_lr_sched"))


def step_unless(optimizer: Any, overflow: Tensor) -> None:
    """Step a fused `optimizer`, whose kernel skips the update if `overflow` is 1. GradScaler does the same."""
    optimizer.grad_scale, optimizer.found_inf = None, overflow
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""Where a tensor keeps the hooks of `register_hook` and of `register_post_accumulate_grad_hook`."""


def is_our_hook(hook: Any) -> bool:
    """Whether instep itself registered `hook`, or had FSDP do so."""
    home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return home.startswith(("instep.strategies", "instep.step", "torch.distributed.fsdp"))


def users_hooks(tensor: Tensor) -> dict[str, Any]:
    """The user's hooks on `tensor`, by table name. A table with none of instep's hooks is returned uncopied."""
    tables = {}
    for name in HOOK_TABLES:
        table = getattr(tensor, name) or {}
        if own := OrderedDict((key, hook) for key, hook in table.items() if not is_our_hook(hook)):
            tables[name] = table if len(own) == len(table) else own
    return tables


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The tables in which `module` keeps its hooks, and their options."""
    return [table for name, table in vars(module).items() if "_hooks" in name and type(table) is OrderedDict]


def give_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, also to or from `meta`. It stays the same object, with its attributes and hooks."""
    with torch._C.DisableTorchFunction():
        if tensor.is_meta == values.is_meta:
            tensor.data = values
            return
        hooks = {name: getattr(tensor, name) for name in HOOK_TABLES}
        if tensor.is_meta and hasattr(type(tensor), "is_empty"):
            tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        torch._C._swap_tensor_impl(tensor, values.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf))
        for name, table in hooks.items():
            if table:
                setattr(tensor, name, table)


def follow_weights(layer: Any, *_: Any) -> None:
    """Refresh the lists in which a recurrent `layer` caches its weights, from the parameters that it holds now."""
    layer._flat_weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
    layer._flat_weight_refs = [None if own is None else weakref.ref(own) for own in layer._flat_weights]


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether any hook runs before or after the forward of `module` itself."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def as_subclass(kind: Any, data: Tensor, requires_grad: bool) -> Tensor:
    """`data` as a leaf of the class `kind`, whose constructor is not called, with `requires_grad` set."""
    made: Tensor = Tensor._make_subclass(kind, data, requires_grad)
    return made


def give_parametrized_class(module: nn.Module, names: Iterable[str]) -> None:
    """Make the tensors `names` of `module` come from the `parametrizations` that it already holds."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)

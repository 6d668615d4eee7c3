"""The private names of torch with which a step runs on fake tensors."""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses import fake_tensor
from torch.distributed.tensor import debug
from torch.utils import _python_dispatch

FakeTensor: Any = fake_tensor.FakeTensor
without_modes = _python_dispatch._disable_current_modes
MODE = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
"""The process's one fake mode. A cache may keep a fake tensor from one plan to the next."""


def is_fake(value: object) -> bool:
    """Whether `value` is one of our fake tensors. DTensor makes others, to work out shapes."""
    return type(value) is FakeTensor and value.fake_mode is MODE  # type: ignore[attr-defined]


def wraps_tensors(kind: Any) -> bool:
    """Whether the tensor class `kind` runs its operators on other tensors, as DTensor does."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def new_fake(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fake tensor of this `shape`, `stride` and `dtype`, on `device`."""
    return FakeTensor(MODE, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), device)  # type: ignore[no-any-return]


def view(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of the view `operator` for `args` and `kwargs`, by a shorter way than the fake mode's."""
    device = args[0].fake_device
    with fake_tensor.in_kernel_invocation_manager(MODE):
        result = operator(*args, **kwargs)
    if isinstance(result, Tensor):
        return result if is_fake(result) else FakeTensor(MODE, result, device)
    return [FakeTensor(MODE, own, device) for own in result]


def name_of(operator: Any) -> str:
    """The bare name of `operator`, such as "add_"."""
    return str(operator._opname)


@cache
def kind_of(operator: Any) -> str:
    """What `operator` does with memory: "view", "in place", "new", or "other"."""
    schema = operator._schema
    if operator.is_view or name_of(operator) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
        return "view"
    if not schema.is_mutable:
        return "new"
    first = schema.arguments[0].alias_info
    keeps_layout = torch.Tag.inplace_view not in operator.tags and name_of(operator).endswith("_")
    returns_it = all(own.alias_info for own in schema.returns) and len(schema.returns) < 2
    return "in place" if first and first.is_write and keeps_layout and returns_it else "other"


def returned_in_place(operator: Any, args: Sequence[Any]) -> Any:
    """What the in-place `operator` returns for `args`."""
    return args[0] if operator._schema.returns else None


def returned_by_collective(operator: Any, args: Sequence[Any]) -> Any:
    """What the collective `operator`, which works in place on `args`, returns."""
    parts = [c10d.FakeWork().boxed() if "Work" in str(own.type) else args[0] for own in operator._schema.returns]
    return tuple(parts) if len(parts) > 1 else next(iter(parts), None)


def group_size(args: Sequence[Any]) -> int:
    """The size of the process group among a collective's `args`."""
    for own in args:
        if isinstance(own, torch.ScriptObject) and "ProcessGroup" in own._type().qualified_name():
            return int(dist.ProcessGroup.unbox(own).size())
    last: Any = args[-1]
    return int((last if hasattr(last, "size") else c10d._resolve_process_group(last)).size())


def accumulates_gradient() -> bool:
    """Whether autograd is now giving a parameter its gradient."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """In this context, the attribute `name` of the class or module `owner` is `value`."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextmanager
def patched(read: Callable[[Tensor], Tensor], on_resize: Callable[[torch.UntypedStorage], None]) -> Iterator[None]:
    """Patch the calls that bypass dispatch: value reads go to `read`, and FSDP's storage resizes to `on_resize`."""
    resize = torch.UntypedStorage.resize_

    def resized(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        on_resize(storage)
        return result

    def set_data(tensor: Any, data: Tensor) -> None:
        data = data if is_fake(data) else data.to(tensor.device)
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]
        tensor.fake_device = data.device

    def swap(one: Tensor, other: Tensor) -> None:  # as `Module.to` does. Torch's fails for a tensor with a weakref.
        one.data = other.data

    methods = {
        "numpy": lambda tensor, **_: read(tensor).numpy(),
        "tolist": lambda tensor: read(tensor).tolist(),
        "__format__": lambda tensor, spec: format(read(tensor), spec),
        "data": property(Tensor.data.__get__, set_data),  # type: ignore[attr-defined]
    }
    sharding = importlib.import_module("torch.distributed.fsdp._fully_shard._fully_shard")
    with ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(replaced(FakeTensor, name, method))
        stack.enter_context(replaced(torch.UntypedStorage, "resize_", resized))
        stack.enter_context(replaced(torch.utils, "swap_tensors", swap))
        stack.enter_context(
            replaced(logging.getLogger(fake_tensor.__name__), "disabled", True)
        )  # errors are raised too
        stack.enter_context(replaced(sharding, "_get_device_from_mesh", lambda _: torch.device("cpu", 0)))
        if hasattr(checks := sys.modules.get("transformers.utils.import_utils"), "is_fake_tensor"):
            stack.enter_context(replaced(checks, "is_fake_tensor", lambda _: False))  # it would build masks it can skip
        yield


@contextmanager
def saving_replaced(open_file: Callable[[Any], Any]) -> Iterator[None]:
    """In this context, `torch.save` only enters the context that `open_file` gives for its target."""
    saving = torch.serialization
    with replaced(saving, "_open_zipfile_writer", open_file), replaced(saving, "_save", lambda *_: None):
        yield


@contextmanager
def fake_process_group(ranks: int, rank: int = 0) -> Iterator[None]:
    """In this context, this process is `rank` of so many `ranks`, and collectives do nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # it registers the backend
    hook = sys.excepthook
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook  # torch has put one there that names the rank
        debug._clear_sharding_prop_cache()  # it holds this group's meshes

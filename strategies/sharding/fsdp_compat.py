"""The private names of FSDP2 and of DTensor's collectives that instep touches."""

from collections.abc import Callable, Container, Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

contract = import_module("torch.distributed._composable.contract")  # its package has a function of that name


def _group(module: Any) -> Any:
    return module._get_fsdp_state()._fsdp_param_group


def start(root: Any, in_half: Container[Tensor]) -> None:
    """Do what FSDP does in the first forward of `root`. Only the shards `in_half` take its policy's dtype."""
    state = root._get_fsdp_state()
    state._lazy_init()
    for group in filter(None, (own._fsdp_param_group for own in state._state_ctx.all_states)):
        for parameter in group.fsdp_params:
            parameter.param_dtype = parameter.param_dtype if parameter.sharded_param in in_half else None


def forget(parameters: Iterable[Tensor]) -> None:
    """Remove FSDP's ids from `parameters`. Another process counts anew, and would give two parameters the same id."""
    for parameter in parameters:
        vars(parameter).pop("_fsdp_orig_uid", None)


def release(blocks: Iterable[nn.Module]) -> None:
    """Have FSDP forget that it has sharded `blocks`. It would refuse them in the next run of this process."""
    for block in blocks:
        _composable_state._module_state_mapping.pop(block, None)
        for key in (contract.STATE_KEY, contract.REGISTRY_KEY):
            vars(block).pop(key, None)


def reduce_alike(module: nn.Module, is_root: bool) -> None:
    """Make every rank reduce the same gradients of `module`, in one dtype. FSDP reduces only those that exist.

    A block reduces in each backward that reaches it. With `is_root`, the module reduces in `reduce_root`.
    """
    if (group := _group(module)) is None:
        return
    theirs: Callable[[], None] = group.post_backward

    def post_backward(*_: Any) -> None:
        if group.reduce_grads if is_root else group._training_state == TrainingState.PRE_BACKWARD:
            for own in group.fsdp_params:
                whole = own.unsharded_param
                if not own.sharded_param.requires_grad:
                    whole.grad = own.unsharded_accumulated_grad = None
                elif whole.grad is None and own.unsharded_accumulated_grad is None:
                    whole.grad = torch.zeros_like(whole)
                if own.reduce_dtype is not None:
                    own.accumulate_unsharded_grad_if_needed()
                    own.to_accumulated_grad_if_needed()
        theirs()

    group.post_backward = torch.compiler.disable(post_backward)


def reduce_root(root: Any) -> None:
    """A collective: reduce the gradients that `root` has held back, and free its whole parameters."""
    hold(root, False)
    root._get_fsdp_state()._root_post_backward_final_callback()
    hold(root, True)


def hold(root: Any, holding: bool) -> None:
    """While `holding`, the parameters of `root` that are in no block stay whole, and their gradients add up."""
    root.set_requires_gradient_sync(not holding, recurse=False)
    root.set_reshard_after_backward(not holding, recurse=False)


def gather_root(root: Any) -> None:
    """A collective: gather the parameters of `root` that are in no block. Its `unshard` would undo `start`."""
    if (group := _group(root)) is not None:
        group.unshard()
        group.wait_for_unshard()


def free_root(root: Any) -> None:
    """Free the whole parameters of `root` that are in no block, even in the middle of its forward."""
    if (group := _group(root)) is not None:
        group._to_sharded()


def replace_resharding_hooks(model: nn.Module, hook: Callable[..., None]) -> None:
    """Have `hook` called where FSDP would free the whole parameters of `model`, before it saves or loads them."""
    for module in model.modules():
        for table in (module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
            ours = {key: hook for key, own in table.items() if getattr(own, "__name__", None) == "to_sharded_hook"}
            table.update(ours)


def waited(module: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook that gives a plain tensor in place of the `output` of a collective that is still under way."""
    return output.clone() if isinstance(output, AsyncCollectiveTensor) else output

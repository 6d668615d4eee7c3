"""The private torch APIs that instep uses to intercept calls, and to follow `torch.compile` as it traces them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.torch import get_overridable_functions
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])

MODULE_CALL = nn.Module._call_impl.__code__
"""The code that runs for every module call. In its frame, `self` is the module."""
REJECTION_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)
"""What `torch.distributions` draws Gamma, Beta and Dirichlet with."""
TRACED_CHECKPOINT = tag_activation_checkpoint
"""What `torch.compile` calls for `torch.utils.checkpoint.checkpoint`."""

without_torch_function = torch._C.DisableTorchFunction
without_subclasses = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def wrapper_tensor(kind: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A tensor of the class `kind` that has this `shape` and `dtype`, seems to be on the host, and has no memory."""
    return Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=torch.device("cpu"))


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among `args` and `kwargs` that `operator` changes."""
    given = dict(zip((own.name for own in operator._schema.arguments), args, strict=False)) | dict(kwargs)
    values = [given.get(own.name) for own in operator._schema.arguments if own.alias_info and own.alias_info.is_write]
    return [own for value in values for own in (value if isinstance(value, list) else [value]) if own is not None]


def safe_softmax(scores: Tensor) -> Tensor:
    """Softmax over the last axis of `scores`, with zeros for a fully masked row, as in torch's own attention."""
    return torch.ops.aten._safe_softmax(scores, -1)  # type: ignore[no-any-return]


def check_key_padding_mask(*arguments: Any) -> None:
    """`multi_head_attention_forward`'s check of these `arguments`, which `torch.compile` cannot trace."""
    if not torch.compiler.is_compiling():
        nn.functional._check_key_padding_mask(*arguments)  # type: ignore[attr-defined]


def in_backward() -> bool:
    """Whether the caller is running inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_vmap() -> bool:
    """Whether the caller is running inside `torch.vmap`."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(own.key() == torch._C._functorch.TransformType.Vmap for own in stack)


def versions_kept(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A context whose writes to `tensors` autograd does not notice. The caller must undo them."""
    usual = tuple(own for own in tensors if not (nn.parameter.is_lazy(own) or own.is_inference()))
    return torch.autograd._unsafe_preserve_version_counter(usual)  # type: ignore[attr-defined]


def _never(*_: Any) -> bool:
    return False


def with_other_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of torch's `function` that sees these `names`, and does not hand itself to a `TorchFunctionMode`."""
    names |= {"has_torch_function": _never, "has_torch_function_unary": _never}
    scope = {name: own for name, own in function.__globals__.items() if name != "__name__"} | names
    code = function.__code__.replace(co_filename=f"<{function.__name__}>")  # `torch.compile` would not look inside
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def only_inlined(function: F) -> F:
    """Let `torch.compile` inline `function` into a graph, but never start a graph in it or in what it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def show_to_modes(functions: Iterable[Any]) -> None:
    """Have `torch.compile` hand `functions` to a `TorchFunctionMode`, as eager code does. It leaves some out."""
    get_overridable_functions().update(functions)


def in_traced_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run under the mode whose `__torch_function__` is being traced.

    A plain `with mode:` is refused inside an activation checkpoint.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        _set_traced_mode(True)
        result = function(*args, **kwargs)
        _set_traced_mode(False)
        return result

    return call


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _set_traced_mode(entering: bool) -> bool:
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    modes = frame.symbolic_torch_function_state
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.parent
    if entering:
        modes.push_torch_function_mode(frame.symbolic_locals["self"])
    else:
        modes.pop_torch_function_mode()
    return entering


def traced_frames() -> tuple[object, list[tuple[str, str, int, str]], list[str]]:
    """While `torch.compile` traces: its graph, its frames from the innermost, and the paths of the modules in them.

    A frame is its module's name, its file, its line and its function.
    """
    graph: Any = InstructionTranslator.current_tx().output
    frames, frame = [], graph.current_tx
    while frame is not None:
        code = frame.f_code
        frames.append((frame.f_globals.get("__name__", ""), code.co_filename, frame.lineno, code.co_name))
        frame = frame.parent
    return graph, frames, [path for path, _ in graph.current_tx.nn_module_stack.values()]

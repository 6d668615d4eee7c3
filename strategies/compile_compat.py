"""The private names of `torch.compile` that instep uses to configure and watch it. Contract tests pin them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._config_module import ConfigModule

from .torch_compat import own_children


def dynamo() -> Any:
    """`torch._dynamo`, imported on first use."""
    import torch._dynamo

    return torch._dynamo


def uncompiled(model: Any) -> Any:
    """The module inside `model`, if that is the wrapper that `torch.compile` returns. Otherwise `model` itself."""
    return own_children(model).get("_orig_mod", model) if isinstance(model, nn.Module) else model


def without_compile_prefix(name: str) -> str:
    """The `name` that a submodule or parameter would have if nothing were compiled."""
    return name.replace("_orig_mod.", "")


def compile_options(compiled: Any) -> dict[str, Any]:
    """The arguments of the `torch.compile` that returned the module `compiled`."""
    context = compiled.dynamo_ctx
    backend = dynamo().eval_frame.innermost_backend(context.callback)
    options = {"fullgraph": bool(context.fullgraph), "dynamic": context._dynamic}
    if hasattr(backend, "compiler_fn"):
        known = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        return options | {"backend": backend.compiler_name if known else backend.compiler_fn, **backend.kwargs}
    return options | ({"options": dict(backend.config)} if getattr(backend, "config", None) else {})


def changed_configs() -> dict[str, dict[str, Any]]:
    """The settings of dynamo, inductor and their kin that differ from the defaults, by their module's name."""
    modules = {name: own for name, own in list(sys.modules.items()) if issubclass(type(own), ConfigModule)}
    return {name: own._get_dict(skip_default=True) for name, own in modules.items()}


def graphs_by_default() -> bool:
    """Whether inductor is set to capture CUDA graphs in every mode."""
    config = sys.modules.get("torch._inductor.config")
    return config is not None and bool(config.triton.cudagraphs)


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


def compilations() -> int:
    """A counter that grows whenever dynamo compiles anything."""
    return sum(dynamo().convert_frame.FRAME_COMPILE_COUNTER.values())


def recompile_reasons() -> dict[Any, list[str]]:
    """For each function that dynamo compiled again, the guards that failed: one for each earlier graph, each time."""
    reasons: dict[Any, list[str]] = dynamo().guard_failures
    return reasons


def restarts_compilation(error: BaseException) -> bool:
    """Whether `error` is dynamo's way to trace a frame again, or to pass it over."""
    return isinstance(error, dynamo().exc.RestartAnalysis | dynamo().exc.SkipFrame)


@contextmanager
def around_bucket_split(wrapper: Callable[[Any, Callable[[], Any], Callable[[], Any]], Any]) -> Iterator[None]:
    """Have dynamo call `wrapper` for each graph under DDP, with the ways to compile it in pieces and whole."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    theirs = DDPOptimizer.compile_fn

    def compile_fn(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        def whole() -> Any:
            context: Any = torch._guards.TracingContext.get()
            context.ddp_optimizer_ctx, context.fakify_first_call = None, False
            return self.backend_compile_fn(graph, inputs, **options)

        return wrapper(graph, lambda: theirs(self, graph, inputs, **options), whole)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        DDPOptimizer.compile_fn = theirs  # type: ignore[method-assign]

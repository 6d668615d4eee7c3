"""One process per device, under one DistributedDataParallel."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import gradients, torch_compat
from .base import Strategy
from .bundle import Arguments, Bundle
from .distributed.world import World
from .errors import ConfigError, suggest
from .submodules import Names

_ONE_BUCKET_BYTES = 1 << 20


class DDP(Strategy):
    """One process for each device, under one DistributedDataParallel. Unused parameters need no option.

    Args:
        backend: Of the process group. By default gloo on the CPU, and NCCL on CUDA.
        bucket_cap_mb: The size of the buckets in which gradients are averaged, as in torch.
        compile: True, or options of `torch.compile`, to compile each step.
        activation_checkpointing: As for `Strategy`.
    """

    name = "ddp"
    multiprocess = True
    _buckets: "_Buckets | None" = None

    def __init__(
        self,
        *,
        backend: str | None = None,
        bucket_cap_mb: int | None = None,
        compile: bool | Mapping[str, Any] | None = None,
        activation_checkpointing: Names | None = None,
    ) -> None:
        super().__init__(compile=compile, activation_checkpointing=activation_checkpointing)
        if backend is not None and not dist.is_backend_available(backend):
            available = [name for name in ("gloo", "nccl", "xccl") if dist.is_backend_available(name)]
            raise ConfigError(f"This build of torch has no backend {backend!r}.{suggest(backend, available)}")
        self.backend, self.bucket_cap_mb = backend, bucket_cap_mb

    def wrap(self, bundle: Bundle, training: bool) -> nn.Module:
        self._buckets = None
        if not training or not any(p.requires_grad for p in bundle.parameters()):
            return bundle
        with self.world.heartbeat.waiting:
            ddp = DistributedDataParallel(
                bundle,
                init_sync=False,  # the loop has compared the replicas and made them equal
                bucket_cap_mb=self.bucket_cap_mb,
                gradient_as_bucket_view=True,
                **torch_compat.no_buffer_broadcast(),
            )
        if not gradients.sparse_parameters(bundle):  # NCCL has no sparse all-reduce
            self._buckets = _Buckets(ddp, self.world)
        return ddp

    def run_forward(self, wrapped: nn.Module, step: str, calls: Sequence[Arguments]) -> list[Any]:
        buckets, kind = self._buckets, type(self)
        is_stock = kind.no_sync is DDP.no_sync and kind.synchronize is DDP.synchronize
        if (
            buckets
            and buckets.direct
            and is_stock
            and wrapped is buckets.ddp
            and not torch_compat.has_forward_hooks(wrapped)
        ):
            return buckets.bundle.forward(step, calls)
        return super().run_forward(wrapped, step, calls)

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else nullcontext()

    def synchronize(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        if self._buckets is None or not self._buckets.still_valid():
            return super().synchronize(wrapped, backward, control)
        return self._buckets.average(backward, control)

    def synchronize_with_statistics(self, wrapped: nn.Module, backward: Callable[[], None], control: Tensor) -> Tensor:
        if type(self).synchronize is not DDP.synchronize:  # a subclass's own may wait for other ranks in the backward
            return super().synchronize_with_statistics(wrapped, backward, control)
        return self.synchronize(wrapped, backward, control)

    def explain(self, error: BaseException) -> str | None:
        if isinstance(error, RuntimeError) and "Expected to mark a variable ready only once" in str(error):
            return (
                "A backward reached a parameter twice, which the run's first one did not. Checkpointing a shared layer "
                "with use_reentrant=True does that, and DDP cannot follow it. Pass use_reentrant=False."
            )
        return None


class _Buckets:
    """Drives DDP's reducer: buckets are averaged during the backward, and the last one carries the control values.

    Nothing waits for another rank until the backward is over, since the backward may run collectives of its own.
    """

    def __init__(self, ddp: DistributedDataParallel, world: World) -> None:
        self.ddp, self.bundle, self.world = ddp, cast(Bundle, ddp.module), world
        self.all = list(ddp.parameters())
        self.trainable = [p.requires_grad for p in self.all]
        self.parameters = [p for p in self.all if p.requires_grad]
        self.reached: list[int] = []
        self.overlaps: bool | None = True
        """Whether buckets are averaged during the backward. None until a backward has shown that they can be."""
        self.pending: list[dist.Work] = []
        self.held: list[Tensor] = []
        """The buckets whose all-reduce is put off until the backward ends."""
        self.used: list[bool] = []
        reach = self.reached.append
        hooks = [p.register_post_accumulate_grad_hook(lambda p: reach(id(p))) for p in self.parameters]
        removers = [weakref.finalize(self, hook.remove) for hook in hooks]
        ddp.register_comm_hook(weakref.proxy(self), _Buckets._reduce)  # a cycle through C++ would never be freed
        self.direct = False
        """Whether to bypass the reducer. With one bucket and nothing to overlap, it would only cost time."""
        self._fix_layout()
        self.overlaps = None
        (first, *others), small = self.parameters, sum(p.nbytes for p in self.parameters) <= _ONE_BUCKET_BYTES
        self.direct = small and not world.reduces_in_background(first) and all(p.dtype == first.dtype for p in others)
        for remove in removers if self.direct else ():
            remove()

    def _fix_layout(self) -> None:
        """Fix the buckets for the whole run.

        DDP lays them out again after its first backward, in the order that it saw. The layout decides the
        order of additions, so a resumed run would otherwise round differently in its first step.
        """

        def in_reverse() -> None:
            for parameter in reversed(self.parameters):
                _touch([parameter])

        self.average(in_reverse, torch.zeros(0, device=self.parameters[0].device))
        with self.ddp.no_sync(), self.world.heartbeat.waiting:
            self.ddp("", ())

    def still_valid(self) -> bool:
        """False once parameters have been frozen or thawed, which the reducer cannot follow."""
        return [p.requires_grad for p in self.all] == self.trainable

    def average(self, backward: Callable[[], None], control: Tensor) -> Tensor:
        """`DDP.synchronize`: run `backward`, and return `control`, averaged along with the last bucket."""
        if self.direct:
            backward()
            return gradients.average_dense(self.world, self.parameters, control)
        self.used, self.held = [], []
        self.reached.clear()
        if self.overlaps:
            self.ddp("", ())  # outside `no_sync`, this arms the reducer
            backward()
        else:
            backward()
            if self.overlaps is None and self.reached:
                # Reentrant checkpointing reaches a shared layer several times, and the reducer takes only one.
                self.overlaps = len(set(self.reached)) == len(self.reached)
            self.reached.clear()
            self.ddp("", ())
        if not self.used:  # the reducer still waits for parameters that the backward did not reach
            reached = set(self.reached)
            _touch([p for p in self.parameters if id(p) not in reached])
        control = self._finish(gradients.with_usage(control, self.used))
        return gradients.drop_unused(self.world, self.parameters, self.used, control)

    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        values = bucket.buffer()
        if bucket.is_last():
            self.used = [p.grad is not None for p in self.parameters]
        if bucket.is_last() or not self.world.reduces_in_background(values):
            self.held.append(values)
        elif work := self.world.all_reduce(values.div_(self.world.size), wait=False):
            self.pending.append(work)
        # Gradients are views of the buckets, so the reducer never reads the result.
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(values)
        return done

    def _finish(self, control: Tensor) -> Tensor:
        """Average the held buckets, the last of them along with `control`, and wait for the others."""
        *whole, last = self.held
        control, joined = control.to(last.device), last.dtype in gradients.EXACT_DTYPES
        if joined:
            control = torch.cat([last, control.to(last.dtype)])
        for tensor in (*whole, control) if joined else (*whole, last, control):
            self.world.all_reduce(tensor.div_(self.world.size))
        if joined:
            last.copy_(control[: len(last)])
            control = control[len(last) :].clone()  # a view would keep a copy of the whole bucket alive
        with self.world.heartbeat.waiting:
            while self.pending:
                self.pending.pop().wait()
        return control


class _Touch(torch.autograd.Function):
    """Reaches parameters in a backward without giving them a gradient, so that DDP's reducer stops waiting."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


def _touch(parameters: list[nn.Parameter]) -> None:
    """A backward that reaches the parameters and gives them no gradient."""
    with torch.enable_grad():
        _Touch.apply(*parameters).backward()  # type: ignore[no-untyped-call]

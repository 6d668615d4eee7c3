"""Runs each operator on fake devices, which hold no data.

They are named `cpu:0`, `cpu:1` and so on, since every build of torch has the CPU's kernels. Plain `cpu` is the host,
where tensors stay real: a real tensor never has an index.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.strategies import tracing_compat, tree

from . import fake_compat, values
from .fake_compat import is_fake
from .ledger import ACTIVATIONS, COMMUNICATION, GRADIENTS, OPTIMIZER, WEIGHTS, Ledger, block_of
from .sizes import bytes_in

_HOST = torch.device("cpu")
_ATEN = torch.ops.aten
_DEVICE_OF = torch.ops.prim.device.default
_PURPOSES = {
    "torch.optim.": OPTIMIZER,
    "torch.distributed.": COMMUNICATION,
    "torch.nn.parallel.": COMMUNICATION,
    "instep.strategies.ddp": COMMUNICATION,
    "instep.strategies.gradients": COMMUNICATION,
    "instep.strategies.replicate": COMMUNICATION,
    "instep.strategies.sharding.": COMMUNICATION,
}
"""What an allocation counts as, by the module whose code makes it."""
_PASSED_OVER = ("instep.plan.", "torch._", "torch.utils._", "torch.distributed.tensor.", "torch.distributed._func")
_SENT_SHARES = {
    "allreduce_": (0, lambda ranks: 2 * (ranks - 1) / ranks),
    "all_reduce": (0, lambda ranks: 2 * (ranks - 1) / ranks),
    "all_reduce_": (0, lambda ranks: 2 * (ranks - 1) / ranks),
    "allgather_": (1, lambda ranks: ranks - 1),
    "_allgather_base_": (1, lambda ranks: ranks - 1),
    "all_gather_into_tensor": (0, lambda ranks: ranks - 1),
    "reduce_scatter_": (0, lambda ranks: ranks - 1),
    "_reduce_scatter_base_": (0, lambda ranks: ranks - 1),
    "reduce_scatter_tensor": (0, lambda ranks: (ranks - 1) / ranks),
    "alltoall_": (1, lambda ranks: (ranks - 1) / ranks),
    "alltoall_base_": (1, lambda ranks: (ranks - 1) / ranks),
    "all_to_all_single": (0, lambda ranks: (ranks - 1) / ranks),
    "broadcast_": (0, lambda ranks: (ranks - 1) / ranks),
}
"""For each collective: an argument's position, and how many times its bytes a rank sends in a ring of `ranks`."""


def _tensors_in(*parts: Any) -> list[Tensor]:
    found = []
    for own in parts:
        if isinstance(own, Tensor):
            found.append(own)
        elif isinstance(own, list | tuple) and own and not isinstance(own[0], int):
            found += _tensors_in(*own)
    return found


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.fake_device if is_fake(value) else None  # type: ignore[attr-defined]
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


def _without_dropout(attend: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `attend` with its fifth argument, `dropout_p`, set to 0."""
    return attend(
        *args[:4], *[0.0] * (len(args) > 4), *args[5:], **{k: v for k, v in kwargs.items() if k != "dropout_p"}
    )


class FakeDevices(tracing_compat.TorchDispatchMode):
    """In its `running` context, tensors that go to a numbered CPU are fake, and `ledger` counts them.

    With `for_gpus`, attention is fused even with dropout, as it is on a GPU.
    """

    def __init__(self, for_gpus: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._for_gpus = for_gpus
        self.ledger, self.reads = Ledger(), values.Reads()
        self.in_steps = False
        """Whether the steps have begun. Until then, what is put on a device counts as weights."""
        self.has_plain_attention = False
        """Whether attention was computed without a fused kernel."""
        self._layouts: dict[Any, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of a trial, for the thread that enters it. oneDNN is off, since it hides an LSTM's workspace."""
        attend = torch.nn.functional.scaled_dot_product_attention
        fused = partial(_without_dropout, attend) if self._for_gpus else attend
        with (
            fake_compat.replaced(torch.nn.functional, attend.__name__, fused),
            fake_compat.patched(self.reads.read, self.ledger.follow),
            torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None),
            torch.compiler.set_stance("force_eager"),
            self,
        ):
            yield

    def like(self, tensor: Tensor, device: torch.device, with_values: bool) -> Tensor:
        """A fake of `tensor` on `device`, `with_values` or without."""
        with fake_compat.without_modes(), tracing_compat.without_subclasses():
            dense = torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))
            fake = fake_compat.new_fake(tensor.shape, dense.stride(), tensor.dtype, device)
            self.ledger.add(fake, ACTIVATIONS if self.in_steps else WEIGHTS)
            if with_values:
                values.give(fake, values.known(tensor), values.is_exact(tensor))
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF and type(args[0]) is fake_compat.FakeTensor:
            return args[0].fake_device
        if any(map(fake_compat.wraps_tensors, types)):
            return NotImplemented  # such as a DTensor, which comes back with its own tensors
        kwargs = kwargs or {}
        inputs, device = _tensors_in(*args, *kwargs.values()), kwargs.get("device")
        name = fake_compat.name_of(func)
        if name in _SENT_SHARES or func.namespace == "c10d":
            return self._collective(func, args, kwargs, inputs)
        if not any(map(is_fake, inputs)) and (device is None or device.index is None or device.type != "cpu"):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            self.reads.note(inputs)
            args, kwargs = values.on_host(args, kwargs)
            return func(*args, **kwargs)
        if torch.Tag.dynamic_output_shape in func.tags or name == "_pack_padded_sequence":
            return self._shaped_by_values(func, args, kwargs, inputs)
        if name == "batch_norm_update_stats":  # torch would run it for real, to find its results' shapes
            wide = {"dtype": torch.promote_types(args[0].dtype, torch.float32)}
            return tuple(self._run(_ATEN.new_empty.default, (args[0], args[0].shape[1:2]), wide, inputs) for _ in "mv")
        return self._run(func, args, kwargs, inputs)

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        kind, name = fake_compat.kind_of(func), fake_compat.name_of(func)
        self.has_plain_attention |= name == "_safe_softmax"
        if kind == "view" and is_fake(args[0]):
            result, outputs = fake_compat.view(func, args, kwargs), []
        elif kind == "in place":
            result, outputs = fake_compat.returned_in_place(func, args), tracing_compat.written_by(func, args, kwargs)
            if name == "copy_" and not is_fake(args[0]) and (real := values.known(args[1])) is not None:
                args[0].copy_(real)
        elif name == "_to_copy" and kwargs.get("device") == _HOST and values.is_exact(args[0]):
            return func(values.known(args[0]), **kwargs)
        else:
            result = self._new(func, args, kwargs, inputs, repeats=kind == "new")
            outputs = _tensors_in(result) if kind == "new" else tracing_compat.written_by(func, args, kwargs)
            purpose = self._purpose()
            for own in filter(is_fake, _tensors_in(result)):
                self.ledger.add(own, purpose)
        if (outputs := list(filter(is_fake, outputs))) and torch.Tag.inplace_view not in func.tags:
            values.follow(func, args, kwargs, inputs, outputs)
        if name in ("_to_copy", "copy_") and len({own.device.index for own in (*inputs, result)} - {None}) > 1:
            self.ledger.sent += bytes_in(result)
        if name in ("detach", "add_", "add", "copy_") and fake_compat.accumulates_gradient():
            for own in filter(is_fake, _tensors_in(result, *inputs)):
                if (block := block_of(own)) is not None:
                    block.purpose = GRADIENTS
        return result

    def _new(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], repeats: bool) -> Any:
        """Run `func` in fake mode, caching its results' layouts: layers repeat the same calls, and each is slow."""
        key = func, torch.get_default_dtype(), _outline(args), tuple(kwargs), _outline(list(kwargs.values()))
        try:
            layouts = self._layouts.get(key)
        except TypeError:
            layouts, repeats = None, False
        if layouts is not None:
            container, parts = layouts
            made = [own and fake_compat.new_fake(*own) for own in parts]
            return made[0] if container is None else container(made)
        with fake_compat.MODE:
            args, kwargs = self._on_one_device(func, args, kwargs, inputs)
            result = func(*args, **kwargs)
        parts = result if isinstance(result, list | tuple) else [result]
        given = [own.untyped_storage() for own in _tensors_in(*args, *kwargs.values()) if own.layout == torch.strided]
        if repeats and all(own is None or (is_fake(own) and _is_fresh(own, given)) for own in parts):
            container = type(result) if parts is result else None
            self._layouts[key] = container, [None if own is None else _outline(own) for own in parts]
        return result

    def _on_one_device(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """The arguments with all tensors on one device. Code that has only run on the CPU may mix host and device."""
        home = next((own.device for own in inputs if own.device.index is not None), _HOST)

        def moved(_: object, own: Any) -> Any:
            if not isinstance(own, Tensor) or (is_fake(own) and own.device.index is not None) or own.is_sparse:
                return own
            if is_fake(own) and home == _HOST:
                return own
            with fake_compat.without_modes():
                return fake_compat.new_fake(own.shape, own.stride(), own.dtype, home)

        written = tracing_compat.written_by(func, args, kwargs)
        return tree.replaced((tuple(args), kwargs), lambda at, own: own if _is_among(own, written) else moved(at, own))

    def _purpose(self) -> str:
        frame: Any = sys._getframe()
        while frame is not None:
            home = frame.f_globals.get("__name__", "")
            is_helper = home == "instep.strategies.torch_compat" and frame.f_code.co_name == "flatten"
            if not (is_helper or home.startswith(_PASSED_OVER)):
                found = next((purpose for start, purpose in _PURPOSES.items() if home.startswith(start)), None)
                return found or (ACTIVATIONS if self.in_steps else WEIGHTS)
            frame = frame.f_back
        return ACTIVATIONS

    def _shaped_by_values(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """Run an operator whose output shape depends on values. Only the arguments that decide the shape are read."""
        name, device = fake_compat.name_of(func), next(own.device for own in inputs if is_fake(own))
        if name == "index":
            indices: list[Any] = []
            for own in args[1]:
                is_mask = own is not None and own.dtype in (torch.bool, torch.uint8)
                indices += (
                    self._uploaded(self.reads.mask(own).nonzero(as_tuple=True), device, own) if is_mask else [own]
                )
            return self._run(func, (args[0], indices), kwargs, _tensors_in(args[0], indices))
        if name == "masked_select":
            count = self.reads.mask(args[1]).expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum()
            return self._run(_ATEN.new_empty.default, (args[0], [int(count)]), {}, [args[0]])
        if name == "_pack_padded_sequence":
            self.reads.note([args[1]])
            lengths = values.on_host([args[1]], {})[0][0]
            sizes = func(torch.empty(*args[0].shape[:2], 1), lengths, args[2])[1]
            shape = [int(sizes.sum()), *args[0].shape[2:]]
            return self._run(_ATEN.new_empty.default, (args[0], shape), {}, [args[0]]), sizes
        if name == "nonzero":
            return self._uploaded(func(self.reads.mask(args[0])), device, args[0])
        self.reads.note(inputs)
        args, kwargs = values.on_host(args, kwargs)
        return self._uploaded(func(*args, **kwargs), device, *inputs)

    def _uploaded(self, result: Any, device: torch.device, *sources: Tensor) -> Any:
        def upload(real: Tensor) -> Tensor:
            values.give(fake := self.like(real, device, with_values=False), real, all(map(values.is_exact, sources)))
            return fake

        return tree.map_tensors(upload, result)

    def _collective(self, func: Any, args: Any, kwargs: Mapping[str, Any], inputs: list[Tensor]) -> Any:
        """Simulate a collective and count its traffic. Every other rank is taken to hold the same values."""
        name, ranks = fake_compat.name_of(func), fake_compat.group_size(args)
        place, share = _SENT_SHARES.get(name, (0, lambda _: 0))
        if func.namespace == "c10d" or any(map(is_fake, inputs)):  # otherwise DTensor is only working out a shape
            self.ledger.sent += bytes_in(args[place]) * share(ranks)
        if func.namespace != "c10d":
            return self._run(func, args, kwargs, inputs) if any(map(is_fake, inputs)) else func(*args, **kwargs)
        for own in _tensors_in(args[0]) if name != "broadcast_" else ():
            if name == "allreduce_" and (real := values.known(own)) is not None and real.dtype != torch.bool:
                real.mul_(ranks)
            elif is_fake(own):
                values.give(own, None, exact=False)
        if name == "allgather_":
            for own in args[0][0]:
                self._run(_ATEN.copy_.default, (own, args[1][0]), {}, [own, args[1][0]])
        return fake_compat.returned_by_collective(func, args)


def _is_among(value: object, tensors: Sequence[Tensor]) -> bool:
    return any(value is own for own in tensors)


def _is_fresh(tensor: Tensor, given: Sequence[torch.UntypedStorage]) -> bool:
    return tensor.layout == torch.strided and not tensor.storage_offset() and tensor.untyped_storage() not in given

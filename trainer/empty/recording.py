"""`empty_weights`, and the parameters that it makes. They have no values, but remember what is done to them."""

import inspect
import re
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from instep.checkpoints.stored import StoredTensor
from instep.strategies import torch_compat, tracing_compat, tree
from instep.strategies.errors import ConfigError
from instep.strategies.own_code import at_own_line

from .recipes import Call, History, Step, View, random_calls

_OVERWRITE = ("aten.normal_", "aten.uniform_", "aten.fill_", "aten.zero_", "aten.copy_", "init.")
_NO_OP_WARNING = ".*copying from a non-meta parameter in the checkpoint to a meta parameter"

_Histories = weakref.WeakKeyDictionary[torch.UntypedStorage, History]
_on_meta: _Histories = _Histories()


class _Thread(threading.local):
    """What the calling thread is doing."""

    recorder: "_Recorder | None" = None


_thread = _Thread()


def view_of(tensor: Tensor) -> View:
    """The `View` of the meta `tensor`, which has the recorded history of its values."""
    with tracing_compat.without_subclasses():
        storage = tensor.untyped_storage()
        return View(tensor, _on_meta.setdefault(storage, History(storage.nbytes())))


class _Recorder(tracing_compat.TorchDispatchMode):
    """Writes down the operators that make or change tensors on `meta`, and while `building` those on the host too.

    A parameter often starts as an ordinary tensor, such as `torch.randn(8) * 0.02`.
    """

    def __init__(self, building: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.building = building
        self.on_host = _Histories()

    def history_of(self, tensor: Tensor) -> History | None:
        if tensor.is_meta:
            return view_of(tensor).history
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or not (storage := tensor.untyped_storage()).resizable():  # numpy may have written to it
            return None
        return self.on_host.get(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with tracing_compat.without_subclasses():
            tensors = [own for _, own in tree.places((args, kwargs)) if isinstance(own, Tensor)]
            written = tracing_compat.written_by(func, args, kwargs)
            on_meta = any(own.is_meta for own in written or tensors)
            if func is torch.ops.aten.lift_fresh.default and self.building and not on_meta:  # from `torch.tensor`
                if args[0].untyped_storage().resizable():
                    self._made(Call("aten.clone.default", (args[0].clone(),), {}), [args[0]], [])
                return func(*args)
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if not (self.building or on_meta or str(kwargs.get("device")) == "meta"):
                return func(*args, **kwargs)
            followed = not written or any(map(self.history_of, written))
            call = self.call(str(func), args, kwargs, torch.Tag.nondeterministic_seeded in func.tags, followed)
            if on_meta and not (func.overloadpacket.__name__.startswith("new_") or str(func).count("_like.")):
                args, kwargs = tree.replaced((args, kwargs), _moved_to_meta)
            elif call.random:
                call.drawn_from = (kwargs.get("generator") or torch.default_generator).get_state()
            result = func(*args, **kwargs)
            for tensor in written:
                self.wrote(call, tensor)
            self._made(call, [own for own in tree.leaves(result) if isinstance(own, Tensor)], tensors)
            return result

    def call(self, name: str, args: Any, kwargs: Any, random: bool, followed: bool = True) -> Call:
        """Record a call of `name`, which may be `random`, with `args` and `kwargs` as they are now if `followed`."""

        def as_it_is_now(_: object, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None if isinstance(value, torch.Generator) else value
            if (history := self.history_of(value)) is not None:
                return View(value, history)
            if isinstance(value, StoredTensor):
                return value.reference()
            from_file = type(value) not in (Tensor, nn.Parameter) or value.is_sparse
            return value.detach() if from_file or not value.untyped_storage().resizable() else value.detach().clone()

        args, kwargs = tree.replaced((tuple(args), kwargs), as_it_is_now) if followed else ((), {})
        return Call(name, args, kwargs, random)

    def wrote(self, call: Call, tensor: Tensor) -> None:
        """Note that `call` has changed `tensor`."""
        if (history := self.history_of(tensor)) is not None:
            reads = [own.history for _, own in tree.places((call.args[1:], call.kwargs)) if isinstance(own, View)]
            forgets = call.name.startswith(_OVERWRITE) and View(tensor, history).covers and history not in reads
            history.steps.append(Step(call, forgets=forgets))

    def _made(self, call: Call, results: list[Tensor], given: list[Tensor]) -> None:
        old = [own.untyped_storage() for own in given if own.layout == torch.strided]
        for number, tensor in enumerate(results):
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if is_plain and not any((storage := tensor.untyped_storage()) is own for own in old):
                storage, histories = tensor.untyped_storage(), _on_meta if tensor.is_meta else self.on_host
                histories[storage] = History(storage.nbytes(), [Step(call, number, forgets=True)])


def _moved_to_meta(_: object, value: Any) -> Any:
    """`value` on `meta`, if it is a tensor or a device. A move to a real device is deferred, as the values are."""
    if isinstance(value, torch.device):
        return torch.device("meta")
    moves = isinstance(value, Tensor) and not value.is_meta
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if moves else value


@contextmanager
def _recording(building: bool) -> Iterator[_Recorder]:
    outer = _thread.recorder
    if outer is not None and (outer.building or not building):
        yield outer
        return
    _thread.recorder = recorder = _Recorder(building)
    try:
        with recorder:
            yield recorder
    finally:
        _thread.recorder = outer


class EmptyTensor(Tensor):
    """A tensor on `meta` whose operators are recorded, wherever they run. So are those of its views."""

    is_empty = True
    """Tells `give_data` to drop this subclass once the tensor gets values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with tracing_compat.without_subclasses():
            if getattr(func, "__name__", "") == "__get__" and not isinstance(read := func(*args), Tensor):
                if func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
                    _note_skipped(sys._getframe(1))
                return read
            try:
                with _recording(building=False):
                    if func == Tensor.data.__set__ and args[0].is_meta and not args[1].is_meta:  # type: ignore[attr-defined]
                        args = args[0], torch.empty(args[1].shape, dtype=args[1].dtype, device="meta").copy_(args[1])
                    result = func(*args, **kwargs or {})
            except (RuntimeError, TypeError) as error:
                if "meta" not in str(error) and "incompatible tensor type" not in str(error):
                    raise
                line = at_own_line(traceback.walk_stack(sys._getframe()))
                raise ConfigError(
                    f"Your code reads a parameter that has no values yet{line}. "
                    "Build that module outside `instep.empty_weights()`, or read it in `on_fit_start` or later."
                ) from error
            for own in tree.leaves(result) if isinstance(result, Tensor | tuple | list) else ():
                if type(own) is Tensor and own.is_meta:
                    in_parameter = sys._getframe(1).f_globals is vars(nn.parameter)  # `Parameter(x)` insists on it
                    own.__class__ = type(args[0]) if in_parameter else EmptyTensor
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (type(self), view_of(self), self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), torch_compat.as_subclass(type(self), self.data.clone(), self.requires_grad))  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype})"


class EmptyParameter(EmptyTensor, nn.Parameter):
    """A parameter that has no values yet."""


def _note_skipped(caller: FrameType) -> None:
    """Record the `torch.nn.init` function in `caller`, if it is one: some do nothing for a tensor on `meta`."""
    if caller.f_globals is vars(nn.init):
        name = caller.f_code.co_name
        args = [caller.f_locals[own] for own in inspect.signature(getattr(nn.init, name)).parameters]
        with _recording(building=False) as recorder:
            recorder.wrote(recorder.call(f"init.{name}", args, {}, random=True), args[0])


def _on_meta_with(view: View) -> Tensor:
    storage = torch.UntypedStorage(view.history.size, device="meta")
    _on_meta[storage] = view.history
    return view.of(storage)


def _unpickled(kind: type, view: View, requires_grad: bool) -> Tensor:
    return torch_compat.as_subclass(kind, _on_meta_with(view), requires_grad)


def as_if_built_with(tensor: Tensor, values: Tensor) -> None:
    """Give the empty `tensor` these `values`, and also what has been copied from it since it last changed.

    So a teacher that the constructor has copied from a student gets the student's `initial_weights`.
    """
    view: Tensor | View | None = view_of(tensor)
    while isinstance(view, View) and view.covers and 0 < view.time == len(view.history.steps):
        steps, is_converted = view.history.steps, view.steps()[0].call.name == "aten._to_copy.default"
        earlier = view.copied() if is_converted else None
        steps[-1] = Step(_Recorder(building=False).call("aten.copy_.default", (view, values), {}, False), forgets=True)
        view = earlier
    tensor.detach().copy_(values)


def follow(tensor: Tensor) -> None:
    """From now on, record what is done to `tensor`, which is on `meta`."""
    if type(tensor) in (Tensor, nn.Parameter, EmptyTensor):
        tensor.__class__ = EmptyParameter if isinstance(tensor, nn.Parameter) else EmptyTensor


@contextmanager
def loading_quietly() -> Iterator[None]:
    """A context without torch's warning that `load_state_dict` does nothing on `meta`. Here it is recorded."""
    added = ("ignore", re.compile(_NO_OP_WARNING), Warning, None, 0)
    warnings.filters.insert(0, added)  # type: ignore[attr-defined]  # `filterwarnings` would drop an outer context's
    try:
        yield
    finally:  # only that one, since the user's code may have added filters of its own
        with suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]


def is_building() -> bool:
    """Whether the calling thread is inside `empty_weights`."""
    return _thread.recorder is not None and _thread.recorder.building


@contextmanager
def empty_weights() -> Iterator[None]:
    """Build modules without memory for their parameters, which are on `meta`. Buffers stay real.

    A Trainer gives each rank only the values that it needs: from a checkpoint, from the files that the module's
    `initial_weights` names, or by running the initialisation that the modules asked for, under its seed.
    """
    with _recording(building=True) as recorder, loading_quietly(), ExitStack() as hooks:

        def on_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
            if _thread.recorder is recorder and type(parameter) in (nn.Parameter, EmptyTensor):
                if not parameter.is_meta and (history := recorder.history_of(parameter)) is not None:
                    torch_compat.give_data(parameter, _on_meta_with(View(parameter, history)))
                if parameter.is_meta:
                    follow(parameter)

        def on_buffer(module: nn.Module, name: str, buffer: Any) -> None:
            is_real = _thread.recorder is recorder and buffer is not None and not buffer.is_meta
            if is_real and (history := recorder.history_of(buffer)) is not None:
                for call in random_calls(View(buffer, history), set()):  # a parameter may come from the same draw
                    call.is_kept = call.drawn_from is not None and buffer.is_cpu

        hooks.enter_context(nn.modules.module.register_module_parameter_registration_hook(on_parameter))
        hooks.enter_context(nn.modules.module.register_module_buffer_registration_hook(on_buffer))
        yield

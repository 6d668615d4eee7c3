"""Where the values of a model's empty tensors come from. A strategy then reads the parts that its rank needs."""

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from instep.checkpoints.stored import StoredTensor
from instep.core.rng import seed_of
from instep.strategies import tree
from instep.strategies.compile_compat import without_compile_prefix
from instep.strategies.distributed.world import World
from instep.strategies.errors import ConfigError, listed, suggest

from . import pretrained, recipes, recording

_MARK = "_instep_built_empty"
_MOST = 10_000  # a longer list is data


def empty_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers of `model` that have no values, and the plain attributes that were made from them."""
    found = {name: own for name, own in chain(model.named_parameters(), model.named_buffers()) if own.is_meta}
    known = set(found.values())
    for path, module in model.named_modules() if found else ():
        held = {name: own for name, own in vars(module).items() if not isinstance(own, list | dict) or len(own) < _MOST}
        for at, own in tree.places(held):
            if isinstance(own, recording.EmptyTensor) and own.is_meta and own not in known:
                found[".".join(map(str, (path, *at))).lstrip(".")] = own
    return found


def was_built_empty(model: nn.Module) -> bool:
    """Whether `model` has empty tensors, or had some before an earlier call gave them values."""
    return _MARK in vars(model) or any(own.is_meta for own in model.parameters())


class InitialWeights:
    """Loads what `initial_weights` of `model` names, on the ranks of `world`, but not over `restored` weights."""

    def __init__(self, model: Any, restored: Collection[str] | None, world: World) -> None:
        self.model, self.world = model, world
        self.restored = set(restored or ())
        """The names of the weights that a checkpoint holds."""
        self._loaded: set[str] = set()

    def load(self, final: bool) -> None:
        """A collective: load `initial_weights`. Before the `final` call, hooks may still add missing submodules."""
        model, empty = self.model, empty_tensors(self.model)
        for tensor in empty.values():  # those that were built under `torch.device("meta")`
            recording.follow(tensor)
        method = getattr(type(model), "initial_weights", None)
        if not inspect.isfunction(method) or method.__module__ == "instep.module":
            return
        if not empty:
            if not (self.restored or _MARK in vars(model)):
                _warn_of_whole("the model")
            return
        if not isinstance(given := model.initial_weights() or {}, Mapping):
            raise ConfigError("`initial_weights` must return a dict, such as {'encoder': 'weights.safetensors'}.")
        modules = dict(model.named_modules(remove_duplicate=False))
        named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
        taken = {own for name, own in named if without_compile_prefix(name) in self.restored}
        for path in sorted(given.keys() - self._loaded, key=lambda own: (len(own), own)):  # an inner module's wins
            if path not in modules and final:
                raise ConfigError(f"`initial_weights` names `{path}`, which is no submodule.{suggest(path, modules)}")
            own = list(empty_tensors(modules[path]).values()) if path in modules else []
            if any(tensor not in taken for tensor in own):
                pretrained.load(modules[path], path, given[path], taken, self.world)
                self._loaded.add(path)
            elif final and not (own or self.restored):
                _warn_of_whole(f"`{path}`")


def _warn_of_whole(what: str) -> None:
    warnings.warn(
        f"`initial_weights` is not used for {what}, which has weights already. To load them, build it inside "
        "`with instep.empty_weights():`.",
        stacklevel=1,
    )


def find(model: nn.Module, copies: Sequence[nn.Module], seed: int) -> dict[Tensor, Tensor]:
    """For each empty tensor of `model` and of its `copies`, a tensor that reads its values.

    Random initial values depend only on `seed` and the tensor's name.
    """
    if empty := empty_tensors(model):
        vars(model)[_MARK] = True
    for number, copy in enumerate(copies):
        empty |= {f"{type(copy).__name__}[{number}].{name}": own for name, own in empty_tensors(copy).items()}
    views = {own: recording.view_of(own) for own in empty.values()}
    if blank := {own for own, view in views.items() if view.is_blank()}:
        for module in (model, *copies):
            _reset(module, blank)
        views |= {own: recording.view_of(own) for own in blank}
    if names := [name for name, own in empty.items() if views[own].is_blank()]:
        raise ConfigError(
            f"Nothing gives {listed(names)} any values. Build the model inside `with instep.empty_weights():`, which "
            "keeps buffers and follows any initialisation, and initialise it there or name its `initial_weights`."
        )
    seen: set[int] = set()
    seeds = {
        call: seed_of((seed, "initialisation", name, number))
        for name, own in empty.items()
        for number, call in enumerate(recipes.random_calls(views[own], seen))
    }
    readers = {own: partial(recipes.read, view, seeds.__getitem__) for own, view in views.items()}
    return {own: StoredTensor.of(own.shape, own.dtype, read) for own, read in readers.items()}


def _reset(model: nn.Module, blank: set[Tensor]) -> None:
    """Have the modules with `blank` tensors initialise themselves, as those built under `torch.device("meta")` must.

    Their inner modules go first, as in a constructor. A transformers model has one method for all of its modules.
    """
    modules = dict(model.named_modules())
    for path, module in reversed(modules.items()):
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if not blank.intersection(own):
            continue
        parents = [modules[".".join(path.split(".")[:end])] for end in reversed(range(path.count(".") + 2))]
        methods: list[Any] = [getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters")]
        methods += [partial(p._init_weights, module) for p in parents if hasattr(p, "base_model_prefix")][:1]
        real = [(tensor, tensor.detach().clone()) for tensor in own if not tensor.is_meta]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for method in filter(None, methods):
                method()
            for tensor, values in real:
                tensor.copy_(values)

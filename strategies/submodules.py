"""Submodules that an option names: by their path, by a pattern of paths, or by their class."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from .errors import ConfigError, suggest

Names = str | type | Sequence[str | type]

CONTAINERS = (nn.ModuleList, nn.ModuleDict)
"""Modules that only hold other modules, and are never called themselves."""


def as_names(given: Names, option: str) -> list[str]:
    """The value `given` for `option` as a list of strings, with each class replaced by its name."""
    items = [given] if isinstance(given, str | type) else given
    if not isinstance(items, Sequence) or not all(isinstance(own, str | type) for own in items):
        raise ConfigError(f"{option}={given!r} must list submodules by name or class, such as ['encoder', 'Block'].")
    return [own.__name__ if isinstance(own, type) else own for own in items]


def matches(name: str, pattern: str) -> bool:
    """Whether the dotted path `name` matches `pattern`. A `*` matches within one component."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def named(model: nn.Module, wanted: Sequence[str], option: str) -> dict[str, nn.Module]:
    """The submodules of `model` that are `wanted` by `option`. A `ModuleList` stands for its members."""
    modules, found = dict(list(model.named_modules())[1:]), set()
    for own in wanted:
        names = {name for name, module in modules.items() if matches(name, own) or type(module).__name__ == own}
        if not names:
            known = [*modules, *{type(module).__name__ for module in modules.values()}]
            raise ConfigError(f"{option}: `{own}` matches no submodule's name or class.{suggest(own, known)}")
        found |= names
    for name in modules:
        parent = name.rpartition(".")[0]
        found |= {name} if parent in found and isinstance(modules[parent], CONTAINERS) else set()
    return {name: own for name, own in modules.items() if name in found and not isinstance(own, CONTAINERS)}


def outermost(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The entries of `modules`, keyed by path, that are not nested inside another entry."""
    outer = {name: {name[:end] for end, sign in enumerate(name) if sign == "."} for name in modules}
    return {name: own for name, own in modules.items() if not outer[name] & modules.keys()}

"""Strategies by name."""

from instep import strategies

from .base import Strategy
from .errors import ConfigError, suggest
from .names import ALIASES, CLASSES


def by_name(name: object) -> Strategy:
    """A new strategy of the class that has this `name` or alias."""
    if isinstance(name, type):
        raise ConfigError(f"strategy={name.__name__} is a class. Pass an instance, `{name.__name__}()`, or a name.")
    if not isinstance(name, str):
        raise ConfigError(
            f"strategy={type(name).__name__} is not a strategy. Pass a name ({', '.join(CLASSES)}), an instance of a "
            "class from `instep.strategies`, or Lightning's DDPStrategy or FSDPStrategy."
        )
    key = ALIASES.get(name.lower(), name.lower())
    if key not in CLASSES:
        raise ConfigError(f"Unknown strategy {name!r}.{suggest(name, ['auto', *CLASSES])}")
    strategy: Strategy = getattr(strategies, CLASSES[key])()
    return strategy

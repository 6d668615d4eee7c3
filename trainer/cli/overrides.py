"""Command-line overrides as people type them, and Hydra's errors as people can use them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from instep.strategies.errors import ConfigError, did_you_mean, suggest
from instep.strategies.names import ALIASES, CLASSES

COMPOSE_ERRORS = (HydraException, RecursionError)
_OPTIONAL_GROUPS = ("scheduler", "constraint", "callbacks", "logger")


def normalise(override: str) -> str:
    """An `override` as Hydra needs it: with aliases resolved, and with quotes where its parser wants them."""
    key, equals, value = override.partition("=")
    if not equals or key.startswith("-"):
        return override
    if key.startswith(("strategy.compile.", "strategy.device_map.")):  # these take any key
        key = f"++{key}"
    if key == "strategy":
        names = [ALIASES.get(name.lower(), name.lower()) for name in value.split(",")]
        value = ",".join(names) if all(name in ("auto", *CLASSES) for name in names) else value
    elif value.lower() in ("none", "null"):
        value = "none" if key in _OPTIONAL_GROUPS else "null" if value != "none" else value
    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        if not value.startswith(("[", "{", "'", '"')):  # such as a path with accents or brackets
            value = "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and "\\'"), value) + "'"
    return f"{key}={value}"


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items() if isinstance(node, Mapping) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")


def explain(
    error: Exception, overrides: list[str], compose: Callable[[list[str]], Any], choices: Mapping[tuple[str, str], Any]
) -> ConfigError:
    """Turn Hydra's `error` for these `overrides` into a message that says what to change.

    `compose` builds a plain config, in which to look for the key that was meant. `choices` maps each group's choice
    to the file that made it.
    """
    text = str(error).strip()
    if isinstance(error, RecursionError):
        return ConfigError("The config files include each other in a circle. Check their `defaults` lists.")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        asker = f", which {choices[group, choice]} chooses" if (group, choice) in choices else ""
        return ConfigError(f"There is no {group} `{choice}`{asker}.{suggest(choice, error.options)}")
    if isinstance(error, OverrideParseException):
        return ConfigError(f"Cannot read the override `{error.override}`. Write key=value, and lists as key=[1,5].")
    unknown = re.match(r"Could not override '([^']+)'", text)
    if unknown is None or "/" in unknown[1]:
        return ConfigError(text.split("\nConfig search path")[0].strip())
    key = unknown[1]
    try:
        groups = [own for own in overrides if re.match(r"(experiment|model|data|optimizer|strategy)=[^,]*$", own)]
        keys = [own for own in _keys(compose(groups)) if not own.endswith("_")]
    except (HydraException, ConfigError):
        keys = []
    nested = [own for own in keys if own.endswith(f".{key}")]
    hint = f" Did you mean `{nested[0]}`?" if nested else did_you_mean(key, [*keys, "experiment"])
    return ConfigError(f"The config has no key `{key}`.{hint} To add a new key, write +{key}=...")

"""Fits a config's values to the signatures that take them: a number in quotes becomes a number."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import hydra

from instep.strategies.errors import ConfigError, suggest

from .hydra_compat import current_reading

_STARTS_AS_NUMBER = re.compile(r"\s*[(\[]?\s*[-+−]?[.,]?\d")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def fit_all(node: Any, where: str) -> None:
    """Apply `fit` to each part of `node`, which lies at the dotted key `where`, that has a `_target_`."""
    for key, part in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        fit_all(part, f"{where}.{key}")
    if isinstance(node, dict) and isinstance(node.get("_target_"), str) and any(map(_is_suspect, node.values())):
        with suppress(ImportError):  # instantiating it will say so
            fit(node, hydra.utils.get_object(node["_target_"]), where)


def fit(node: dict[str, Any], target: Callable[..., Any], where: str, words_too: bool = True) -> None:
    """Turn the texts in `node` into the numbers or truth values that `target` takes. `node` is at the key `where`.

    An argument that takes both numbers and texts keeps its text, unless `words_too` is False.
    """
    parameters = _parameters(target)
    for name, value in node.items():
        if _is_suspect(value) and not name.startswith("_"):
            kinds = _kinds(parameters.get(name))
            place = current_reading().place_of(f"{where}.{name}".lstrip("."))
            if kinds is None and isinstance(value, str) and _number(value.replace(",", ".")) is not None:
                warnings.warn(
                    f"{place} is the text {value!r}. For a number, write it with a point and without quotes. "
                    "For a text, annotate the argument as `str`.",
                    stacklevel=1,
                )
            elif kinds and "str" in kinds:
                number = None if words_too or not kinds & {"int", "float"} else _number(value)
                node[name] = value if number is None else number
            elif kinds and (parameters[name].annotation is not inspect.Parameter.empty or _is_no_word(value)):
                node[name] = _converted(value, kinds, place)
        elif not words_too and type(value) is float and value.is_integer():  # as in `max_steps: 1e5`
            node[name] = int(value) if (_kinds(parameters.get(name)) or set()) - {"str"} == {"int"} else value


def fitted_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level keys of `config`, such as `seed`, that were given in quotes, converted to their types."""
    kinds = {"seed": "int", "verify_steps": "int", "overwrite": "bool"}
    quoted = [key for key in kinds if _is_suspect(config.get(key))]
    return {key: _converted(config[key], {kinds[key]}, current_reading().place_of(key)) for key in quoted}


def check_names(node: Mapping[str, Any], target: Callable[..., Any], where: str) -> None:
    """Refuse a key of `node`, which lies at `where`, that `target` does not take."""
    parameters = _parameters(target)
    if parameters and not any(own.kind == own.VAR_KEYWORD for own in parameters.values()):
        for name in node:
            if name not in parameters and not str(name).startswith("_"):
                raise ConfigError(
                    f"{current_reading().place_of(f'{where}.{name}')}: {target.__name__} got an unexpected keyword "
                    f"argument {name!r}.{suggest(name, parameters)}"
                )


def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {}


def _is_suspect(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_suspect, value))
    return isinstance(value, str) and bool(_STARTS_AS_NUMBER.match(value) or value.strip().lower() in _TRUTH)


def _is_no_word(value: Any) -> bool:
    """Whether `value` is clearly not a word. A default only hints at a type, so `5fold` may be a valid string."""
    return isinstance(value, list) or value.strip().lower() in _TRUTH or not re.search("[a-df-z]", value, re.IGNORECASE)


def _kinds(parameter: inspect.Parameter | None) -> set[str] | None:
    """Which of int, float, bool and str the `parameter` takes, alone or in a sequence. None if it does not say."""
    if parameter is None:
        return None
    if parameter.annotation is not parameter.empty:
        words = set(re.findall(r"\w+", str(parameter.annotation)))
        words |= {"str"} if words & {"Literal", "Path", "PathLike", "Any", "object"} else set()
    elif parameter.default in (None, parameter.empty):
        return None
    else:
        default = parameter.default
        words = {type(own).__name__ for own in (default if isinstance(default, tuple | list) else [default])}
    return words & {"int", "float", "bool", "str"}


def _number(text: Any) -> int | float | None:
    for kind in (int, float) if isinstance(text, str) else ():
        with suppress(ValueError):
            return kind(text.replace("−", "-"))
    return None


def _converted(value: Any, kinds: set[str], place: str) -> Any:
    if isinstance(value, list):
        return [_converted(item, kinds, place) if _is_suspect(item) else item for item in value]
    if "bool" in kinds and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    if (number := _number(value)) is not None:
        return number
    fix = "Write a number with a point and no commas or units, as in 0.003 or 10000, and a list as [0.9, 0.99]."
    raise ConfigError(f"{place} is the text {value!r}. {'Write true or false.' if kinds == {'bool'} else fix}")

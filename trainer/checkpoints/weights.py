"""A model's weights, under the same names whether or not parts of it are compiled."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from instep.strategies import submodules
from instep.strategies.compile_compat import without_compile_prefix
from instep.strategies.errors import ConfigError


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    vars(result).update(getattr(state, "__dict__", {}))  # the modules' versions
    return result


def with_plain_names(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict `state`, without the prefix that `torch.compile` gives its keys."""
    return _renamed(state, without_compile_prefix)


def load_weights(model: nn.Module, saved: Mapping[str, Any], strict: bool, source: str) -> None:
    """Load the `saved` weights into `model`, or nothing if any do not fit.

    Args:
        model: Where to load them.
        saved: A state dict.
        strict: Whether missing and unexpected keys are errors.
        source: Where they came from, for the error.
    """
    own = model.state_dict(keep_vars=True)
    names = {without_compile_prefix(key): key for key in own}
    state = _renamed(saved, lambda key: names.get(without_compile_prefix(key), key))
    reshaped = [
        f"{key} is {tuple(state[key].shape)} there and {tuple(value.shape)} here"
        for key, value in own.items()
        if isinstance(value, nn.Parameter) and key in state and not nn.parameter.is_lazy(value)
        if value.shape != state[key].shape
    ]
    problems = {"other shapes": reshaped}
    if strict:
        problems["missing"] = [key for key in own if key not in state]
        problems["unexpected"] = [key for key in state if key not in own]
    listed = [
        f"{kind}: {', '.join(keys[:5])}{' and more' * (len(keys) > 5)}" for kind, keys in problems.items() if keys
    ]
    if listed:
        raise ConfigError(f"{source} is for another model ({'; '.join(listed)}). Build the model as it was then.")
    for key in [key for key, value in own.items() if state.get(key) is value]:  # base weights from `fill_in`
        del state[key]
    model.load_state_dict(state, strict=False)


def transformers_configs(model: nn.Module) -> dict[str, str]:
    """The `config.json` of each outermost transformers model in `model`, by its path."""
    found: dict[str, Any] = {
        name: own for name, own in model.named_modules() if hasattr(type(own), "base_model_prefix")
    }
    configs = {}
    for name, own in submodules.outermost(found).items():
        with suppress(AttributeError, TypeError, ValueError):  # a bad config must not fail the save
            config: Any = copy.copy(own.config)
            config.architectures = [type(own).__name__.removeprefix("FSDP")]
            config.dtype = next((p.dtype for p in own.parameters() if p.is_floating_point()), None)
            configs[without_compile_prefix(name)] = config.to_json_string()
    return configs

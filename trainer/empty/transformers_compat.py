"""Uses private names of transformers to learn how a model's saved keys differ from its modules' names."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn


def renamed(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """The name that `from_pretrained` would give each of a file's `keys` in `module`. It may also fuse some."""
    names = {key: key for key in keys}
    if hasattr(type(module), "base_model_prefix"):
        with suppress(ImportError):  # before version 5
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter

            rules: list[Any] = get_model_conversion_mapping(module)
            for rule in [own for own in rules if not isinstance(own, WeightConverter)]:
                names = {key: rule.rename_source_key(name)[0] for key, name in names.items()}
    return names


def unexpected(names: Iterable[str], module: nn.Module, kind: str) -> list[str]:
    """`names`, without those that `module` declares as harmless for this `kind`: "missing" or "unexpected"."""
    usual = getattr(module, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return [name for name in names if not any(re.search(pattern, name) for pattern in usual)]

"""Amounts of memory, as people write them."""

import re
from typing import Any

from torch import Tensor

from instep.strategies import tree
from instep.strategies.errors import ConfigError

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*([{_PREFIXES}])(i?)b?", re.IGNORECASE)
_LEAST_BYTES = 4096  # a smaller bare number is meant in some other unit


def parse(given: object) -> int:
    """The bytes in what was `given`: a count of them, or a text such as "80GB" or "24 GiB"."""
    text = str(given).strip()
    if found := _SIZE.fullmatch(text):
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + _PREFIXES.index(found[2].lower())))
    else:
        size = int(float(text)) if re.fullmatch(r"\d+(\.\d*)?(e\+?\d\d?)?", text) else 0
        size *= size >= _LEAST_BYTES
    if not size:
        raise ConfigError(f"The device memory {given!r} is not valid. Give an amount with its unit: 80GB, or 22.5GiB.")
    return size


def show(size: float) -> str:
    """`size`, in bytes, to three digits in the decimal unit that suits it."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def bytes_in(value: Any) -> int:
    """The total bytes of the tensors in `value`."""
    return sum(own.numel() * own.element_size() for own in tree.leaves(value) if isinstance(own, Tensor))

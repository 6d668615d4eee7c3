"""Random streams that depend on a key alone, so that no generator's state ever has to be saved."""

import hashlib
import random
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from . import generators

Key = tuple[Any, ...]
"""Numbers and strings that name a point of a run. The first may be a `PerGenerator`."""

_THREE_SEEDS = struct.Struct("<3I").unpack  # equal seeds would give torch and numpy the same bits
_CPU = torch.device("cpu")
_WORD = 0xFFFFFFFF
_UNREAD_BIT = 1 << 40  # torch's CPU generator reports it, and does not use it
_latest: tuple[int, ...] = (0, 0, 0)


@dataclass(frozen=True)
class PerGenerator:
    """A key's first item, when torch, numpy and `random` each have their own: a key prefix, or a literal seed."""

    keys: tuple[Key | int, ...]


def _seeds(key: Key) -> tuple[int, ...]:
    if type(key[0]) is not PerGenerator:
        return _THREE_SEEDS(hashlib.blake2s(repr(key).encode(), digest_size=12).digest())
    seeds = [own if isinstance(own, int) else _seeds((*own, *key[1:]))[i] for i, own in enumerate(key[0].keys)]
    if len(key) == 1 and isinstance(key[0].keys[0], int):
        seeds[0] ^= _UNREAD_BIT  # so that we notice if a hook sets the same seed again
    return tuple(seeds)


def seed_of(key: Key) -> int:
    """A seed for one further generator, from `key`."""
    return _seeds(key)[0]


def latest_seeds() -> tuple[int, ...]:
    """What instep last seeded torch, numpy and `random` with."""
    return _latest


def seed_host(key: Key) -> None:
    """Seed torch's CPU generator, numpy's and Python's from `key`."""
    seed_host_with(_seeds(key))


def seed_host_with(seeds: tuple[int, ...]) -> None:
    """Seed torch's CPU generator, numpy and `random` with `seeds`. `torch.manual_seed` costs twenty times more."""
    global _latest
    _latest = for_torch, for_numpy, for_python = seeds
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def host_state() -> dict[str, Any]:
    """The state of torch's CPU generator, numpy's and Python's, in plain values."""
    _, words, *rest = np.random.get_state()
    version, python_words, gauss = random.getstate()
    for_numpy, for_python = (torch.tensor(list(map(int, own)), device="cpu") for own in (words, python_words))
    return {"torch": torch.get_rng_state(), "numpy": (for_numpy, *rest), "python": (version, for_python, gauss)}


def set_host_state(state: dict[str, Any]) -> None:
    """Restore the host's generators to a `state` from `host_state`."""
    torch.set_rng_state(state["torch"].cpu().clone())
    words, position, has_gauss, gauss = state["numpy"]
    np.random.set_state(("MT19937", words.tolist(), position, has_gauss, gauss))
    random.setstate((state["python"][0], tuple(state["python"][1].tolist()), state["python"][2]))


def position_seeds(key: Key, first: int, count: int) -> list[tuple[int, ...]]:
    """The three seeds of `count` positions under `key`, from `first` on. Positions never share a seed."""
    for_torch, for_numpy, for_python, stride = _origin(key)
    return [
        ((for_torch + offset) & _WORD, (for_numpy + offset) & _WORD, (for_python + offset) & _WORD)
        for offset in range(first * stride, (first + count) * stride, stride)
    ]


@lru_cache(maxsize=16)
def _origin(key: Key) -> tuple[int, ...]:
    return *_seeds(key), _seeds((*key, "stride"))[0] | 1


def seed_all(key: Key, devices: Sequence[torch.device]) -> None:
    """Seed the host's generators and those of `devices` from `key`."""
    seed_host(key)
    if devices[0] != _CPU and devices[0].type != "cpu":  # the first is quicker, and this runs in every step
        module = torch.get_device_module(devices[0])
        for position, device in enumerate(devices):
            defaults = getattr(module, "default_generators", None)
            (defaults[device.index] if defaults else module).manual_seed(seed_of((*key, "device", position)))


def warn_of_rnn_dropout(model: torch.nn.Module) -> None:
    """Warn if `model` has an RNN with dropout between layers. cuDNN rebuilds its dropout state after every seed."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1 and layer.training:
            return warnings.warn(
                f"`{name}` has dropout between its layers. Each step is seeded, so that a resume is exact, and cuDNN "
                "then sets up its dropout state again, which takes time. The result is right. For speed, use one "
                "layer to a module, with `nn.Dropout` between them.",
                stacklevel=1,
            )


def seed_generators(owner: object, key: Key, depth: int = 3) -> list[Any]:
    """Seed the generators that a loader or sampler holds, and those of the samplers inside it. Returns them."""
    seeded = []
    for name, value in getattr(owner, "__dict__", {}).items():
        if generators.is_generator(value):
            generators.seed(value, seed_of((*key, name)))
            seeded.append(value)
        elif depth:
            inner = value if isinstance(value, list | tuple) and name.endswith("samplers") else [value]
            for position, sampler in enumerate(inner):
                if "sampler" in name or isinstance(sampler, torch.utils.data.Sampler):
                    seeded += seed_generators(sampler, (*key, name, position), depth - 1)
    return seeded


def next_draws() -> tuple[float, float, float]:
    """A number from each of the host's generators. Equal results show that their states were equal."""
    return torch.rand(()).item(), np.random.random(), random.random()


@contextmanager
def generators_kept(devices: Sequence[torch.device]) -> Iterator[None]:
    """Afterwards, put the generators of the host and of `devices` back as they were."""
    global _latest
    for_numpy, for_python, latest = np.random.get_state(), random.getstate(), _latest
    indices = [device.index for device in devices if device.type != "cpu"]
    for_torch, module = torch.get_rng_state(), torch.get_device_module(devices[0])
    for_devices = [module.get_rng_state(index) for index in indices]
    try:
        yield
    finally:
        for index, state in zip(indices, for_devices, strict=True):
            module.set_rng_state(state, index)
        torch.set_rng_state(for_torch)
        np.random.set_state(for_numpy)
        random.setstate(for_python)
        _latest = latest


def drew_since(key: Key, devices: Sequence[torch.device]) -> bool:
    """Whether anything has drawn a random number since `seed_all(key, devices)`."""

    def draws() -> tuple[float, ...]:
        return *next_draws(), torch.rand((), device=devices[0]).item()

    with generators_kept(devices):
        now = draws()
        seed_all(key, devices)
        return now != draws()

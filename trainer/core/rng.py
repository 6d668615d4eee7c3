"""Random streams that depend on a key alone, so that no generator's state ever has to be saved."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Key = tuple[int | str, ...]
_THREE_SEEDS = struct.Struct("<3I").unpack  # equal seeds would give torch and numpy the same bits


def _seeds(key: Key) -> tuple[int, ...]:
    return _THREE_SEEDS(hashlib.blake2s(repr(key).encode(), digest_size=12).digest())


def seed_host(key: Key) -> None:
    """Seed torch's CPU generator, numpy's and Python's. `torch.manual_seed` would cost twenty times as much."""
    for_torch, for_numpy, for_python = _seeds(key)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def position_seeder(key: Key) -> Callable[[int], None]:
    """`seed_host` for each position under one key, without a hash for each. Positions never share a seed."""
    (for_torch, for_numpy, for_python), stride = _seeds(key), _seeds((*key, "stride"))[0] | 1

    def seed(position: int) -> None:
        offset = position * stride
        torch.default_generator.manual_seed((for_torch + offset) & 0xFFFFFFFF)
        np.random.seed((for_numpy + offset) & 0xFFFFFFFF)
        random.seed((for_python + offset) & 0xFFFFFFFF)

    return seed


def seed_all(key: Key, devices: Sequence[torch.device]) -> None:
    """Seed the host's generators and those of `devices` from `key`."""
    seed_host(key)
    if devices[0].type != "cpu":
        module = torch.get_device_module(devices[0])
        for position, device in enumerate(devices):
            seed = _seeds((*key, "device", position))[0]
            generators = getattr(module, "default_generators", None)
            (generators[device.index] if generators else module).manual_seed(seed)


@dataclass(frozen=True)
class Seeder:
    """A run's seed, and the devices whose generators it seeds."""

    seed: int
    devices: Sequence[torch.device]

    def reseed(self, *key: int | str) -> None:
        """Seed all generators from the run's seed and `key`, which names a point of the run."""
        seed_all((self.seed, *key), self.devices)


def seed_generators(owner: object, key: Key, depth: int = 3) -> None:
    """Seed the generators that a loader or sampler holds, and those of the samplers inside it."""
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            value.manual_seed(_seeds((*key, name))[0])
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(_seeds((*key, name))[0])
        elif isinstance(value, np.random.Generator):
            bits: Any = type(value.bit_generator)
            value.bit_generator.state = bits(_seeds((*key, name))[0]).state
        elif depth:
            inner = value if isinstance(value, list | tuple) and name.endswith("samplers") else [value]
            for position, sampler in enumerate(inner):
                if "sampler" in name or isinstance(sampler, torch.utils.data.Sampler):
                    seed_generators(sampler, (*key, name, position), depth - 1)


def next_draws() -> tuple[float, float, float]:
    """A number from each of the host's generators. Equal results show that their states were equal."""
    return torch.rand(()).item(), np.random.random(), random.random()


@contextmanager
def generators_kept(devices: Sequence[torch.device]) -> Iterator[None]:
    """Afterwards, put the generators of the host and of `devices` back as they were."""
    for_numpy, for_python = np.random.get_state(), random.getstate()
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


def drew_since(key: Key, devices: Sequence[torch.device]) -> bool:
    """Whether anything has drawn a random number since `seed_all(key, devices)`."""

    def draws() -> tuple[float, ...]:
        return *next_draws(), torch.rand((), device=devices[0]).item()

    with generators_kept(devices):
        now = draws()
        seed_all(key, devices)
        return now != draws()

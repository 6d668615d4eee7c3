"""Generator objects of torch, numpy and `random`, such as a sampler or a transform holds, behind one interface."""

import pickle
import random
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: object) -> bool:
    """Whether `value` is a generator that can be seeded."""
    return issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)


def is_global(generator: Any) -> bool:
    """Whether `generator` is the one that the plain functions of its library draw from."""
    functions: list[Any] = [np.random.random, random.random]
    return generator is torch.default_generator or any(generator is own.__self__ for own in functions)


def seed(generator: Any, number: int) -> None:
    """Seed `generator` in place with `number`."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, np.random.Generator):
        bits: Any = type(generator.bit_generator)
        generator.bit_generator.state = bits(number).state
    else:
        generator.seed(number)


def state_of(generator: Any) -> Any:
    """A copy of the state of `generator`, in a form that `==` compares."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_new = isinstance(generator, np.random.Generator)
    return pickle.dumps(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    """Give `generator` a `state` from `state_of`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.set_state(pickle.loads(state))

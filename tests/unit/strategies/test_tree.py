"""The walker of nested values keeps each container's type, and leaves the original alone."""

from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from instep.strategies import tree

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Frozen:
    value: torch.Tensor
    name: str

    @cached_property
    def total(self):
        return self.value.sum()


class Record(MutableMapping):
    """Keeps its items in an attribute, and cannot be built from a dict."""

    def __init__(self, *, value):
        self.store = {"value": value}

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Attributes(dict):
    def __init__(self, *items):
        super().__init__(*items)
        self.__dict__ = self


@dataclass
class Keywords(Mapping):
    """For `model(**batch)`."""

    value: torch.Tensor
    mask: None = None

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return 2


CONTAINERS = {
    "list": lambda x: [x, "text", b"bytes", range(3)],
    "namedtuple": lambda x: Pair(x, None),
    "deque": lambda x: deque([x]),
    "ordered": lambda x: OrderedDict(a=(x,)),
    "default": lambda x: defaultdict(list, a=x),
    "user dict": lambda x: UserDict(a=x),
    "read-only": lambda x: MappingProxyType({"a": x}),
    "frozen dataclass": lambda x: Frozen(x, "name"),
    "attributes": lambda x: Attributes({"value": x}),
    "dataclass and mapping": Keywords,
    "own mapping": lambda x: Record(value=x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_mapping_tensors_copies_the_container(kind):
    original = CONTAINERS[kind](one := torch.ones(1))
    mapped = tree.map_tensors(lambda tensor: tensor + 1, original)
    assert type(mapped) is type(original)
    assert list(tree.leaves(mapped)) == list(tree.leaves(CONTAINERS[kind](one + 1)))
    assert next(tree.leaves(original)) is one
    assert getattr(mapped, "value", 2) == 2
    assert tree.to_device(original, torch.device("cpu")) is not original


def test_what_a_dataclass_has_cached_is_computed_again():
    sample = Frozen(torch.ones(2), "name")
    assert (sample.total, tree.map_tensors(torch.neg, sample).total) == (2, -2)


def test_moving_calls_an_objects_own_to_and_does_not_open_it():
    class Graph(dict):
        def to(self, device):
            self["moved to"] = device.type

    moved = tree.to_device(
        [Graph(x=torch.ones(1)), pack_sequence([torch.ones(2)]), torch.ones(1)], torch.device("meta")
    )
    assert moved[0] == {"x": 1, "moved to": "meta"}
    assert [own.device.type for own in (moved[1].data, moved[1].batch_sizes, moved[2])] == ["meta", "cpu", "meta"]

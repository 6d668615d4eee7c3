"""Splitting and merging batches."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import instep
from instep.data.batches import Splitter, count_rows
from instep.data.merge import Merger

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    names: list


def split(batch, rows, parts, splitter=None):
    return [piece for piece, _ in (splitter or Splitter()).split(batch, (rows,), parts)]


def test_nested_containers_split_by_sample_and_merge_back():
    x = torch.arange(30.0).view(6, 5).T
    boxes = [torch.ones(n, 4) for n in range(5)]
    batch = {
        "sample": Sample(x, list("abcde")),
        "pair": Pair(np.arange(5), boxes),
        "kind": "train",
        "scale": torch.tensor(2.0),
    }
    first, second = split(batch, 5, 2)
    assert torch.equal(first["sample"].image, x[:3])
    assert (second["sample"].names, second["pair"].left.tolist(), second["kind"]) == (["d", "e"], [3, 4], "train")
    assert [len(own) for own in second["pair"].right] == [3, 4]
    merged = Merger().merge([first, second], [3, 2])
    assert (merged["sample"].names, merged["kind"], merged["scale"]) == (list("abcde"), "train", 2.0)
    torch.testing.assert_close([merged["sample"].image, merged["pair"].right], [x, boxes])


def test_a_list_as_long_as_the_batch_is_told_apart_by_its_contents_or_by_earlier_batches():
    assert [[own.tolist() for own in piece] for piece in split([torch.arange(2), torch.arange(2)], 2, 2)] == [
        [[0], [0]],
        [[1], [1]],
    ]
    splitter = Splitter()
    for rows in (4, 3):  # three images of three channels each look like three columns
        pieces = split({"images": [torch.ones(3, 2, 2)] * rows}, rows, rows, splitter)
        assert [[image.shape for image in piece["images"]] for piece in pieces] == [[(3, 2, 2)]] * rows


def test_rows_are_counted():
    assert count_rows([{"x": torch.ones(5, 2)}, torch.ones(5)]) == 5
    assert count_rows({"text": ["a", "b", "c"]}) == 3
    assert count_rows([torch.ones(4), torch.ones(9)]) == 2
    assert count_rows(object()) is None


def test_states_with_the_samples_second_are_joined_there_and_counts_are_added():
    merged = Merger().merge([(torch.zeros(2, 3, 4), torch.tensor(3)), (torch.ones(2, 1, 4), torch.tensor(1))], [3, 1])
    assert (merged[0].shape, merged[1]) == ((2, 4, 4), 4)


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (torch.ones(7, 4), r"has shape \(7, 4\)"),
        (pack_sequence([torch.ones(2)] * 4), "is a PackedSequence"),
        (object(), "is a object"),
    ],
)
def test_what_cannot_be_split_is_named(leaf, message):
    with pytest.raises(instep.ConfigError, match=rf"`batch\[1\]\['odd'\]` {message}"):
        split([torch.ones(4), {"odd": leaf}], 4, 2)


def test_what_cannot_be_merged_is_named():
    with pytest.raises(instep.ConfigError, match=r"`output\['tag'\]` \(str\)"):
        Merger().merge([{"tag": "a"}, {"tag": "b"}], [3, 2])

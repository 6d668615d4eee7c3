"""Messages between many ranks arrive whole and in order, and few bytes travel."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from rank_counts import Queues, boxes_for

from instep.strategies.distributed.rank_tree import Run, exchange, family


def exchanged(size, message, **how):
    """What each rank gets, with a head and a content for every rank, and each rank's wire."""
    boxes = boxes_for(size)
    wires = [Queues(rank, boxes) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        runs = threads.map(lambda rank: exchange(wires[rank], rank, size, Run(*message(rank)), **how), range(size))
    return [[run[:2] for run in own for _ in range(run.ranks)] for own in runs], wires


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 100])
def test_every_rank_gets_every_message_in_order(size):
    def message(rank):
        return b"tag", bytes([rank % 3])

    def add(parts):
        return pickle.dumps([own for part in parts for own in pickle.loads(part)])

    expected = list(map(message, range(size)))
    assert exchanged(size, message)[0] == [expected] * size
    assert exchanged(size, message, nothing=b"")[0] == [expected] + [[(b"tag", b"")] * size] * (size - 1)
    combined, _ = exchanged(size, lambda rank: (b"tag", pickle.dumps([rank])), combine=add)
    assert all(pickle.loads(content) == list(range(size)) for own in combined for _, content in own)


def test_a_rank_that_is_at_another_call_is_seen_by_all_and_not_added_in():
    found, _ = exchanged(20, lambda rank: (b"other" if rank == 13 else b"sum", b"1"), combine=b"".join)
    assert all([rank for rank, (head, _) in enumerate(own) if head == b"other"] == [13] for own in found)


def test_equal_messages_cost_the_last_rank_the_same_at_any_size():
    few, many = (exchanged(size, lambda _: (b"tag", bytes(1000)))[1][-1].bytes for size in (8, 200))
    assert few == many
    assert max(len(family(rank, 1024)[1]) for rank in range(1024)) == 7 + 7 + 7 + 1

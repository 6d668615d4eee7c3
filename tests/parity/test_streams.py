"""Iterable data sets, split or per rank, of any length."""

import pytest
import torch
import torch.distributed as dist
from kit import STRATEGIES, BySGD, Stream, assert_matches_plain, assert_same, loader, pairs, plain, trainer
from torch.utils.data import DataLoader, IterableDataset

import instep

LENGTHS = [5, 3, 0]


class PerRank(IterableDataset):
    """5, 3 and 0 batches of two samples."""

    def __iter__(self):
        start = 2 * sum(LENGTHS[: dist.get_rank()])
        return (pairs(16)[index] for index in range(start, start + 2 * LENGTHS[dist.get_rank()]))


@pytest.mark.parametrize("strategy", [*STRATEGIES, "fsdp_blocks"])
def test_a_common_stream_is_split_for_training_evaluation_and_prediction(strategy):
    data, model, own = DataLoader(Stream(pairs(15)), 7), BySGD(), trainer(strategy, max_epochs=2)
    expected = plain(model, loader(15, 7), epochs=2)
    own.fit(model, data, data)
    assert_same(model, expected)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected.loss(pairs(15).tensors).item(), abs=1e-12)
    torch.testing.assert_close(own.predict(model, data), [expected(x).detach() for x, _ in loader(15, 7)])


def test_a_stream_with_workers_and_a_list_of_batches():
    data = DataLoader(Stream(pairs(29)), 4, num_workers=2)
    assert_matches_plain(BySGD(), trainer(3, accumulate_grad_batches=1), data)
    assert_matches_plain(BySGD(), trainer(2), list(loader()))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_blocks"])
def test_streams_of_five_three_and_no_batches_all_count(strategy):
    data, model, own = pairs(16), BySGD(), trainer(strategy, 3, split_batches=False)
    rows = [[2 * step, 2 * step + 1] + [10 + 2 * step, 11 + 2 * step] * (step < 3) for step in range(5)]
    expected = plain(model, [data[own_rows] for own_rows in rows])
    own.fit(model, DataLoader(PerRank(), 2), DataLoader(PerRank(), 2))
    assert_same(model, expected)
    assert own.callback_metrics["val/loss"].item() == pytest.approx(expected.loss(data.tensors).item(), abs=1e-12)
    predicted = torch.cat(own.predict(model, DataLoader(PerRank(), 2)))
    torch.testing.assert_close(predicted, expected(data[[row for own_rows in rows for row in own_rows]][0]).detach())


def test_under_dp_each_replica_takes_a_batch_of_an_unsplit_stream():
    assert_matches_plain(BySGD(), trainer("dp", split_batches=False), DataLoader(Stream(pairs(29)), 4), loader(29, 8))


def test_ranks_that_read_different_data_are_stopped_with_the_fix():
    with pytest.raises(instep.ConfigError, match="set split_batches=False"):
        trainer(2).fit(BySGD(), DataLoader(PerRank(), 2))


def test_an_empty_or_used_up_stream_is_named():
    with pytest.raises(instep.ConfigError, match="train loader gave no batches"):
        trainer(2).fit(BySGD(), DataLoader(Stream([]), 2))
    with pytest.raises(instep.ConfigError, match="generator is used up"):
        trainer(max_epochs=2).fit(BySGD(), iter(loader()))

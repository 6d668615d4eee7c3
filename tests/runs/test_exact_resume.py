"""A resume finds its place in the data again, or says that it has not."""

import itertools
import os
import random
import signal
import warnings

import pytest
import torch
from kit import Regression, assert_same, note, notes, pairs, trainer
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from instep.data.shuffles import batches_of


class Watching(Regression):
    def __init__(self, name, stop=None):
        torch.manual_seed(0)
        super().__init__()
        self.name, self.stop = name, stop

    def training_step(self, batch, batch_idx):
        index = batch["index"] if isinstance(batch, dict) else batch
        note(f"{self.name}{self.global_rank}", index.tolist())
        if self.global_step == self.stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.loss(pairs(400)[index])


def fit(model, data, strategy="single", **options):
    own = trainer(strategy, **{"max_epochs": 2, "enable_checkpointing": True, "default_root_dir": model.name} | options)
    own.fit(model, data, ckpt_path="last")


def stopped(step, data, *arguments, **options):
    with pytest.raises(SystemExit):
        fit(Watching("parts", step), data, *arguments, **options)


def assert_exact(make, steps, *arguments, **options):
    fit(expected := Watching("whole"), make(), *arguments, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not (be )?exact")
        for step in steps:
            stopped(step, make(), *arguments, **options)
        fit(model := Watching("parts"), make(), *arguments, **options)
    assert (notes("parts0"), notes("parts1")) == (notes("whole0"), notes("whole1"))
    assert_same(model, expected, tolerance=0)


def test_a_data_set_of_another_length_is_named_in_mid_epoch_only():
    stopped(3, DataLoader(range(64), 8, shuffle=True))
    with pytest.warns(UserWarning, match="had 64 samples when the run stopped, and now has 65. So the resume is not"):
        fit(Watching("parts"), DataLoader(range(65), 8, shuffle=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not (be )?exact")
        fit(Watching("parts"), DataLoader(range(70), 8, shuffle=True), max_epochs=3)


@pytest.mark.parametrize(("first", "shuffle"), [(0, False), (1, True)])
def test_a_sampler_or_a_split_that_draws_otherwise_is_named(first, shuffle):
    stopped(3, DataLoader(torch_data.Subset(range(99), range(64)), 8, shuffle=True))
    with pytest.warns(UserWarning, match="draws other samples"):
        fit(Watching("parts"), DataLoader(torch_data.Subset(range(99), range(first, first + 64)), 8, shuffle=shuffle))


class InPlace(IterableDataset):
    def __init__(self):
        self.items = list(range(16))

    def __len__(self):
        return 16

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(16), 16))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: DataLoader(InPlace(), 8), "InPlace.items"),
        (lambda: DataLoader(range(16), 8, sampler=InPlace()), "InPlace.items"),
        (lambda: DataLoader(OwnGenerator(), 8), "OwnGenerator.rng"),
        (lambda: {"index": DataLoader(Buffered(), 8), "other": DataLoader(Buffered(), 8)}, "Buffered.read"),
        (lambda: (torch.tensor([number % 400]) for number in itertools.count()), "generator"),
    ],
)
def test_state_that_is_carried_between_epochs_and_not_saved_is_named(make, name):
    first = make()
    fit(Watching("parts"), first, max_epochs=1, limit_train_batches=2)
    with pytest.warns(UserWarning, match=f"may not be exact: `{name}` changed"):
        fit(Watching("parts"), make(), limit_train_batches=2)


def test_a_buffer_is_replayed_even_where_the_next_batch_would_be_right_without_it():
    import datasets

    def make():
        big, small = (
            datasets.Dataset.from_dict({"index": own}).to_iterable_dataset() for own in (range(300), range(300, 400))
        )
        mixed = datasets.interleave_datasets([big, small.shuffle(seed=0, buffer_size=30)], [0.9, 0.1], seed=0)
        return DataLoader(mixed, 2)

    assert_exact(make, [20, 25, 30], max_epochs=1, limit_train_batches=60)


class Buffered(IterableDataset):
    """Shuffles through a buffer, and saves only how far it has read."""

    read = start = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]

    def __iter__(self):
        buffer = []
        for index in range(self.start, 64):
            self.read = index + 1
            buffer.append(index)
            if len(buffer) == 10:
                yield buffer.pop(random.randrange(10))
        yield from buffer


@pytest.mark.parametrize(("strategy", "steps"), [("single", [0, 3, 6, 7, 10]), ("ddp", [3])])
def test_a_state_that_forgets_its_buffer_is_not_trusted(strategy, steps):
    assert_exact(lambda: DataLoader(Buffered(), 8), steps, strategy)


def test_a_stream_that_cannot_be_found_again_is_named():
    class Unrepeatable(IterableDataset):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(400), 64))

    stopped(3, DataLoader(Unrepeatable(), 8))
    with pytest.warns(UserWarning, match="not exact. In the training stream, a replay does not lead .* number 4"):
        fit(Watching("parts"), DataLoader(Unrepeatable(), 8))


@pytest.mark.parametrize(
    ("buffer", "workers", "strategy", "steps"),
    [(30, 0, "single", [4, 19, 27]), (0, 0, "single", [4, 19, 27]), (30, 2, "single", [7]), (30, 0, "ddp", [7])],
)
def test_hugging_faces_streams_lose_no_sample(buffer, workers, strategy, steps):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"index": range(400)}).to_iterable_dataset(num_shards=4)
        return DataLoader(stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream, 20, num_workers=workers)

    assert_exact(make, steps, strategy)
    seen = sorted(index for name in ("parts0", "parts1") for batch in notes(name) for index in batch)
    assert seen == sorted([*range(400)] * 2)


@pytest.mark.parametrize("count", [1, 100, 40_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda data: torch_data.RandomSampler(data),
        lambda data: torch_data.RandomSampler(data, generator=torch.Generator().manual_seed(3)),
        lambda data: torch_data.RandomSampler(data, num_samples=2 * len(data) + 1),
        lambda data: torch_data.RandomSampler(data, replacement=True),
        lambda data: torch_data.SubsetRandomSampler(range(5, 5 + len(data))),
        lambda data: torch_data.WeightedRandomSampler(torch.arange(1.0, 1 + len(data)), len(data)),
        lambda data: torch_data.DistributedSampler(data, 1, 0, seed=2),
    ],
)
def test_a_compact_shuffle_has_torchs_order(make, count):
    orders = []
    for iterate in (iter, batches_of):
        torch.manual_seed(1)
        orders.append(list(iterate(BatchSampler(make(TensorDataset(torch.zeros(count))), 7, drop_last=False))))
    assert orders[0] == orders[1]

"""Seeds and generators do what a torch user expects."""

import copy
import functools
import random
import threading

import lightning
import numpy as np
import pytest
import torch
from kit import Augmented, BySGD, Regression, assert_same, loader, note, notes, pairs, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, random_split


class Dropping(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout(0.5))

    def predict_step(self, batch):
        return torch.rand(3).tolist()


@pytest.mark.parametrize("ranks", [1, 2])
def test_unseeded_calls_differ_and_a_seeded_script_repeats(ranks):
    def script():
        torch.manual_seed(5)
        members = [Dropping(), Dropping()]
        members[1].load_state_dict(members[0].state_dict())
        for model in members:
            (own := trainer(ranks, seed=None)).fit(model, loader(shuffle=True))
        return [model.net[0].bias.tolist() for model in members], [own.predict(model, loader(7))[0] for _ in range(2)]

    weights, draws = first = script()
    assert weights[0] != weights[1]
    assert draws[0] != draws[1]
    assert script() == first


def test_a_random_split_in_setup_is_that_of_training_in_later_calls():
    class Splitting(Regression):
        def setup(self, stage):
            self.parts = random_split(pairs(20), [10, 10])
            note("split", self.parts[0].indices)

        def train_dataloader(self):
            return DataLoader(self.parts[0], 5)

        test_dataloader = predict_dataloader = train_dataloader

    (own := trainer(seed=None)).fit(model := Splitting())
    own.save_checkpoint("end.ckpt")
    own.test(model, verbose=False)
    own.predict(model, output_dir="folder")
    trainer(seed=None).test(model, verbose=False)
    trainer(seed=None).test(Splitting(), ckpt_path="end.ckpt", verbose=False)
    own.fit(Splitting())
    *same, other = notes("split")
    assert same == [same[0]] * 5
    assert other != same[0]


def draws():
    return [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]


@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"])
def test_a_hook_fixes_the_validation_noise_and_not_that_of_training(hook):
    class Fixed(Regression):
        def training_step(self, batch, batch_idx):
            note("training", draws())
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            note("validation", draws())

    setattr(Fixed, hook, lambda *_: [seed(123) for seed in (torch.manual_seed, np.random.seed, random.seed)])
    trainer(max_epochs=2).fit(Fixed(), loader(7), loader(14))
    getattr(Fixed, hook)()
    first, second, *again = notes("validation")
    assert first == draws()
    assert again == [first, second]
    assert (first == second) == ("batch" in hook)
    assert notes("training")[0] != notes("training")[1]


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start"])
def test_a_seed_from_a_hook_decides_the_run_and_survives_a_resume(hook):
    class Seeding(Dropping):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()

    def fitted(seed, **options):
        saving = ModelCheckpoint(f"seed{seed}", "{step}", every_n_train_steps=7, save_top_k=-1)
        own = trainer(2, seed=seed, max_epochs=3, callbacks=saving, enable_checkpointing=True)
        own.fit(model := Seeding(), loader(shuffle=True), **options)
        return model

    setattr(Seeding, hook, lambda self: torch.manual_seed(10 + self.current_epoch) and None)
    whole = fitted(1)
    assert_same(fitted(2), whole, tolerance=0)
    assert_same(fitted(3, ckpt_path="seed1/step=7.ckpt"), whole, tolerance=0)


class Jitter:
    """As in MONAI, one generator serves all transforms of the class."""

    shared = np.random.RandomState(0)

    def __init__(self):
        self.own = np.random.default_rng(0), random.Random(1), torch.Generator().manual_seed(2)

    def __call__(self):
        return [
            self.shared.rand(),
            self.own[0].random(),
            self.own[1].random(),
            torch.rand((), generator=self.own[2]).item(),
        ]


class Jittered(Dataset):
    def __init__(self):
        self.transforms = [Jitter()]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return *pairs(12)[index], torch.tensor(self.transforms[0]())


def test_generators_in_a_data_set_are_seeded_by_sample():
    class Watching(Regression):
        def on_train_start(self):
            self.noise = []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.noise += self.all_gather(batch[2]).flatten().tolist()

    models = Watching(), Watching()
    trainer(1, max_epochs=2).fit(models[0], DataLoader(Jittered(), 6))
    trainer(2, max_epochs=2).fit(models[1], DataLoader(Jittered(), 6, num_workers=2))
    assert len(set(models[0].noise)) == 2 * 12 * 4
    assert models[0].noise == models[1].noise


def test_a_loader_that_reads_the_epoch_is_rebuilt_as_it_first_was():
    class Growing(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Subset(pairs(40), range(6 + 6 * self.trainer.current_epoch)), 6)

    def fitted(epochs, **options):
        torch.manual_seed(0)
        own = trainer(
            max_epochs=epochs,
            reload_dataloaders_every_n_epochs=2,
            enable_checkpointing=True,
            default_root_dir=options.pop("folder"),
        )
        own.fit(model := Regression(), Growing(), **options)
        return model, own.global_step

    whole, steps = fitted(5, folder="whole")
    assert steps == 1 + 1 + 3 + 3 + 5
    fitted(3, folder="parts")
    assert_same(fitted(5, folder="parts", ckpt_path="last")[0], whole, tolerance=0)


def test_fits_in_two_threads_are_told_that_they_share_the_generators():
    both = threading.Barrier(2, timeout=60)

    class Waiting(Regression):
        def on_train_start(self):
            both.wait()

    threads = [threading.Thread(target=trainer().fit, args=(Waiting(), loader())) for _ in range(2)]
    with pytest.warns(UserWarning, match="several threads share the global random generators"):
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert not both.broken


def test_a_data_set_that_holds_the_global_generators_and_a_cached_function():
    @functools.lru_cache
    def scale(index):
        return 1 + (index and scale(index - 1) / 2)

    class Holding(Augmented):
        def __init__(self):
            super().__init__(16)
            self.draws = functools.partial(np.random.normal, 0, 1), random.random, np.random.mtrand._rand.rand
            self.generator = torch.default_generator

        def __getitem__(self, index):
            x, y = self.data[index]
            return x * scale(index) + sum(draw() for draw in self.draws) + torch.rand((), generator=self.generator), y

    trainer().fit(expected := copy.deepcopy(model := BySGD()), DataLoader(Holding(), 8))
    trainer(2).fit(model, DataLoader(Holding(), 8))
    assert_same(model, expected)

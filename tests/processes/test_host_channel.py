"""Objects between ranks carry a tag, so calls that do not match give an error, and not each other's values."""

import pytest
import torch
from kit import Regression, assert_matches_plain, loader, note, notes, trainer

import instep


def test_a_collective_on_one_rank_in_a_hook_is_named():
    class Lone(Regression):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.all_gather(torch.ones(1))

    message = r"rank 0 is at `self.all_gather`, rank 1 is at the logging of an epoch\. Make each collective"
    with pytest.raises(instep.ConfigError, match=message):
        trainer(2).fit(Lone(), loader())


def test_a_collective_inside_a_step_does_not_pair_with_one_outside():
    class Crossed(Regression):
        def training_step(self, batch, batch_idx):
            if self.global_rank:
                self.trainer.strategy.barrier()
            return self.global_mean(self.errors(batch))

    with pytest.raises(
        instep.ConfigError, match=r"rank 0 (called|is at) `global_mean`.*rank 1 (called|is at) a barrier"
    ):
        trainer(2).fit(Crossed(), loader())


def test_a_statistic_that_is_first_used_in_a_later_step_works():
    class Late(Regression):
        def setup(self, stage):
            if self.global_rank == 0:  # a hook that one rank lacks must not put the ranks out of step
                self.on_train_batch_start = lambda batch, batch_idx: None

        def training_step(self, batch, batch_idx):
            return self.global_mean(self.errors(batch)) if batch_idx >= 2 else self.loss(batch)

    for strategy in ("ddp", "fsdp_blocks"):
        assert_matches_plain(Late(), trainer(strategy), loader(32, 8))


def test_messages_of_any_length_arrive_whole():
    class Sending(Regression):
        def on_train_start(self):
            texts = self.trainer.strategy.world.gather("é" * [0, 500, 70_000][self.global_rank])
            note("lengths", [len(text) for text in texts])

    trainer(3).fit(Sending(), loader(7))
    assert notes("lengths") == [[0, 500, 70_000]] * 3

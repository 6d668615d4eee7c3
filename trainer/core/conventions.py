"""Flags for where `instep.Trainer` and Lightning's differ. The loops check these, and not the Trainer's class."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Conventions:
    """The defaults are instep's. Each field is true where Lightning's meaning holds."""

    versioned_folders: bool = False
    """A ModelCheckpoint with no `dirpath` saves under its logger's version, and not straight in the run folder."""
    saves_objects: bool = False
    """A checkpoint holds Python objects as they are, and not as plain values."""
    stacks_gathers: bool = False
    """`all_gather` adds a first dimension for the replicas, and does not concatenate."""
    counts_optimizer_calls: bool = False
    """`global_step` counts each call of an optimiser's `step`, even one that changes nothing, and not each update."""
    counts_cut_epoch: bool = False
    """`current_epoch` moves on after a stop in mid-epoch, and as soon as a resume from an epoch's end starts."""
    shards_samplers: bool = False
    """Every map-style loader is dealt out among the replicas, a sample to each in turn, as by a DistributedSampler.
    `trainer.train_dataloader` and its kin show a rank's part."""
    reduces_in_place: bool = False
    """`strategy.reduce` also writes its result into the tensor that it was given."""
    divides_hook_loss: bool = False
    """Hooks get a batch's loss divided by `accumulate_grad_batches`."""
    skips_empty: bool = False
    """A training batch that is None is skipped. So is an evaluation's loader with no batches, with a warning."""
    sets_up_from_caller: bool = False
    """`setup` and the loader hooks continue the caller's RNG state, so a seeded script splits data as in Lightning."""
    resets_between_calls: bool = False
    """Each call starts with no gradients or `callback_metrics`, and a fit with no checkpoint with new optimisers."""
    wraps_optimizers: bool = False
    """`self.optimizers()` gives LightningOptimizers under automatic optimisation too."""
    ignores_weight: bool = False
    """The key "weight" in the output of `training_step` is the user's own, and does not weigh the loss."""
    logs_as_lightning: bool = False
    """Logged tensors have torch's default dtype, loggers get `metrics` by keyword, and `callback_metrics` holds no
    step values of an evaluation."""


INSTEPS = Conventions()
LIGHTNINGS = Conventions(*[True] * len(fields(Conventions)))

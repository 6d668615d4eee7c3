"""Why two runs differ. Each cause rests on something that was seen in a run."""

import math

import torch
from torch import Tensor, nn

from instep.step.statistics.sync_batchnorm import batch_norms
from instep.strategies.errors import listed

from .differences import Difference, unlike
from .recorder import GRADIENT, METRIC, RETURNED, Recorder

_SHARES = "Join the shares with `self.all_gather` or `self.gather_objects`, or use torchmetrics."


def noise(model: nn.Module) -> str:
    """A name for the noise in the step of `model`, for a message: its first dropout layer, if it has one."""
    modules = model.named_modules()
    layers = [name for name, layer in modules if "Dropout" in type(layer).__name__ and vars(layer).get("p", 1)]
    return f"dropout (`{layers[0]}`)" if layers else "random noise"


def unrepeatable(first: Difference) -> str:
    """The cause if two runs on one device differ, `first` in this place."""
    return (
        f"two runs on one device differ too, in {first.kind} `{first.name}`, so this says nothing of the strategy. "
        "Look for a generator that is made without a seed, a data source that is used up, or set deterministic=True."
    )


def not_from_sharing(first: Difference, ours: Recorder, alone: Recorder, tolerance: float) -> str:
    """The cause if even the one-replica run `alone` differs from `ours` beyond `tolerance`, `first` in this place."""
    evidence = "the strategy differs even with one replica, so the loss is not at fault"
    if names := list(unlike(ours.at_start, alone.at_start, tolerance)):
        return (
            f"{evidence}: {listed(names)} reached the rank with another value, or not at all. Look at `__getstate__` "
            "or `__reduce__` of its class, or start the script with torchrun, which sends nothing."
        )
    if first.kind == RETURNED:
        return f"{evidence}: `{first.name}` does not come back from the rank as it is there. Look at its pickling."
    return (
        f"{evidence}. Something that the code uses is different in a rank's process: see any warning above. Set it up "
        "in the `setup` hook, or start the script with torchrun, which runs all of it in each rank."
    )


def from_sharing(
    first: Difference, model: nn.Module, synchronised: bool, ours: Recorder, theirs: Recorder, replicas: int
) -> list[str]:
    """The causes if the runs differ only where batches are shared out.

    Args:
        first: The first difference.
        model: The user's model.
        synchronised: Whether `sync_batchnorm` is on.
        ours: The run on one device.
        theirs: The run under the strategy.
        replicas: The number of replicas in that run.
    """
    if first.kind == METRIC and not (ours.untied or theirs.untied):
        return [
            f"the weights agree, so `{first.name}` depends on how the batches are shared out. A logged value must be a "
            f"mean over samples, or say with `batch_size` or `reduce_fx` what it is. {_SHARES}"
        ]
    if first.kind == RETURNED:
        return [f"the weights agree, so `{first.name}` was computed from only one replica's share. {_SHARES}"]
    causes = [*dict.fromkeys([*ours.untied, *theirs.untied])]
    if ours.own_generator:
        causes.append(
            "the step draws random noise from a generator that the model holds, which each replica or pass moves on by "
            "itself. Draw from torch's own, which exact_noise can tie to samples, or in the data set."
        )
    norms = [name for name, layer in batch_norms(model).items() if layer.training]
    if norms and not synchronised:
        causes.append(f"BatchNorm (`{norms[0]}`) sees only its replica's share. Set sync_batchnorm=True.")
    if theirs.splits and (problem := _collation_problem(ours.first_batch[0], theirs.first_batch)):
        causes.append(problem)
    return causes or [_loss_problem(first, ours, theirs, replicas)]


def _loss_problem(first: Difference, ours: Recorder, theirs: Recorder, replicas: int) -> str:
    whole, of_shares = (run.losses.get(first.step) for run in (ours, theirs))
    if first.kind != GRADIENT:
        return (
            f"none found in the loss, since that step's gradients agree. Something else writes to `{first.name}` from "
            "a replica's own share, or ends the run at another step."
        )
    sizes = [
        sum(float(own.abs().sum()) for own in run.tensors[first.step, GRADIENT].values()) for run in (ours, theirs)
    ]
    if replicas > 1 and abs(sizes[1] * replicas - sizes[0]) < 0.1 * sizes[0]:
        return "the loss is a sum over samples, not a mean. Return the mean."
    if whole is None or of_shares is None or not theirs.splits or math.isclose(whole, of_shares, rel_tol=1e-7):
        return (
            "none found. Look for code that changes gradients, for values that a step keeps for the next, and for "
            "noise in a batch's hooks."
        )
    kept = " State that one step keeps for the next can also cause this." * bool(first.step)
    return (
        f"the loss is not a mean over samples: it is {whole:.6g} for the batch, and {of_shares:.6g} over its "
        f"shares.{kept} If it is a mean over something else, such as tokens, return {{'loss': ..., 'weight': count}}. "
        "Take a batch statistic with `self.global_mean`, and compare samples with each other through "
        "`self.all_gather`."
    )


def _collation_problem(whole: list[Tensor], shares: list[list[Tensor]]) -> str | None:
    shares = [share for share in shares if len(share) == len(whole)]
    for tensor, parts in zip(whole, zip(*shares, strict=True), strict=False):
        if len({part.shape[1:] for part in (tensor, *parts)}) > 1:
            return (
                "`collate_fn` pads each share to its own length, and the padding reaches the loss. "
                "Mask it out and return {'loss': ..., 'weight': count}, or pad to a fixed length."
            )
        if tensor.ndim and not torch.equal(tensor, torch.cat(parts)):
            return (
                "`collate_fn` or a transfer hook mixes samples, so a share is not a part of the whole batch. "
                "Mix in the data set, sample by sample, or in the step after `self.all_gather`."
            )
    return None

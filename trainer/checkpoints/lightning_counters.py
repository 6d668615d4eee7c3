"""The loop counters of Lightning's checkpoints: written so that it can resume ours, and read to resume its own."""

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl

from instep.core.progress import Progress, SavePoint


def header(progress: Progress) -> dict[str, Any]:
    """`progress` under Lightning's keys. Without `loops`, Lightning would silently restart its counters."""

    def tracker(count: int, stages: str = "ready started processed completed") -> dict[str, int]:
        return dict.fromkeys(stages.split(), count)

    def both(total: int, current: int, *stages: str) -> dict[str, Any]:
        return {"total": tracker(total, *stages), "current": tracker(current, *stages)}

    ended, begun = progress.save_point is SavePoint.AFTER_EPOCH, bool(progress.batch or progress.save_point)
    epochs = tracker(progress.epoch) | {"ready": progress.epoch + begun, "started": progress.epoch + begun}
    epochs["processed"] += ended
    idle = {"state_dict": {}, "batch_progress": both(0, 0) | {"is_last_batch": False}}
    steps = both(progress.global_step, 0, "ready completed")
    fit_loop = {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.step},
        "epoch_loop.batch_progress": both(progress.total_batches, progress.batch)
        | {"is_last_batch": progress.last_batch},
        "epoch_loop.scheduler_progress": both(0, 0, "ready completed"),
        "epoch_loop.automatic_optimization.state_dict": {},
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": both(progress.step, 0, "ready started completed")}
        },
        "epoch_loop.manual_optimization.state_dict": {},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
        "epoch_loop.val_loop.state_dict": {},
        "epoch_loop.val_loop.batch_progress": idle["batch_progress"],
        "epoch_progress": {"total": epochs, "current": epochs},
    }
    return {
        "epoch": progress.epoch,
        "global_step": progress.global_step,
        "pytorch-lightning_version": pl.__version__,
        "loops": {
            "fit_loop": fit_loop,
            "validate_loop": idle,
            "test_loop": idle,
            "predict_loop": {"state_dict": {}, "batch_progress": both(0, 0)},
        },
    }


def progress_in_loop(loop: Mapping[str, Any]) -> Progress:
    """The progress of a fit, from `loop`, the state dict of Lightning's `fit_loop`."""
    automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    steps = max(
        own["total"]["completed"] for own in (automatic, loop["epoch_loop.manual_optimization.optim_step_progress"])
    )
    return progress_of({"loops": {"fit_loop": loop}, "global_step": steps})


def progress_of(checkpoint: Mapping[str, Any]) -> Progress:
    """The progress that a `checkpoint` written by Lightning records."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    progress = Progress(epoch=checkpoint.get("epoch", 0), step=checkpoint.get("global_step", 0))
    if loop is not None:
        epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
        progress.total_batches = batches["total"]["processed"]
        progress.epoch = epochs["processed"]
        if epochs["started"] > epochs["processed"]:
            progress.batch, progress.last_batch = batches["current"]["processed"], batches["is_last_batch"]
            completed = batches["current"]["completed"] == progress.batch
            progress.save_point = SavePoint.AFTER_VALIDATION if completed else SavePoint.AFTER_BATCH
    return progress

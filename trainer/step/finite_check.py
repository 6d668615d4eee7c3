"""Saying where a NaN or an infinity came from."""

from collections.abc import Sequence

from torch import Tensor, nn

from instep.data.share import Share
from instep.optim.gradients import names_of_nonfinite
from instep.strategies.distributed.world import World
from instep.strategies.errors import NonFiniteError

_MOST_SHOWN = 64


class Evidence:
    def __init__(self, step: int, shares: Sequence[Share], losses: Sequence[tuple[Tensor, float]]) -> None:
        self.step, self.losses = step, losses
        self.batches = [(share.index, share.samples) for share in shares if share.size]

    def samples(self) -> str:
        indices = [index for _, samples in self.batches for index in samples or ()]
        batches = f"batch {', '.join(str(index) for index, _ in self.batches)}"
        more = f" and {len(indices) - _MOST_SHOWN} more" * (len(indices) > _MOST_SHOWN)
        return f"{batches}, samples {indices[:_MOST_SHOWN]}{more}" if indices else batches


def nonfinite_error(
    evidence: Evidence, world: World, model: nn.Module | None, bad_loss: bool, local: bool
) -> Exception:
    """A collective. `local` says that `model` holds this rank's own gradients, and not the average."""
    names = [] if model is None or bad_loss else names_of_nonfinite(list(model.named_parameters()))
    guilty = any(not loss.isfinite().all() for loss, _ in evidence.losses) if bad_loss else local and bool(names)
    reports = world.gather((guilty, evidence.samples(), names))
    ranks = [rank for rank, report in enumerate(reports) if report[0]] or range(world.size)
    where = "; ".join(f"rank {rank} ({reports[rank][1]})" for rank in ranks)
    names = next((report[2] for report in reports if report[2]), [])
    what = "loss" if bad_loss else f"gradient of `{names[0]}`" if names else "gradient"
    return NonFiniteError(
        f"The {what} is not finite at step {evidence.step}, on {where}. No checkpoint holds this update. "
        "Look at those samples, lower the learning rate, or set on_nonfinite='skip' to drop such steps."
    )

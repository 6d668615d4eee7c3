"""Finding a NaN or an infinity in an update, and saying where it came from."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn

from instep.core.precision import is_exhausted
from instep.core.progress import Progress
from instep.data.share import Share
from instep.optim.gradients import Gradients, names_of_nonfinite
from instep.strategies.distributed.world import World
from instep.strategies.errors import NonFiniteError

from .accumulator import FLAGS, IRREGULAR, LOSS, WEIGHT, ControlValues, GradientAccumulator, on_host, weight_factor

_MOST_SHOWN = 64


class UpdateRecord:
    """What an error must say about an update: its `step`, and this rank's `shares` and `losses`."""

    def __init__(self, step: int, shares: Sequence[Share], losses: Sequence[tuple[Tensor, float]]) -> None:
        self.step = step
        self.losses = losses
        self.batches = [(share.index, share.samples) for share in shares if share.size]

    def error(self, world: World, model: nn.Module | None, bad_loss: bool, own_gradients: bool) -> NonFiniteError:
        """A collective: the error that names the ranks and samples at fault.

        Args:
            world: The ranks, all of which must call this.
            model: Holds the gradients, if they are still there.
            bad_loss: Whether the loss is not finite, and not only a gradient.
            own_gradients: Whether `model` holds this rank's own gradients, and not the average.
        """
        names = [] if model is None or bad_loss else names_of_nonfinite(list(model.named_parameters()))
        at_fault = any(not loss.isfinite().all() for loss, _ in self.losses) if bad_loss else own_gradients and names
        reports = world.gather((bool(at_fault), self._samples(), names), "the report of a non-finite update")
        ranks = [rank for rank, report in enumerate(reports) if report[0]] or range(world.size)
        where = "; ".join(f"rank {rank} ({reports[rank][1]})" for rank in ranks)
        names = next((report[2] for report in reports if report[2]), [])
        what = "loss" if bad_loss else f"gradient of `{names[0]}`" if names else "gradient"
        return NonFiniteError(
            f"The {what} is not finite at step {self.step}, on {where}. No checkpoint holds this update. "
            "Look at those samples, lower the learning rate, or set on_nonfinite='skip' to drop such steps."
        )

    def _samples(self) -> str:
        indices = [index for _, samples in self.batches for index in samples or ()]
        batches = f"batch {', '.join(str(index) for index, _ in self.batches)}"
        more = f" and {len(indices) - _MOST_SHOWN} more" * (len(indices) > _MOST_SHOWN)
        return f"{batches}, samples {indices[:_MOST_SHOWN]}{more}" if indices else batches


class FiniteCheck:
    """Reads an update's control values and checks its gradients before the optimisers step. All ranks decide alike.

    Args:
        accumulator: Holds the update.
        progress: For the step in messages.
        skips: Whether to drop a non-finite update with a warning, and not raise.
        recompute: Computes the update's gradients again.
    """

    def __init__(
        self, accumulator: GradientAccumulator, progress: Progress, skips: bool, recompute: Callable[[], object]
    ) -> None:
        self.accumulator = accumulator
        self.model = accumulator.model
        self.world = accumulator.world
        self.progress = progress
        self.skips = skips
        self.recompute = recompute
        self.flags: Sequence[float] = ()
        """The loop's flags as last read: above 0 where any rank raised one."""
        self._clear_flag: Tensor | None = None
        self.overflow: Tensor | None = None
        """1 if the update overflowed and 0 if not, still on the device. None if the host has already decided."""

    def read(self, control: ControlValues) -> float | Tensor | None:
        """Take the flags from `control`. Returns the gradients' factor, or None if no rank had a loss with weight."""
        with self.world.heartbeat.waiting_for_device:
            values = on_host(control)
        self.flags = values[FLAGS:]
        return self.accumulator.factor(values) if values[WEIGHT] else None

    def check_finite(self, gradients: Gradients, control: ControlValues) -> bool:
        """Whether to apply the update. It raises if `gradients` or the loss in `control` are beyond rescue."""
        bad_loss = not math.isfinite(control[LOSS])
        flag = gradients.nonfinite(self.model.device, self._clear_flag)
        with self.world.heartbeat.waiting_for_device:
            bad_gradient = bool(flag.item())
        self._clear_flag = None if bad_gradient else flag
        scaler = self.model.precision.scaler
        if scaler is not None and not bad_loss:
            scaler.update(overflow=bad_gradient)
            if bad_gradient and not is_exhausted(scaler.get_scale()):
                return False
        if not (bad_loss or bad_gradient):
            return True
        if not self.skips:
            raise self._error(bad_loss)
        warnings.warn(
            f"Skipping an update whose loss or gradient is not finite, at step {self.progress.step}.", stacklevel=1
        )
        return False

    def catch_up(self) -> None:
        """Finish any check that is still open. Nothing is saved or evaluated before this."""

    def was_applied(self) -> bool:
        """Whether the latest update, for which `overflow` was set, moved the weights. This waits for the device."""
        return True

    def _record(self) -> UpdateRecord:
        return UpdateRecord(self.progress.step, self.accumulator.window.shares, self.accumulator.losses)

    def _error(self, bad_loss: bool) -> NonFiniteError:
        record, own_gradients = self._record(), self.world.size == 1
        if not bad_loss and not own_gradients:  # averaging spread the NaN to every rank: find its source
            self.accumulator.local_only = True
            own_gradients = self.model.strategy.recompute_own_gradients(self.recompute)
        return record.error(self.world, self.model.module, bad_loss, own_gradients)


class LateFiniteCheck(FiniteCheck):
    """The same check for an accelerator, read one update late, so that the host never waits for the current one."""

    device_can_skip: Callable[[], bool] = bool
    """Under a loss scale: whether the device can skip an overflowed update without the host knowing of it."""
    _open: tuple[Tensor, torch.Event, UpdateRecord] | None = None
    """The last update's result on its way to the host, and the event of its arrival."""

    def read(self, control: ControlValues) -> float | Tensor | None:
        self.catch_up()
        if not self.accumulator.window.weight:
            with self.world.heartbeat.waiting_for_device:
                values = on_host(control)
            if not values[WEIGHT]:
                self.flags = [max(pair) for pair in zip_longest(self.flags, values[FLAGS:], fillvalue=0.0)]
                return None
        scaler = self.model.precision.scaler
        if isinstance(control, Tensor):
            factor = torch.where(control[IRREGULAR] > 0, control[WEIGHT].reciprocal(), 1.0)
            return factor if scaler is None else factor / scaler.scale.to(factor.device)
        self.flags = control[FLAGS:]
        return weight_factor(control) if scaler is None else weight_factor(control) / scaler.scale

    def check_finite(self, gradients: Gradients, control: ControlValues) -> bool:
        watched = control[LOSS:] if isinstance(control, Tensor) else control[LOSS].reshape(1)
        bad_gradient, scaler = gradients.nonfinite(watched.device), self.model.precision.scaler
        if scaler is not None:
            scaler.update(bad_gradient[0])
            watched = torch.cat([watched, scaler.scale.to(watched).reshape(1)])
        values, waits = torch.cat([bad_gradient.to(watched.dtype), watched]), watched.device.type == "mps"
        copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=not waits)
        copy.copy_(values, non_blocking=not waits)
        arrived = torch.Event(values.device)
        arrived.record(torch.accelerator.current_stream(values.device))
        self._open = copy, arrived, self._record()
        self.overflow = bad_gradient[0].clamp(max=1) if scaler is not None and self.device_can_skip() else None
        return scaler is None or self.overflow is not None or self.was_applied()

    def was_applied(self) -> bool:
        return not self._arrived()[0]

    def catch_up(self) -> None:
        self.flags = ()
        if self._open is not None:
            (bad_gradient, loss, *flags), record, self._open = self._arrived(), self._open[2], None
            overflow = self.model.precision.scaler is not None and not is_exhausted(flags.pop())
            self.flags = flags
            if (bad_gradient and not overflow) or not math.isfinite(loss):
                raise record.error(self.world, None, not math.isfinite(loss), own_gradients=self.world.size == 1)

    def _arrived(self) -> list[float]:
        """Wait for the open check's values: whether a gradient was not finite, the loss, any flags, any loss scale."""
        assert self._open is not None
        with self.world.heartbeat.waiting_for_device:
            self._open[1].synchronize()
        return self._open[0].tolist()

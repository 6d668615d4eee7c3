"""The texts at the start and the end of a run."""

import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from instep.core.settings import Settings
from instep.data.share import bounds
from instep.metrics.entries import without_long_vectors
from instep.metrics.writer import only_numbers
from instep.strategies.base import Strategy
from instep.strategies.watchdog.heartbeat import Heartbeat, Phase

_KINDS = {
    "data": (Phase.DATA,),
    "compute": (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER),
    "checkpoints": (Phase.CHECKPOINT,),
    "hooks and logs": (Phase.HOOKS, Phase.LOGGING),
    "compiling": (Phase.COMPILING,),
    "start-up": (Phase.STARTUP,),
}
_WAITING = "waiting for other ranks"
_NOTABLE_SECONDS = 1.0


def opening(
    command: str, settings: Settings, strategy: Strategy, devices: Sequence[torch.device], batch: int | None, seed: int
) -> str:
    """A run's first line.

    Args:
        command: Such as "fit".
        settings: The Trainer's settings.
        strategy: This rank's strategy.
        devices: The devices of all ranks.
        batch: The size of a global batch, if it is known.
        seed: The run's seed.
    """
    names = [str(device) for device in devices]
    where = f"{len(names)} × cpu" if names[0] == "cpu" and len(names) > 1 else ", ".join(dict.fromkeys(names))
    if settings.num_nodes > 1:
        where += f" over {settings.num_nodes} nodes"
    parts = [f"strategy {strategy.name} on {where}", str(settings.precision), f"seed {seed}"]
    if strategy.world.link:
        parts.append(f"backend {strategy.world.link}")
    if batch:
        whole = command == "predict"
        parts.insert(1, f"whole batches of {batch}" if whole else _arithmetic(command, settings, strategy, batch))
    return f"instep {command}: " + " | ".join(parts)


def ending(
    step: int,
    metrics: Mapping[str, Tensor],
    constraints: Sequence[str],
    seconds: Sequence[Mapping[str, float]],
    folder: str,
) -> str:
    """A fit's last lines.

    Args:
        step: The final step.
        metrics: The final `callback_metrics`.
        constraints: One line of text for each constraint.
        seconds: Each rank's `seconds_spent`.
        folder: The run folder.
    """

    def is_fork(name: str) -> bool:  # of a value that is also there under its bare name
        return name.endswith(("_step", "_epoch")) and name.rpartition("_")[0] in metrics

    numbers = only_numbers(metrics)
    table = metrics_table({name: numbers[name] for name in without_long_vectors(numbers) if not is_fork(name)})
    lines = [f"finished at step {step}", table, *constraints, *time_report(seconds), f"run folder: {folder}"]
    return "\n".join(filter(None, lines))


def _arithmetic(command: str, settings: Settings, strategy: Strategy, size: int) -> str:
    ranks, each = strategy.world.mesh.data_size, len(strategy.replica_devices)
    count, kind = (ranks, "ranks") if each == 1 else (ranks * each, "replicas")
    text = f"global batch {size}"
    if count > 1:
        largest = bounds(size, count)[1]
        text += f" = {count} {kind} × {largest if size % count == 0 else f'{largest - 1} or {largest}'}"
    if settings.micro_batch_size is not None:
        text += f", in micro-batches of {settings.micro_batch_size}"
    if command == "fit" and settings.accumulate_grad_batches > 1:
        text += (
            f"; {settings.accumulate_grad_batches} accumulated = {size * settings.accumulate_grad_batches} per update"
        )
    return text


def model_summary(model: nn.Module) -> str:
    """The parameter counts of `model` and of its children."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return f"{type(model).__name__} has lazy layers, so its size is not known until the first step."
    children = dict(model.named_children())
    rows = [
        (name, type(child).__name__, f"{sum(p.numel() for p in child.parameters()):,}")
        for name, child in children.items()
    ]
    total = sum(p.numel() for p in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    megabytes = sum(p.numel() * p.element_size() for p in model.parameters()) / 1e6
    title = f"{type(model).__name__}: {total:,} parameters, {trainable:,} trainable, {megabytes:,.2f} MB"
    return "\n".join([title, *_table(rows)])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]


def metrics_table(metrics: Mapping[str, float]) -> str:
    """`metrics`, one to a line."""
    return "\n".join(_table([(name, f"{value:.6g}") for name, value in sorted(metrics.items())]))


def seconds_spent(heartbeat: Heartbeat) -> dict[str, float]:
    """This rank's time by kind of work, from its `heartbeat`."""
    heartbeat.enter(heartbeat.phase)
    spent = {kind: sum(heartbeat.seconds[phase] for phase in phases) for kind, phases in _KINDS.items()}
    return spent | {_WAITING: heartbeat.waiting.seconds}


def time_report(ranks: Sequence[Mapping[str, float]]) -> list[str]:
    """Where the time went, as a mean over the `seconds_spent` of all `ranks`, and what stands out."""
    mean = {kind: statistics.fmean(own[kind] for own in ranks) for kind in ranks[0]}
    total = sum(mean.values())
    shown = sorted((kind for kind in mean if mean[kind] >= total / 200), key=mean.__getitem__, reverse=True)
    lines = [f"time {total:.1f} s: " + ", ".join(f"{kind} {mean[kind] / total:.0%}" for kind in shown)]
    if mean["data"] > max(_NOTABLE_SECONDS, 0.3 * (mean["data"] + mean["compute"])):
        lines.append(
            f"The loader starves the model, for {mean['data']:.1f} s: raise num_workers, or do less per sample."
        )
    busy = [own["data"] + own["compute"] for own in ranks]
    slowest = busy.index(max(busy))
    if others := busy[:slowest] + busy[slowest + 1 :]:
        usual = statistics.median(others)
        if busy[slowest] > max(1.25 * usual, usual + _NOTABLE_SECONDS):
            cause = max(("data", "compute"), key=lambda kind: ranks[slowest][kind] - mean[kind])
            lines.append(
                f"Rank {slowest} is slow, mostly in {cause}: it worked for {busy[slowest]:.1f} s and the others for "
                f"{usual:.1f} s, so they waited."
            )
    return lines

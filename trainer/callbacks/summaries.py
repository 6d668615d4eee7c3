"""The texts at the start and the end of a run."""

import statistics
from collections.abc import Mapping, Sequence

from torch import nn

from instep.data.share import bounds
from instep.runtime.request import LOADER_STAGES
from instep.runtime.session import Session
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


def opening(session: Session) -> str:
    """A collective."""
    trainer, command = session.trainer, session.request.command
    devices = [str(device) for own in session.world.gather(session.site.devices) for device in own]
    where = f"{len(devices)} × cpu" if devices[0] == "cpu" and len(devices) > 1 else ", ".join(dict.fromkeys(devices))
    if trainer.num_nodes > 1:
        where += f" over {trainer.num_nodes} nodes"
    parts = [f"strategy {session.strategy.name} on {where}", str(trainer.precision), f"seed {session.seed}"]
    feeds = session.feeds(LOADER_STAGES[command][0])
    if feeds and (size := feeds[0].source.batch_size):
        parts.insert(1, _arithmetic(session, size) if command != "predict" else f"whole batches of {size}")
    return f"instep {command}: " + " | ".join(parts)


def _arithmetic(session: Session, size: int) -> str:
    trainer, ranks, each = session.trainer, session.world.size, len(session.strategy.replica_devices)
    count, kind = (ranks, "ranks") if each == 1 else (ranks * each, "replicas")
    text = f"global batch {size}"
    if count > 1:
        largest = bounds(size, count)[1]
        text += f" = {count} {kind} × {largest if size % count == 0 else f'{largest - 1} or {largest}'}"
    if trainer.micro_batch_size is not None:
        text += f", in micro-batches of {trainer.micro_batch_size}"
    if session.request.command == "fit" and trainer.accumulate_grad_batches > 1:
        text += f"; {trainer.accumulate_grad_batches} accumulated = {size * trainer.accumulate_grad_batches} per update"
    return text


def model_summary(model: nn.Module) -> str:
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
    return "\n".join(_table([(name, f"{value:.6g}") for name, value in sorted(metrics.items())]))


def seconds_spent(heartbeat: Heartbeat) -> dict[str, float]:
    heartbeat.enter(heartbeat.phase)
    spent = {kind: sum(heartbeat.seconds[phase] for phase in phases) for kind, phases in _KINDS.items()}
    return spent | {_WAITING: heartbeat.waiting.seconds}


def time_report(ranks: Sequence[Mapping[str, float]]) -> list[str]:
    """Where the time went, as a mean over the ranks, and what stands out."""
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

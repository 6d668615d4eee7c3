"""What `plan` has found, as text and as JSON."""

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any

from instep.strategies.names import CLASSES

from .ledger import Memory
from .search import MOST_SAMPLES
from .sizes import show

HEADROOM = 0.1
"""The part of a device that is kept for CUDA's context, the kernels' workspaces and fragmentation."""

_COLUMNS = ("peak", "weights", "gradients", "optimiser", "activations", "buffers", "sent", "checkpoint")
_HEADS = (*_COLUMNS, "samples", "most", "fits")
_LABEL_WIDTH = 34


@dataclass
class Estimate:
    """What one candidate takes. Sizes are in bytes, and None stands for what is not known."""

    strategy: str
    options: dict[str, Any]
    """The strategy's options for this candidate."""
    is_configured: bool = False
    """Whether it is the strategy that the user has set."""
    problem: str | None = None
    """Why it cannot run, or why its step could not be followed."""
    memory: Memory | None = None
    """On the fullest device at its peak. With a `problem`, it has no activations."""
    peak: int | None = None
    peak_of_rank: int | None = None
    """The peak of all the devices of one rank together."""
    sent: int | None = None
    """The bytes that one rank sends in one update."""
    checkpoint: int | None = None
    share: int | None = None
    """The number of samples that one replica gets from a batch."""
    micro_batch: int | None = None
    """The number of samples in one pass, as configured."""
    largest_micro_batch: int | None = None
    least_peak: int | None = None
    """The peak with one sample in a pass. Set only if not even that fits."""
    fits: bool | None = None
    """Whether it fits as configured."""
    micro_batches: str = "exact"
    """Whether `micro_batch_size` would be "exact", "inexact" because of BatchNorm, or "refused"."""

    @property
    def label(self) -> str:
        """The strategy and its options."""
        shown = (name if isinstance(own, list | bool) else f"{name}={own}" for name, own in self.options.items())
        return " ".join([self.strategy, *shown])

    def row(self) -> str:
        """Its line in the table."""
        label = self.label + " (as set)" * self.is_configured
        label = f"{label}\n{'':{_LABEL_WIDTH}}" if len(label) > _LABEL_WIDTH else f"{label:{_LABEL_WIDTH}}"
        if (memory := self.memory) is None:
            return f"{label}  cannot run: {self.problem}"
        in_step = [None, None] if self.peak is None else [memory.activations, memory.buffers]
        sizes = [self.peak, memory.weights, memory.gradients, memory.optimizer, *in_step, self.sent, self.checkpoint]
        most = f"{self.largest_micro_batch}{'+' * (self.largest_micro_batch == MOST_SAMPLES)}"
        counts = [self.micro_batch or "?", "?" if self.largest_micro_batch is None else most]
        fits = {None: "?", True: "yes", False: "no"}[self.fits]
        return label + _cells([*("?" if own is None else show(own) for own in sizes), *counts, fits])


def _cells(texts: list[Any]) -> str:
    widths = [max(len(head), 7 if head in _COLUMNS else 6) for head in _HEADS]
    return "".join(f"  {text:>{width}}" for text, width in zip(texts, widths, strict=True))


@dataclass
class Plan:
    """The result of `Trainer.plan`. It is true unless nothing fits, and prints as a report."""

    command: str
    """The call that was planned: "fit", or "predict" for a model that has no `training_step`."""
    devices: int
    """The number of devices on each machine."""
    num_nodes: int
    device_memory: int | None
    on_gpus: bool = True
    estimates: list[Estimate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    guessed_at: list[str] = field(default_factory=list)
    """The lines at which the step reads values that depend on the weights. Its activations are then uncertain."""
    doubts: list[str] = field(default_factory=list)
    """The `notes` that say why a real run may take more memory."""
    best: Estimate | None = None
    """The simplest candidate that fits, if need be in micro-batches."""
    micro_batch_size: int | None = None
    """The setting that `best` needs, if any."""
    typed: list[str] | None = None
    """The arguments of `instep plan`. None if it was called from Python."""

    @property
    def budget(self) -> int | None:
        """The bytes of a device that tensors may take."""
        return None if self.device_memory is None else int(self.device_memory * (1 - HEADROOM))

    @property
    def overrides(self) -> list[str] | None:
        """The command-line overrides that make the run fit. None if nothing is known to fit."""
        if (best := self.best) is None:
            return None
        words = [] if best.is_configured else [f"strategy={best.strategy}"]
        words += [f"strategy.{name}={_as_override(own)}" for name, own in best.options.items() if words]
        return words + [f"trainer.micro_batch_size={self.micro_batch_size}"] * bool(self.micro_batch_size)

    def __bool__(self) -> bool:
        return self.best is not None or self.device_memory is None

    def heading(self) -> str:
        """The lines above the table's rows."""
        cluster = (
            f"{self.num_nodes} machines × " * (self.num_nodes > 1)
            + f"{self.devices} {'GPU' if self.on_gpus else 'CPU'}(s)"
        )
        if self.device_memory is not None and self.budget is not None:
            cluster += f" of {show(self.device_memory)}, of which tensors may take {show(self.budget)}"
        return f"instep plan: {self.command} on {cluster}\n\n{'':{_LABEL_WIDTH}}{_cells(list(_HEADS))}"

    def ending(self) -> str:
        """The lines below the table: the legend, the notes and the verdict."""
        legend = (
            "Memory is that of the fullest device at its peak. sent: by one rank in an update. samples: in one pass, "
            "as set. most: the largest micro-batch that fits."
        )
        return "\n".join(["", legend, *(f"note: {own}" for own in self.notes), "", self._verdict()])

    def __str__(self) -> str:
        return "\n".join([self.heading(), *(own.row() for own in self.estimates), self.ending()])

    def as_dict(self) -> dict[str, Any]:
        """All of it in plain values, as `--json` prints it."""
        plain = {name: own for name, own in asdict(self).items() if name not in ("best", "micro_batch_size", "typed")}
        return plain | {"budget": self.budget, "overrides": self.overrides, "verdict": self._verdict()}

    def _verdict(self) -> str:
        if self.budget is None:
            way = "--device-memory 80GB" if self.typed is not None else "device_memory='80GB'"
            return f"To see what fits, give the memory of one device, as in {way}."
        if self.best is None:
            return self._nothing_fits(self.budget)
        fits = "probably fits" if self.guessed_at or self.doubts else "fits"
        if not self.overrides:
            return f"It {fits} as it is."
        inexact = self.micro_batch_size and self.best.micro_batches == "inexact"
        caveat = ", though BatchNorm then takes its statistics from each micro-batch" * bool(inexact)
        return (
            f"The simplest way that {fits}{caveat}:\n  {self._in_python() if self.typed is None else self._command()}"
        )

    def _nothing_fits(self, budget: int) -> str:
        measured = [own for own in self.estimates if own.peak is not None]
        if smaller := [own for own in measured if own.largest_micro_batch]:
            best = max(smaller, key=lambda own: own.largest_micro_batch or 0)
            return (
                f"Nothing fits with this batch, and the model cannot run in micro-batches. Under `{best.label}` a "
                f"replica has {best.share} samples, and is {show((best.peak or 0) - budget)} over. It has room for "
                f"{best.largest_micro_batch}: lower the batch size, or add devices."
            )
        if not measured:
            return "Nothing is known to fit, since the step could not be followed."
        nearest = min(measured, key=lambda own: own.least_peak or own.peak or 0)
        least = nearest.least_peak or nearest.peak or 0
        return (
            f"Nothing fits. The nearest is `{nearest.label}` with one sample in a pass: {show(least)}, which is "
            f"{show(least - budget)} too much. Add devices, or try a lower precision or a smaller batch."
        )

    def _command(self) -> str:
        words = self.overrides or []
        replaced = {word.partition("=")[0] for word in words}

        def stays(word: str) -> bool:
            key = word.partition("=")[0].lstrip("+")
            return key not in replaced and not ("strategy" in replaced and key.startswith("strategy."))

        return shlex.join(["instep", self.command, *filter(stays, self.typed or ()), *words])

    def _in_python(self) -> str:
        assert self.best is not None
        options = ", ".join(f"{name}={own!r}" for name, own in self.best.options.items())
        strategy = (
            f"instep.strategies.{CLASSES.get(self.best.strategy)}({options})" if options else repr(self.best.strategy)
        )
        arguments = [f"strategy={strategy}"] * (not self.best.is_configured)
        arguments += [f"micro_batch_size={self.micro_batch_size}"] * bool(self.micro_batch_size)
        arguments += [f"devices={self.devices}", *[f"num_nodes={self.num_nodes}"] * (self.num_nodes > 1)]
        return f"Trainer({', '.join(arguments)}, ...)"


def _as_override(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{own}' for key, own in value.items())}}}"
    return str(value).lower() if isinstance(value, bool) else str(value)

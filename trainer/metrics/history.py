"""The logged series of a Trainer, and their figure."""

import io
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from instep.strategies.errors import ConfigError, suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STAGES = ("train", "val", "test")


class Series(NamedTuple):
    """What was logged under one name."""

    steps: list[int]
    values: list[float]


class History(Mapping[str, Series]):
    """`history["val/loss"]` is that name's steps and values, as the loggers got them."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        self.bounds: dict[str, float] = {}
        """Each constraint's bound, by the name under which its value is logged."""

    def __getitem__(self, name: str) -> Series:
        return self.series[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.series)

    def __len__(self) -> int:
        return len(self.series)

    def __repr__(self) -> str:
        return f"History({', '.join(f'{name}: {len(series.steps)} values' for name, series in self.items())})"

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Append the `values` that were logged at `step`."""
        for name, value in values.items():
            series = self.series.setdefault(name, Series([], []))
            series.steps.append(step)
            series.values.append(value)

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step` updates."""
        for series in self.series.values():
            kept = sum(logged < step for logged in series.steps)
            del series.steps[kept:], series.values[kept:]

    def plot(self, *names: str, path: str | PathLike[str] | None = None) -> "Figure":
        """Draw the series. One quantity's stages share a panel, and a constraint's panel shows its bound.

        Args:
            names: The series to draw; by default all.
            path: A file to save the figure in.
        """
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ConfigError("Plotting needs matplotlib: install instep with the `plot` extra.") from None
        for name in names:
            if name not in self:
                raise ConfigError(f"Nothing was logged as {name!r}.{suggest(name, self)}")
        panels: dict[str, list[str]] = {}
        for name in names or [name for name in self if "/violation" not in name]:
            panels.setdefault(_quantity(name), []).append(name)
        if not panels:
            raise ConfigError("There is nothing to plot: no value has been logged yet.")

        class Shown(Figure):
            """A figure that a notebook shows without pyplot."""

            def _repr_png_(self) -> bytes:
                self.savefig(data := io.BytesIO(), format="png", dpi=90)
                return data.getvalue()

        columns = min(3, len(panels)) if len(panels) != 4 else 2
        rows = -(-len(panels) // columns)
        figure = Shown(figsize=(4.2 * columns, 3.0 * rows), layout="constrained")
        for number, title in enumerate(sorted(panels, key=lambda title: ("/" in title, title)), 1):
            self._draw(figure.add_subplot(rows, columns, number), title, panels[title])
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _draw(self, axes: Any, title: str, names: list[str]) -> None:
        for name in sorted(names):
            steps, values = self[name]
            stage = next((index for index, stage in enumerate(_STAGES) if name.startswith(stage)), 0)
            faint = name.endswith("_step") and len(names) > 1
            marker = "o" if len(steps) < 3 else None
            axes.plot(steps, values, label=name, color=f"C{stage}", alpha=0.35 if faint else 1, marker=marker)
        if title in self.bounds:
            axes.axhline(self.bounds[title], color="black", linestyle="--", linewidth=1, label="bound")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small", frameon=False)


def _quantity(name: str) -> str:
    name = name.removesuffix("_step").removesuffix("_epoch")
    for stage in _STAGES:
        if name.startswith((f"{stage}/", f"{stage}_")):
            return name[len(stage) + 1 :]
    return name

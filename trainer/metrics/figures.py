"""Curves of one run, or of several laid over each other."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from instep.folders import atomic
from instep.strategies.errors import ConfigError, suggest

from .entries import CONSTRAINT, without_long_vectors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STAGES = ("train", "val", "test")
_DASHES = ("--", "-", "-.")  # of the stages, where the colour stands for the run
_LONGEST_LABEL = 90
_PANEL_CHARACTERS = 46  # of a legend's text, across one panel


class Curves(NamedTuple):
    """One run's steps and values by name, and its constraints' bounds."""

    series: Mapping[str, tuple[Sequence[int], Sequence[float]]]
    bounds: Mapping[str, float]


def draw(runs: Mapping[str, Curves], names: Sequence[str], path: atomic.FilePath | None) -> "Figure":
    """A panel for each quantity in `names`, or for all, with the `runs` by their labels. It is saved at `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("Plotting needs matplotlib: install instep with the `plot` extra.") from None
    panels: dict[str, list[str]] = {}
    logged = (name for run in runs.values() for name in run.series if "/violation" not in name)
    for name in names or without_long_vectors(logged, keep=4):
        panels.setdefault(_split(name)[1], []).append(name)
    if not panels:
        raise ConfigError("There is nothing to plot: no value has been logged yet.")

    class Shown(Figure):
        """A figure that a notebook shows without pyplot."""

        def _repr_png_(self) -> bytes:
            self.savefig(data := io.BytesIO(), format="png", dpi=90)
            return data.getvalue()

    rows = _rows(sorted(panels))
    columns = max(map(len, rows))
    width, longest = max(4.4 * columns, 6), min(max(map(len, runs)), _LONGEST_LABEL)
    abreast = max(int(width / (0.07 * longest + 0.7)), 1)  # run labels in one row of the legend
    legend_height = 0.22 * math.ceil(len(runs) / abreast) * (len(runs) > 1)
    figure = Shown(figsize=(width, 3.2 * len(rows) + legend_height), layout="constrained")
    for row, titles in enumerate(rows):
        for column, title in enumerate(titles):
            _draw_panel(figure.add_subplot(len(rows), columns, row * columns + column + 1), title, panels[title], runs)
    if len(runs) > 1:
        keys = [(label, {"color": _colour(number, len(runs))}) for number, label in enumerate(runs)]
        _legend(figure, keys, loc="outside upper left", ncols=abreast)
    if path is not None:
        kind = Path(path).suffix[1:].lower() or "png"
        if kind not in (kinds := figure.canvas.get_supported_filetypes()):
            raise ConfigError(f"A figure cannot be saved as {path}.{suggest(kind, kinds)}")
        with atomic.writing(path if Path(path).suffix else f"{path}.png") as file:
            figure.savefig(file, format=kind, dpi=120)
    return figure


def _split(name: str) -> tuple[int | None, str]:
    """The index of the stage that `name` starts with, and the quantity."""
    name = name.removesuffix("_step").removesuffix("_epoch")
    for index, stage in enumerate(_STAGES):
        if name.startswith((f"{stage}/", f"{stage}_")):
            return index, name[len(stage) + 1 :]
    return None, name


def _rows(titles: list[str]) -> list[list[str]]:
    """Each constraint gets a row of its own, with its value first."""
    constraints: dict[tuple[str, str], list[str]] = {}
    for title in titles:
        if found := CONSTRAINT.fullmatch(title):
            constraints.setdefault((found[1], found[3]), []).insert(0 if found[2] == "value" else 2, title)
    own_rows = [row for row in constraints.values() if len(row) > 1]
    rest = [title for title in titles if not any(title in row for row in own_rows)]
    width = max(map(len, own_rows)) if own_rows and len(rest) <= 6 else 2 if len(rest) == 4 else 3
    return [rest[start : start + width] for start in range(0, len(rest), width)] + own_rows


def _colour(number: int, count: int) -> Any:
    from matplotlib import colormaps

    if count > 20:
        return colormaps["turbo"](number / (count - 1))
    return colormaps["tab20"](2 * number % 20 + number // 10)  # the ten usual colours, and then their pale kin


def _draw_panel(axes: Any, title: str, names: list[str], runs: Mapping[str, Curves]) -> None:
    keys: dict[str, dict[str, Any]] = {}
    several, stages = len(runs) > 1, {_split(name)[0] for name in names}
    for number, run in enumerate(runs.values()):
        colour = _colour(number, len(runs))
        for name in sorted(name for name in names if name in run.series):
            (steps, values), stage = run.series[name], _split(name)[0] or 0
            style = {"color": colour if several else f"C{stage}", "marker": "o" if len(steps) < 3 else None}
            style["linestyle"] = _DASHES[stage] if several and len(stages) > 1 else "-"
            style["alpha"] = 0.3 if name.endswith("_step") and len(names) > 1 else 1
            axes.plot(*_unbroken(steps, values), label=_literal(name), **style)
            keys[name] = style | {"color": "dimgrey"} if several else style
        if title in run.bounds:
            dotted = {"color": "black", "linestyle": ":" if several else "--", "linewidth": 1.2}
            axes.axhline(run.bounds[title], label="bound", **dotted | {"color": colour if several else "black"})
            keys["bound"] = dotted
    axes.set(title=_literal(textwrap.fill(title, _PANEL_CHARACTERS - 10)), xlabel="step")
    axes.grid(alpha=0.25)
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    labels = [name if len(name) <= _PANEL_CHARACTERS else name.replace(title, "…") for name in keys]
    abreast = 2 if max(map(len, labels), default=0) < _PANEL_CHARACTERS // 2 else 1
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.22), "ncols": abreast}
    _legend(axes, list(zip(labels, keys.values(), strict=True)), **place)


def _unbroken(steps: Sequence[int], values: Sequence[float]) -> tuple[list[float], list[float]]:
    """The points, with a NaN gap wherever the steps go back, as when a later evaluation logs at step 0."""
    xs: list[float] = []
    ys: list[float] = []
    for step, value in zip(steps, values, strict=True):
        gap = [math.nan] if xs and step < xs[-1] else []
        xs += [*gap, step]
        ys += [*gap, value]
    return xs, ys


def _legend(owner: Any, keys: Sequence[tuple[str, dict[str, Any]]], **place: Any) -> None:
    """Add a legend. The labels are set afterwards, since matplotlib drops one that starts with an underscore."""
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], **style) for _, style in keys]
    legend = owner.legend(lines, ["."] * len(keys), fontsize="small", frameon=False, **place)
    for text, (label, _) in zip(legend.get_texts(), keys, strict=True):
        text.set_text(_literal(label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"))


def _literal(text: str) -> str:
    """`text` with its dollar signs escaped, since matplotlib would read them as a formula."""
    return text.replace("$", r"\$")

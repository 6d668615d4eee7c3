"""`instep compare`: the settings that differ between runs, beside their results, and their curves."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from instep.folders import atomic, locks, starts
from instep.metrics import figures
from instep.metrics.entries import ALL_MET, without_long_vectors
from instep.metrics.history import History, load_history
from instep.strategies.errors import ConfigError, suggest

from .errors import Parser

_ABSENT = "-"
_LONGEST_CELL = 60
Column = list[str]
"""A heading, and a cell for each run."""


@dataclass
class _Run:
    """What a run folder says of its run. Settings are by dotted key."""

    config: dict[str, Any] | None
    settings: dict[str, Any]
    history: History
    results: dict[str, float]
    is_live: bool


def main(arguments: list[str]) -> None:
    """The command, with its `arguments`."""
    parser = Parser("instep compare", description=__doc__.partition(": ")[2])
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs such as a sweep's")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME", help="show only these; may repeat")
    parser.add_argument("--plot", default="compare.png", metavar="FILE", help="for the curves; default: compare.png")
    given, folders = parser.parse_intermixed_args(arguments), []
    for named in given.runs:
        path = Path(atomic.absolute(named))
        if not path.is_file() and not (found := starts.run_folders(path)):
            raise ConfigError(f"{named} holds no run." if path.is_dir() else f"There is no run folder {named}.")
        folders += [] if path.is_file() else found  # a pattern such as sweep/* also matches files
    if not folders:
        raise ConfigError(f"{given.runs[0]} is a file. Name the folders of runs.")
    show(list(dict.fromkeys(folders)), Path(given.plot), given.metric)


def show(folders: Sequence[Path], figure: Path, metrics: Sequence[str] = ()) -> None:
    """Print the table of the runs in `folders`, and draw their curves in `figure`: all, or only the `metrics`."""
    runs = [_read(folder) for folder in folders]
    home = os.path.commonpath([folder.parent for folder in folders])
    names = [starts.shown(str(folder.relative_to(home))) for folder in folders]
    logged = sorted({name for run in runs for name in run.results})
    for name in metrics:
        if name not in logged:
            raise ConfigError(f"None of these runs has logged {name!r}.{suggest(name, logged)}")
    metrics = [*dict.fromkeys([*metrics, ALL_MET])] if metrics and ALL_MET in logged else metrics
    settings = _differing_settings(runs)
    results = [
        [starts.shown(name), *(_cell(run.results.get(name)) for run in runs)]
        for name in metrics or [own for own in without_long_vectors(logged) if not _is_detail(own, logged)]
    ]
    steps = ["last logged step", *(str(max(own.history.last_steps(), default=_ABSENT)) for own in runs)]
    rows = [name + " (live)" * run.is_live for name, run in zip(names, runs, strict=True)]
    print(f"runs in {home}" + ", with the same settings" * (not settings and len(runs) > 1))
    print(_table(["run", *rows], [*settings, *results, steps]))

    labels = ["  ".join([name, *(f"{own[0]}={own[row]}" for own in settings)]) for row, name in enumerate(names, 1)]
    curves = {label: figures.Curves(run.history, run.history.bounds) for label, run in zip(labels, runs, strict=True)}
    drawn = [name for name in metrics if any(name in run.history for run in runs)]
    if not find_spec("matplotlib"):
        print("For the curves, install instep with the `plot` extra.")
    elif drawn or (not metrics and any(run.history for run in runs)):
        figures.draw(curves, drawn, figure)
        print(f"curves: {atomic.absolute(figure)}")


def _cell(result: float | None) -> str:
    if isinstance(result, bool):
        return "yes" if result else "NO"
    return _ABSENT if result is None else f"{result:.5g}"


def _read(folder: Path) -> _Run:
    start = next(reversed(starts.read(folder)), starts.Start(home=folder))
    config = start.config() or start.config("config-test.yaml") or start.config("config-validate.yaml")
    root = start.folder or str(folder)

    def comparable(node: Any) -> dict[str, Any]:
        values = starts.flattened(node).items()
        return {key: starts.moved(own, root, "RUN") for key, own in values if key not in starts.OF_THE_CALL}

    history = load_history(folder) if (folder / "metrics.csv").exists() else History()
    results = history.last_values()
    if (summary := folder / starts.SUMMARY).exists():
        results = json.loads(summary.read_text()) | results  # a later `validate` may have had other settings
    is_live = locks.is_locked(starts.lock_file(folder))
    return _Run(config and comparable(config), comparable(start.settings), history, results, is_live)


def _is_detail(name: str, logged: Sequence[str]) -> bool:
    """Whether to leave `name` out of the table: another column repeats it, or the curves show it better."""
    bare = name.removesuffix("_step").removesuffix("_epoch")
    of_entry = any(own in name for own in ("/multiplier[", "/met["))
    return of_entry or "/violation" in name or (f"{bare}_epoch" in logged and not name.endswith("_epoch"))


def _differing_settings(runs: Sequence[_Run]) -> list[Column]:
    """A column for each setting that differs, read from the configs if all runs have one.

    Where a class differs, the arguments that only some runs have are left out.
    """
    from_configs = all(run.config for run in runs)
    everyone = [(run.config or {}) if from_configs or not run.settings else run.settings for run in runs]
    keys = dict.fromkeys(key for own in everyone for key in own)
    cells = {key: [starts.shown(own[key]) if key in own else _ABSENT for own in everyone] for key in keys}
    differing = [key for key in keys if len(set(cells[key])) > 1]
    swapped = tuple(key.removesuffix("_target_") for key in differing if key.endswith("._target_"))
    columns = []
    for key in differing:
        if key.endswith("._target_"):
            short = [own.rpartition(".")[2] for own in cells[key]]
            columns.append(
                [key.removesuffix("._target_"), *(short if len(set(short)) == len(set(cells[key])) else cells[key])]
            )
        elif len(set(cells[key]) - {_ABSENT, "null"}) > key.startswith(swapped):
            columns.append([key, *_shortened(cells[key])])
    return columns


def _shortened(cells: list[str]) -> list[str]:
    """`cells`, with long values cut down to the part where they begin to differ."""
    if max(map(len, cells)) <= _LONGEST_CELL:
        return cells
    present = [own for own in cells if own != _ABSENT]
    same = next((at for at, column in enumerate(zip(*present, strict=False)) if len(set(column)) > 1), 0)
    start = max(same - 10, 0)
    parts = [(own[start : start + _LONGEST_CELL], len(own) > start + _LONGEST_CELL) for own in cells]
    return ["…" * bool(start) + part + "…" * more if part else _ABSENT for part, more in parts]


def _table(names: Column, columns: Sequence[Column]) -> str:
    """The table as text. In a terminal, the columns that do not fit follow in a further block."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize

    def padded(column: Column) -> Column:
        widest = max(map(cell_len, column))
        return [cell + " " * (widest - cell_len(cell)) for cell in column]

    first = padded(names)
    blocks = [first]
    for column in map(padded, columns):
        if blocks[-1] is not first and cell_len(blocks[-1][0]) + 2 + cell_len(column[0]) > width:
            blocks.append(first)
        blocks[-1] = [f"{line}  {cell}" for line, cell in zip(blocks[-1], column, strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)

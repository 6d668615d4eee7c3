"""The logged series of a run."""

import csv
from array import array
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from instep.folders import atomic, starts
from instep.strategies.errors import ConfigError, suggest

from . import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Series(NamedTuple):
    """What was logged under one name."""

    steps: list[int]
    values: list[float]


class History(Mapping[str, Series]):
    """`history["val/loss"]` is that name's steps and values, as the loggers got them."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[array[int], array[float]]] = {}
        """Each name's steps and values, in arrays, which take a quarter of the memory of lists."""
        self.bounds: dict[str, float] = {}
        """Each constraint's bound, by the name under which its value is logged."""

    def __getitem__(self, name: str) -> Series:
        steps, values = self._columns[name]
        return Series(steps.tolist(), values.tolist())

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"History({', '.join(f'{name}: {count} values' for name, count in self.counts().items())})"

    @property
    def series(self) -> dict[str, Series]:
        """All series, by name."""
        return dict(self)

    def counts(self) -> dict[str, int]:
        """How many values each name has."""
        return {name: len(steps) for name, (steps, _) in self._columns.items()}

    def last_steps(self) -> list[int]:
        """The highest step of each name."""
        return [max(steps) for steps, _ in self._columns.values() if steps]

    def last_values(self) -> dict[str, float]:
        """Each name's last value at its highest step. An evaluation in another process logs at step 0."""
        columns = self._columns.items()
        return {name: values[-1 - steps[::-1].index(max(steps))] for name, (steps, values) in columns if steps}

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Append the `values` that were logged at `step`."""
        for name, value in values.items():
            if name not in self._columns:
                self._columns[name] = array("q"), array("d")
            steps, own = self._columns[name]
            steps.append(step)
            own.append(value)

    def add_rows(self, rows: Iterable[Mapping[str, str]]) -> None:
        """Append the `rows` of a `metrics.csv`. Texts that a hook has logged there are passed over."""
        for row in rows:
            values = {}
            for name, text in row.items():
                if text and name not in ("step", "epoch"):
                    try:
                        values[name] = float(text)
                    except ValueError:
                        continue
            if values:
                self.add(int(float(row["step"])), values)

    def keep(self, counts: Mapping[str, int]) -> None:
        """Forget all but the first values of each name, as many as `counts` says."""
        self._columns = {name: own for name, own in self._columns.items() if name in counts}
        for name, (steps, values) in self._columns.items():
            del steps[counts[name] :], values[counts[name] :]

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step` updates."""
        self.keep({name: sum(logged < step for logged in steps) for name, (steps, _) in self._columns.items()})

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each step and a column for each name. Of two values, the later counts."""
        try:
            import pandas
        except ImportError:
            raise ConfigError("A DataFrame needs pandas: install instep with the `tables` extra.") from None
        columns = {name: pandas.Series(values, steps, dtype=float) for name, (steps, values) in self.items()}
        frame = pandas.DataFrame({name: own[~own.index.duplicated("last")] for name, own in columns.items()})
        return frame.sort_index().rename_axis("step")

    def plot(self, *names: str, path: str | PathLike[str] | None = None) -> "Figure":
        """Draw the series. One quantity's stages share a panel, and a constraint has a row, with its bound.

        Args:
            names: The series to draw; by default all.
            path: A file to save the figure in.
        """
        for name in names:
            if name not in self:
                raise ConfigError(f"Nothing was logged as {name!r}.{suggest(name, self)}")
        return figures.draw({"": figures.Curves(self, self.bounds)}, names, path)


def load_history(folder: atomic.FilePath) -> History:
    """The history in the `metrics.csv` of the run folder `folder`. The run may still be going on."""
    path = Path(atomic.absolute(folder))
    path = path if path.is_file() else path / "metrics.csv"
    history = History()
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            history.add_rows(csv.DictReader(line for line in file if line.endswith("\n")))
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"There is no {path}. Name the folder of a run that had a CSV logger.") from None
    except (KeyError, ValueError, TypeError):
        raise ConfigError(
            f"{path} is not as a CSV logger writes it: in UTF-8, with commas and a `step` column."
        ) from None
    history.bounds = next((start.bounds for start in reversed(starts.read(path.parent))), {})
    return history

"""Where reduced values go: `callback_metrics`, the progress bar, the history and the loggers."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from instep.core import lightning_compat
from instep.strategies.errors import ConfigError

from .aggregator import Reduced
from .csv_compat import AppendingWriter, open_csv
from .history import History

Loggers = Callable[[], Sequence[Any]]

_FLUSH_SECONDS = 5.0


def only_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers in `metrics`, as floats. The user's code may have put anything into `callback_metrics`."""
    single = {name: own for name, own in metrics.items() if not isinstance(own, Tensor) or own.numel() == 1}
    return {name: float(own) for name, own in single.items() if isinstance(own, Tensor | Real)}


class Results:
    """The latest values. They are alike on all ranks, and outlive a run.

    Args:
        as_lightning: See `Conventions.logs_as_lightning`.
        dtype: The dtype of the values. None for torch's default.
    """

    def __init__(self, as_lightning: bool = False, dtype: torch.dtype | None = torch.float64) -> None:
        self.as_lightning = as_lightning
        self._dtype = dtype
        self.callback: dict[str, Tensor] = {}
        self.logged: dict[str, Tensor] = {}
        self.bar: dict[str, float] = {}
        self.history = History()

    def as_tensor(self, value: float) -> Tensor:
        """A reduced `value` as `callback_metrics` holds it."""
        with torch.inference_mode(False):
            return torch.tensor(float(value), dtype=self._dtype)

    def show(self, reduced: Mapping[str, Reduced], of_evaluation_step: bool = False) -> None:
        """Show `reduced` values, which may be `of_evaluation_step`, in the Trainer's metrics and the progress bar."""
        for name, (value, route) in reduced.items():
            tensor = self.as_tensor(value)
            if not (of_evaluation_step and self.as_lightning):
                self.callback |= {name: tensor, route.alias or name: tensor}
            if route.logger:
                self.logged[name] = tensor
            if route.prog_bar:
                self.bar[name] = value

    def start_call(self) -> None:
        """As `clear`, but with new dicts: a script may have kept a fit's `callback_metrics` while it tests."""
        self.callback, self.logged, self.bar = {}, {}, {}

    def clear(self) -> None:
        """Forget the latest values. The history stays."""
        for values in (self.callback, self.logged, self.bar):
            values.clear()


class Writer:
    """Sends reduced values to the history in `results`, and to what `loggers` returns, which is empty off rank 0."""

    def __init__(self, results: Results, loggers: Loggers) -> None:
        self.results = results
        self._loggers = loggers
        self._tables: dict[Any, AppendingWriter] = {}
        self.flushed = time.monotonic()
        self.written = 0
        """The number of rows that the loggers have been given."""

    @property
    def loggers(self) -> Sequence[Any]:
        """The current loggers, since a hook may assign `trainer.logger`. A new CSVLogger gets our writer."""
        loggers = self._loggers()
        for logger in loggers:
            if id(logger) not in self._tables and lightning_compat.is_logger(logger, "CSVLogger"):
                self._tables[id(logger)] = open_csv(logger)
        return loggers

    @property
    def tables(self) -> list[AppendingWriter]:
        """The writers of the CSV loggers."""
        return [self._tables[id(logger)] for logger in self.loggers if id(logger) in self._tables]

    def open(self) -> None:
        """Have the loggers start their runs and make their folders, which `setup` hooks expect to find."""
        for logger in sorted(self.loggers, key=lambda own: not lightning_compat.is_logger(own, "WandbLogger")):
            getattr(logger, "experiment", None)  # W&B comes first, since it may follow TensorBoard's files

    def start_afresh(self, folder: str | None = None) -> None:
        """Put aside each `metrics.csv` that is there already, or only the one in `folder`: another run wrote it."""
        for table in self.tables:
            if folder in (None, os.path.abspath(table.log_dir)):
                table.put_aside()

    def mark(self) -> dict[str, int]:
        """Flush, and return the count of rows in each `metrics.csv`, by its path."""
        self.flush()
        return {os.path.abspath(table.metrics_file_path): table.count() for table in self.tables}

    def rewind(self, marks: Mapping[str, int], step: int) -> None:
        """Drop the rows after the `marks` of a checkpoint from `step`. The resumed run will write them again."""
        history = self.results.history
        history.rewind(step)
        for table in self.tables:
            mark = _mark_of(os.path.abspath(table.metrics_file_path), marks)
            table.keep(sum(int(row["step"]) < step for row in table.rows()) if mark is None else mark)
        if self.tables and not any(history.counts().values()):
            history.add_rows(self.tables[0].rows())

    def undo_point(self) -> Callable[[], None]:
        """A function that takes back what is shown and written from now on. Only CSV loggers can take rows back."""
        results = self.results
        shown: list[tuple[Any, Any]] = [(own, dict(own)) for own in (results.callback, results.logged, results.bar)]
        counts, written = results.history.counts(), self.written

        def undo() -> None:
            for own, before in shown:
                own.clear()
                own.update(before)
            results.history.keep(counts)
            if self.written > written:
                self.flush()
                for table in self.tables:
                    table.keep(table.count() - (self.written - written))

        return undo

    def log_hyperparameters(self, model: Any, datamodule: Any) -> None:
        """Give the loggers the hyperparameters of `model` and `datamodule`, and the model's graph."""
        ours, theirs = (
            dict(o.hparams_initial) if lightning_compat.logs_hyperparameters(o) else {} for o in (model, datamodule)
        )
        for name in ours.keys() & theirs.keys() - {"_class_path", "_instantiator"}:  # LightningCLI adds these
            if repr(ours[name]) != repr(theirs[name]):
                raise ConfigError(f"The model and the data module both save a hyperparameter `{name}`. Rename one.")
        merged = {name: value for name, value in (ours | theirs).items() if name != "_class_path"}
        for logger in self.loggers:
            if any(map(lightning_compat.logs_hyperparameters, (model, datamodule))):
                logger.log_hyperparams(merged)
            logger.log_graph(model)
            logger.save()

    def write(self, reduced: Mapping[str, Reduced], step: int, epoch: int | None) -> None:
        """Log the `reduced` values under `step`, with a column for `epoch` unless that is None."""
        self.write_values({name: value for name, (value, route) in reduced.items() if route.logger}, step, epoch)

    def write_values(self, values: dict[str, float], step: int, epoch: int | None) -> None:
        """As `write`, for plain `values`. It sends nothing to other ranks."""
        if not values:
            return
        step = int(values.pop("step", step))
        self.results.history.add(step, values)
        self.written += 1
        row = values if epoch is None else {"epoch": epoch} | values
        for logger in self.loggers:
            if self.results.as_lightning:
                logger.log_metrics(metrics=row, step=step)
            else:
                logger.log_metrics(row, step=step)
        if time.monotonic() - self.flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Have the loggers write out what they hold."""
        self.flushed = time.monotonic()
        for logger in self.loggers:
            logger.save()

    def close(self, status: str) -> None:
        """End the loggers' runs with `status`, "success" or "failed"."""
        for logger in self.loggers:
            logger.finalize(status)


def _mark_of(path: str, marks: Mapping[str, int]) -> int | None:
    """The row count in `marks` for `path`, matched by path ending in case the folder has moved.

    None without marks, as for Lightning's checkpoints.
    """

    def alike(other: str) -> list[bool]:
        return [one == two for one, two in zip(other.split("/")[::-1], path.split("/")[::-1], strict=False)]

    return marks[max(marks, key=alike)] if marks else None

"""Lets Lightning's CSVLogger go on with an existing file. It relies on private names, which contract tests pin."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning.pytorch.loggers.csv_logs import ExperimentWriter

from instep.core import lightning_compat


class AppendingWriter(ExperimentWriter):
    """A CSV writer that appends to an existing `metrics.csv`. Lightning's would delete it."""

    _counted = (0, 0)
    """The bytes and the lines that `count` has seen, so that a checkpoint reads only what is new."""

    def _check_log_dir_exists(self) -> None:
        self._counted = (0, 0)
        self._read_header()

    def save(self) -> None:
        if self.metrics:
            self._read_header()  # the caller's writer and rank 0's take turns at one file
        super().save()

    def _read_header(self) -> None:
        self.metrics_keys = []
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    def _rewrite_with_new_header(self, fieldnames: list[str]) -> None:
        with self._fs.open(f"{self.metrics_file_path}.new", "w", newline="") as file:
            writer = csv.DictWriter(file, fieldnames)
            writer.writeheader()
            writer.writerows(self.rows())
        self._fs.mv(f"{self.metrics_file_path}.new", self.metrics_file_path)
        self._counted = (0, 0)

    def rows(self) -> Iterator[dict[str, str]]:
        """The rows that are whole. A kill may have cut the last one short."""
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                yield from csv.DictReader(line for line in file if line.endswith("\n"))

    def count(self) -> int:
        """The rows in the file."""
        if not self._fs.isfile(self.metrics_file_path):
            self._counted = (0, 0)
            return 0
        size, lines = self._counted
        with self._fs.open(self.metrics_file_path, "rb") as file:
            file.seek(size)
            while block := file.read(1 << 20):
                size, lines = size + len(block), lines + block.count(b"\n")
        self._counted = size, lines
        return max(lines - 1, 0)

    def keep(self, count: int) -> None:
        """Drop all but the first `count` rows, and those that are not written yet."""
        path = self.metrics_file_path
        self.metrics.clear()
        if count and self._fs.isfile(path):
            with self._fs.open(path, "rb") as old, self._fs.open(f"{path}.new", "wb") as new:
                new.writelines(line for line in islice(old, count + 1) if line.endswith(b"\n"))
            self._fs.mv(f"{path}.new", path)
        elif self._fs.isfile(path):
            self._fs.rm_file(path)
        self._check_log_dir_exists()

    def put_aside(self) -> None:
        """Give the file a numbered name, if there is one."""
        path = self.metrics_file_path
        if self._fs.isfile(path):
            names = (f"{path.removesuffix('.csv')}-{number}.csv" for number in range(1, 1 << 31))
            self._fs.mv(path, next(name for name in names if not self._fs.exists(name)))
            self._check_log_dir_exists()


def open_csv(logger: Any) -> AppendingWriter:
    """Give the CSV `logger` an appending writer, which takes over its old writer's pending rows and hyperparameters."""
    earlier = writer_of(logger)
    logger._experiment = writer = AppendingWriter(logger.log_dir)
    if earlier is not None:
        writer.metrics, writer.hparams = earlier.metrics, earlier.hparams
    return writer


def writer_of(logger: Any) -> Any:
    """The writer of `logger`, if it is a CSVLogger that has been used."""
    return logger._experiment if lightning_compat.is_logger(logger, "CSVLogger") else None

"""Lets Lightning's CSVLogger go on with an existing file. It relies on private names, which contract tests pin."""

import csv
import os
from typing import Any

from lightning.pytorch.loggers.csv_logs import ExperimentWriter


class AppendingWriter(ExperimentWriter):
    """Lightning's writer deletes the `metrics.csv` that it finds. This one goes on with it."""

    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    def _rewrite_with_new_header(self, fieldnames: list[str]) -> None:
        self.keep(None, fieldnames)

    def rows(self) -> list[dict[str, str]]:
        """The rows that are whole. A kill may have cut the last one short."""
        if not self._fs.isfile(self.metrics_file_path):
            return []
        with self._fs.open(self.metrics_file_path, "r", newline="") as file:
            return list(csv.DictReader(line for line in file if line.endswith("\n")))

    def count(self) -> int:
        """The rows in the file."""
        exists = self._fs.isfile(self.metrics_file_path)
        return max(self._fs.cat_file(self.metrics_file_path).count(b"\n") - 1, 0) if exists else 0

    def keep(self, count: int | None, fieldnames: list[str] | None = None) -> None:
        """Rewrite the file with its first `count` rows, under `fieldnames` if they are given."""
        rows, path = self.rows()[:count], self.metrics_file_path
        if rows:
            with self._fs.open(f"{path}.new", "w", newline="") as file:
                writer = csv.DictWriter(file, fieldnames or self.metrics_keys)
                writer.writeheader()
                writer.writerows(rows)
            self._fs.mv(f"{path}.new", path)
        elif self._fs.isfile(path):
            self._fs.rm_file(path)
            if fieldnames is not None:  # `save` has seen the file, and will not write a header
                self._fs.pipe_file(path, (",".join(fieldnames) + os.linesep).encode())


def open_csv(logger: Any) -> AppendingWriter:
    """Give a CSVLogger a writer that appends."""
    logger._experiment = writer = AppendingWriter(logger.log_dir)
    return writer

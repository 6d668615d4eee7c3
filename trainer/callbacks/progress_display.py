"""Shows a job's events: one bar in a terminal or a notebook, and plain lines anywhere else."""

import html
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table

from instep.loops.reporter import Answer, Bar
from instep.strategies.launch.signals import in_notebook

_SECONDS_BETWEEN_LINES = 30.0


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def _details(bar: Bar) -> str:
    parts = [f"{bar.rate:,.0f} samples/s" if bar.rate >= 10 else f"{bar.rate:.2g} samples/s"]
    if bar.seconds_left is not None:
        parts.append(f"{_clock(bar.seconds_left)} left")
    return "  ".join(parts + [f"{name} {value:.4g}" for name, value in bar.metrics.items()])


class Display:
    """Shows, in the caller's process, what the `Reporter` of rank 0 emits. Plain messages go to `inform`."""

    def __init__(self, inform: Callable[[str], object]) -> None:
        self._inform = inform
        self.lines = 0
        """The number of lines that the bar takes on the terminal now."""
        self.in_line = False
        """Whether other output has left a line unfinished."""
        self.drawing = False
        self.owner = os.getpid()
        self.cell: Any = None
        self.last_line = time.monotonic()

    def __call__(self, event: str | Bar | None) -> None:
        """Show an `event`: a text, a state of the bar, or None to close the bar."""
        if event is None:
            self.close()
        elif isinstance(event, Answer):
            print(event, flush=True)
        elif isinstance(event, str):
            self._inform(event)
        elif in_notebook():
            self._in_cell(event)
        elif getattr(sys.stdout, "isatty", bool)():
            self._in_terminal(event)
        elif event.milestone or time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            print(f"{event.title}  {_details(event)}", flush=True)

    def make_way(self, text: str) -> None:
        """Erase the bar before other `text` is written. It stays away until its next event, so a prompt survives."""
        if text and not self.drawing and os.getpid() == self.owner:
            self._replace("")
            self.in_line = text[-1:] not in ("\n", b"\n")

    def _in_terminal(self, bar: Bar) -> None:
        row = Table.grid(padding=(0, 1))
        for shrinks in (False, False, True):
            row.add_column(no_wrap=not shrinks)
        row.add_row(bar.title, ProgressBar(None if bar.fraction is None else 1.0, bar.fraction or 0, 20), _details(bar))
        console = Console(highlight=False, markup=False, emoji=False)
        self.drawing = True
        with console.capture() as captured:
            console.print(row)
        self._replace(captured.get().rstrip("\n"))

    def _replace(self, bar: str, erase: bool = True) -> None:
        """Write the text `bar`, which may be empty, in place of the one that is there."""
        if bar or self.lines:
            before = "\r\x1b[2K" + "\x1b[1A\x1b[2K" * (self.lines - 1) if self.lines else "\n" * self.in_line
            self.drawing = True
            try:
                print(before * erase + bar, end="", flush=True)
            finally:
                self.drawing = self.in_line = False
        self.lines = bar.count("\n") + 1 if bar and erase else 0

    def _in_cell(self, bar: Bar) -> None:
        from IPython.display import display

        value = "" if bar.fraction is None else f' value="{bar.fraction:.4f}"'
        text = f"{bar.title}  {_details(bar)}"
        content = {"text/html": f"<progress{value}></progress> <code>{html.escape(text)}</code>", "text/plain": text}
        if self.cell is None:
            self.cell = display(content, raw=True, display_id=True)
        else:
            self.cell.update(content, raw=True)

    def close(self) -> None:
        """Leave the bar as it is. A later one starts below it."""
        if self.lines:
            self._replace("\n", erase=False)
        self.cell = None

"""Shows a job's events: one bar in a terminal or a notebook, and plain lines anywhere else."""

import html
import sys
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from instep.loops.reporter import Bar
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
    """Lives in the caller's process, and shows what the `Reporter` of rank 0 emits."""

    def __init__(self) -> None:
        self.live: Live | None = None
        self.cell: Any = None
        self.last_line = time.monotonic()

    def __call__(self, event: str | Bar | None) -> None:
        """Show an `event`: a text, a state of the bar, or None to close the bar."""
        if event is None:
            self.close()
        elif isinstance(event, str):
            print(event, flush=True)
        elif in_notebook():
            self._in_cell(event)
        elif self.live is not None or sys.stdout.isatty():
            self._in_terminal(event)
        elif event.milestone or time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            print(f"{event.title}  {_details(event)}", flush=True)

    def _in_terminal(self, bar: Bar) -> None:
        if self.live is None:
            self.live = Live(console=Console(highlight=False, markup=False), auto_refresh=False)
            self.live.start()
        row = Table.grid(padding=(0, 1))
        for shrinks in (False, False, True):
            row.add_column(no_wrap=not shrinks)
        row.add_row(bar.title, ProgressBar(None if bar.fraction is None else 1.0, bar.fraction or 0, 20), _details(bar))
        self.live.update(row, refresh=True)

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
        if self.live is not None:
            self.live.stop()
        self.live = self.cell = None

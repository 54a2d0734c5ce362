"""A console on which users' text stays text, and which writes plain lines when it is not a terminal."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeps.folder.heartbeat import heartbeat
from sweeps.folder.results import Results
from sweeps.scheduling.halting import kind_of_error
from sweeps.wording import printable

# The longest that a wait goes without a line: at its start, and from then on.
FIRST_SILENCE_SECONDS, SILENCE_SECONDS = 10.0, 30.0


class Terminal:
    def __init__(self, *, quiet: bool = False, stderr: bool = False) -> None:
        # Jupyter gets plain lines. It sets FORCE_COLOR, but cannot redraw a table as a terminal does.
        self.console = Console(
            quiet=quiet,
            stderr=stderr,
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=False,
            force_terminal=False if "ipykernel" in sys.modules else None,
        )
        self._causes: set[str] = set()
        self._line_due_at = 0.0
        if not self.console.is_terminal:
            self.console.width = 200
        if not self.is_live:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    @property
    def is_live(self) -> bool:
        return self.console.is_terminal and not self.console.is_dumb_terminal and not self.console.quiet

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)
        self._line_due_at = time.monotonic() + SILENCE_SECONDS

    def prose(self, text: str, style: str = "") -> None:
        """Wrapped between words on a terminal. Paths and commands take `line`, to be copied whole."""
        self.console.print(Text(printable(text), style), soft_wrap=not self.console.is_terminal)

    def cause(self, error: str | None) -> str:
        """An error's first line, or a reference to it if one of its kind has been given."""
        known = kind_of_error(error) in self._causes
        self._causes.add(kind_of_error(error))
        return "the same cause as above" if known else (error or "").partition("\n")[0][:500]

    def warning(self, results: Results, warning: str) -> str:
        error = results.causes[warning].error if warning in results.causes else ""
        return warning.removesuffix(error) + self.cause(error) if error else warning

    def note(self, text: str) -> None:
        self.prose(f"Note: {text}", "yellow")

    @contextmanager
    def working(self, what: str) -> Iterator[None]:
        # No spinner: a model's download draws a progress bar of its own here.
        if self.is_live:
            self.line(f"{what}…", "dim")
        started = time.monotonic()
        with self.heartbeat(lambda: [f"{what}… [{clock(time.monotonic() - started)} elapsed]"]):
            yield

    @contextmanager
    def heartbeat(self, news: Callable[[], list[str]]) -> Iterator[None]:
        """Prints `news`, a line or more, whenever no other has come for a while."""
        self._line_due_at = time.monotonic() + FIRST_SILENCE_SECONDS

        def beat() -> None:
            if time.monotonic() >= self._line_due_at:
                for text in news():
                    self.line(text, "dim")

        with heartbeat(beat, lambda: self._line_due_at - time.monotonic()):
            yield


def table(columns: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        drawn.add_column(Text(column), overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return drawn


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def clock_range(least: float, most: float) -> str:
    if most <= 1.1 * least + 1:
        return f"about {clock(most)}"
    return f"{clock(least)} to {clock(most)}" if least >= 1 else f"up to {clock(most)}"

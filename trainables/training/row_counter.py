"""Counts the rows of a scoring as they are done, so that a long one shows its progress."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel

from trainables.data.examples import HeldOut

SCORING_SECONDS = 1.5  # between two reports. A scoring that is quicker than this makes none
Work = Literal["loss", "answers"]


class Scoring(BaseModel):
    """How far a trial is through one pass over a held-out split."""

    split: HeldOut
    work: Work
    done: int
    rows: int


class RowCounter:
    """Tells of the passes that are made within `scoring`, and ignores all others.

    Each worker counts its own share of the rows, and takes the others to be as far.
    """

    def __init__(self, workers: int = 1) -> None:
        self.tell: Callable[[Scoring], None] = lambda _: None
        self._workers, self._began_at, self._told_at = workers, 0.0, 0.0
        self._split: HeldOut | None = None

    @contextmanager
    def scoring(self, split: HeldOut) -> Iterator[None]:
        self._split, self._began_at = split, time.monotonic()
        try:
            yield
        finally:
            self._split = None

    def begin(self, work: Work, rows: int) -> Callable[[float], None]:
        """Start a pass, and return the function to call with the rows that each batch completes."""
        done = 0.0

        def add(more: float) -> None:
            nonlocal done
            done += more * self._workers
            # The start of a pass is told too, or the last one's count would stand for its first batch.
            is_due = not more or time.monotonic() - self._told_at >= SCORING_SECONDS
            if self._split and is_due and time.monotonic() - self._began_at >= SCORING_SECONDS:
                self.tell(Scoring(split=self._split, work=work, done=min(round(done), rows), rows=rows))
                self._told_at = time.monotonic()

        add(0)
        return add

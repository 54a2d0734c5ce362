"""What a built-in metric is."""

from collections.abc import Callable

from trainables.data.examples import Question
from trainables.scoring.spec import MetricSpec

Grader = Callable[[str], float]
# A grading sees the row before any prediction, so that every trial is scored on the same rows.
Grading = Callable[[Question, MetricSpec], Grader]


class Unscorable(Exception):
    """A row tells no good answer from a bad one. The message completes "left out: 12 rows where…"."""

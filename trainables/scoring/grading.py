"""How a built-in task metric scores one row."""

from collections.abc import Callable

Grader = Callable[[str], float]


class Unscorable(Exception):
    """A row tells no good answer from a bad one. The message completes "left out: 12 rows where…"."""

"""SQL is parsed and run in a child process, so that none can hang or crash a trial.

Parsers backtrack, one SQLite instruction can take minutes, and SQLite's limit on memory holds for a whole
process.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from trainables.scoring.child_process import Child, ChildEnded
from trainables.scoring.grading import Unscorable

# A last resort. Counted limits come first, so that a score does not depend on how busy the machine is.
SECONDS = 10.0
_CHILD = Child("scores SQL", {"OMP_NUM_THREADS": "1"})


def isolated(function: Callable[..., Any], *arguments: Hashable) -> Any:
    """`function(*arguments)`, by way of JSON. Raises `Unscorable` if it does, or overruns, or dies."""
    try:
        value, reason = _remembered(function, *arguments)
    except ChildEnded:
        raise Unscorable("it passes the limits on time or memory") from None
    if reason:
        raise Unscorable(reason)
    return value


@lru_cache(maxsize=20_000)  # every evaluation has the same references, and many of the same answers
def _remembered(function: Callable[..., Any], *arguments: Hashable) -> tuple[Any, str]:
    """An overrun is not remembered, since a busy machine may have caused it."""
    try:
        return _CHILD.call(function, *arguments, seconds=SECONDS), ""
    except Unscorable as reason:
        return None, str(reason)

"""The kinds of trial: training in the built-in loop, prompting, and the user's own trainer.

To add one, subclass `TrialKind` in a new file of this folder and make one instance there.
"""

from trainables.extensions.table import Table
from trainables.kinds.kind import TrialKind

KINDS: Table[TrialKind] = Table(__name__, TrialKind, "a kind of trial")


def kind_of(method: str | None, trainer: str | None) -> TrialKind:
    """Return the kind of a trial with that method, in a sweep with that trainer.

    Without a method it is the kind of the sweep as a whole, which decides what the preflight prepares.
    """
    return max(
        (kind for kind in KINDS.values() if kind.takes(method, trainer)), key=lambda kind: kind.priority
    )

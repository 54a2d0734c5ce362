"""Whether a trial is so far behind its arm that finishing it would be waste."""

from collections.abc import Sequence
from statistics import median

FEWEST_PEERS = 2
MARGIN = 0.15  # at 5%, the high rates that start slowly and end best were lost in one search in twelve


def is_weak(cost: float, peers: Sequence[float]) -> bool:
    """Worse than the median of the arm's other trials at the same rung, and not close to their best.

    Costs are lower when better. The margin spares a trial in a field so tight that its order is noise.
    """
    if len(peers) < FEWEST_PEERS:
        return False
    return cost > median(peers) and cost - min(peers) > MARGIN * abs(min(peers))

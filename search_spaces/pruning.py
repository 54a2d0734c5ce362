"""Whether a trial is so far behind its arm that finishing it would be waste."""

import math
from collections.abc import Sequence
from statistics import median

FEWEST_PEERS = 2
MARGIN = 0.15  # at 5%, the high rates that start slowly and end best were lost in one search in twelve


def bar(peers: Sequence[float]) -> float:
    """The cost above which a trial is weak: past the median of its peers at a rung, and far from their best.

    Costs are lower when better. The margin spares a trial in a field so tight that its order is noise.
    """
    if len(peers) < FEWEST_PEERS:
        return math.inf
    return max(median(peers), min(peers) + MARGIN * abs(min(peers)))

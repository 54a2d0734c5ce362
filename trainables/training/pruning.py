"""Early stopping of a search trial that is unlikely to win.

A rung is a point in training at which the trial is evaluated. A cost is its objective there, signed so that
lower is better. The driver sends a `Threshold` for a rung, and the trial compares its own `Curve` with it, so
it never has to wait for an answer.
"""

import math
from dataclasses import dataclass, field

from trainables.fields import Checked

PARTS = 12  # the built-in loop numbers its rungs in twelfths of its steps
THIRDS = (4, 8)
# The share of its present pace that a trial is taken to keep up to the end.
SLOWING, SPEEDING_UP = 0.5, 2.0


@dataclass
class Curve:
    """A curve holds one trial's cost at each rung that it has reached. Lower is better."""

    costs: dict[int, float] = field(default_factory=dict)
    places: dict[int, float] = field(default_factory=dict)  # where whole steps move a rung off its number

    def before(self, rung: int, gap: float) -> int | None:
        return max((other for other in self.costs if other <= rung - gap), default=None)

    def pace(self, rung: int, gap: float) -> float | None:
        """Return the fall in cost per rung since the latest rung at least `gap` back, or None."""
        if (since := self.before(rung, gap)) is None:
            return None
        distance = self.places.get(rung, rung) - self.places.get(since, since)
        return (self.costs[since] - self.costs[rung]) / distance


class Leader(Checked):
    """This describes the arm's best finished trial, for comparison with a running trial at one rung."""

    final: float
    gain: float  # how far its cost still fell from this rung on
    length: int  # of a trial, in rungs
    decays_late: bool = False  # the rate stays high until near the end, so a stall says little


class Threshold(Checked):
    """A threshold says what a trial must reach at one rung to go on training."""

    ceiling: float | None = None  # above this it is far behind its peers
    leader: Leader | None = None
    ends_on_last: bool = False  # a user's trainer was seen to return its last score, not its best

    def stops(self, curve: Curve, rung: int, kept: float) -> bool:
        """Say whether to prune: the trial is far behind its peers, or not on course to beat the leader.

        `kept` is the cost of an earlier checkpoint on which the trial may still end.
        """
        cost, leader, kept = curve.costs[rung], self.leader, math.inf if self.ends_on_last else kept
        part = (leader.length if leader else PARTS) / PARTS
        pace, longer = curve.pace(rung, part), curve.pace(rung, 2 * part)
        before = None if (last := curve.before(rung, part)) is None else curve.pace(last, part)
        # A low rate starts slowly, and may yet win once the faster trials overfit.
        speeds_up = pace is not None and before is not None and pace > before > 0
        if self.ceiling is not None and min(cost, kept) > self.ceiling and not speeds_up:
            return True
        if leader is None or pace is None or longer is None:
            return False
        pace = max(pace, longer)  # so that one unlucky evaluation stops nothing
        share = SPEEDING_UP if speeds_up or before is None else SLOWING
        gain = share * max(pace, 0) * (leader.length - rung)
        if pace >= 0 or leader.decays_late:  # otherwise it overfits
            gain = max(gain, leader.gain)
        return min(cost - gain, kept) > leader.final

"""Early stopping of a search trial that cannot win.

A rung is a point in training at which the trial is evaluated. A cost is its objective there, signed so that
lower is better. The driver sends a `Threshold` for a rung, and the trial compares its own `Curve` with it, so
it never has to wait for an answer.
"""

from dataclasses import dataclass, field

from trainables.fields import Checked

PARTS = 12  # the built-in loop numbers its rungs in twelfths of its steps
THIRDS = (4, 8)
_PACE_KEPT = 2.0  # a trial is granted so many times its present pace, up to its end


@dataclass
class Curve:
    """A curve holds one trial's cost at each rung that it has reached. Lower is better."""

    costs: dict[int, float] = field(default_factory=dict)
    places: dict[int, float] = field(default_factory=dict)  # where whole steps move a rung off its number

    def pace(self, rung: int, gap: float) -> float | None:
        """Return the fall in cost per rung since the latest rung at least `gap` back, or None."""
        if (since := max((other for other in self.costs if other <= rung - gap), default=None)) is None:
            return None
        distance = self.places.get(rung, rung) - self.places.get(since, since)
        return (self.costs[since] - self.costs[rung]) / distance


class Threshold(Checked):
    """A threshold says what a trial must still be able to reach, at one rung, to go on training."""

    final: float  # the cost at which the arm's best trial ended, with a margin
    gain: float  # how far that trial's cost still fell from this rung on
    length: int  # of a trial, in rungs
    ends_on_last: bool = False  # a user's trainer was seen to return its last score, not its best

    def stops(self, curve: Curve, rung: int, kept: float) -> bool:
        """Say whether to prune: even on a hopeful reading of its curve, the trial would end far behind.

        `kept` is the cost of an earlier checkpoint on which the trial may still end.
        """
        # The faster of two paces counts, so that one unlucky evaluation stops nothing.
        paces = [curve.pace(rung, parts * self.length / PARTS) for parts in (1, 3)]
        if paces[0] is None or (kept <= self.final and not self.ends_on_last):
            return False
        hoped = _PACE_KEPT * max([0.0, *filter(None, paces)]) * (self.length - rung)
        return curve.costs[rung] - hoped - self.gain > self.final

"""`epochs: auto`: the rule that ends a trial, and what it reports.

`branches.py` carries this out in the loop. The driver reads this module too, so it must not load torch.
"""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from trainables.scoring.metrics import LOSSES, METRICS
from trainables.scoring.spec import Objective

# The least changes that count as a gain, as shares of the best so far.
_GAIN, _LOSS_GAIN = 0.005, 0.03

Ending = Literal["flat", "time", "most", "diverged"]


class Reading(BaseModel):
    """The scores of one cooled branch, which are those of a plain run of that length."""

    epochs: float
    steps: int
    score: float  # the objective, on the eval split
    eval_loss: float
    train_loss: float  # the mean over its cool-down

    def standing(self, objective: Objective) -> tuple[float, float]:
        """Return a key by which the lowest is best. A share of right answers often ties."""
        return objective.cost(self.score), self.eval_loss


class FoundLength(BaseModel):
    """A trial's score against its length so far and, once it has ended, why it trained no longer."""

    metric: str
    warmup: int  # in steps, which every branch shares
    readings: list[Reading] = []
    best: Reading | None = None  # the branch whose weights the trial ends on
    ended: Ending | None = None
    is_rising: bool = False  # it ran out of time or of lengths while a longer run was still gaining

    def as_settings(self) -> dict[str, Any]:
        """Return the settings with which a plain run repeats the best branch."""
        return {"epochs": self.best.epochs, "schedule": "wsd", "warmup": self.warmup} if self.best else {}


def epochs_of(steps: int, per_epoch: int) -> float:
    """Return the epochs that make exactly `steps`. A budget is rounded up to steps, so this rounds down."""
    scale = int(10 ** len(str(per_epoch)))
    return steps * scale // per_epoch / scale


def flat_readings(readings: Sequence[Reading], objective: Objective) -> int:
    """Count the latest readings that gained on none before them, in the objective or else in the loss."""
    flat = 0
    for place, now in enumerate(readings[1:], 1):
        best, loss = (
            min(objective.cost(one.score) for one in readings[:place]),
            min(one.eval_loss for one in readings[:place]),
        )
        gains = objective.cost(now.score) < best - _GAIN * abs(best)
        flat = 0 if gains or now.eval_loss < (1 - _LOSS_GAIN) * loss else flat + 1
    return flat


def has_levelled(readings: Sequence[Reading], objective: Objective) -> bool:
    """Say whether a longer run is not worth training.

    A loss is steady enough to trust one flat reading. A share of right answers on few rows is not.
    """
    bounds = METRICS[objective.metric].bounds if objective.metric in METRICS else ()
    perfect = min(bounds, key=objective.cost, default=None)
    if len(readings) > 1 and all(one.score == perfect for one in readings[-2:]):
        return True
    return flat_readings(readings, objective) >= (1 if objective.metric in LOSSES else 2)

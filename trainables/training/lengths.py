"""`epochs: auto`: the lengths that a trial tries, the rule that ends it, and what it reports.

`branches.py` carries this out in the loop. The driver reads this module too, so it must not load torch.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from trainables.scoring.metrics import LOSSES, METRICS
from trainables.scoring.spec import Objective

EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16)
# The least changes that count as a gain, as shares of the best so far.
_GAIN, _LOSS_GAIN = 0.005, 0.03
# A short run reads one epoch, but no fewer and no more rows than these.
_SHORT_ROWS = (250, 2000)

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


def short_epochs(rows: int) -> float:
    """Return the length of the short runs on which an arm's settings are searched."""
    fewest, most = _SHORT_ROWS
    return min(math.ceil(fewest / rows), 4) if rows <= most else float(f"{most / rows:.2g}")


def expected_epochs(rows: int) -> int:
    """Guess the length that will be found, for planning. The fewer the rows, the more often they are read."""
    return 6 if rows < 2000 else 3 if rows < 10_000 else 2


def epochs_to_find(found: float, decay_share: float) -> float:
    """Return the epochs that a trial trains for to find that length: one length more, and the cool-downs."""
    longest = next((epochs for epochs in EPOCHS if epochs > found), EPOCHS[-1])
    return longest + decay_share * sum(epochs for epochs in EPOCHS if epochs < longest)

"""How a model ranks held-out answers, and what that cost it. `docs/preferences.md` defines each."""

import math
from dataclasses import dataclass

from trainables.scoring.metrics.metric import Direction, Metric


@dataclass(frozen=True)
class Ranking(Metric):
    """The share of pairs whose chosen answer ranks first. For rows with no pairs, the area under the ROC."""

    direction: Direction = "max"
    bounds: tuple[float, float] = (0, 1)


PREFERENCE_ACCURACY = Ranking("preference_accuracy")  # by the log-probability a token
SUM_ACCURACY = Ranking("sum_accuracy")  # by its sum over the answer
REWARD_ACCURACY = Ranking("reward_accuracy")  # by what that sum has gained on the reference's
# What a fine-tuning sweep calls eval_loss. Its rows are the chosen answers.
CHOSEN_LOSS = Metric("eval_chosen_loss", label="chosen loss", reserved=True)
REFERENCE_DRIFT = Metric("reference_drift")
# In characters, of a few generated answers. Neither direction is better, and search trials do without it.
LENGTH_CHANGE = Metric("length_change", bounds=(-math.inf, math.inf))

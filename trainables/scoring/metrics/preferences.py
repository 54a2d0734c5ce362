"""How a model ranks held-out answers, and what that cost it. `docs/metrics.md` defines each."""

import math
from dataclasses import dataclass

from trainables.scoring.metrics.metric import Direction, Metric


@dataclass(frozen=True)
class Ranking(Metric):
    """The share of pairs whose chosen answer ranks first. For rows with no pairs, the area under the ROC."""

    direction: Direction = "max"
    bounds: tuple[float, float] = (0, 1)
    meaning: str = ""  # a sentence about it, less its name


PREFERENCE_ACCURACY = Ranking(
    "preference_accuracy", meaning="compares log-probabilities a token, as SimPO and ORPO do"
)
SUM_ACCURACY = Ranking("sum_accuracy", meaning="compares their sums, and mostly measures length")
REWARD_ACCURACY = Ranking(
    "reward_accuracy", meaning="compares gains on the untrained model, as DPO and KTO do"
)
# What a fine-tuning sweep calls eval_loss. Its rows are the chosen answers.
CHOSEN_LOSS = Metric("eval_chosen_loss", label="chosen loss", reserved=True)
REFERENCE_DRIFT = Metric("reference_drift")
# In characters, of a few generated answers. Neither direction is better, and search trials do without it.
LENGTH_CHANGE = Metric("length_change", bounds=(-math.inf, math.inf))

"""The metrics that mean the same under every loss, from the log-probabilities of a held-out split."""

from collections.abc import Sequence

import numpy as np

from trainables.data.preference.store import Preference
from trainables.losses.loss import Answers
from trainables.scoring.metrics import preferences
from trainables.scoring.ranking import Floats, linearised_auc, wins
from trainables.tasks.criterion import Rows


def preference_scores(rows: Sequence[Preference], chosen: Answers, rejected: Answers) -> dict[str, Rows]:
    """In a split that has both pairs and single answers, only the pairs are ranked."""
    has = np.array([(row.chosen is not None, row.rejected is not None) for row in rows]).T
    is_pair = has.all(axis=0)

    def by_side(quantity: str) -> Floats:
        """A line for each side and a column for each row, with 0 for an answer that it lacks."""
        values = np.zeros(has.shape)
        values[has] = np.concatenate([getattr(side, quantity).numpy() for side in (chosen, rejected)])
        return values

    def ranked(values: Floats) -> Rows:
        if is_pair.any():
            return Rows((wins(*values) * is_pair).tolist(), is_pair.astype(float).tolist())
        return Rows(linearised_auc(values.sum(axis=0), has[0]).tolist(), [1.0] * len(rows), True)

    gains = by_side("log_ratios")
    return {
        preferences.PREFERENCE_ACCURACY.name: ranked(by_side("per_token")),
        preferences.SUM_ACCURACY.name: ranked(by_side("logps")),
        preferences.REWARD_ACCURACY.name: ranked(gains),
        preferences.CHOSEN_LOSS.name: Rows((-chosen.logps).tolist(), chosen.tokens.tolist()),
        preferences.REFERENCE_DRIFT.name: Rows(
            np.abs(gains).sum(axis=0).tolist(), by_side("tokens").sum(axis=0).tolist()
        ),
    }

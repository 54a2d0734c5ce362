"""Whether chosen answers score above rejected ones, row by row. A tie counts half."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def wins(chosen: Floats, rejected: Floats) -> Floats:
    return np.asarray((np.sign(chosen - rejected) + 1) / 2)


def linearised_auc(scores: Floats, is_chosen: NDArray[np.bool_]) -> Floats:
    """By row, the area under the ROC curve plus the row's influence on it (DeLong and others, 1988).

    Their mean is the area, and varies over samples of rows as the area does.
    """
    chosen, rejected = scores[is_chosen], scores[~is_chosen]
    beaten, beating = _share_below(rejected, chosen), 1 - _share_below(chosen, rejected)
    area = beaten.mean()
    rows = np.empty(len(scores))
    rows[is_chosen] = area + (beaten - area) * len(scores) / len(chosen)
    rows[~is_chosen] = area + (beating - area) * len(scores) / len(rejected)
    return rows


def _share_below(others: Floats, scores: Floats) -> Floats:
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))

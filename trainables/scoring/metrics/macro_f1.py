"""The mean of each label's F1, over the labels that the split's references have."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainables.scoring.labels import label_of
from trainables.scoring.metrics.accuracy import ExactMatch
from trainables.scoring.metrics.metric import SplitMetric

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class MacroF1(ExactMatch, SplitMetric):
    def left_out(self, references: Sequence[str], answers: Sequence[str]) -> "NDArray[np.float64]":
        import numpy as np

        wanted, given = _label_numbers(references, answers)
        labels, is_right = wanted.max() + 1, wanted == given
        asked, said, right = (
            np.bincount(one, minlength=labels + 1) for one in (wanted, given, wanted[is_right])
        )
        sizes = asked + said
        f1 = 2 * right / sizes.clip(min=1)
        # A row counts for the label that it wants and for the one that it was given, and for no other.
        of_wanted = 2 * (right[wanted] - is_right) / (sizes[wanted] - 1 - is_right).clip(min=1) - f1[wanted]
        of_given = ~is_right * (2 * right[given] / (sizes[given] - 1).clip(min=1) - f1[given])
        return np.asarray((f1.sum() + of_wanted + of_given) / (labels - (asked[wanted] == 1)).clip(min=1))

    def linearised(self, references: Sequence[str], answers: Sequence[str]) -> list[float]:
        import numpy as np

        wanted, given = _label_numbers(references, answers)
        labels, is_right = wanted.max() + 1, wanted == given
        # The last place is for answers that are none of these labels, and its F1 is 0.
        sizes = np.bincount(np.concatenate([wanted, given]), minlength=labels + 1).clip(min=1)
        f1 = 2 * np.bincount(wanted[is_right], minlength=labels + 1) / sizes
        slopes = (2 * is_right - f1[wanted]) / sizes[wanted] - f1[given] / sizes[given]
        return list(map(float, (f1.sum() + len(wanted) * slopes) / labels))


def _label_numbers(
    references: Sequence[str], answers: Sequence[str]
) -> "tuple[NDArray[np.intp], NDArray[np.intp]]":
    import numpy as np

    labels = dict.fromkeys(reference.strip() for reference in references)
    numbers: dict[str | None, int] = {label: number for number, label in enumerate([*labels, None])}
    wanted, given = (
        np.array([numbers[label_of(text, labels)] for text in texts]) for texts in (references, answers)
    )
    return wanted, given


MACRO_F1 = MacroF1("macro_f1", reads_labels=True)

"""What a model that chooses among labels gains by answering only when it is confident.

A threshold that is chosen on some rows looks too good on those rows. So every threshold here is chosen on
the eval rows, and its accuracy is stated on the test rows. A sweep with only one of the two is cut in half.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from sweeps.config.search import Requirement
from sweeps.folder.results import Interval, Results, Trial
from sweeps.folder.stored_answers import SPLITS
from sweeps.verdict.intervals import ERROR
from sweeps.verdict.noise import Floats
from trainables.data.examples import HeldOut
from trainables.scoring.metrics.accuracy import ACCURACY, EXACT_MATCH
from trainables.training.trial_files import Prediction, read_scores

FEWEST_ANSWERED = 10  # rows, of which an accuracy is worth stating
# They are short enough to type, so that `predict --min-confidence` gets the very one that was scored.
# Under 0.3, a stored confidence may be well below that of `predict`.
THRESHOLDS = (0.0, *(step / 100 for step in range(30, 100)), 0.995, 0.998, 0.999, 0.9999)
_SHARES = (0.9, 0.75, 0.5)
_MOST_POINTS = 200


@dataclass(frozen=True)
class Answered:
    """The rows that have at least that confidence, and their accuracy with its exact 95% interval."""

    threshold: float
    rows: int
    share: float
    accuracy: Interval


@dataclass(frozen=True)
class Rows:
    """One trial's answers to a held-out split, or to every other row of it."""

    split: HeldOut
    confidence: Floats
    is_right: NDArray[np.bool_]

    @classmethod
    def of(cls, split: HeldOut, answers: list[Prediction]) -> Self:
        is_right = [one.prediction.strip() == one.reference.strip() for one in answers]
        return cls(split, np.array([one.confidence for one in answers], float), np.array(is_right, bool))

    def __len__(self) -> int:
        return len(self.is_right)

    def at(self, threshold: float) -> Answered:
        kept = self.is_right[self.confidence >= threshold]
        rows, right = len(kept), int(kept.sum())
        accuracy = Interval()
        if rows:
            low = betaincinv(right, rows - right + 1, ERROR / 2) if right else 0
            high = betaincinv(right + 1, rows - right, 1 - ERROR / 2) if right < rows else 1
            accuracy = Interval(mean=right / rows, low=low, high=high)
        return Answered(threshold, rows, rows / len(self), accuracy)

    def curve(self) -> list[Answered]:
        """Return what thresholds at the rows' own confidences give, from the most rows to the fewest."""
        levels = np.unique(self.confidence)
        places = np.unique(np.linspace(0, len(levels) - 1, _MOST_POINTS).round().astype(int))
        return [one for one in map(self.at, levels[places].tolist()) if one.rows >= FEWEST_ANSWERED]


@dataclass(frozen=True)
class Abstaining:
    """Thresholds that were chosen on the rows `chosen_on`, with what they give on the rows `stated_on`."""

    trial: Trial
    chosen_on: Rows
    stated_on: Rows
    required: Requirement | None  # of the accuracy
    meeting: Answered | None  # at the threshold that was chosen for `required`, if any was
    levels: list[Answered]  # at that one, at 0, and at those that answer a few round shares of the rows


def abstaining(results: Results, trial: Trial, folder: Path) -> Abstaining | None:
    """Return None if the trial's answers have no confidence, or if too few were held out."""
    held_out = {}
    for split in SPLITS:
        scores = None if split in results.trained_on else read_scores(folder / trial.folder, split)
        if scores and scores.predictions and all(one.confidence is not None for one in scores.predictions):
            held_out[split] = scores.predictions
    if not held_out:
        return None
    parts = [Rows.of(split, answers) for split, answers in held_out.items()]
    if len(parts) == 1 or min(map(len, parts)) < FEWEST_ANSWERED:
        split = max(parts, key=len).split
        parts = [Rows.of(split, held_out[split][first::2]) for first in (0, 1)]
    if min(map(len, parts)) < FEWEST_ANSWERED:
        return None
    chosen_on, stated_on = parts
    options = [one for one in map(chosen_on.at, THRESHOLDS) if one.rows >= FEWEST_ANSWERED]
    required = results.require.get(ACCURACY.name) or results.require.get(EXACT_MATCH.name)
    for_required = _lowest_that_meets(required, options) if required else None
    # The lowest threshold of those that come nearest to each share, which is 0 if abstaining changes nothing.
    thresholds = {min(options, key=lambda one: abs(one.share - share)).threshold for share in _SHARES}
    thresholds |= {0.0, for_required or 0.0}
    return Abstaining(
        trial=trial,
        chosen_on=chosen_on,
        stated_on=stated_on,
        required=required,
        meeting=None if for_required is None else stated_on.at(for_required),
        levels=list(map(stated_on.at, sorted(thresholds))),
    )


def _lowest_that_meets(required: Requirement, options: list[Answered]) -> float | None:
    """Choose by the low end of the interval, since a mean that only just meets would miss half the time.

    If the rows are too few for that, take the threshold that comes nearest among those whose mean meets.
    """
    shown = [one for one in options if required.holds(one.accuracy.low)]
    likely = [one for one in options if required.holds(one.accuracy.mean)]
    if shown:
        return shown[0].threshold
    return max(likely, key=lambda one: one.accuracy.low or 0).threshold if likely else None

"""The kinds of row that a reader looks for, each counted over the whole split and put in order."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sweeps.report.errors.answers import Answers, Floats, Runs, mean_of_known
from trainables.scoring.labels import label_of

Rows = NDArray[np.intp]
_SURE = 2 / 3
_EQUAL = 1e-9


@dataclass(frozen=True)
class Rival:
    """How many rows each of two arms does better on."""

    arm: str
    won: int
    lost: int


def arm_views(answers: Answers, arm: str, labels: set[str]) -> dict[str, Rows]:
    """Worst first. Of two that are equally wrong, the one that the arm was surer of."""
    runs = answers.arms[arm]
    short, sure = runs.mean_shortfall, np.nan_to_num(mean_of_known(np.array(runs.confidence)))
    order = np.lexsort((np.where(short > 0, -sure, sure), -np.nan_to_num(short, nan=-1)))

    def rows(chosen: NDArray[np.bool_], size: Floats | None = None) -> Rows:
        kept = order[chosen[order]]
        return kept if size is None else kept[np.argsort(-size[kept], kind="stable")]

    views = {"wrong": rows(short > 0)}
    if len(runs.texts) > 1 and not answers.is_graded:
        views["always"] = rows(short == 1)
    if before := answers.untrained.get(runs.model):
        gain = _standing(answers, before) - _standing(answers, runs)
        views |= {"fixed": rows(gain > _EQUAL, gain - short * (not answers.is_graded))}
        views |= {"broke": rows(gain < -_EQUAL, -gain)}
    if labels:
        by_row = zip(*runs.texts, strict=True)
        views["no_label"] = rows(np.array([any(label_of(t, labels) is None for t in row) for row in by_row]))
    if len(answers.arms) > 1:
        standings = np.array([_standing(answers, other) for other in answers.arms.values()])
        apart = np.nansum(np.abs(standings - _standing(answers, runs)), 0)
        if labels:  # two arms may be wrong in different ways
            said = [_commonest(other) for other in answers.arms.values()]
            differs = np.array([len(set(row)) > 1 for row in zip(*said, strict=True)])
            apart += 0.5 * (differs & (standings > 0).all(0))
        views["disagree"] = rows(apart > _EQUAL, apart)
    return views | {"all": order}


def wrong_in_seed(runs: Runs, seed: int) -> Rows:
    """Return the rows that one trial gets wrong: the worst first, and then those that it was surest of."""
    short = np.nan_to_num(runs.shortfall[seed])
    order = np.lexsort((-np.nan_to_num(runs.confidence[seed]), -short))
    return np.asarray(order[short[order] > 0])


def suspects(answers: Answers, labels: set[str]) -> Rows:
    """Rows that every trial gets wrong, and on which they agree with confidence. The surest come first.

    A trial's vote counts as much as the probability of its answer, if it has one.
    """
    every = list(answers.arms.values())
    texts = [seed for runs in every for seed in runs.texts]
    confidence = np.array([seed for runs in every for seed in runs.confidence])
    if len(texts) == 1 and np.isnan(confidence).all():
        return np.zeros(0, np.intp)  # one bare answer shows no confidence
    weights, belief = np.nan_to_num(confidence, nan=1), {}
    for row in np.flatnonzero((np.concatenate([runs.shortfall for runs in every]) > 0).all(0)).tolist():
        votes = dict.fromkeys((seed[row] for seed in texts), 0.0)
        for seed, weight in zip(texts, weights[:, row].tolist(), strict=True):
            votes[seed[row]] += weight / len(texts)
        answer = max(votes, key=votes.__getitem__)
        is_other = answer and answer != answers.references[row] and (answer in labels or not labels)
        if is_other and votes[answer] >= _SURE - _EQUAL:
            belief[row] = votes[answer]
    return np.array(sorted(belief, key=lambda row: -belief[row]), np.intp)


def rivals(answers: Answers, arm: str) -> list[Rival]:
    own = _standing(answers, answers.arms[arm])
    gaps = {name: _standing(answers, runs) - own for name, runs in answers.arms.items() if name != arm}
    return [Rival(name, int(np.sum(gap > _EQUAL)), int(np.sum(gap < -_EQUAL))) for name, gap in gaps.items()]


def _standing(answers: Answers, runs: Runs) -> Floats:
    """By row, lower is better. Right means right in most seeds, so that one unlucky seed breaks nothing."""
    short = runs.mean_shortfall
    return short if answers.is_graded else np.where(np.isnan(short), np.nan, short >= 0.5)


def _commonest(runs: Runs) -> list[str]:
    return [Counter(row).most_common(1)[0][0] for row in zip(*runs.texts, strict=True)]

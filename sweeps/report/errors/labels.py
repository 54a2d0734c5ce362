"""An arm's errors by label, and by field of a JSON answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweeps.report.errors.answers import Answers, Runs, mean_of_known
from trainables.scoring.metrics.accuracy import EXACT_MATCH

MOST_LABELS = 200  # in the matrix, and in the table
_LONGEST_LABEL = 100
_LISTED = 10


@dataclass(frozen=True)
class LabelScore:
    """Each is a mean over the seeds, so that the mean F1 is the arm's `macro_f1`."""

    number: int
    rows: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Confusion:
    """Labels go by their number. The one after the last stands for an answer that is no label."""

    cells: list[tuple[int, int, int]]  # reference, answer, and how often over all seeds. Commonest first
    examples: list[int]  # a row for each of the cells that are errors
    scores: list[LabelScore]  # of the labels that the split has, lowest F1 first
    invented: list[tuple[str, int]]  # the commonest answers that are no label
    invented_kinds: int

    @property
    def commonest(self) -> list[tuple[int, int, int]]:
        return [cell for cell in self.cells if cell[0] != cell[1]][:_LISTED]


@dataclass(frozen=True)
class FieldScore:
    name: str
    rows: int
    before: float | None
    after: float


def labels_of(answers: Answers, other_references: Sequence[str]) -> list[str]:
    """The sweep's own. Under `exact_match` alone, the held-out references if they are few and repeat."""
    if answers.labels:
        return sorted({*answers.labels, *answers.references})
    references = [*answers.references, *map(str.strip, other_references)]
    names = sorted(set(references))
    are_few = 2 <= len(names) <= min(MOST_LABELS, len(references) / 2)
    are_matched = EXACT_MATCH.name in next(iter(answers.arms.values())).scores[0]
    return names if are_few and are_matched and max(map(len, names)) <= _LONGEST_LABEL else []


def confusion(runs: Runs, references: Sequence[str], labels: Sequence[str]) -> Confusion:
    numbers, size = {label: number for number, label in enumerate(labels)}, len(labels) + 1
    wanted = np.array([numbers[text] for text in references])
    given = np.array([[numbers.get(text, len(labels)) for text in seed] for seed in runs.texts])
    pairs, firsts, counts = np.unique(wanted * size + given, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    cells = [(int(pairs[at] // size), int(pairs[at] % size), int(counts[at])) for at in order]
    examples = [int(firsts[at] % len(wanted)) for at, (a, b, _) in zip(order, cells, strict=True) if a != b]

    asked = np.bincount(wanted, minlength=size)
    said = np.array([np.bincount(seed, minlength=size) for seed in given])
    right = np.array([np.bincount(seed[seed == wanted], minlength=size) for seed in given])
    shares = [(right / whole.clip(min=0.5)).mean(0) for whole in (said, asked, (said + asked) / 2)]
    scores = [
        LabelScore(number, int(asked[number]), *(float(share[number]) for share in shares))
        for number in np.flatnonzero(asked).tolist()
    ]
    invented = Counter(text for seed in runs.texts for text in seed if text not in numbers)
    scores.sort(key=lambda score: (score.f1, -score.rows))
    return Confusion(cells, examples, scores, invented.most_common(_LISTED), len(invented))


def field_scores(runs: Runs, untrained: Runs | None) -> list[FieldScore]:
    """Of scores named METRIC.FIELD, over the rows whose reference has the field. Lowest first."""
    found = []
    for name in (name for name in runs.scores[0] if "." in name):
        after = mean_of_known(runs.values(name))
        before = (
            float(np.nanmean(untrained.values(name))) if untrained and name in untrained.scores[0] else None
        )
        rows = int(np.sum(~np.isnan(after)))
        found.append(FieldScore(name.partition(".")[2], rows, before, float(np.nanmean(after))))
    return sorted(found, key=lambda score: score.after)

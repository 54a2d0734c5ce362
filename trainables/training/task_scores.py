"""Grade generated answers by a task metric, and put the result into a split's `SplitScores`.

An answer on which the metric raised has no score in its prediction, and the worst one in the rows.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path

from trainables.data.examples import HeldOut, Question
from trainables.scoring.labels import label_of
from trainables.scoring.metrics import TASK_METRICS
from trainables.scoring.metrics.metric import SplitMetric, TaskMetric
from trainables.scoring.metrics.recorded import NO_LABEL
from trainables.scoring.scores import grade
from trainables.scoring.spec import MetricSpec
from trainables.training.trial_files import RowScores, SplitScores

_MOST_FIELDS = 50
_NOT_IN_A_NAME = re.compile(r"[^\w.-]")  # of an MLflow metric


class NothingScoredError(ValueError):
    """A metric left out every row."""


def score_answers(
    scores: SplitScores,
    split: HeldOut,
    metric: MetricSpec,
    questions: Sequence[Question],
    import_from: Path,
    labels: Sequence[str] = (),
) -> None:
    """Score the predictions in `scores`, in place of any earlier scores by that metric.

    An answer is no label if it is neither one of `labels` nor the reference of any row.
    """
    answers = [answer.prediction for answer in scores.predictions]
    values, raised = grade(metric, answers, questions, import_from)
    if all(value is None for value in values):
        raise NothingScoredError(f"The metric {metric.name} scored no row of the {split} split.")
    scores.rows[metric.name] = RowScores(
        totals=[value or 0.0 for value in values], weights=[float(value is not None) for value in values]
    )
    built_in = TASK_METRICS[metric.name] if metric.is_built_in else None
    references = [question.reference for question in questions]
    if isinstance(built_in, SplitMetric):
        scores.rows[metric.name].totals = built_in.linearised(references, answers)
        scores.rows[metric.name].is_linearised = True
    if built_in and built_in.reads_labels:
        known = {*labels, *map(str.strip, references)}
        scores.labels = sorted(known)
        scores.details[NO_LABEL.name] = sum(label_of(answer, known) is None for answer in answers)
    for row, (answer, value) in enumerate(zip(scores.predictions, values, strict=True)):
        answer.scores[metric.name] = None if row in raised else value
    if built_in:
        _score_fields(scores, built_in)


def _score_fields(scores: SplitScores, metric: TaskMetric) -> None:
    """Add a score for each field of the answers, averaged over the rows whose reference has that field."""
    rows = [metric.fields(answer.reference, answer.prediction) for answer in scores.predictions]
    taken: set[str] = set()
    for field, count in Counter(field for row in rows for field in row).most_common(_MOST_FIELDS):
        name = f"{metric.name}.{_NOT_IN_A_NAME.sub('_', field)[:100]}"
        while name in taken:
            name += "_"
        taken.add(name)
        scores.details[name] = sum(row.get(field, 0) for row in rows) / count
        for answer, row in zip(scores.predictions, rows, strict=True):
            answer.scores[name] = row.get(field)


def on_rows(scores: SplitScores, metric: str, kept: Iterable[bool]) -> SplitScores:
    """Return one metric's scores as if the split had only the `kept` rows."""
    rows, kept = scores.rows[metric], list(kept)
    answers = list(compress(scores.predictions, kept)) if len(scores.predictions) == len(kept) else []
    totals = list(compress(rows.totals, kept))
    if rows.is_linearised and isinstance(whole := TASK_METRICS.get(metric), SplitMetric) and not all(kept):
        totals = whole.linearised([one.reference for one in answers], [one.prediction for one in answers])
    rows = rows.model_copy(update={"totals": totals, "weights": list(compress(rows.weights, kept))})
    return SplitScores(rows={metric: rows}, predictions=answers)


def raised_rows(scores: SplitScores, metric: str) -> list[int]:
    """List the rows on whose answers the metric raised an error."""
    pairs = zip(scores.predictions, scores.rows[metric].weights, strict=False)
    return [row for row, (answer, weight) in enumerate(pairs) if weight and answer.scores.get(metric) is None]

"""The metrics for answers that are right or wrong as a whole."""

from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question


class ExactMatch(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        reference = question.reference.strip()
        return lambda prediction: float(prediction.strip() == reference)


EXACT_MATCH = ExactMatch("exact_match", reserved=True)


ACCURACY = ExactMatch("accuracy", reads_labels=True)

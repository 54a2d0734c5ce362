"""F1 of the words that the answer and the reference share, in any order."""

from collections import Counter
from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric
from trainables.scoring.words import word_f1

if TYPE_CHECKING:
    from trainables.data.examples import Question


class TokenF1(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        return word_f1(question.reference, lambda first, second: (Counter(first) & Counter(second)).total())


TOKEN_F1 = TokenF1("token_f1", reserved=True)
